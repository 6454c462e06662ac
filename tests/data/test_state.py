"""Saving and loading a position: what it costs, what it refuses, and what an error does to it."""

import collections
import decimal
import random
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

from orbit_lite import _nest
from orbit_lite.checkpoint import Checkpoint, load
from orbit_lite.data import Dataset, latency_stats
from orbit_lite.errors import StateMismatchError, StrayStopIterationError
from orbit_lite.testing._iterators import assert_iterator_restores
from tests.data.helpers import (
    TIMEOUT,
    Boom,
    Pair,
    Records,
    advanced,
    read,
    restored,
    same_state,
    stream,
)


def test_restoring_at_step_half_a_million_reads_one_batch(tmp_path, caplog):
    def pipeline(source):
        return source.shuffle(seed=0).repeat().batch(8)

    # The walk is made over a range, which is quick, and its offset is handed to the records.
    numbers = iter(pipeline(Dataset.range(10**6)))
    collections.deque(zip(range(500_000), numbers, strict=False), maxlen=0)
    records = Records(10**6)
    dataset = pipeline(Dataset.from_source(records))
    iterator = iter(dataset)
    iterator.load_state_dict(iterator.state_dict() | {"offset": numbers.state_dict()["offset"]})
    resumed = restored(dataset, iterator, tmp_path / "saved")
    assert records.reads == []
    assert next(resumed).tolist() == records.reads == next(numbers).tolist()
    assert not caplog.records


@pytest.mark.parametrize(
    "add",
    [
        lambda d: d.filter(lambda x: True),
        lambda d: d.shuffle(50, seed=0),
        lambda d: Dataset.mix([d, d], [1, 2], seed=0),
        lambda d: d.concatenate(d).skip(10**5).shard(3, 1),
        lambda d: d.random_map(lambda x, rng: x, seed=0).split(0.5, seed=0)[1],
    ],
)
def test_other_stages_over_random_access_resume_by_a_seek_too(add, tmp_path, caplog):
    records = Records(10**6)
    dataset = add(Dataset.from_source(records)).batch(8)
    original = advanced(dataset, 30)
    records.reads.clear()
    batch = read(restored(dataset, original, tmp_path / "saved"), 1)
    assert len(records.reads) == 8
    assert batch == read(original, 1)
    assert not caplog.records


def test_a_replay_is_announced_before_it_starts(tmp_path, caplog):
    notices_at_start = []

    def numbers():
        notices_at_start.append(len(caplog.records))
        yield from range(20)

    dataset = Dataset.from_generator(numbers).batch(2)
    resumed = restored(dataset, advanced(dataset, 3), tmp_path / "saved")
    assert not caplog.records
    assert read(resumed, 1) == [[6, 7]]
    assert notices_at_start == [0, 1]
    assert "replay" in caplog.text


@pytest.mark.parametrize(
    ("saved", "present", "difference"),
    [
        (
            Dataset.range(9),
            Dataset.range(8),
            r"range\(\) was saved with stop=9, but now has stop=8",
        ),
        (stream(9).batch(2), stream(9).batch(3), r"batch\(\) .* size=2, but now has size=3"),
        (stream(9).shuffle(3, seed=0), stream(9).shuffle(4, seed=1), "buffer_size=4, seed=1"),
        (stream(9), stream(9).map(abs), r"from from_generator\(\), but .*\(\).map\(\)"),
        (Dataset.from_source([1, 2]), Dataset.from_source([1]), "length=2.*length=1"),
        (
            Dataset.from_arrays({"x": np.zeros((4, 2))}),
            Dataset.from_arrays({"x": np.zeros((4, 3))}),
            r"x: float64\[2\].*x: float64\[3\]",
        ),
        (*Dataset.range(8).split(0.5, seed=0), "part=0.*part=1"),
        (stream(9).shard(2, 0), stream(9).shard(2, 1), "index=0.*index=1"),
        (
            Dataset.mix([stream(2), stream(3)], [1, 1], seed=0),
            Dataset.mix([stream(2), stream(3)], [1, 2], seed=0),
            "weights",
        ),
    ],
)
def test_state_of_another_pipeline_is_refused_by_name_or_restarts(saved, present, difference):
    state = advanced(saved, 1).state_dict()
    iterator = advanced(present, 1)
    before = iterator.state_dict()
    with pytest.raises(StateMismatchError, match=difference):
        iterator.load_state_dict(state)
    assert same_state(iterator.state_dict(), before)
    iterator.load_state_dict(state, on_change="restart")
    assert read(iterator) == read(present)


