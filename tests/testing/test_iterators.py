import collections
import dataclasses
import itertools
import types

import attrs
import numpy as np
import pytest

from orbit_lite.data import Dataset, DatasetIterator
from orbit_lite.errors import InvalidTypeError
from orbit_lite.testing._iterators import assert_iterator_restores


class Record:
    def __init__(self, index):
        self.values = np.full(2, index), float("nan")


@pytest.mark.parametrize(
    "dataset",
    [Dataset.range(0), Dataset.range(3).map(Record), Dataset.range(7).shuffle(seed=0).repeat()],
)
def test_reads_a_sound_pipeline_from_every_point(dataset, monkeypatch):
    offsets, load = [], DatasetIterator.load_state_dict

    def spy(self, state):
        offsets.append(state["offset"])
        load(self, state)

    monkeypatch.setattr(DatasetIterator, "load_state_dict", spy)
    assert_iterator_restores(lambda: dataset, max_elements=110)
    points = range(0, 101, 10) if dataset._is_endless else range(len(dataset) + 1)
    assert set(offsets) == set(points)


def counting_its_calls():
    calls = itertools.count()
    return Dataset.range(30).map(lambda i: {"index": i, "call": next(calls)})


def with_a_generator_of_its_own():
    rng = np.random.default_rng(0)
    return Dataset.range(5).repeat().map(lambda _: Record(rng.random()))


def dropping_duplicates():
    seen = set()
    return Dataset.range(8).repeat(2).filter(lambda i: i not in seen and not seen.add(i))


def unseeded():
    return Dataset.range(30).map(lambda _: np.random.default_rng().random())


def one_shot():
    return Dataset.from_iterable(i for i in range(30))


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (counting_its_calls, "differs at 'call' .* after a restore"),
        (with_a_generator_of_its_own, "differs at 'values/0' .* after a restore"),
        (dropping_duplicates, "after a restore"),
        (unseeded, "in a second reading"),
        (one_shot, "fails after a restore .* a used iterator.*one-shot"),
    ],
)
def test_fails_a_pipeline_with_state_outside_the_iterator(make_dataset, message):
    with pytest.raises(AssertionError, match=message):
        assert_iterator_restores(make_dataset)


@pytest.mark.parametrize(("change", "message"), [(1, "does not end after 9"), (-1, "ends after")])
def test_fails_data_whose_length_changes(change, message):
    lengths = itertools.chain([9], itertools.repeat(9 + change))
    with pytest.raises(AssertionError, match=message):
        assert_iterator_restores(lambda: Dataset.from_iterable(range(next(lengths))))


def test_fails_an_iterator_that_does_not_reset(monkeypatch):
    monkeypatch.setattr(DatasetIterator, "reset", lambda self: None)
    with pytest.raises(AssertionError, match=r"reset\(\)"):
        assert_iterator_restores(lambda: Dataset.range(30))


def test_needs_a_function_that_returns_a_dataset():
    with pytest.raises(InvalidTypeError, match="must be callable"):
        assert_iterator_restores(Dataset.range(3))
    with pytest.raises(InvalidTypeError, match="from_iterable"):
        assert_iterator_restores(lambda: [1, 2])


@pytest.mark.parametrize(
    "kind",
    [
        dataclasses.make_dataclass("Example", ["values"], slots=True),
        attrs.make_class("Example", ["values"], slots=True),
        types.SimpleNamespace,
        collections.UserDict,
    ],
)
def test_compares_the_arrays_inside_records(kind):
    assert_iterator_restores(lambda: Dataset.range(3).map(lambda i: kind(values=np.full(2, i))))
    with pytest.raises(AssertionError, match="differs at 'values'"):
        assert_iterator_restores(lambda: unseeded().map(lambda x: kind(values=np.full(2, x))))
