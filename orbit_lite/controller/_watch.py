"""Looks after each loop for state that a resumed run would not get back.

The work is counted, not timed, and rationed, so that it cannot grow with the run.
"""

import collections
import math
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from orbit_lite import _arrays, _nest, _state
from orbit_lite._context import logger
from orbit_lite._state._search import attributes_of
from orbit_lite.checkpoint._writing import RESERVED
from orbit_lite.errors import FailedPreconditionError, UntrackedStateWarning
from orbit_lite.loops._feed import Feed
from orbit_lite.variable import Variable

# In the units of `Findings.cost`, for each loop. A program that costs more is looked at less often.
_LEAST_ALLOWANCE = 400
_MOST_ALLOWANCE = 4000
# Larger arrays are checksummed only after loops and calls number 1, 2, 4, 8 and so on.
_LARGE = 2**14
_UNREAD = object()


class Watch:
    def __init__(self, find: Callable[[], _state.Findings] | None) -> None:
        """Without `find`, as in a run that saves nothing, there is nothing to look at."""
        self._is_on = find is not None
        self._find = find or _state.Findings
        found = self._find()
        self._graph = found.graph
        self._allowance = min(max(2 * found.cost, _LEAST_ALLOWANCE), _MOST_ALLOWANCE)
        self._cost = self._credit = found.cost
        self._prints: dict[_nest.Path, Any] = {}
        self._saved: weakref.WeakSet[Variable] = weakref.WeakSet()
        self._is_after_evaluation = False
        self._reported: set[Any] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    def before_call(self) -> None:
        """What the program changed between calls is its own affair."""
        self._look(report=False, large=self._is_turn("start"))

    def after_call(self) -> None:
        self._look(report=True, large=self._is_turn("end"))

    def after_loop(self) -> None:
        is_turn = self._is_turn("loop")
        if self._can_afford() or is_turn:
            self._look(report=True, large=is_turn)

    def after_steps(self) -> None:
        """Catches a running total that the end hook resets."""
        if self._is_turn("steps"):
            self._look(report=True, large=False)
        if self._is_after_evaluation and self._is_turn("evaluation"):
            self._look_at_modes()
        self._is_after_evaluation = False

    def _look_at_modes(self) -> None:
        """A module's mode is not saved, so one that an evaluation left off comes back on."""
        if "torch" in sys.modules:
            from orbit_lite._state._torch import trained_in_eval_mode

            paths = _state.slots_of(self._graph)
            for slot in trained_in_eval_mode(paths):
                if self._is_new(slot):
                    logger.warning(
                        "%s is being trained in eval mode, with its dropout and batch norm off. "
                        "Unless you mean that, call its train() in train_loop_begin.",
                        _name(paths[slot]),
                    )

    def after_actions(self) -> None:
        self._is_after_evaluation = True
        if self._can_afford():
            self._look(report=True, large=False)

    def _is_turn(self, occasion: str) -> bool:
        self._counts[occasion] += 1
        return self._counts[occasion].bit_count() == 1

    def _can_afford(self) -> bool:
        self._credit += self._allowance
        return self._credit >= self._cost

    def _look(self, report: bool, large: bool) -> None:
        if not self._is_on:
            return
        found = self._find()
        self._cost = found.cost
        self._credit = min(self._credit - found.cost, 0) if found.cost > self._allowance else 0
        if report or self._counts["loop"]:
            self.require_same_state(found.graph)
        prints = {}
        for path, value in found.plain.items():
            old, new = self._prints.get(path, _UNREAD), _fingerprint(value, large)
            prints[path] = old if new is _UNREAD and report else new
            if report and old is not _UNREAD and prints[path] != old:
                self._report_change(path, value, old, new)
        self._prints = prints
        for path in found.iterators:
            if self._is_new(path):
                logger.warning(
                    "%s is an iterator whose position no checkpoint holds. If training reads it, "
                    "make it with iter(ol.Dataset.from_iterable(...)).",
                    _name(path),
                )
        for feed in found.slots:
            if isinstance(feed, Feed) and feed.lost_dataset and self._is_new(feed.name):
                _warn(
                    f"`{feed.name}` was set to another dataset during training, which a resumed "
                    "run would not know. Give the constructor a function that picks the dataset "
                    "from saved state, such as ol.current_step(), and set that function again."
                )

    def require_same_state(self, graph: _state.Group) -> None:
        pairing = _state.pair(graph, self._graph)
        for paths, verb in [(pairing.missing + pairing.fresh, "appeared"), (pairing.extra, "went")]:
            if paths:
                raise FailedPreconditionError(
                    f"The state {', '.join(map(_name, paths[:5]))} {verb} after the controller was "
                    "built, which is when state is restored. Create it before then and keep it, or "
                    "name its attribute in the class's `scratch_attributes`."
                )

    def is_saved(self, variable: Variable) -> bool:
        if self._is_on and variable not in self._saved:
            if not self._holds(self._find().slots, variable, set()):
                return False
            self._saved.add(variable)
        return True

    def _holds(self, slots: list[_state.Slot], variable: Variable, seen: set[int]) -> bool:
        """A protocol object is trusted to save the Variables inside it."""
        if any(slot.target is variable for slot in slots):
            return True
        holders = [
            s.target for s in slots if type(s) is _state.ProtocolSlot and id(s.target) not in seen
        ]
        seen.update(map(id, holders))
        inside = _state.Grouping(enumerate(dict(attributes_of(holder)) for holder in holders))
        return bool(holders) and self._holds(_state.search(inside).slots, variable, seen)

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._reported
        self._reported.add(key)
        return is_new

    def _report_change(self, path: _nest.Path, value: Any, old: Any, new: Any) -> None:
        if any(path[:length] in self._reported for length in range(len(path) + 1)):
            return
        if isinstance(new, _Size) and isinstance(old, _Size) and new.length != old.length:
            if self._is_new(path):
                logger.warning(
                    "%s changes its length during training, and no checkpoint holds it. If the "
                    "run depends on it, give its owner state_dict() and load_state_dict(); if not, "
                    "name it in `scratch_attributes`. For a history, use ol.summary.read.",
                    _name(path),
                )
        elif (
            new is not None and not (old is None and isinstance(new, _Size)) and self._is_new(path)
        ):
            _warn(
                f"{_name(path)} changed during training, but no checkpoint holds it, so a resumed "
                "run would differ. Make it an ol.Variable, or, if it does not matter, name its "
                "attribute in the class's `scratch_attributes`."
            )


class _Size(collections.namedtuple("_Size", "length digest")):
    """The fingerprint of a container."""


def _fingerprint(value: Any, large: bool) -> Any:
    if value is None or isinstance(value, str | bytes):
        return None
    if isinstance(value, int | float | complex):
        return repr(value) if isinstance(value, float | complex) else value
    if _arrays.of(value) is None:
        return _Size(len(value), _state.digest_of_scalars(value))
    is_cheap = math.prod(value.shape) <= _LARGE
    if isinstance(value, np.memmap) or not (large or is_cheap):
        return _UNREAD
    return _arrays.checksum(value), tuple(value.shape)


def _name(path: _nest.Path) -> str:
    return f"'{_nest.format_path(path[1:] if path[0] == RESERVED else path)}'"


def _warn(message: str) -> None:
    warnings.warn(message, UntrackedStateWarning, stacklevel=2)
