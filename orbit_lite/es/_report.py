"""What a loop, or one generation, reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orbit_lite._arrays import Array
from orbit_lite.es._rewards import scale_of

_COUNTS = ("failures", "dropped_perturbations", "skipped_updates")


class Tally:
    """The rewards and counts so far. They are state, since a loop may be paused halfway."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._rewards = [np.empty(0)]
        self._counts = dict.fromkeys(_COUNTS, 0)

    def add(self, rewards: Array, **counts: int) -> None:
        self._rewards.append(rewards[np.isfinite(rewards)])
        for name, count in counts.items():
            self._counts[name] += count

    def report(self, baseline_reward: float) -> dict[str, float]:
        """Without a reward there are only the counts: a NaN would pass for a diverged run."""
        rewards = np.concatenate(self._rewards)
        if not rewards.size:
            return dict(self._counts)
        scale = scale_of(rewards)
        lower, median, upper = (np.quantile(rewards / scale, [0.25, 0.5, 0.75]) * scale).tolist()
        return {
            "reward_mean": float((rewards / scale).mean()) * scale,
            "reward_max": float(rewards.max()),
            "reward_p25": lower,
            "reward_p50": median,
            "reward_p75": upper,
            "baseline_reward": baseline_reward,
            "win_fraction": float((rewards > baseline_reward).mean()),
            "regression_fraction": float((rewards < baseline_reward).mean()),
            **self._counts,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"rewards": np.concatenate(self._rewards), **self._counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rewards = [np.array(state["rewards"])]
        self._counts = {name: state[name] for name in _COUNTS}
