"""The reward of a score against a baseline, where a lower score is better."""

# Keeps the ratio defined for a baseline of 0.
_OFFSET = 0.01


def relative_reward(score: float, baseline: float) -> float:
    """The share of the baseline that the score saves."""
    return 1 - (score + _OFFSET) / (baseline + _OFFSET)