def test_functions_threads_prefetch_and_statistics_may_change():
    before = Dataset.range(9).map(abs).prefetch(2).shuffle(seed=0).batch(2)
    after = Dataset.range(9).map(int, 3).shuffle(seed=0).apply(latency_stats("tag")).batch(2)
    iterator = iter(after)
    iterator.load_state_dict(advanced(before, 2).state_dict(), on_change="restart")
    assert read(iterator) == read(before)[2:]


def test_saved_bounds_hold_until_a_reset_or_a_restart():
    state = advanced(Dataset.range(100), 50).state_dict()
    iterator = iter(Dataset.range(10))
    with pytest.raises(StateMismatchError, match='on_change="saved"'):
        iterator.load_state_dict(state)
    iterator.load_state_dict(state, on_change="saved")
    assert iterator.state_dict() == state
    iterator.load_state_dict(iterator.state_dict())
    assert read(iterator) == list(range(50, 100))
    iterator.reset()
    assert read(iterator) == list(range(10))
    iterator.load_state_dict(state, on_change="saved")
    iterator.load_state_dict(state, on_change="restart")
    assert read(iterator) == list(range(10))


def test_saved_bounds_reach_through_every_stage():
    def pipeline(stop, size=3):
        first, _ = Dataset.range(stop).prefetch(1).split(0.9, seed=0)
        return (
            Dataset.zip((first.shuffle(20, seed=0), Dataset.range(1, stop))).batch(size).repeat(2)
        )

    state = advanced(pipeline(100), 7).state_dict()
    iterator = iter(pipeline(10))
    iterator.load_state_dict(state, on_change="saved")
    assert read(iterator) == read(pipeline(100))[7:]
    with pytest.raises(StateMismatchError, match=r"dataset: its batch\(\) was saved with size=3"):
        iter(pipeline(10, size=4)).load_state_dict(state, on_change="saved")


def spoiled_states(state):
    """The state with each of our own parts in turn replaced by something else."""
    for key, value in state.items():
        yield state | {key: -1}
        yield state | {key: [["x"]]}
        yield {other: state[other] for other in state if other != key}
        if key in ("anchor", "input") and isinstance(value, dict) and "taken" not in value:
            yield from (state | {key: inner} for inner in spoiled_states(value))


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.range(9),
        stream(9).shuffle(3, seed=0).take(7).concatenate(stream(2)).repeat(2),
        Dataset.mix([Dataset.range(5), stream(4)], [1, 1], seed=0),
    ],
)
def test_malformed_state_is_refused_and_changes_nothing(dataset):
    iterator = advanced(dataset, 2)
    for state in [None, 3, {}, *spoiled_states(iterator.state_dict())]:
        with pytest.raises(StateMismatchError):
            iterator.load_state_dict(state)
    assert read(iterator) == read(dataset)[2:]


def test_a_position_past_the_end_is_refused():
    iterator = iter(Dataset.range(9))
    with pytest.raises(StateMismatchError, match="from 0 to 9, but found 10"):
        iterator.load_state_dict(iterator.state_dict() | {"offset": 10})


def assorted(i):
    return {
        "pair": Pair(np.full((i % 3, 2), i, ">i2"), np.float32(i)),
        7: [i, i / 3, complex(i), bool(i % 2), None, 2**70 + i, float("nan")][: i % 8],
        "text": ("é\ud800\0" * i, b"\0" * i, np.str_("x" * i), np.array(i), ()),
        "more": collections.OrderedDict(a=np.array([b"\0", np.ones(i)], object)) if i % 2 else {},
        "record": np.array([(i, 0.5)], [("a", "i2"), ("b", "f4")])[0],
    }


def test_a_buffer_gives_back_elements_of_every_kind_without_replay(caplog):
    assert_iterator_restores(lambda: Dataset.range(24).map(assorted).shuffle(9, seed=0))
    assert not caplog.records


