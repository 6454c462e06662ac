"""You write the step. orbit_lite runs everything around it, and resumes bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from orbit_lite import actions, checkpoint, data, distribute, errors, metrics, summary, utils
from orbit_lite._context import current_step
from orbit_lite.checkpoint import Checkpoint, CheckpointManager
from orbit_lite.controller import Controller
from orbit_lite.data import Dataset
from orbit_lite.distribute import get_strategy
from orbit_lite.runner import AbstractEvaluator, AbstractTrainer
from orbit_lite.standard_runner import (
    StandardEvaluator,
    StandardEvaluatorOptions,
    StandardTrainer,
    StandardTrainerOptions,
)
from orbit_lite.variable import Variable

if TYPE_CHECKING:
    from orbit_lite import testing

__version__ = "0.1.0"

__all__ = [
    "AbstractEvaluator",
    "AbstractTrainer",
    "Checkpoint",
    "CheckpointManager",
    "Controller",
    "Dataset",
    "StandardEvaluator",
    "StandardEvaluatorOptions",
    "StandardTrainer",
    "StandardTrainerOptions",
    "Variable",
    "actions",
    "checkpoint",
    "current_step",
    "data",
    "distribute",
    "errors",
    "get_strategy",
    "metrics",
    "summary",
    "testing",
    "utils",
]

_IMPORTED_ON_USE = ("testing",)


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
