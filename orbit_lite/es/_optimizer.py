"""From perturbations and their rewards to a gradient, and from that to new weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orbit_lite import _arguments, _arrays, _nest
from orbit_lite._arrays import Array
from orbit_lite._context import logger
from orbit_lite.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    NonFiniteError,
    NoResultsError,
    StateMismatchError,
)
from orbit_lite.es import _rewards
from orbit_lite.es._config import BlackboxLearnerConfig, signs_of

_NORMALIZATIONS = {"z_score": _rewards.z_scores, "centered_ranks": _rewards.centered_ranks}
_ADAM_SECOND_DECAY = 0.999
_ADAM_EPSILON = 1e-8


def as_weights(name: str, value: Any) -> Array:
    try:
        weights = _arrays.to_numpy(value)
    except ValueError:  # Arrays of several shapes.
        weights = np.empty(0, object)
    framework = _arrays.of(value)
    # A bfloat16 tensor has come out as float32.
    dtype = weights.dtype.name if framework is None else framework.dtype_name(value)
    if dtype not in ("float16", "float32", "float64"):
        found = _nest.describe(value) if weights.dtype.hasobject else f"of dtype {dtype}"
        raise InvalidTypeError(
            f"`{name}` must be one array of floats, but is {found}. Pass float16, float32 or "
            "float64, as in np.zeros(3), and let the reward convert them or split them up."
        )
    if not weights.size or not np.isfinite(weights).all():
        found = "has a NaN or an infinity" if weights.size else "is empty"
        raise InvalidArgumentError(f"`{name}` must hold finite numbers, but {found}.")
    return weights


def _check_pair(perturbations: Any, index: int) -> None:
    """One pair is enough to show a list in another order, or without negatives."""
    if not np.allclose(perturbations[index], np.negative(perturbations[index + 1])):
        raise InvalidArgumentError(
            f"In antithetic mode each perturbation is followed by its negative, but number {index} "
            "is not. List them as p0, -p0, p1, -p1, or use `EstimatorType.FORWARD`."
        )


class MonteCarloBlackboxOptimizer:
    """Estimates a reward's gradient from perturbations, and climbs it. Its moments are state.

    Args:
        config: Of its settings, those from `sigma` to `momentum` count here.
    """

    def __init__(self, config: BlackboxLearnerConfig) -> None:
        _arguments.instance("config", config, BlackboxLearnerConfig)
        self._config = config
        self._steps = 0
        self._moments: list[Array] = []
        self._has_lost_a_step = False

    def estimate_gradient(self, perturbations: Any, rewards: Any) -> Array:
        """Returns the estimate in float64, with a perturbation's shape.

        Args:
            perturbations: A sequence of arrays, which are read one at a time. In antithetic mode
                each is followed by its negative.
            rewards: One for each perturbation. None or a non-finite one drops its perturbation,
                or its pair.
        """
        config, width = self._config, len(signs_of(self._config))
        if len(rewards) != len(perturbations) or len(rewards) % width:
            raise InvalidArgumentError(
                f"There are {len(perturbations)} perturbations and {len(rewards)} rewards. Give "
                "one reward for each, and in antithetic mode list each direction with both signs."
            )
        table = np.array(rewards, dtype=np.float64).reshape(-1, width)
        directions = _rewards.usable_directions(table)
        if not directions.size:
            raise NoResultsError("No direction has finite rewards, so there is no gradient.")
        table = table[directions]
        chosen = np.sort(np.argsort(-table.max(axis=1), kind="stable")[: config.top_k])
        first = int(directions[chosen[0]]) * width
        if width == 2:
            _check_pair(perturbations, first)
        gradient = np.zeros(np.shape(perturbations[first]))
        with np.errstate(over="ignore", invalid="ignore"):  # `apply_gradient` explains these.
            factors = self._advantages(table) / (len(chosen) * float(config.sigma) ** 2)
            # A sum in a fixed order: BLAS would round differently with its number of threads.
            for direction, factor in zip(directions[chosen].tolist(), factors[chosen], strict=True):
                gradient += factor * np.asarray(perturbations[direction * width], np.float64)
        return gradient

    def _advantages(self, table: Array) -> Array:
        """For each direction, how much its perturbation adds to the reward."""
        if table.min() == table.max():  # Their mean may round, and their deviation is 0.
            return np.zeros(len(table))
        if self._config.normalization:
            table = _NORMALIZATIONS[self._config.normalization](table)
        is_paired = table.shape[1] == 2
        advantages: Array = (
            (table[:, 0] - table[:, 1]) / 2 if is_paired else table[:, 0] - table.mean()
        )
        return advantages

    def apply_gradient(self, weights: Any, gradient: Any) -> Array:
        """Returns new weights, one step up the gradient, with the same shape and dtype.

        A gradient of all zeros, as equal rewards give, changes neither weights nor moments.
        """
        old = as_weights("weights", weights)
        gradient = np.asarray(gradient, np.float64).reshape(-1)
        for name, array in [("gradient", gradient), *(("moments", m) for m in self._moments)]:
            if array.size != old.size:
                raise InvalidArgumentError(
                    f"There are {old.size} weights, but {array.size} entries in the {name}. "
                    "Use one optimiser for each set of weights."
                )
        if not gradient.any():
            return old.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            direction, moments = self._direction(gradient)
            moved = old.reshape(-1) + float(self._config.learning_rate) * direction
            moved = moved.astype(old.dtype, copy=False).reshape(old.shape)
        if not all(np.isfinite(array).all() for array in (moved, *moments)):
            raise NonFiniteError(
                f"A step would overflow the {old.dtype} weights or their moments, and was not "
                "taken. Set a `normalization`, lower `learning_rate`, or use a wider dtype."
            )
        if old.itemsize < 8 and not self._has_lost_a_step and np.array_equal(moved, old):
            self._has_lost_a_step = True
            logger.warning(
                "A step was too small to change the %s weights. Unless they have converged, raise "
                "`learning_rate` or use a wider dtype.",
                old.dtype,
            )
        self._steps, self._moments = self._steps + 1, moments
        return moved

    def _direction(self, gradient: Array) -> tuple[Array, list[Array]]:
        """Returns the step before the learning rate, and the moments after it."""
        decay, steps = float(self._config.momentum), self._steps + 1
        if self._config.ascent == "plain":
            return gradient, []
        if self._config.ascent == "momentum":
            (velocity,) = self._moments or [np.zeros(1)]
            velocity = decay * velocity + gradient
            return velocity, [velocity]
        first, second = self._moments or [np.zeros(1)] * 2
        first = decay * first + (1 - decay) * gradient
        second = _ADAM_SECOND_DECAY * second + (1 - _ADAM_SECOND_DECAY) * gradient**2
        spread = np.sqrt(second / (1 - _ADAM_SECOND_DECAY**steps)) + _ADAM_EPSILON
        return first / (1 - decay**steps) / spread, [first, second]

    def state_dict(self) -> dict[str, Any]:
        """Returns the moments and the number of steps."""
        return {"ascent": self._config.ascent, "steps": self._steps, "moments": [*self._moments]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the state of an optimiser with the same `ascent`."""
        if state["ascent"] != self._config.ascent:
            raise StateMismatchError(
                f"`ascent` was {state['ascent']!r}, and is now {self._config.ascent!r}"
            )
        self._steps, self._moments = state["steps"], [np.array(m) for m in state["moments"]]
