"""Cutting a batch by rows."""

from typing import Any

import numpy as np

from orbit_lite import _arrays, _context, _nest
from orbit_lite.data import Dataset
from orbit_lite.data._foreign import is_iterable
from orbit_lite.errors import InvalidArgumentError


def as_dataset(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    is_function = callable(data) and not is_iterable(data)
    return Dataset.from_generator(data) if is_function else Dataset.from_iterable(data)


def is_training() -> bool:
    """Training ends with the first replica's data. Anything else goes on to the last one's."""
    clock = _context.current().clock
    return clock is not None and clock.in_step


def share(rows: Any, rank: int, count: int) -> tuple[Any, Any]:
    """The bounds of a replica's rows. The first replicas get one more, where they do not divide."""
    return -(-rows * rank // count), -(-rows * (rank + 1) // count)


def is_column(value: Any) -> bool:
    """A list of strings or numbers is a column of rows, not a nest."""
    return type(value) is list and _nest.SCALAR_TYPES.issuperset(map(type, value))


def _columns(batch: Any, path: _nest.Path = ()) -> list[tuple[_nest.Path, Any]]:
    branch = None if is_column(batch) else _nest.split(batch)
    if branch is None:
        return [] if batch is None else [(path, batch)]
    children = zip(branch.keys, branch.children, strict=True)
    return [column for key, child in children for column in _columns(child, (*path, key))]


def _has_rows(column: Any) -> bool:
    return is_column(column) or bool(getattr(column, "shape", ()))


def is_empty(nest: Any) -> bool:
    """Whether it has columns, and none has a row."""
    return {len(column) for _, column in _columns(nest) if _has_rows(column)} == {0}


def count_rows(batch: Any) -> int:
    counts = {}
    for path, column in _columns(batch):
        name = f"'{_nest.format_path(path)}'" if path else "it"
        if not _has_rows(column):
            raise InvalidArgumentError(
                f"Cannot split a batch among replicas: {name} is {_nest.describe(column)}, which "
                "has no rows. Call batch() before distribute_dataset()."
            )
        counts[name] = len(column)
    if len(set(counts.values())) != 1:
        raise InvalidArgumentError(
            f"Cannot split a batch among replicas: its parts' numbers of rows are {counts}. The "
            "first axis of each must count the rows."
        )
    return counts.popitem()[1]


def cut(batch: Any, start: int, stop: int) -> Any:
    branch = None if is_column(batch) else _nest.split(batch)
    if branch is not None:
        return branch.rebuild([cut(child, start, stop) for child in branch.children])
    if _has_rows(batch):
        return batch[start:stop]
    return None if batch is None else np.empty(0, _arrays.to_numpy(batch).dtype)


def empty_like(batch: Any) -> Any:
    """A batch of no rows. A lone number becomes an empty array."""
    return cut(batch, 0, 0)
