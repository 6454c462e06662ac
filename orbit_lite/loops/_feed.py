"""A runner's data: its dataset or nest of datasets, the iterators over them, and their position."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from time import perf_counter
from typing import Any

from orbit_lite import _context, _histogram, _nest, _state
from orbit_lite._context import logger
from orbit_lite.data import Dataset, DatasetIterator
from orbit_lite.data._foreign import ForeignReader, ForeignSource, is_iterable, is_known_endless
from orbit_lite.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    StateMismatchError,
)

Source = Dataset | ForeignSource


def _is_nest(dataset: Any) -> bool:
    if isinstance(dataset, list | tuple):
        return bool(dataset) and all(isinstance(part, Dataset) for part in dataset)
    return isinstance(dataset, dict)


def _sources(name: str, dataset: Any) -> Any:
    """Returns a nest like `dataset`, with a `Source` for each dataset."""
    if _is_nest(dataset) and (branch := _nest.split(dataset)):
        if not branch.keys:
            raise InvalidArgumentError(f"`{name}` is an empty dict. Put a dataset in it.")
        parts = zip(branch.keys, branch.children, strict=True)
        return branch.rebuild([_sources(f"{name}[{key!r}]", part) for key, part in parts])
    if isinstance(dataset, Dataset):
        return dataset
    if is_iterable(dataset) and not isinstance(dataset, str | bytes):
        return ForeignSource.of_iterable(dataset)
    if callable(dataset):
        return ForeignSource.of_function(dataset)
    raise InvalidTypeError(
        f"`{name}` must be an iterable of batches, a function that returns one, or a dict of "
        f"those, but is {_nest.describe(dataset)}."
    )


class Tally:
    """What the iterators of one feed tell the loop. It reads these between steps."""

    __slots__ = ("attention", "counter", "must_end", "seconds_waited", "times_stages")

    def __init__(self) -> None:
        self.counter = _context.Clock()
        self.seconds_waited = 0.0
        # An iterator has hit its end or has been dropped.
        self.attention = False
        self.must_end = False
        # Whether a new pipeline's first loop is timed stage by stage.
        self.times_stages = False


class Cursor:
    """The iterator over one dataset."""

    def __init__(self, source: Source, name: str, pass_index: int, tally: Tally) -> None:
        self.name = name
        self.hit_end = False
        # The count of finished steps when this one last gave a batch.
        self.taken_at: int | None = None
        self._elements: Iterator[Any] | None = None
        self._reading: Generator[Any, None, None] | None = None
        self.is_timing_stages = False
        self._is_closed = False
        self._tally = tally
        self.reader: DatasetIterator | ForeignReader
        # Ours, if there is one: a dataset function may return a Dataset too.
        self.pipeline: DatasetIterator | None = None
        if isinstance(source, Dataset):
            self.reader = iter(source)
            self._opened(source, self.reader)
        else:
            self.reader = source.reader(pass_index)
            self.reader.on_open = self._opened

    def _opened(self, iterable: Any, iterator: Iterator[Any]) -> None:
        if self._tally.must_end and is_known_endless(iterable):
            raise endless(self.name)
        if isinstance(iterator, DatasetIterator) and iterator is not iterable:
            self.pipeline = iterator
            iterator._collect_statistics()
            if self._tally.times_stages:
                self.time_stages()

    def time_stages(self) -> bool:
        if self.pipeline is not None:
            self.pipeline._time_stages()
            self.is_timing_stages = True
        return self.is_timing_stages

    def slowest_stage(self) -> str | None:
        """Also ends the timing."""
        self.is_timing_stages = False
        return None if self.pipeline is None else self.pipeline._slowest_stage()

    def has_more(self) -> bool:
        """Finds out by taking an element."""
        return any(True for _ in self.for_steps(timed=False))

    def has_taken_in_this_step(self) -> bool:
        return self.taken_at == self._tally.counter.step

    def elements(self) -> Iterator[Any]:
        if self._is_closed:
            raise FailedPreconditionError(
                f"This iterator was dropped when `{self.name}` was set or started anew. Use the "
                "one that the step is given."
            )
        return self.reader.read() if isinstance(self.reader, ForeignReader) else self.reader

    def for_steps(self, timed: bool) -> Iterator[Any]:
        """Generators cost a third of a `__next__`. An error kills one, so another follows it."""
        self.hit_end = False
        if self._elements is None:
            read = self._read_timed if timed else self._read
            readings = iter(lambda: None if self.hit_end else self._start(read), None)
            self._elements = itertools.chain.from_iterable(readings)
        return self._elements

    def _start(self, read: Callable[[], Generator[Any, None, None]]) -> Iterator[Any]:
        self._reading = read()
        return self._reading

    def _read(self) -> Generator[Any, None, None]:
        tally = self._tally
        for element in self.elements():
            self.taken_at = tally.counter.step
            yield element
        self._ended()

    def _read_timed(self) -> Generator[Any, None, None]:
        tally, now = self._tally, perf_counter
        start = now()
        for element in self.elements():
            tally.seconds_waited += now() - start
            self.taken_at = tally.counter.step
            yield element
            start = now()
        self._ended()

    def _ended(self) -> None:
        self.hit_end = self._tally.attention = True
        self._elements = None
        if isinstance(self.reader, ForeignReader):
            self.reader.finish()

    def close(self) -> None:
        self._is_closed = self._tally.attention = True
        if self._reading is not None and not self._reading.gi_running:  # type: ignore[attr-defined]
            self._reading.close()
        self.reader.close()


def endless(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"An evaluation of -1 steps runs until the data ends, but `{name}` never does. Give a "
        "number of steps, or do not repeat the data."
    )


class Feed(_state.Slot):
    """The position is state. Restored, it waits until the first step asks for the iterators."""

    incidental = True

    def __init__(self, name: str, dataset: Any, timed: bool) -> None:
        super().__init__(self)
        self.name = name
        self.timed = timed
        self.dataset = dataset
        self.tally = Tally()
        self.ended = False
        # The steps of a trainer that is called directly, with no controller to count them.
        self.steps = 0
        # Set when training assigns a dataset that a resumed program would not start with.
        self.lost_dataset = False
        self._sources = _sources(name, dataset)
        self._cursors: Any = None
        self._iterators: Any = None
        self._positions: dict[str, Any] | None = None
        self._pass_index = 0
        self._replaced = False
        self._is_pinned = False

    def replace(self, dataset: Any) -> None:
        if _context.current().tracer is not None:
            raise FailedPreconditionError(f"A compiled step cannot set `{self.name}`. Use a hook.")
        sources = _sources(self.name, dataset)
        is_in_run = _context.current().clock is not None
        if self._positions is not None and not is_in_run:
            logger.warning("Setting `%s` drops the position that was restored.", self.name)
        if self._cursors is not None or self._positions is not None:
            self._pass_index += 1
        self._replaced |= is_in_run or self._pass_index > 0
        self.lost_dataset |= is_in_run and not _is_same(dataset, self.dataset)
        self.dataset, self._sources = dataset, sources
        self.drop_iterators()

    def drop_iterators(self) -> None:
        for cursor in self.cursors():
            cursor.close()
        self._cursors = self._iterators = self._positions = None
        self.ended = False

    def cursors(self) -> list[Cursor]:
        return [] if self._cursors is None else [leaf for _, leaf in _nest.leaves(self._cursors)]

    def open(self) -> Any:
        """Returns the nest of cursors."""
        if self._cursors is None:
            self._cursors = self._cursors_at(self._positions, self.tally)
            self._positions = None
        return self._cursors

    def count_with(self, counter: _context.Clock) -> None:
        self.tally.counter = counter
        for cursor in self.cursors():
            cursor.taken_at = None

    def iterators(self) -> Any:
        """Returns what a step is given. They are the same until one ends or is dropped."""
        if self._iterators is None or self.tally.attention:
            self._iterators = _nest.map_leaves(lambda c: c.for_steps(self.timed), self.open())
            self.tally.attention = False
        return self._iterators

    def reads(self, iterable: Any) -> bool:
        sources = [source for _, source in _nest.leaves(self._sources)]
        stages = [stage for s in sources if isinstance(s, Dataset) for stage in s._stage.lineage()]
        sources += [getattr(stage, "source", None) for stage in stages]
        return any(isinstance(s, ForeignSource) and s._iterable is iterable for s in sources)

    def require_end(self, must_end: bool) -> None:
        self.tally.must_end = must_end
        for path, source in _nest.leaves(self._sources) if must_end else ():
            if source._is_endless if isinstance(source, Dataset) else source.is_endless:
                raise endless(self._name_of(path))

    def take_statistics(self) -> dict[str, _histogram.Histogram]:
        by_tag: dict[str, list[_histogram.Histogram]] = {}
        for pipeline in filter(None, (cursor.pipeline for cursor in self.cursors())):
            for tag, histogram in pipeline._take_statistics().items():
                by_tag.setdefault(tag, []).append(histogram)
        return {tag: _histogram.merge(parts) for tag, parts in by_tag.items()}

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the position through a restore."""
        self._is_pinned = True
        try:
            yield
        finally:
            self._is_pinned = False

    def read(self) -> dict[str, Any]:
        positions = self._positions
        if self._cursors is not None:
            cursors = _nest.leaves(self._cursors)
            positions = {_key(path): cursor.reader.state_dict() for path, cursor in cursors}
        return {
            "steps": self.steps,
            "ended": self.ended,
            "pass": self._pass_index,
            "replaced": self._replaced,
            "positions": positions,
        }

    def write(self, state: Mapping[str, Any]) -> None:
        if self._is_pinned:
            return
        # Living iterators are kept if they can be, since new ones might have to replay.
        if not _nest.equal(state["positions"], self.read()["positions"]):
            self.drop_iterators()
            self._positions = state["positions"]
        self.steps, self.ended = state["steps"], state["ended"]
        self._pass_index, self._replaced = state["pass"], state["replaced"]

    def hold(self, lightly: bool = False) -> _state.Undo:
        state = self.read()  # Always a copy.
        return lambda: self.write(state)

    def fit(self, saved: Any, path: _nest.Path, misfits: _state.Misfits) -> Any:
        if not isinstance(saved, dict) or saved.keys() != self.read().keys():
            misfits[path] = f"it was saved as {_nest.describe(saved)}, but is now a data position"
            return None
        try:
            # A dataset that was set during the run may yet be set again, so it is checked later.
            if not saved["replaced"] and not self._is_pinned:
                for _, cursor in _nest.leaves(self._cursors_at(saved["positions"], Tally())):
                    cursor.close()
        except StateMismatchError as error:
            # The iterator's own advice is about arguments that a restore does not have.
            misfits[path] = str(error).partition(". Build the same")[0].rstrip(".")
            return {**saved, "positions": None, "ended": False}
        return saved

    def _cursors_at(self, positions: dict[str, Any] | None, tally: Tally) -> Any:
        keys = [_key(path) for path, _ in _nest.leaves(self._sources)]
        if positions is not None and set(keys) != positions.keys():
            raise StateMismatchError(
                f"`{self.name}` was saved with the datasets {sorted(positions)}, but now has "
                f"{sorted(keys)}."
            )

        def make(path: _nest.Path, source: Source) -> Cursor:
            cursor = Cursor(source, self._name_of(path), self._pass_index, tally)
            if positions is not None:
                cursor.reader.load_state_dict(positions[_key(path)])
            return cursor

        return _nest.map_with_path(make, self._sources)

    def _name_of(self, path: _nest.Path) -> str:
        return self.name + "".join(f"[{key!r}]" for key in path)


def _key(path: _nest.Path) -> str:
    return _nest.format_path(("data", *path))


def _is_same(new: Any, old: Any) -> bool:
    def code(function: Callable[[], Any]) -> Any:
        return getattr(function, "__code__", function)

    return code(new) is code(old)
