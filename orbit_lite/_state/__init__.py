"""Finding, holding and loading the state of users' objects.

`search` turns objects into a graph whose inner nodes are `Group`s and whose ends are `Slot`s. A
slot stands for one object with state, and is the only code that knows how to read and write it.
"""

from orbit_lite._state._graph import Group, Node, Source, pair, slots_of
from orbit_lite._state._load import InMemory, load
from orbit_lite._state._search import (
    OWN_STATE,
    Findings,
    Grouping,
    Searchable,
    could_hold_state,
    digest_of_scalars,
    search,
)
from orbit_lite._state._slots import Misfits, ProtocolSlot, Slot, Undo, hold_all, speaks_protocol

__all__ = [
    "OWN_STATE",
    "Findings",
    "Group",
    "Grouping",
    "InMemory",
    "Misfits",
    "Node",
    "ProtocolSlot",
    "Searchable",
    "Slot",
    "Source",
    "Undo",
    "could_hold_state",
    "digest_of_scalars",
    "hold_all",
    "load",
    "pair",
    "search",
    "slots_of",
    "speaks_protocol",
]
