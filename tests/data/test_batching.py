"""How elements become a batch."""

import collections
import pathlib

import numpy as np
import pytest

from orbit_lite.data import Dataset
from orbit_lite.errors import InvalidArgumentError
from tests.data.helpers import Pair, read


def batch_of(elements, size=None, **options):
    (batch,) = Dataset.from_source(elements).batch(size or len(elements), **options)
    return batch


@pytest.mark.parametrize(
    ("leaves", "dtype"),
    [
        ([1, 2], "int64"),
        ([1, 2.5], "float64"),
        ([True, False], "bool"),
        ([np.float16(1), np.float16(2)], "float16"),
        ([2**64 - 1, 1], "uint64"),
        ([2**64 - 1, -1], "object"),
        (["a", "bcd"], "<U3"),
        (["a\0", "b"], "object"),
        ([b"a\0", b""], "object"),
        ([[1, 2], [3, 4]], "int64"),
        ([[[1.5]], [[2.5]]], "float64"),
        ([["a", "b"], ["c", "d"]], "<U1"),
        ([pathlib.PurePath("a"), pathlib.PurePath("b")], "object"),
    ],
)
def test_a_batch_holds_its_leaves_exactly(leaves, dtype):
    batch = batch_of(leaves)
    assert batch.dtype == dtype
    assert batch.tolist() == leaves


def test_a_batch_has_the_structure_of_its_elements():
    batch = batch_of(
        [
            {"p": Pair(1, None), "l": [np.zeros(1), "a"], "o": collections.OrderedDict(a=1, b=2)},
            {"l": [np.ones(1), "b"], "o": collections.OrderedDict(b=4, a=3), "p": Pair(2, None)},
        ]
    )
    assert (type(batch["p"]), type(batch["o"])) == (Pair, collections.OrderedDict)
    assert read([batch]) == [
        {"p": ([1, 2], None), "l": [[[0], [1]], ["a", "b"]], "o": {"a": [1, 3], "b": [2, 4]}}
    ]


def test_a_list_of_a_text_and_its_label_is_a_nest():
    assert read([batch_of([["a", 1], ["b", 2]])]) == [[["a", "b"], [1, 2]]]


def test_padding_keeps_each_dtype_and_masks_the_filler():
    element = {"x": np.ones(2, np.float32), "text": "ab", "bytes": b"ab", "none": None}
    batch, mask = batch_of([element], size=2, pad=True)
    assert (batch["x"].dtype, mask.dtype) == (np.float32, bool)
    assert read([batch, mask]) == [
        {"x": [[1, 1], [0, 0]], "text": ["ab", ""], "bytes": [b"ab", b""], "none": None},
        [True, False],
    ]


def test_short_batches_keep_their_size_through_a_shuffle():
    batches = read(Dataset.range(7).batch(3).shuffle(seed=0).repeat(2))
    assert sorted(batches) == sorted([[0, 1, 2], [3, 4, 5], [6]] * 2)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"a": (1, np.zeros((3, 2)))}, r"shapes at 'a/1'.* shape \(2, 2\).*element 2 .*\(3, 2\)"),
        ({"a": (1, 0.5)}, r"shapes at 'a/1'.*\(2, 2\).*\(\)"),
        ({"a": (1, None)}, "kinds at 'a/1'.*element 2 has None"),
        ({"a": ("1", np.zeros((2, 2)))}, "kinds at 'a/0'.*element 2 has a str"),
        ({"a": (1, np.full((2, 2), "x"))}, "kinds at 'a/1'.*float64.*str"),
        ({"a": (1,)}, "at 'a'.*a tuple of 2.*a tuple of 1"),
        ({"a": Pair(1, np.zeros((2, 2)))}, "at 'a'.*a tuple of 2.*a Pair"),
        ({"b": 1}, r"keys \['a'\].*keys \['b'\]"),
    ],
)
@pytest.mark.parametrize("make", [Dataset.from_source, Dataset.from_iterable])
def test_elements_that_do_not_stack_are_named(make, odd, message):
    usual = {"a": (1, np.zeros((2, 2)))}
    with pytest.raises(InvalidArgumentError, match=message):
        read(make([usual, usual, odd]).batch(3))


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        ([[1, 2], [3]], r"shapes at 'x'.*\(2,\).*\(1,\)"),
        ([None, 1], "kinds at 'x'"),
        (["a", b"a"], "kinds at 'x'"),
    ],
)
def test_lists_and_scalars_that_do_not_stack_are_named(leaves, message):
    with pytest.raises(InvalidArgumentError, match=message):
        batch_of([{"x": leaf} for leaf in leaves])
