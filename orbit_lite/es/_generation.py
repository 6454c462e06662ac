"""A generation's perturbations, which are drawn again when needed and never all held."""

from typing import Any

import numpy as np

from orbit_lite._arrays import Array
from orbit_lite.es._config import BlackboxLearnerConfig, signs_of

# Sets the rewards' seeds apart from the perturbations. Not 0: [seed, t, 0] seeds as [seed, t] does.
_SEED_STREAM = 1


class Generation:
    """A sequence of perturbations. In antithetic mode each is followed by its negative."""

    def __init__(self, config: BlackboxLearnerConfig, number: int, weights: Array) -> None:
        self.signs = signs_of(config)
        self._weights = weights
        self._sigma = float(config.sigma)
        self._rng = np.random.default_rng([config.seed, number])
        # The generator's state before each direction, as far as they have been drawn.
        self._starts: list[Any] = [self._rng.bit_generator.state]
        self._latest: tuple[int, Array] | None = None
        seeds = np.random.default_rng([config.seed, number, _SEED_STREAM]).integers(
            2**31, size=config.num_perturbations
        )
        if config.same_seed_for == "generation":
            seeds[:] = seeds[0]
        #: One for each direction.
        self.seeds: list[int] = seeds.tolist()

    def __len__(self) -> int:
        return len(self.seeds) * len(self.signs)

    def __getitem__(self, index: int) -> Array:
        direction, side = divmod(index, len(self.signs))
        if self._latest is None or self._latest[0] != direction:
            self._latest = direction, self._draw(direction)
        return -self._latest[1] if side else self._latest[1]

    def candidate(self, index: int) -> Array:
        """The perturbed weights, as a new array with the weights' shape and dtype."""
        weights = self._weights
        flat = weights.reshape(-1) + self[index]
        return flat.astype(weights.dtype, copy=False).reshape(weights.shape)

    def _draw(self, direction: int) -> Array:
        first = min(direction, len(self._starts) - 1)
        self._rng.bit_generator.state = self._starts[first]
        for drawn in range(first + 1, direction + 2):
            noise = self._rng.normal(size=self._weights.size)
            if drawn == len(self._starts):
                self._starts.append(self._rng.bit_generator.state)
        noise *= self._sigma
        return noise