@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_a_buffer_gives_back_the_arrays_of_a_framework(framework, caplog):
    module = pytest.importorskip(framework)
    rows = Dataset.range(8).map(lambda i: module.full((1 + i % 2,), i, dtype=module.bfloat16))
    assert_iterator_restores(lambda: rows.shuffle(4, seed=0))
    assert not caplog.records


def test_a_large_buffer_is_a_few_arrays_in_a_checkpoint(tmp_path):
    dataset = Dataset.range(9000).map(lambda i: {"tokens": [i] * (i % 5), "x": np.zeros(i % 3)})
    Checkpoint(iterator=advanced(dataset.shuffle(2000, seed=0), 1)).save(tmp_path / "saved")
    assert len(load(tmp_path / "saved")) < 50


@pytest.mark.parametrize("position", [2, 7])
def test_buffered_named_tuples_come_back_in_their_own_class(position, tmp_path):
    class Local(NamedTuple):
        value: int

        def doubled(self):
            return 2 * self.value

    dataset = Dataset.range(10).map(lambda i: Pair(Local(i), i)).shuffle(5, seed=0)
    rest = list(restored(dataset, advanced(dataset, position), tmp_path / "saved"))
    assert rest == list(dataset)[position:]
    assert all(type(pair) is Pair and pair.x.doubled() == 2 * pair.y for pair in rest)


RESUMING_SCRIPT = """
import os, sys, typing
from orbit_lite.checkpoint import Checkpoint
from orbit_lite.data import Dataset

def rows():
    class Row(typing.NamedTuple):
        value: int
        def doubled(self):
            return 2 * self.value
    return map(Row, range(12))

iterator = iter(Dataset.from_generator(rows).shuffle(5, seed=0).map(lambda row: row.doubled()))
checkpoint = Checkpoint(iterator=iterator)
if os.path.exists(sys.argv[1]):
    checkpoint.restore(sys.argv[1])
print(*(next(iterator) for _ in range(6)))
checkpoint.save(sys.argv[1])
"""


def test_a_new_process_finds_a_class_that_only_the_source_defines(tmp_path, pytestconfig):
    command = [sys.executable, "-c", RESUMING_SCRIPT, tmp_path / "saved"]
    options = {"cwd": pytestconfig.rootpath, "timeout": TIMEOUT}
    printed = b" ".join(subprocess.check_output(command, **options) for _ in range(2))
    assert list(map(int, printed.split())) == [2 * i for i in stream(12).shuffle(5, seed=0)]


def test_a_buffer_of_other_objects_resumes_by_replay_and_says_so(tmp_path, caplog):
    def decode(i):
        random.random()
        return decimal.Decimal(i)

    dataset = Dataset.range(20).map(decode).shuffle(5, seed=0)
    original = advanced(dataset, 9)
    resumed = restored(dataset, original, tmp_path / "saved")
    assert "objects of type Decimal" in caplog.text
    caplog.clear()
    before = random.getstate()
    expected = next(original), random.getstate()
    random.setstate(before)
    assert (next(resumed), random.getstate()) == expected
    assert "skipping 9 elements" in caplog.text
    assert_iterator_restores(lambda: dataset.repeat(2).prefetch(2))


def test_a_replay_that_runs_out_of_data_is_an_error():
    items = [decimal.Decimal(i) for i in range(9)]
    iterator = advanced(Dataset.from_iterable(items).shuffle(3, seed=0), 5)
    iterator.load_state_dict(iterator.state_dict())
    del items[2:]
    for _ in range(2):
        with pytest.raises(StateMismatchError, match="only 2 are left"):
            next(iterator)


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.range(3).shuffle(seed=0).concatenate(Dataset.range(2)).repeat(),
        Dataset.range(3).filter(bool).repeat().shuffle(10, seed=0).prefetch(2),
    ],
)
def test_memory_does_not_grow_with_the_elements_or_the_passes(dataset):
    iterator = advanced(dataset.batch(100), 200 if dataset._stage.has_random_access else 1)
    iterator.state_dict()
    tracemalloc.start()
    try:
        read(iterator, 5)
        before, _ = tracemalloc.get_traced_memory()
        read(iterator, 15)
        after, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert after - before < 50_000


