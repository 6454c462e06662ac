"""A small convolutional network in PyTorch, with a best checkpoint and early stopping.

A tenth of the training images is held out to choose the checkpoint. The printed result is that
checkpoint's, on the test images.
"""

import argparse
import json

import fashion_mnist
import torch
from torch import nn

import orbit_lite as ol


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 7 * 7, 10),
    )


def to_tensors(batch):
    images, labels = batch
    return torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long()


class Trainer(ol.StandardTrainer):
    def __init__(self, dataset, model):
        super().__init__(dataset)
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9995)
        self.loss = ol.metrics.Mean()

    def train_loop_begin(self):
        self.model.train()
        self.loss.reset()

    def train_step(self, iterator):
        images, labels = next(iterator)
        loss = nn.functional.cross_entropy(self.model(images), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.loss.update(loss)

    def train_loop_end(self):
        return {"loss": self.loss.result()}


class Evaluator(ol.StandardEvaluator):
    def __init__(self, dataset, model):
        super().__init__(dataset.batch(250).map(to_tensors))
        self.model = model
        self.accuracy = ol.metrics.Mean()

    def eval_begin(self):
        self.model.eval()
        self.accuracy.reset()

    @torch.no_grad()
    def eval_step(self, iterator):
        images, labels = next(iterator)
        self.accuracy.update(self.model(images).argmax(dim=1) == labels)

    def eval_end(self):
        return {"accuracy": self.accuracy.result()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", default="runs/fashion_mnist_torch")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", default=fashion_mnist.DEFAULT_FOLDER)
    args = parser.parse_args()

    examples = ol.Dataset.from_arrays(fashion_mnist.load(args.data, "train"))
    training, held_out = examples.split(0.9, seed=0)
    torch.manual_seed(args.seed)
    model = make_model()
    trainer = Trainer(training.shuffle(seed=args.seed).repeat().batch(64).map(to_tensors), model)
    manager = ol.CheckpointManager(
        ol.Checkpoint(trainer=trainer),
        args.workdir,
        checkpoint_interval=500,
        best_metric="accuracy",
        higher_is_better=True,
    )
    ol.Controller(
        trainer=trainer,
        evaluator=Evaluator(held_out, model),
        steps_per_loop=100,
        eval_actions=[ol.actions.EarlyStopping("accuracy", higher_is_better=True, patience=3)],
        checkpoint_manager=manager,
        summary_dir=args.workdir,
    ).train_and_evaluate(args.steps, eval_interval=500)

    ol.Checkpoint(trainer={"model": model}).restore(manager.best_checkpoint)
    test = ol.Dataset.from_arrays(fashion_mnist.load(args.data, "t10k"))
    print(json.dumps(Evaluator(test, model).evaluate(-1)))


if __name__ == "__main__":
    main()
