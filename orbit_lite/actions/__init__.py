"""Actions: callables that a controller gives each loop's or evaluation's output."""

from orbit_lite.actions._conditions import (
    ConditionalAction,
    EarlyStopping,
    NewBestMetric,
    StopTraining,
)
from orbit_lite.actions._export import ExportWeights
from orbit_lite.actions._non_finite import FailOnNonFinite, RollbackOnNonFinite

__all__ = [
    "ConditionalAction",
    "EarlyStopping",
    "ExportWeights",
    "FailOnNonFinite",
    "NewBestMetric",
    "RollbackOnNonFinite",
    "StopTraining",
]
