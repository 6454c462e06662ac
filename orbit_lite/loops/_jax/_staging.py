"""Taking batches from the feed: those of one step, or of a block of steps."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orbit_lite import _arrays, _nest
from orbit_lite.errors import InvalidTypeError
from orbit_lite.loops._feed import Cursor, Feed
from orbit_lite.loops._jax._variables import narrowed

_END = object()
_MOST_GUESSES = 64
_flatten = jax.tree_util.default_registry.flatten


class NeedsBatch(BaseException):
    """Ends a trace that asked a cursor for its first batch, which only real data can describe."""


class Supply:
    """The batches of one step. Steps with equal keys share a program."""

    __slots__ = ("key", "leaves", "parts", "stager")

    def __init__(self, stager: "Stager") -> None:
        self.stager = stager
        self.leaves: list[Any] = []
        # Each batch's cursor and structure, which is None where the data had ended.
        self.parts: list[tuple[int, Any]] = []
        self.key: tuple[Any, ...] = ()

    def iterators(self, leaves: list[Any], trace: Any) -> Any:
        """What the traced step is given: iterators over `leaves`, which stand for ours."""
        rest = iter(leaves)
        batches: list[list[Any]] = [[] for _ in self.stager.cursors]
        for place, structure in self.parts:
            if structure is None:
                batches[place].append(_END)
            else:
                batches[place].append(
                    structure.unflatten(itertools.islice(rest, structure.num_leaves))
                )
        places = itertools.count()
        return _nest.map_leaves(
            lambda _: _TracedIterator(place := next(places), batches[place], trace),
            self.stager.feed.open(),
        )

    def mark_takers(self) -> None:
        """Notes the cursors that gave a batch as having done so in the present step."""
        for place, structure in self.parts:
            if structure is not None:
                self.stager.cursors[place].taken_at = self.stager.feed.tally.counter.step

    def describe(self) -> list[str]:
        return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in self.leaves]

    @property
    def is_empty(self) -> bool:
        return bool(self.parts) and all(structure is None for _, structure in self.parts)


class _TracedIterator:
    def __init__(self, place: int, batches: list[Any], trace: Any) -> None:
        self._place, self._batches, self._trace = place, batches, trace

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        index = self._trace.asked[self._place]
        self._trace.asked[self._place] += 1
        # Asked for more than there is yet, it gives the last again, and the step is traced anew.
        # The bound is for a step that reads until the data ends.
        if not self._batches or index >= len(self._batches) + _MOST_GUESSES:
            raise NeedsBatch
        batch = self._batches[min(index, len(self._batches) - 1)]
        if batch is _END:
            self._trace.ran_out = True
            raise StopIteration
        return batch


class _Gathered:
    """Many batches from one gather, of which some have been taken."""

    def __init__(self, columns: list[Any], part: tuple[int, Any]) -> None:
        self.columns = columns
        self.parts = [part]
        self.key = (*(kind for each in columns for kind in (each.shape[1:], each.dtype)), *part)
        self.taken = 0
        self.size = len(columns[0])


class Stager:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self._iterators = [iterator for _, iterator in _nest.leaves(feed.iterators())]
        self.cursors: list[Cursor] = feed.cursors()
        # Taken, but of another kind than the block that was being filled.
        self._held: Supply | None = None
        self._gathered: _Gathered | None = None

    def next_step(self, places: list[int], ahead: int) -> Supply:
        """The batches of the next step. Over arrays, those of `ahead` steps are one gather."""
        if self._held is not None:
            held, self._held = self._held, None
            return held
        gathered = self._gathered
        if gathered is None or gathered.taken == gathered.size:
            gathered = self._gathered = self._gather(places, ahead) if ahead > 1 else None
            if gathered is None:
                return self.take(places, Supply(self))
        supply, row = Supply(self), gathered.taken
        supply.leaves = [column[row] for column in gathered.columns]
        supply.parts, supply.key, gathered.taken = gathered.parts, gathered.key, row + 1
        return supply

    def _gather(self, places: list[int], count: int) -> _Gathered | None:
        cursor = self.cursors[places[0]] if len(places) == 1 else None
        if cursor is None or cursor.pipeline is None:
            return None
        start = time.perf_counter()
        stacked = cursor.pipeline._next_batches(count)
        if stacked is None:
            return None
        leaves, structure = _flatten(stacked, None)
        columns = [
            a if a.dtype in _TAKEN_AS_IS else self._as_array(a, stacked, places[0]) for a in leaves
        ]
        self.feed.tally.seconds_waited += time.perf_counter() - start
        return _Gathered(columns, (places[0], structure))

    def give_back(self) -> None:
        """Seeks back over what was gathered and not taken."""
        gathered, self._gathered = self._gathered, None
        if gathered is not None and (pipeline := self.cursors[gathered.parts[0][0]].pipeline):
            pipeline._seek_by(gathered.taken - gathered.size)

    def take(self, places: list[int], supply: Supply) -> Supply:
        """Adds to `supply` a batch from the cursor at each of `places`."""
        leaves, key = supply.leaves, [*supply.key]
        for place in places:
            batch = next(self._iterators[place], _END)
            structure = None
            if batch is not _END:
                parts, structure = _flatten(batch, None)
                for leaf in parts:
                    if type(leaf) is np.ndarray and leaf.dtype in _TAKEN_AS_IS:
                        leaf = leaf.copy()  # The source may use its buffer again.
                    else:
                        leaf = self._as_array(leaf, batch, place)
                    leaves.append(leaf)
                    key += leaf.shape, leaf.dtype
            supply.parts.append((place, structure))
            key += place, structure
        supply.key = tuple(key)
        return supply

    def _as_array(self, leaf: Any, batch: Any, place: int) -> Any:
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
            return leaf
        array = leaf if type(leaf) is np.ndarray else _arrays.to_numpy(leaf)
        name = f"A batch of `{self.cursors[place].name}`"
        if array.dtype.kind in "biufc" or _arrays.category(array.dtype.name) is not None:
            return narrowed(array, name)
        path = next(path for path, each in _nest.leaves(batch) if each is leaf)
        raise InvalidTypeError(
            f"{name} holds {'strings' if array.dtype.kind in 'SUT' else _nest.describe(leaf)}"
            f"{f' at {_nest.format_path(path)!r}' if path else ''}, but a compiled step takes only "
            "numbers. Turn them into numbers, or drop them, in the dataset's map."
        )

    def fill(self, block: "Block", places: list[int], limit: int) -> None:
        """Adds steps of the block's kind, up to `limit` in all."""
        while block.count < limit:
            gathered = self._gathered
            if gathered is not None and gathered.taken < gathered.size:
                start, gathered.taken = (
                    gathered.taken,
                    min(gathered.size, gathered.taken + limit - block.count),
                )
                block.extend([column[start : gathered.taken] for column in gathered.columns])
                continue
            supply = self.next_step(places, limit - block.count if gathered else 0)
            if supply.key != block.first.key:
                self._held = supply
                return
            block.add(supply.leaves)


