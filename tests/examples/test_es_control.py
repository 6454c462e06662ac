import shutil

import pytest

from tests.test_examples import run

pytest.importorskip("gymnasium")


def test_cartpole_is_solved_and_resumes(tmp_path):
    whole, _ = run("es_control", tmp_path, "--steps", 6)
    assert whole["reward"] >= 475
    assert whole["eval_env_steps"] == pytest.approx(20 * whole["reward"])
    shutil.rmtree(tmp_path / "ckpt-6")
    again, log = run("es_control", tmp_path, "--steps", 6)
    assert "step 5/6" not in log
    assert "step 6/6" in log
    assert again == whole


def test_swimmer_counts_its_steps(tmp_path):
    pytest.importorskip("mujoco")
    result, _ = run("es_control", tmp_path, "--env", "Swimmer-v5", "--steps", 1)
    assert (result["env_steps"], result["eval_env_steps"]) == (16_000, 20_000)
