import json
import shutil
import signal

import pytest

import orbit_lite as ol
from tests.helpers import Counter, Scripted, controller_for, files_in


@pytest.fixture
def train(tmp_path):
    def train_to(step, **arguments):
        manager = {"checkpoint_interval": 5, "max_to_keep": 2}
        controller_for(Counter(**arguments), tmp_path / "run", manager=manager).train(step)

    return train_to


@pytest.fixture
def follower(tmp_path):
    def build(loss=float, eval_actions=(), **options):
        total = ol.Variable(0)
        evaluator = Scripted(lambda step: loss(total.value))
        evaluator.total = total
        checkpoint = ol.Checkpoint(trainer={"total": total})
        controller = ol.Controller(
            evaluator=evaluator,
            checkpoint_manager=ol.CheckpointManager(checkpoint, tmp_path / "run", **options),
            eval_summary_dir=tmp_path / "eval",
            eval_actions=eval_actions,
            progress=False,
        )
        return controller, evaluator.steps

    return build


def test_the_newest_is_evaluated_each_time_and_never_twice(tmp_path, train, follower):
    controller, steps = follower()
    targets = [10, 30]
    output = controller.evaluate_continuously(
        timeout=0, timeout_fn=lambda: not targets or train(targets.pop(0))
    )
    assert (steps, output["loss"]) == ([10, 30], 435)
    before = files_in(tmp_path / "run")
    controller, steps = follower()
    assert controller.evaluate_continuously(timeout=0) == output
    assert (steps, files_in(tmp_path / "run")) == ([], before)
    train(35)
    controller.evaluate_continuously(timeout=0)
    assert ol.summary.read(tmp_path / "eval")["eval/loss"] == [(10, 45), (30, 435), (35, 595)]


def test_paused_and_damaged_checkpoints_are_passed_over(tmp_path, train, follower, caplog):
    with pytest.raises(SystemExit):
        train(20, on_step=lambda step: step == 7 and signal.raise_signal(signal.SIGTERM))
    controller, steps = follower()
    controller.evaluate_continuously(timeout=0)
    train(15)
    (tmp_path / "run" / "ckpt-15" / "state.npz").write_bytes(b"PK")
    controller.evaluate_continuously(timeout=0)
    assert steps == [5, 10]
    assert caplog.text.count("ckpt-15 is damaged") == 1


def test_the_best_is_copied_even_if_it_is_pruned_meanwhile(tmp_path, train, follower):
    def loss(total):
        if total == 45:
            train(30)
        return abs(total - 50)

    best = {"best_metric": "loss", "higher_is_better": False}
    train(10)
    follower(loss, **best)[0].evaluate_continuously(timeout=0)
    train(35)
    follower(loss, **best)[0].evaluate_continuously(timeout=0)
    assert not (tmp_path / "run" / "ckpt-10").exists()
    assert ol.checkpoint.load(tmp_path / "eval" / "best")["trainer/total"] == 45
    score = json.loads((tmp_path / "eval" / "best" / "score.json").read_text())
    assert score == {"step": 10, "metric": "loss", "higher_is_better": False, "value": 5}


def test_a_checkpoint_that_goes_between_listing_and_opening(tmp_path, train, follower, monkeypatch):
    def signature(self, step, signature=ol.checkpoint._folder.Folder.signature):
        shutil.rmtree(tmp_path / "run" / "ckpt-10", ignore_errors=True)
        return signature(self, step)

    controller, steps = follower()
    train(10)
    monkeypatch.setattr(ol.checkpoint._folder.Folder, "signature", signature)
    controller.evaluate_continuously(timeout=0)
    assert steps == [5]


def test_the_actions_state_and_stop_survive_a_restart(train, follower):
    for step, status, expected in [
        (5, "finished", [5]),
        (10, "stopped", [10]),
        (15, "stopped", []),
    ]:
        train(step)
        stopping = ol.actions.EarlyStopping("loss", higher_is_better=False, patience=1)
        controller, steps = follower(eval_actions=[stopping])
        controller.evaluate_continuously(timeout=0)
        assert (controller.status, steps) == (status, expected)
    controller.clear_stop()
    controller.evaluate_continuously(timeout=0)
    assert steps == [15]


def test_a_run_that_went_back_is_followed(tmp_path, train, follower):
    train(20)
    controller, steps = follower()
    controller.evaluate_continuously(timeout=0)
    training = controller_for(Counter(), tmp_path / "run")
    training.restore_checkpoint(tmp_path / "run" / "ckpt-15")
    training.train(17)
    controller.evaluate_continuously(timeout=0)
    assert steps == [20, 17]
    assert ol.summary.read(tmp_path / "eval")["eval/loss"] == [(17, 136)]


def test_it_needs_a_folder_of_its_own(tmp_path):
    manager = ol.CheckpointManager(ol.Checkpoint(), tmp_path)
    for folder in None, tmp_path:
        controller = ol.Controller(
            evaluator=Scripted(), checkpoint_manager=manager, eval_summary_dir=folder
        )
        with pytest.raises(ValueError, match="eval_summary_dir"):
            controller.evaluate_continuously(timeout=0)


def test_evaluating_with_nothing_restored_is_not_silent(train, follower, caplog):
    follower()[0].evaluate()
    assert "No checkpoint has been restored from" in caplog.text
    train(5)
    caplog.clear()
    assert follower()[0].evaluate()["loss"] == 10
    assert not caplog.text
