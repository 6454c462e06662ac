"""What the loop itself costs: for each step, on import, and as a run grows long."""

import contextlib
import importlib.util
import itertools
import logging
import os
import pty
import resource
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import orbit_lite as ol
from benchmarks._compare import medians, report

STEPS = 2_000_000  # Enough for the bar to be drawn during a run.


class Empty(ol.StandardTrainer):
    def train_step(self, iterator):
        next(iterator)


def bare():
    step, iterator = Empty([]).train_step, itertools.repeat(0)
    for _ in range(STEPS):
        step(iterator)


def ours(stderr, data, use_while_loop=False):
    trainer = Empty(data, ol.StandardTrainerOptions(use_while_loop=use_while_loop))
    with contextlib.redirect_stderr(stderr):
        ol.Controller(trainer=trainer, steps_per_loop=10_000).train(STEPS)


@contextlib.contextmanager
def terminal():
    """A pseudo-terminal that another process reads, as a real one's window would."""
    reading, writing = pty.openpty()
    with tempfile.TemporaryFile() as shown:
        reader = subprocess.Popen(["cat"], stdin=reading, stdout=shown, stderr=subprocess.DEVNULL)
        os.close(reading)
        with reader, open(writing, "w", buffering=1) as stream:
            yield stream
        shown.seek(0)
        assert b"%|" in shown.read(), "The bar was not on. Install tqdm."


def ignite(steps):
    from ignite.engine import Engine

    Engine(lambda engine, batch: None).run(itertools.repeat(0), epoch_length=steps)


def lightning(steps):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            pass

        def configure_optimizers(self):
            pass

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_steps=steps, barebones=True, accelerator="cpu")
        trainer.fit(Module(), itertools.repeat(0))


def step_cost(log, tty):
    dataset = ol.Dataset.range(1).repeat()
    contestants = {
        "bare for loop": (bare, STEPS),
        "plain": (lambda: ours(log, itertools.repeat(0)), STEPS),
        "while loop": (lambda: ours(log, itertools.repeat(0), True), STEPS),
        "plain, with the bar": (lambda: ours(tty, itertools.repeat(0)), STEPS),
        "while loop, with the bar": (lambda: ours(tty, itertools.repeat(0), True), STEPS),
        "plain, from a Dataset": (lambda: ours(log, dataset), STEPS),
        "while loop, from a Dataset": (lambda: ours(log, dataset, True), STEPS),
    }
    for name, run, steps in [("ignite", ignite, 20_000), ("lightning", lightning, 3000)]:
        if importlib.util.find_spec(name):
            contestants[name] = (lambda run=run, steps=steps: run(steps), steps)
    seconds = medians({name: run for name, (run, _) in contestants.items()}, rounds=11)
    per_step = {name: seconds[name] / steps for name, (_, steps) in contestants.items()}
    targets = {"plain": 7, "while loop": 3}
    targets |= {f"{name}, with the bar": target for name, target in targets.items()}
    report("An empty step", per_step, "bare for loop", targets)


def import_time():
    statements = {
        "numpy and attrs": "import numpy, attrs",
        "orbit_lite": "import numpy, attrs, orbit_lite",
        "with all that training needs": "from orbit_lite import Controller, Dataset, metrics",
    }
    times = {name: [] for name in statements}
    with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for _, (name, statement) in itertools.product(range(32), statements.items()):
            program = f"from time import perf_counter as t; a = t(); {statement}; print(t() - a)"
            out = subprocess.check_output([sys.executable, "-c", program], env=environment)
            times[name].append(float(out))
    seconds = {name: statistics.median(each[1:]) for name, each in times.items()}
    report("Import", seconds, "numpy and attrs", dict.fromkeys(list(statements)[1:], 1.5))


def checkpointed(folder, steps_per_loop, **arguments):
    trainer = Empty(itertools.repeat(0))
    return ol.Controller(
        trainer=trainer,
        steps_per_loop=steps_per_loop,
        checkpoint_manager=ol.CheckpointManager(ol.Checkpoint(trainer=trainer), folder),
        summary_dir=folder,
        progress=False,
        **arguments,
    )


def memory():
    peaks = []

    def note_peak(output):
        if ol.current_step() in (10**6, 10**7):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    with tempfile.TemporaryDirectory() as folder:
        checkpointed(folder, 1000, train_actions=[note_peak]).train(10**7)
    print(f"\nPeak memory after ten million steps, against one million: {peaks[1] / peaks[0]:.3f}x")


def seconds_per_loop(controllers):
    def loops(controller):
        return lambda: controller.train(controller.global_step.value + 500)

    seconds = medians({name: loops(each) for name, each in controllers.items()})
    return {name: value / 500 for name, value in seconds.items()}


def growth():
    with tempfile.TemporaryDirectory() as new, tempfile.TemporaryDirectory() as old:
        controllers = {
            "a new run": checkpointed(new, 1),
            "after 100,000 loops": checkpointed(old, 1),
        }
        controllers["after 100,000 loops"].train(100_000)
        per_loop = seconds_per_loop(controllers)
        size = (Path(old) / "train.jsonl").stat().st_size / 2**20
    report(f"A loop's end in a checkpointed run ({size:.0f} MiB of rows)", per_loop, "a new run")


def event_files():
    with tempfile.TemporaryDirectory() as off, tempfile.TemporaryDirectory() as on:
        controllers = {
            "the record alone": checkpointed(off, 1, tensorboard=False),
            "with event files": checkpointed(on, 1, tensorboard=True),
        }
        per_loop = seconds_per_loop(controllers)
    report("A loop's end", per_loop, "the record alone")


if __name__ == "__main__":
    memory()  # First, before a peer's import raises the peak.
    growth()
    event_files()
    import_time()
    with open(os.devnull, "w") as log, terminal() as tty:
        step_cost(log, tty)
