"""The search for the state that objects reach through their attributes and containers."""

import collections
import contextlib
import functools
import io
import logging
import marshal
import numbers
import sys
import threading
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from orbit_lite import _arrays, _extras, _nest
from orbit_lite._context import Opaque
from orbit_lite._state._generators import generator_slot
from orbit_lite._state._graph import Group, Node
from orbit_lite._state._slots import (
    ProtocolSlot,
    Slot,
    UnsaveableSlot,
    VariableSlot,
    speaks_protocol,
)
from orbit_lite.variable import Variable

# Where a Searchable that overrides `state_dict` keeps what that returns.
OWN_STATE = "state_dict"

_NOT_ENTERED = (
    Opaque,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    functools.partial,
    logging.Logger,
    threading.Thread,
)
_CONTAINERS = (dict, list, tuple, collections.deque, set, frozenset)
# A longer container that holds only scalars is one plain value, and is not walked in Python.
_LONG = 64
_KERAS = (
    "it is a Keras object, which orbit_lite cannot save. Hold its weights in a Variable, or wrap "
    "it in an object with state_dict() and load_state_dict()"
)


class Grouping(dict[Any, Any]):
    """Names the objects to search. Each of them, or of the dicts nested here, was asked for."""

    def __init__(self, objects: Any = (), optional: bool = False) -> None:
        super().__init__(objects)
        self.optional = optional


class Searchable:
    """A class that speaks the protocol by way of the search, and is therefore entered."""

    # Whether it looks after the position of the DataLoaders that it holds.
    _runs_its_loaders = False

    def _needs_plain_values(self) -> bool:
        """Whether a restart would miss the plain values that it holds."""
        return True

    def _state_extras(self) -> dict[str, Any]:
        """State to find beside the attributes."""
        return {}


class Findings:
    def __init__(self) -> None:
        self.graph = Group(open=True)
        self.slots: list[Slot] = []
        # Numbers, arrays and containers that no slot holds.
        self.plain: dict[_nest.Path, Any] = {}
        self.iterators: list[_nest.Path] = []
        # About how many microseconds the search took, counted so that every run gets the same.
        self.cost = 0


def search(objects: Grouping, exclude: Collection[int] = ()) -> Findings:
    """Finds the state below `objects`, less the slots whose targets' ids are in `exclude`."""
    return _Search(exclude).run(objects)


class _Search:
    def __init__(self, exclude: Collection[int]) -> None:
        self._exclude = exclude
        self._found = Findings()
        # Holding each value keeps its id from being used again.
        self._nodes: dict[int, tuple[Any, Node]] = {}
        self._parents: dict[Node, list[Group]] = collections.defaultdict(list)
        self._queue: collections.deque[tuple[Any, Group, _nest.Path, Searchable]] = (
            collections.deque()
        )
        self._groups: list[tuple[Any, Group]] = []

    def run(self, objects: Grouping) -> Findings:
        self._queue.append((objects, self._found.graph, (), Searchable()))
        while self._queue:
            self._enter(*self._queue.popleft())
        self._prune()
        return self._found

    def _enter(self, value: Any, group: Group, path: _nest.Path, owner: Searchable) -> None:
        self._groups.append((value, group))
        owner = value if isinstance(value, Searchable) else owner
        covered = not owner._needs_plain_values()
        for key, child in _members(value):
            self._found.cost += 2
            child_path = (*path, key)
            is_plain = type(child) in _nest.SCALAR_TYPES or _arrays.of(child) is not None
            if isinstance(child, _CONTAINERS) and len(child) > _LONG and not group.open:
                self._found.cost += len(child) // 32
                is_plain = _holds_only_scalars(child)
            if not covered and (is_plain or isinstance(child, _CONTAINERS)):
                self._found.plain[child_path] = child
            node = None if is_plain else self._node(child, child_path, group.open, owner)
            if node is not None:
                group.children[key] = node
                self._parents[node].append(group)

    def _node(
        self, value: Any, path: _nest.Path, asked_for: bool, owner: Searchable
    ) -> Node | None:
        if id(value) in self._nodes:
            return self._nodes[id(value)][1]
        if owner._runs_its_loaders and _is_torch(value, "DataLoader"):
            return None
        node: Node | None = value if isinstance(value, Slot) else slot_for(value)
        if isinstance(node, Slot):
            if id(node.target) in self._exclude:
                return None
            if node is not value:  # Two wrappers may have one target.
                node = self._nodes.setdefault(id(node.target), (node.target, node))[1]
        elif is_enterable(value):
            is_open = asked_for and isinstance(value, dict)
            node = Group(is_open, optional=isinstance(value, Grouping) and value.optional)
            self._queue.append((value, node, path, owner))
            is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            if is_iterator and owner._needs_plain_values():
                self._found.iterators.append(path)
        else:
            return None
        self._nodes[id(value)] = value, node
        return node

    def _prune(self) -> None:
        """Keeps only the groups that lead to a slot, or that were asked for by name."""
        self._found.slots = [node for node in self._parents if isinstance(node, Slot)]
        stateful: set[Node] = set(self._found.slots)
        unvisited = list(stateful)
        while unvisited:
            parents = set(self._parents.get(unvisited.pop(), ())) - stateful
            stateful |= parents
            unvisited += parents
        for value, group in self._groups:
            group.children = dict(
                _named(key, child, value)
                for key, child in group.children.items()
                if child in stateful or group.open
            )


