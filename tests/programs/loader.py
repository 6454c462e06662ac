"""Trains on a DataLoader with workers. At one step it prints, and waits for a line on stdin."""

import multiprocessing
import random
import sys
import warnings

import numpy as np
import torch

import orbit_lite as ol
from tests.helpers import controller_for


class Trainer(ol.StandardTrainer):
    def __init__(self, loader):
        super().__init__(ol.Dataset.from_iterable(loader).repeat())
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train_step(self, iterator):
        self.optimizer.zero_grad()
        self.model(next(iterator)).square().mean().backward()
        self.optimizer.step()
        if str(ol.current_step() + 1) in sys.argv[2:]:
            print(len(multiprocessing.active_children()), flush=True)
            sys.stdin.readline()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create|.*fork")
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        torch.randn(200, 3),
        4,
        shuffle=True,
        num_workers=2,
        multiprocessing_context="spawn" if "spawn" in sys.argv else "fork",
    )
    trainer = Trainer(loader)
    controller_for(trainer, sys.argv[1]).train(30)
