"""Arithmetic on a generation's rewards."""

import math

import numpy as np

from orbit_lite._arrays import Array


def usable_directions(rewards: Array) -> Array:
    """The indices of the rows, one a direction, in which every reward is finite."""
    return np.flatnonzero(np.isfinite(rewards).all(axis=1))


def scale_of(rewards: Array) -> float:
    """A power of two near the largest reward.

    Dividing by it is exact, and keeps the sums and squares of a penalty like -1e308 finite.
    """
    return math.ldexp(0.5, math.frexp(np.abs(rewards).max())[1])


def z_scores(rewards: Array) -> Array:
    scaled = rewards / scale_of(rewards)
    scores: Array = (scaled - scaled.mean()) / scaled.std()
    return scores


def centered_ranks(rewards: Array) -> Array:
    """From -0.5 to 0.5. Equal rewards share the mean of their ranks."""
    ordered = np.sort(rewards, axis=None)
    lowest = np.searchsorted(ordered, rewards, side="left")
    highest = np.searchsorted(ordered, rewards, side="right") - 1
    return (lowest + highest) / (2 * (rewards.size - 1)) - 0.5
