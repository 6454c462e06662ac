"""Real processes, signals and files."""

import contextlib
import os
import random
import shutil
import signal
import subprocess

import pytest

import orbit_lite as ol
from tests.helpers import (
    Counter,
    Scripted,
    controller_for,
    finish,
    outcome,
    run_python,
    saved_steps,
    start_python,
)
from tests.programs import killing


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return killing.unbroken(tmp_path_factory.mktemp("whole"))


@contextlib.contextmanager
def waiting_at(step, folder):
    process = start_python(killing.PROGRAM, folder, "--wait-at", step, stdin=subprocess.PIPE)
    try:
        assert f"{step}\n" in process.stdout
        yield process
    finally:
        process.kill()


@pytest.mark.parametrize("flags", [[], ["--background"]], ids=["foreground", "background"])
def test_kills_at_random_moments_change_no_bit(tmp_path, unbroken, flags):
    left, kills = killing.with_kills(tmp_path, flags, random.Random(0), most=12)
    assert kills >= 4
    assert left == unbroken
    assert left[0][1]["train/rollbacks"] == [(24, 1)]
    assert not list(tmp_path.rglob(".orbit-tmp-*"))


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)]
)
def test_a_signal_saves_the_step_and_sets_the_exit_code(tmp_path, unbroken, number, code):
    with waiting_at(13, tmp_path) as process:
        process.send_signal(number)
        finish(process, code)
    assert saved_steps(tmp_path)[-1] == 13
    run_python(killing.PROGRAM, tmp_path)
    assert outcome(tmp_path) == unbroken[0]


def test_a_second_run_is_refused_and_a_kill_leaves_no_lock(tmp_path, unbroken):
    with waiting_at(13, tmp_path) as process:
        _, errors = run_python(killing.PROGRAM, tmp_path, code=1)
        assert "Another run is using" in errors
        process.kill()
        finish(process, -signal.SIGKILL)
    run_python(killing.PROGRAM, tmp_path)
    assert outcome(tmp_path) == unbroken[0]


def test_an_evaluator_follows_a_live_run(tmp_path):
    def has_ended():
        if evaluator.steps and not process.stdin.closed:
            process.stdin.close()
        return process.poll() is not None

    evaluator = Scripted()
    with waiting_at(13, tmp_path) as process, process:
        manager = ol.CheckpointManager(ol.Checkpoint(trainer={"rate": ol.Variable(0.0)}), tmp_path)
        ol.Controller(
            evaluator=evaluator, checkpoint_manager=manager, eval_summary_dir=tmp_path / "eval"
        ).evaluate_continuously(timeout=0, timeout_fn=has_ended)
    assert (process.returncode, evaluator.steps[0], evaluator.steps[-1]) == (0, 12, 60)


def test_signals_to_a_process_group_with_loader_workers(tmp_path):
    pytest.importorskip("torch")
    program, folder = "tests/programs/loader.py", tmp_path / "broken"
    for step, number, code, start in [
        (7, signal.SIGTERM, 143, "spawn"),
        (12, signal.SIGTERM, 143, "fork"),
        (17, signal.SIGINT, -signal.SIGINT, "fork"),
    ]:
        process = start_python(program, folder, step, start, stdin=subprocess.PIPE)
        assert process.stdout.readline() == "2\n"
        os.killpg(process.pid, number)
        # This returns only once the workers, which share the pipes, have gone too.
        assert "DataLoader worker" not in finish(process, code)[1]
        assert saved_steps(folder)[-1] == step
    run_python(program, folder)
    run_python(program, tmp_path / "whole")
    assert outcome(folder) == outcome(tmp_path / "whole")


def test_copying_a_live_runs_folder_does_not_drop_its_lock(tmp_path):
    def copy_and_intrude(step):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        errors.append(run_python(killing.PROGRAM, tmp_path / "run", code=1)[1])

    errors = []
    controller_for(Counter(on_step=copy_and_intrude), tmp_path / "run").train(1)
    assert "Another run is using" in errors[0]


def test_a_worker_that_outlives_a_killed_run_holds_no_lock(tmp_path):
    program = """
import os, sys
from tests.helpers import Counter, controller_for
def on_step(step):
    if os.fork():
        os._exit(0)
    sys.stdin.read()
    os._exit(0)
controller_for(Counter(on_step=on_step if sys.argv[2:] else None), sys.argv[1]).train(1)
"""
    process = start_python("-Wignore", "-c", program, tmp_path, "fork", stdin=subprocess.PIPE)
    assert process.wait() == 0
    run_python("-c", program, tmp_path)
    finish(process)
    assert saved_steps(tmp_path) == [1]
