"""`reduce` against each engine's own all-reduce, and two processes against one."""

import importlib.util
import subprocess
import sys

import numpy as np

import orbit_lite as ol
from benchmarks._compare import medians, report


def engine_reduce(engine):
    """Like `reduce`, it leaves its argument as it is and returns a new array."""
    if engine == "mpi":
        from mpi4py import MPI

        return lambda array: MPI.COMM_WORLD.Allreduce(array, np.empty_like(array))
    import torch

    return lambda array: torch.distributed.all_reduce(torch.from_numpy(array).clone())


class Trainer(ol.StandardTrainer):
    def __init__(self, strategy):
        rows = np.random.default_rng(0).normal(size=(8192, 512)).astype(np.float32)
        super().__init__(
            strategy.distribute_dataset(ol.Dataset.from_arrays(rows).repeat().batch(4096))
        )
        self.strategy = strategy
        self.weights = ol.Variable(np.eye(512, dtype=np.float32))

    def train_step(self, iterator):
        gradient = self.strategy.run(
            lambda x: x.T @ np.tanh(x @ self.weights.value), (next(iterator),)
        )
        self.weights.assign_sub(1e-6 * self.strategy.reduce("sum", gradient))


def steps_under(strategy):
    controller = ol.Controller(
        trainer=Trainer(strategy), strategy=strategy, steps_per_loop=10, progress=False
    )
    return lambda: controller.train(controller.global_step.value + 10)


def measure(engine):
    strategy = ol.distribute.MpiStrategy() if engine == "mpi" else ol.distribute.TorchStrategy()
    array, raw = np.ones(4 * 2**20, np.float32), engine_reduce(engine)
    reducing = medians(
        {"the engine": lambda: raw(array), "reduce": lambda: strategy.reduce("sum", array)}, 101
    )
    alone = steps_under(ol.get_strategy())

    def one_process():
        strategy.broadcast(alone() if strategy.is_chief else None)

    training = medians({"two processes": steps_under(strategy), "one process": one_process})
    if strategy.is_chief:
        report(
            f"Summing 16 MiB over two {engine} processes", reducing, "the engine", {"reduce": 1.25}
        )
        report(f"Ten steps of matrix products, {engine}", training, "two processes")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        from tests.programs.launching import launch

        for name, module in [("mpi", "mpi4py"), ("torch", "torch")]:
            if importlib.util.find_spec(module):
                process = launch(name, 2, __file__, name, stdout=None, stderr=None)
                if process.wait():
                    raise subprocess.CalledProcessError(process.returncode, name)
