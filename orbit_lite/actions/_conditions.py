"""Actions that decide by the course of a metric."""

import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from orbit_lite import _arguments, _state
from orbit_lite._outputs import Objective
from orbit_lite.errors import OrbitError

Action: TypeAlias = Callable[[dict[str, Any]], Any]


class StopTraining(OrbitError):
    """Raised by an action to end the run. Its step is still evaluated and saved."""


def as_actions(name: str, actions: Any) -> list[Action]:
    several = list(actions) if isinstance(actions, Iterable) else [actions]
    for index, action in enumerate(several):
        _arguments.function(f"{name}[{index}]", action)
    return several


def by_class_name(actions: Iterable[Action]) -> dict[str, Any]:
    """Names the objects behind actions, so that adding an action of another class moves none."""
    named: dict[str, Any] = {}
    for action in actions:
        owner = action.__self__ if isinstance(action, types.MethodType) else action
        name, number = type(owner).__name__, 1
        while name in named:
            number += 1
            name = f"{type(owner).__name__}.{number}"
        named[name] = owner
    return named


class ConditionalAction(_state.Searchable):
    """Runs `action`, or each of a list of actions, when `condition(output)` is true."""

    scratch_attributes = ("_condition", "_actions")

    def __init__(self, condition: Action, action: Action | Iterable[Action]) -> None:
        _arguments.function("condition", condition)
        self._condition = condition
        self._actions = as_actions("action", action)

    def __call__(self, output: dict[str, Any]) -> None:
        if self._condition(output):
            for action in self._actions:
                action(output)

    def _state_extras(self) -> dict[str, Any]:
        return by_class_name([self._condition, *self._actions])


class NewBestMetric:
    """A condition that is true when the metric is better than it has ever been."""

    def __init__(self, metric: str, *, higher_is_better: bool) -> None:
        self._objective = Objective(metric, higher_is_better)
        self._best: float | None = None

    @property
    def best_value(self) -> float | None:
        """The best so far, or None before the first."""
        return self._best

    def __call__(self, output: Mapping[str, Any]) -> bool:
        value = self._objective.read(output)
        is_best = self._objective.improves(value, self._best)
        if is_best:
            self._best = value
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._objective.metric, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._objective.require_same(state["metric"])
        self._best = state["best"]


class EarlyStopping:
    """Stops the run when `patience` outputs in a row fail to beat the best by over `min_delta`."""

    def __init__(
        self, metric: str, *, higher_is_better: bool, patience: int, min_delta: float = 0
    ) -> None:
        self._objective = Objective(metric, higher_is_better)
        self._patience = _arguments.integer("patience", patience, minimum=0)
        self._min_delta = _arguments.non_negative("min_delta", min_delta)
        self._best: float | None = None
        self._misses = 0

    def __call__(self, output: Mapping[str, Any]) -> None:
        value = self._objective.read(output)
        if self._objective.improves(value, self._best, self._min_delta):
            self._best, self._misses = value, 0
            return
        self._misses += 1
        if self._misses >= self._patience:
            misses, self._misses = self._misses, 0  # After clear_stop(), patience is whole again.
            raise StopTraining(
                f"'{self._objective.metric}' did not beat {self._best}, {misses} times in a row"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._objective.metric, "best": self._best, "misses": self._misses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._objective.require_same(state["metric"])
        self._best, self._misses = state["best"], state["misses"]
