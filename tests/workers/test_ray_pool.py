"""Ray runs only in other processes, which have no network but loopback."""

import importlib.util
import os
import signal
import sys
import tempfile

import pytest

import orbit_lite as ol
from tests.helpers import saved_steps
from tests.programs.launching import launch_offline
from tests.programs.pool_tasks import alive, note, noted, send, until, with_descendants

if not importlib.util.find_spec("ray"):
    pytest.skip("needs ray", allow_module_level=True)


def outputs(program):
    try:
        return program.communicate(timeout=600)
    finally:
        program.kill()


@pytest.mark.timeout(660)
def test_the_ray_pool_keeps_the_contract():
    suite = launch_offline(sys.executable, "tests/programs/ray_suite.py", "-q", "--no-skips")
    out, err = outputs(suite)
    assert suite.returncode == 0, out + err


def test_a_cluster_that_the_pool_starts_outlasts_a_stop_signal_and_ends_with_it(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        arguments = ["tests/programs/pooled.py", "RayWorkerPool", "train", tmp_path, "worker"]
        program = launch_offline(sys.executable, *arguments)
        try:
            [worker] = until(lambda: noted(tmp_path / "busy"))
            everyone = with_descendants(program.pid)
            assert worker in everyone
            os.killpg(program.pid, signal.SIGTERM)
            send(everyone, signal.SIGTERM)
            note(tmp_path / "gate")
            _, err = outputs(program)
        finally:
            program.kill()
        assert program.returncode == 128 + signal.SIGTERM, err
        assert not alive(everyone)
    assert saved_steps(tmp_path / "run") == [3]
    assert ol.checkpoint.load(tmp_path / "run" / "ckpt-3")["trainer/total"] == 0 + 1 + 4
