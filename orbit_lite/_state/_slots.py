"""Slots: how each kind of stateful object is read, checked and written."""

import abc
import collections
import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from orbit_lite import _arrays, _nest
from orbit_lite.errors import InvalidTypeError
from orbit_lite.variable import Variable

Undo: TypeAlias = Callable[[], None]
# For each path that cannot be restored, why not.
Misfits: TypeAlias = dict[_nest.Path, str]

MISSING = "the program has it, but it was not saved"
EXTRA = "it was saved, but the program does not have it"
_LARGEST_LIGHT_ARRAY = 2**16


class Slot(abc.ABC):
    """One object with state."""

    # Whether `write` may still reject a state that `fit` let through.
    may_refuse = False
    # Bookkeeping, which alone does not make a partial restore worth having.
    incidental = False

    def __init__(self, target: Any) -> None:
        self.target = target

    @abc.abstractmethod
    def read(self) -> Any:
        """Returns the state, which may share memory with the object."""

    @abc.abstractmethod
    def write(self, state: Any) -> None:
        """Loads a state that `read` or `fit` returned, and may take over its memory."""

    def fit(self, saved: Any, path: _nest.Path, misfits: Misfits) -> Any:
        """Returns the state to write, or None for none. Notes what does not fit."""
        return saved

    def hold(self, lightly: bool = False) -> Undo:
        """Returns a function that puts the present state back, once.

        A light hold does not copy large arrays, so it cannot undo changes made in place to them.
        """
        state = _nest.map_leaves(functools.partial(copy_leaf, lightly), self.read())
        return lambda: self.write(state)


def copy_leaf(lightly: bool, leaf: Any) -> Any:
    framework = _arrays.of(leaf)
    if framework is None:
        return copy.deepcopy(leaf) if isinstance(leaf, set | collections.deque) else leaf
    if lightly and math.prod(framework.shape(leaf)) > _LARGEST_LIGHT_ARRAY:
        return leaf
    return framework.snapshot(leaf)


def hold_all(slots: Iterable[Slot], lightly: bool = False) -> Undo:
    undos = [slot.hold(lightly) for slot in slots]

    def undo_all() -> None:
        for undo in undos:
            undo()

    return undo_all


def speaks_protocol(value: Any) -> bool:
    # Asking the class keeps proxies and attribute-style configs from answering for anything.
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


class ProtocolSlot(Slot):
    may_refuse = True

    def read(self) -> Any:
        return self.target.state_dict()

    def write(self, state: Any) -> None:
        self.target.load_state_dict(state)


class VariableSlot(Slot):
    target: Variable

    def read(self) -> Any:
        return _nest.map_leaves(lambda leaf: leaf if _arrays.of(leaf) else None, self.target.value)

    def write(self, state: Any) -> None:
        self.target._value = _nest.map_with_path(
            lambda _, old, new: old if new is None else new, self.target.value, state
        )

    def fit(self, saved: Any, path: _nest.Path, misfits: Misfits) -> Any:
        fitting = fit_arrays(self.read(), saved, path, misfits)

        def choose(leaf_path: _nest.Path, old: Any) -> Any:
            new, framework = fitting.get(leaf_path), _arrays.of(old)
            if new is None or framework is None:
                return None
            is_foreign = _arrays.of(new) is not framework
            return framework.convert(_arrays.to_numpy(new) if is_foreign else new, old)

        return _nest.map_with_path(choose, self.target.value) if fitting else None


class UnsaveableSlot(Slot):
    """State that exists, but that no checkpoint can hold."""

    def __init__(self, target: Any, reason: str) -> None:
        super().__init__(target)
        self._reason = reason

    def read(self) -> Any:
        raise InvalidTypeError(self._reason)

    def write(self, state: Any) -> None:
        raise InvalidTypeError(self._reason)

    def hold(self, lightly: bool = False) -> Undo:
        return lambda: None


def fit_arrays(live: Any, saved: Any, path: _nest.Path, misfits: Misfits) -> dict[_nest.Path, Any]:
    """Returns the saved leaves that have the path, shape and dtype of a live one."""
    ours = {key: leaf for key, leaf in _nest.leaves(live) if leaf is not None}
    theirs = {key: leaf for key, leaf in _nest.leaves(saved) if leaf is not None}
    fitting = {}
    for key, leaf in ours.items():
        if key not in theirs:
            misfits[path + key] = MISSING
        elif reason := difference(leaf, theirs[key]):
            misfits[path + key] = reason
        else:
            fitting[key] = theirs[key]
    misfits.update({path + key: EXTRA for key in theirs if key not in ours})
    return fitting


def difference(live: Any, saved: Any) -> str | None:
    ours, theirs = _arrays.of(live), _arrays.of(saved)
    if ours is None or theirs is None:
        return f"it was saved as {_nest.describe(saved)}, but is now {_nest.describe(live)}"
    for aspect, then, now in [
        ("shape", theirs.shape(saved), ours.shape(live)),
        ("dtype", theirs.dtype_name(saved), ours.dtype_name(live)),
    ]:
        if then != now:
            return f"it was saved with {aspect} {then}, but the program has {aspect} {now}"
    return None
