"""Programs that use a pool: `pooled.py POOL_CLASS PROGRAM FOLDER [ARGUMENT]`."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import orbit_lite as ol
from tests.programs.pool_tasks import Worker, hang_with_family, meet, note, noted, until


def abandon(pool_class, folder):
    """Leaves a stuck pool open, made by a thread that has ended. Exits on a line of input."""
    pools = []
    thread = threading.Thread(target=lambda: pools.append(pool_class(Worker, 1)))
    thread.start()
    thread.join()
    pools[0].submit("run", hang_with_family, folder / "family")
    until(lambda: noted(folder / "family"))
    if pool_class is ol.workers.LocalWorkerPool and not os.fork():
        # It holds the pool's ends of all sockets open.
        os.closerange(1, 3)
        until((folder / "checked").exists)
        os._exit(0)
    note(folder / "forked")
    sys.stdin.readline()


def square(number, folder, how):
    """The third task waits for the file `gate`, in the worker or in a child."""
    if number == 2 and how == "child":
        script = 'echo $PPID $$ >> "$0/busy"; until [ -e "$0/gate" ]; do sleep 0.05; done; echo 4'
        child = subprocess.run(["sh", "-c", script, folder], stdout=subprocess.PIPE)
        return int(child.stdout or -1)  # A killed child makes a wrong result, and no error.
    if number == 2 and how == "worker":
        note(folder / "busy")
        until((folder / "gate").exists)
    return number**2


class Trainer(ol.StandardTrainer):
    def __init__(self, make_pool, *arguments):
        super().__init__(ol.Dataset.range(100))
        self.total = ol.Variable(0)
        self.make_pool, self.arguments = make_pool, arguments
        self.pool = None

    def train_step(self, iterator):
        self.pool = self.pool or self.make_pool()
        future = self.pool.submit("run", square, int(next(iterator)), *self.arguments)
        self.total.assign_add(future.result())


def train(pool_class, folder, how):
    """Sums the first five squares, on a pool that starts in the first step."""

    def make_pool():
        if how == "starting":
            return pool_class(Worker, 1, (meet, folder / "busy", 2), max_retries=0)
        return pool_class(Worker, 1, max_retries=int(pool_class is ol.workers.RayWorkerPool))

    trainer = Trainer(make_pool, folder, how)
    manager = ol.CheckpointManager(ol.Checkpoint(trainer=trainer), folder / "run")
    controller = ol.Controller(
        trainer=trainer, checkpoint_manager=manager, steps_per_loop=5, progress=False
    )
    try:
        controller.train(5)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    pool_name, program, folder, *rest = sys.argv[1:]
    globals()[program](getattr(ol.workers, pool_name), Path(folder), *rest)