_TAKEN_AS_IS = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]))


class Block:
    """Steps of one kind, stacked. It always has `capacity` rows, so that one program serves."""

    def __init__(self, first: Supply, capacity: int, spare: "Block | None") -> None:
        """Takes over the memory of `spare`, a block of the same kind that has been computed."""
        self.first = first
        self.count = 0
        self._capacity = capacity
        self._columns: list[Any] = [
            []
            if isinstance(leaf, jax.Array)
            else _memory(spare, index, (capacity, *leaf.shape), leaf.dtype)
            for index, leaf in enumerate(first.leaves)
        ]
        self.add(first.leaves)

    def add(self, leaves: list[Any]) -> None:
        for column, leaf in zip(self._columns, leaves, strict=True):
            if type(column) is list:
                column.append(leaf)
            else:
                column[self.count] = leaf
        self.count += 1

    def extend(self, stacked: list[Any]) -> None:
        for column, rows in zip(self._columns, stacked, strict=True):
            column[self.count : self.count + len(rows)] = rows
        self.count += len(stacked[0])

    def arrays(self) -> list[Any]:
        padding = self._capacity - self.count
        return [
            _stack_on_device()(each[: self.count] + each[:1] * padding)
            if type(each) is list
            else each
            for each in self._columns
        ]


def _memory(spare: Block | None, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
    if spare is not None and isinstance(spare._columns[index], np.ndarray):
        return spare._columns[index]
    # JAX's CPU backend uses memory that is aligned to 64 bytes in place.
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@functools.cache
def _stack_on_device() -> Any:
    return jax.jit(jnp.stack)
