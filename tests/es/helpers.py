"""Rewards and learners for the tests of evolution strategies."""

import itertools
import time
import tracemalloc

import numpy as np
import pytest

import orbit_lite as ol

Config = ol.es.BlackboxLearnerConfig
FORWARD, ANTITHETIC = ol.es.EstimatorType.FORWARD, ol.es.EstimatorType.ANTITHETIC
TARGET = np.array([1.0, -2.0, 0.5])


def closeness(weights):
    return -((weights - TARGET) ** 2).sum()


def rough(weights, seed):
    """Pure, but noisy, and it fails in every way now and then."""
    draw = np.random.default_rng([seed, int(weights[0] > 0)]).random()
    if draw < 0.1:
        raise ValueError("unlucky")
    return None if draw < 0.15 else np.nan if draw < 0.2 else closeness(weights) + draw


def cost(weights, task, seed=0):
    if task == 3:
        raise ValueError("a task that never works")
    return 10.0 + task if weights is None else task - closeness(weights) + seed / 2**31


def scripted(*values):
    """Returns or raises the values in turn, round and round."""
    remaining = itertools.cycle(values)

    def reward(*arguments):
        value = next(remaining)
        if isinstance(value, BaseException):
            raise value
        return value

    return reward


def learner_for(reward=closeness, weights=None, saver=None, num_workers=0, **config):
    if num_workers:
        pytest.importorskip("cloudpickle")
    weights = np.zeros(3) if weights is None else weights
    return ol.es.BlackboxLearner(
        reward, weights, Config(**config), num_workers=num_workers, policy_saver_fn=saver
    )


def pool_of(worker_class, count, *arguments, **options):
    pytest.importorskip("cloudpickle")
    return ol.workers.LocalWorkerPool(worker_class, count, arguments, **options)


def recorder():
    """Returns a dict, and a policy saver that fills it."""
    saved = {}
    return saved, lambda weights, name: saved.update({name: weights})


def peak_copies_of_the_weights(size, pool=None, seconds=0, num_workers=0):
    """Runs a generation of 100 directions, many of which fail."""

    def reward(weights):
        time.sleep(seconds)  # Slow workers would let candidates pile up.
        if weights[1] > 0.05:  # Tracebacks must not keep their candidates either.
            raise ValueError("out of bounds")
        return weights[0]

    settings = {"num_perturbations": 100, "estimator_type": FORWARD, "top_k": 10}
    with learner_for(reward, np.zeros(size), num_workers=num_workers, **settings) as learner:
        tracemalloc.start()
        try:
            report = learner.run_step(pool)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert report["failures"] > 20
    assert learner.get_model_weights()[0] > 0
    return peak / (8 * size)


def stateful_learner(is_sampled=False, **more):
    """Has every kind of state."""
    reward = ol.es.SamplingBlackboxEvaluator(range(6), 2, cost) if is_sampled else rough
    settings = {"num_perturbations": 4, "ascent": "adam", "learning_rate": 0.1, "pass_seed": True}
    return learner_for(reward, np.zeros(3, np.float32), **settings, **more)
