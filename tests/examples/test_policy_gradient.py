import json
import os
import signal
import time

import pytest

from tests.helpers import finish, outcome, run_python, saved_steps, start_python

pytest.importorskip("cloudpickle")
pytest.importorskip("gymnasium")

PROGRAM = "examples/policy_gradient.py", "--steps", 15


def result_in(folder):
    """Without the global generators, which the example neither seeds nor uses."""
    values, summaries = outcome(folder)
    return {path: value for path, value in values.items() if "/generators/" not in path}, summaries


def test_it_learns_cartpole_and_a_killed_run_ends_with_the_same_bits(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    out, _ = run_python(*PROGRAM, "--workdir", whole, "--workers", 2)
    assert json.loads(out.splitlines()[-1])["reward"] >= 475

    process = start_python(*PROGRAM, "--workdir", broken, "--workers", 3)
    while not saved_steps(broken) and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert saved_steps(broken)[-1] < 15
    run_python(*PROGRAM, "--workdir", broken, "--workers", 1)
    assert result_in(broken) == result_in(whole)
