import signal
import threading
import time

import numpy as np
import pytest

import orbit_lite as ol
from tests.es.helpers import closeness, learner_for, pool_of, recorder, scripted
from tests.helpers import controller_for, saved_steps


class Counting:
    def start(self, first, delta):
        self.score, self.delta = first - delta, delta

    def compile(self, weights, task):
        if weights is None:
            return 99.99
        self.score += self.delta
        return self.score


def test_the_names_of_the_saved_policies():
    def names_saved(first, delta):
        saved, saver = recorder()
        evaluator = ol.es.SamplingBlackboxEvaluator(["task"], 1, "compile")
        learner = learner_for(evaluator, saver=saver, num_perturbations=3, save_best_policy=True)
        pool.submit("start", first, delta).result()
        learner.set_baseline(pool)
        learner.run_step(pool)
        learner.run_step(pool)
        learner.flush_models()
        return sorted(saved)

    each = ["iteration0", "iteration1"]
    with pool_of(Counting, 1) as pool:
        assert names_saved(3.99, -1) == [
            "best_policy_1.01_step_0",
            "best_policy_1.07_step_1",
            *each,
        ]
        assert names_saved(5.99, 1) == ["best_policy_0.94_step_0", *each]


def test_each_generation_saves_the_weights_after_it():
    saved, saver = recorder()
    learner = learner_for(scripted(1, 0, None, None, 0, 2), saver=saver, num_perturbations=1)
    for generation in range(3):
        learner.train(1)
        weights = saved.pop(f"iteration{generation}")
        assert np.array_equal(weights, learner.get_model_weights())
        weights[:] = np.nan  # It is the saver's own.
    assert not saved


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_best_policy_is_the_very_candidate_that_earned_it(dtype):
    tried = []

    def reward(weights):
        if len(tried) % 8 == 0:  # A failure must not shift the others.
            tried.append((-np.inf, b""))
            return np.inf
        tried.append((closeness(weights) - 100, weights.tobytes()))
        weights[:] = 0
        return tried[-1][0]

    saved, saver = recorder()
    settings = {"num_perturbations": 4, "learning_rate": 0.05, "save_best_policy": True}
    learner_for(reward, np.zeros(3, dtype), saver, **settings).train(30)
    expected, record = {}, -np.inf
    for generation in range(30):
        earned, candidate = max(tried[8 * generation :][:8])
        if earned > record:
            record, expected[generation] = earned, (pytest.approx(earned, rel=1e-11), candidate)
    best = [(name.split("_"), w.tobytes()) for name, w in saved.items() if name.startswith("best")]
    assert {int(name[4]): (float(name[2]), bits) for name, bits in best} == expected
    assert 3 < len(expected) < 30


def test_a_tie_is_no_new_best():
    saved, saver = recorder()
    learner_for(scripted(-3), saver=saver, save_best_policy=True).train(2)
    assert sorted(saved) == ["best_policy_-3.0_step_0", "iteration0", "iteration1"]


def test_a_save_runs_during_the_next_generation():
    meeting = threading.Barrier(2, timeout=120)

    def reward(weights):
        if learner.generation.value == 1 and not met:
            met.append(meeting.wait())
        return 0

    met = []
    learner = learner_for(reward, saver=lambda _, name: name == "iteration0" and meeting.wait())
    assert learner.train(2)["failures"] == 0
    assert met


@pytest.mark.parametrize("wait", ["flush_models", "train_loop_end", "run_step", "close"])
def test_an_error_of_the_saver_is_raised_once(wait, caplog):
    learner = learner_for(saver=scripted(OSError("disk full")))
    learner.run_step()
    with pytest.raises(OSError, match="disk full") as caught:
        getattr(learner, wait)()
    assert "while it saved iteration0" in caught.value.__notes__[0]
    assert "failed to save iteration0" in caplog.text
    learner.flush_models()


def test_a_saver_that_would_wait_for_itself_is_an_error():
    learner = learner_for(saver=lambda *_: learner.state_dict())
    with pytest.raises(ol.errors.FailedPreconditionError, match="wait for itself"):
        learner.train(1)


def pause_in_first_generation(folder, saver):
    def reward(weights):
        signal.raise_signal(signal.SIGTERM)
        return 0

    controller_for(learner_for(reward, saver=saver), folder).train(5)


def test_a_pause_waits_for_the_saver_before_its_checkpoint(tmp_path):
    def saver(weights, name):
        time.sleep(0.3)  # Only gives a checkpoint that does not wait the time to get ahead.
        seen.append((name, saved_steps(tmp_path)))

    seen = []
    with pytest.raises(SystemExit):
        pause_in_first_generation(tmp_path, saver)
    assert seen == [("iteration0", [])]
    assert saved_steps(tmp_path) == [1]


def test_no_checkpoint_passes_over_a_policy_that_was_not_saved(tmp_path):
    with pytest.raises(OSError, match="disk full"):
        pause_in_first_generation(tmp_path, scripted(OSError("disk full")))
    assert saved_steps(tmp_path) == []
