"""The graph of a program's state, and how it is matched with a saved one.

An object that is reached twice is one node, so graphs have shared nodes and cycles.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from orbit_lite._nest import Path
from orbit_lite._state._slots import Slot


class Group:
    """An object or container that reaches state."""

    __slots__ = ("children", "open", "optional")

    def __init__(self, open: bool = False, optional: bool = False) -> None:
        self.children: dict[Any, Node] = {}
        # An open group asks for its own keys alone, so further saved ones are not extra.
        self.open = open
        # Children of an optional group that were not saved are not missing.
        self.optional = optional


Node: TypeAlias = Group | Slot


class Source(Protocol):
    """A node of saved state."""

    @property
    def children(self) -> Mapping[Any, "Source"] | None: ...

    # False for a node that only groups objects.
    @property
    def is_value(self) -> bool: ...

    def read(self, like: Any) -> Any:
        """Returns the value, in the containers and on the devices of `like` where it can."""


def _ends(starts: Iterable[tuple[Path, Any]], seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """Yields the slots or values below `starts`, each once, under its shortest path."""
    queue = collections.deque(starts)
    while queue:
        path, node = queue.popleft()
        if id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, Slot) or getattr(node, "is_value", False):
                yield path, node
            else:
                queue.extend(((*path, key), child) for key, child in node.children.items())


def slots_of(root: Node | Source) -> dict[Any, Path]:
    """The slots of a graph, or the values of a saved one, each with its first path."""
    return {slot: path for path, slot in _ends([((), root)], set())}


class Pairing(NamedTuple):
    # Each slot with the nodes that stand at its paths. Several mean that it was not shared before.
    matches: dict[Slot, list[tuple[Path, Any]]]
    missing: list[Path]
    extra: list[Path]
    # Slots in optional groups that have nothing to load.
    fresh: list[Path]


# These stand in the other graph where it has no node.
_ABSENT = Group()
_EXCUSED = Group()


def pair(live: Group, other: Source | Group) -> Pairing:
    """Walks both graphs in step. A slot is matched if any one of its paths is."""
    found: dict[Slot, list[tuple[Path, Any]]] = {}
    left_over: list[tuple[Path, Any]] = []
    visited: set[tuple[int, int]] = set()
    queue: collections.deque[tuple[Path, Node, Any]] = collections.deque([((), live, other)])
    while queue:
        path, ours, theirs = queue.popleft()
        if (id(ours), id(theirs)) in visited:
            continue
        visited.add((id(ours), id(theirs)))
        if isinstance(ours, Slot):
            found.setdefault(ours, []).append((path, theirs))
            continue
        their_children = getattr(theirs, "children", None) or {}
        stand_in = _EXCUSED if ours.optional or theirs is _EXCUSED else _ABSENT
        for key, child in ours.children.items():
            queue.append(((*path, key), child, their_children.get(key, stand_in)))
        if not ours.open:
            unasked = (key for key in their_children if key not in ours.children)
            left_over.extend(((*path, key), their_children[key]) for key in unasked)

    extra = [path for path, _ in _ends(left_over, {theirs for _, theirs in visited})]
    pairing = Pairing({}, [], extra, [])
    for slot, places in found.items():
        if real := [place for place in places if place[1] not in (_ABSENT, _EXCUSED)]:
            pairing.matches[slot] = real
        elif required := [path for path, theirs in places if theirs is _ABSENT]:
            pairing.missing.append(required[0])
        elif not slot.incidental:
            pairing.fresh.append(places[0][0])
    return pairing
