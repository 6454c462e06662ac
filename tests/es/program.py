"""A search that is killed, while the next generation runs, as it is about to save a policy."""

import os
import signal
import sys
from pathlib import Path

from tests.es.helpers import stateful_learner
from tests.helpers import controller_for


def run(folder, num_workers=0, fatal_name=None):
    def save(weights, name):
        if name == fatal_name:
            os.killpg(0, signal.SIGKILL)
        Path(folder, f"{name}.policy").write_bytes(weights.tobytes())

    with stateful_learner(saver=save, num_workers=num_workers, save_best_policy=True) as learner:
        controller_for(learner, folder, manager={"checkpoint_interval": 3}).train(12)


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]), sys.argv[3])
