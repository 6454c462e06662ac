import functools
import os
import threading
import time
import traceback

import numpy as np
import pytest

import orbit_lite as ol
from tests.es.helpers import (
    Config,
    closeness,
    learner_for,
    peak_copies_of_the_weights,
    pool_of,
    stateful_learner,
)


class Worker:
    def reward(self, weights):
        return closeness(weights)


@pytest.fixture(scope="module")
def pool():
    with pool_of(Worker, 2) as pool:
        yield pool


def test_a_users_pool_runs_a_method_or_a_function_and_stays_open(pool):
    here = learner_for()
    here.train(2)
    for reward in "reward", closeness:
        with ol.es.BlackboxLearner(reward, np.zeros(3), pool=pool) as learner:
            learner.train(1)
            learner.run_step()
        assert learner.get_model_weights().tobytes() == here.get_model_weights().tobytes()
    assert learner_for(lambda _: os.getpid()).run_step(pool)["reward_max"] != os.getpid()


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_pool_gives_the_bits_of_this_process(is_sampled, pool):
    here, there = stateful_learner(is_sampled), stateful_learner(is_sampled)
    for _ in range(3):
        assert there.run_step(pool) == here.run_step()
    assert there.get_model_weights().tobytes() == here.get_model_weights().tobytes()


def test_few_candidates_wait_for_a_pool(pool):
    assert peak_copies_of_the_weights(10**5, pool, seconds=0.01) < 20


def test_a_slow_call_holds_up_no_other(pool, tmp_path):
    def reward(weights):
        try:
            (tmp_path / "slow").touch(exist_ok=False)
        except FileExistsError:
            (tmp_path / repr(weights[0])).touch()
            return 0
        deadline = time.monotonic() + 120
        while len(os.listdir(tmp_path)) < 32 and time.monotonic() < deadline:
            time.sleep(0.01)
        return len(os.listdir(tmp_path))

    assert learner_for(reward).run_step(pool)["reward_max"] == 32


def test_a_bug_in_a_worker_surfaces_with_its_traceback(pool):
    def buggy_reward(weights):
        return weights[7]

    with pytest.raises(ol.errors.NoResultsError, match="IndexError") as caught:
        learner_for(buggy_reward, max_failed_generations=1).run_step(pool)
    assert isinstance(caught.value.__cause__, IndexError)
    assert "in buggy_reward" in "".join(traceback.format_exception(caught.value))


def test_a_method_that_cannot_be_found_is_explained(pool):
    with pytest.raises(ol.errors.InvalidArgumentError, match="there is no pool"):
        learner_for("reward").run_step()
    with pytest.raises(ol.errors.NoResultsError, match="rewrad"):
        learner_for("rewrad", max_failed_generations=1).run_step(pool)


def test_a_reward_that_cannot_be_sent_is_named():
    pytest.importorskip("cloudpickle")
    lock = threading.Lock()
    learner = ol.es.BlackboxLearner(lambda _: lock.locked(), [0.0], num_workers=1)
    with pytest.raises(ol.errors.InvalidTypeError, match="`reward` cannot be sent"):
        learner.run_step()


def test_a_class_with_bound_arguments_is_no_reward(pool):
    with pytest.raises(ol.errors.InvalidTypeError, match="`reward` must be a function"):
        learner_for(functools.partial(Worker)).run_step(pool)


def test_a_call_past_the_timeout_is_a_failure_and_closing_ends_the_workers(caplog):
    pytest.importorskip("cloudpickle")
    rng = np.random.default_rng([0, 0])
    hanging = 0.1 * rng.normal()

    def reward(weights):
        return threading.Event().wait() if weights[0] == hanging else os.getpid()

    config = Config(num_perturbations=3)
    with ol.es.BlackboxLearner(reward, [0.0], config, num_workers=1, task_timeout=2) as learner:
        report = learner.run_step()
    assert (report["failures"], report["skipped_updates"]) == (1, 0)
    assert "`reward` ran for more than task_timeout=2 seconds" in caplog.text
    with pytest.raises(ProcessLookupError):
        os.kill(int(report["reward_max"]), 0)


def test_a_pool_that_fails_in_the_last_call_makes_no_update(tmp_path):
    class Mortal:
        def __init__(self):
            (tmp_path / "licence").touch(exist_ok=False)
            self.calls = 0

        def reward(self, weights):
            self.calls += 1
            return os._exit(1) if self.calls == 32 else closeness(weights)

    learner = learner_for("reward")
    with pool_of(Mortal, 1) as pool, pytest.raises(ol.errors.WorkerError, match="pool has failed"):
        learner.run_step(pool)
    assert learner.generation.value == 0
    assert not learner.get_model_weights().any()
    with pytest.raises(ol.errors.WorkerError, match="licence"):
        learner.run_step(pool)
