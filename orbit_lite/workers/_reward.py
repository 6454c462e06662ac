"""The reward of a score against a baseline, where a lower score is better."""

import math

# Keeps the ratio defined for a baseline of 0.
_OFFSET = 0.01


def relative_reward(score: float, baseline: float) -> float:
    """The share of the baseline that the score saves. NaN for a baseline of -0.01."""
    scale = baseline + _OFFSET
    return 1 - (score + _OFFSET) / scale if scale else math.nan