class Flaky:
    """Raises at element 5, a given number of times."""

    def __init__(self, error, times=1):
        self.errors = [error] * times

    def __call__(self, element, rng=None):
        if element == 5 and self.errors:
            raise self.errors.pop()
        return element

    def __len__(self):
        return 10

    __getitem__ = __call__


USER_CODE = {
    "map": lambda fn: Dataset.range(10).map(fn),
    "map over a stream": lambda fn: stream(10).map(fn),
    "map on threads": lambda fn: Dataset.range(10).map(fn, 3),
    "map on threads over a stream": lambda fn: stream(10).map(fn, 3),
    "before threads": lambda fn: stream(10).map(fn).map(abs, 3),
    "random_map": lambda fn: Dataset.range(10).random_map(fn, seed=0),
    "filter": lambda fn: Dataset.range(10).filter(lambda x: fn(x) >= 0),
    "source": Dataset.from_source,
    "prefetch": lambda fn: Dataset.from_source(fn).prefetch(4),
    "prefetch over a stream": lambda fn: stream(10).map(fn).prefetch(4),
}


@pytest.mark.parametrize("name", USER_CODE)
@pytest.mark.parametrize("error", [Boom, IndexError, StopIteration])
def test_an_error_comes_at_its_element_and_consumes_nothing(name, error):
    iterator = advanced(USER_CODE[name](Flaky(error, times=2)).batch(2), 2)
    for _ in range(2):
        with pytest.raises(StrayStopIterationError if error is StopIteration else error) as caught:
            next(iterator)
        assert error is not StopIteration or type(caught.value.__cause__) is StopIteration
    mended = iter(USER_CODE[name](Flaky(error, times=0)).batch(2))
    mended.load_state_dict(iterator.state_dict())
    assert read(mended) == read(iterator) == [[4, 5], [6, 7], [8, 9]]


@pytest.mark.parametrize("name", USER_CODE)
def test_an_interrupt_loses_no_element(name):
    iterator, batches = iter(USER_CODE[name](Flaky(KeyboardInterrupt)).batch(5)), []
    with pytest.raises(KeyboardInterrupt):
        batches.extend(batch.tolist() for batch in iterator)
    assert batches + read(iterator) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_an_error_in_a_generator_is_never_taken_for_its_end():
    flaky = Flaky(IndexError, times=2)
    iterator = advanced(Dataset.from_generator(lambda: (flaky(i) for i in range(8))), 5)
    for _ in range(2):
        with pytest.raises(IndexError):
            next(iterator)
    assert read(iterator) == [5, 6, 7]


def test_trying_again_replays_only_what_followed_the_last_save():
    records = Records(10)
    iterator = advanced(Dataset.from_source(records).filter(bool).map(Flaky(Boom)), 3)
    iterator.state_dict()
    with pytest.raises(Boom):
        read(iterator)
    records.reads.clear()
    assert next(iterator) == 5
    assert records.reads == [4, 5]


def test_state_holds_only_what_a_checkpoint_can():
    state = advanced(stream(30).map(assorted).shuffle(9, seed=0).prefetch(2), 5).state_dict()
    for _, leaf in _nest.leaves(state):
        is_array = type(leaf) is np.ndarray and not leaf.dtype.hasobject
        assert is_array or type(leaf) in _nest.SCALAR_TYPES


@pytest.mark.parametrize("last", [Dataset.range(2), stream(2)])
@pytest.mark.parametrize("position", [1, 4, 7])
def test_prefetch_and_statistics_may_change_between_concatenations(last, position):
    start = Dataset.range(3).concatenate(Dataset.range(10, 13))
    bare = start.concatenate(last)
    dressed = start.apply(latency_stats("tag")).prefetch(2).concatenate(last)
    for saved, present in [(bare, dressed), (dressed, bare)]:
        iterator = iter(present)
        iterator.load_state_dict(advanced(saved, position).state_dict())
        assert read(iterator) == [0, 1, 2, 10, 11, 12, 0, 1][position:]


def test_a_buffer_names_the_dtype_that_it_cannot_store(caplog):
    rows = np.zeros((9, 2), [("thing", object)])
    advanced(Dataset.from_arrays(rows).shuffle(3, seed=0), 1).state_dict()
    assert "arrays of dtype [('thing', 'O')]" in caplog.text