def _named(key: Any, node: Node, container: Any) -> tuple[Any, Node]:
    """State without a usable name becomes unsaveable, which only a checkpointed run minds."""
    if isinstance(container, set | frozenset):
        reason = "it is in a set, whose members have no names. Use a list or a dict"
        return key, UnsaveableSlot(node, reason)
    if isinstance(key, str):
        return str.__str__(key), node
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key), node
    reason = f"its key is a {type(key).__name__}. Use a string or an int"
    return repr(key), UnsaveableSlot(node, reason)


def _holds_only_scalars(container: Any) -> bool:
    values = container.values() if isinstance(container, dict) else container
    return _nest.SCALAR_TYPES.issuperset(map(type, values))


def digest_of_scalars(container: Any) -> int | None:
    """A hash of a container's numbers, if the search took it whole and did not list them."""
    if len(container) <= _LONG or not _holds_only_scalars(container):
        return None
    keys = [*map(str, container)] if isinstance(container, dict) else []
    values = container.values() if isinstance(container, dict) else container
    # Python's own hash takes -1 for -2. Version 2 does not depend on reference counts.
    return hash(marshal.dumps([keys, [*values]], 2))


def slot_for(value: Any) -> Slot | None:
    if type(value) in _CONTAINERS or isinstance(value, Searchable | Opaque | type):
        return None
    if isinstance(value, Variable):
        return VariableSlot(value)
    if (keras := sys.modules.get("keras")) and isinstance(
        value, keras.Layer | keras.Optimizer | keras.Metric | keras.Variable
    ):
        return UnsaveableSlot(value, _KERAS)
    if "torch" in sys.modules:
        from orbit_lite._state import _torch

        if slot := _torch.slot_for(value):
            return slot
    return ProtocolSlot(value) if speaks_protocol(value) else generator_slot(value)


def could_hold_state(value: Any) -> bool:
    return slot_for(value) is not None or is_enterable(value)


def is_enterable(value: Any) -> bool:
    if isinstance(value, _NOT_ENTERED) or type(value) in _nest.SCALAR_TYPES or _arrays.of(value):
        return False
    return not (_is_torch(value, "Dataset") or _is_torch(value, "DataLoader"))


def _is_torch(value: Any, class_name: str) -> bool:
    return isinstance(value, _extras.loaded_class("torch.utils.data", class_name))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    # Each is copied in one call, since a user's thread may be adding to it.
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, _CONTAINERS):
        return [(str(index), item) for index, item in enumerate(list(value))]
    extras = value._state_extras() if isinstance(value, Searchable) else {}
    return [*attributes_of(value), *extras.items()]


def attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields an object's own attributes, less those that its class names as scratch."""
    kind: Any = type(value)
    scratch, slots = _layout(kind)
    with contextlib.suppress(AttributeError):
        attributes = list(object.__getattribute__(value, "__dict__").items())
        yield from (item for item in attributes if item[0] not in scratch)
    for name, descriptor in slots:
        with contextlib.suppress(AttributeError):  # Not set yet.
            yield name, descriptor.__get__(value)


def scratch_names(kind: Any) -> frozenset[str]:
    return _layout(kind)[0]


@functools.lru_cache(maxsize=1024)
def _layout(kind: type) -> tuple[frozenset[str], list[tuple[str, Any]]]:
    scratch: set[str] = set()
    for base in kind.__mro__:
        names = vars(base).get("scratch_attributes", ())
        scratch.update([names] if isinstance(names, str) else names)
    slots = [
        (name, descriptor)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, types.MemberDescriptorType) and name not in scratch
    ]
    return frozenset(scratch), slots
