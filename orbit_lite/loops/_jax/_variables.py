"""A Variable's value as the flat arrays of a program, and back."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from orbit_lite import _arrays, _nest
from orbit_lite.errors import InvalidArgumentError, InvalidTypeError

PYTHON_NUMBERS = (bool, int, float, complex)


def _map(on_array: Callable[[Any], Any], constants: list[Any], node: Any, in_pytree: bool) -> Any:
    branch = _nest.split(node)
    if branch is not None:
        in_pytree = in_pytree or not isinstance(branch.kind, type)
        return branch.rebuild([_map(on_array, constants, c, in_pytree) for c in branch.children])
    # In a model's pytree, a Python float or bool is a setting, such as a dropout rate.
    if _arrays.of(node) is None or (in_pytree and type(node) in (bool, float)):
        constants.append(node)
        return node
    return on_array(node)


def flatten(value: Any) -> tuple[list[Any], list[Any]]:
    """Returns the leaves that a program takes as arrays, and those that it holds constant."""
    arrays: list[Any] = []
    constants: list[Any] = []
    _map(lambda leaf: arrays.append(leaf) or leaf, constants, value, False)  # type: ignore[func-returns-value]
    return arrays, constants


def with_arrays(value: Any, arrays: Iterator[Any]) -> Any:
    return _map(lambda _: next(arrays), [], value, False)


def with_results(value: Any, results: Iterator[Any]) -> Any:
    """As `with_arrays`, but each leaf keeps its own kind: JAX, NumPy or Python."""

    def convert(old: Any) -> Any:
        new = next(results)
        if isinstance(old, jax.Array):
            return new
        return (_arrays.of(old) or _arrays.NUMPY).convert(np.array(new), old)

    return _map(convert, [], value, False)


def as_input(leaf: Any, name: str) -> Any:
    """Returns a Variable's leaf as an array that JAX takes without changing it."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = _arrays.to_numpy(leaf)
    if type(leaf) in PYTHON_NUMBERS:
        return narrowed(array, name)
    if _arrays.category(array.dtype.name) is None:
        raise InvalidTypeError(f"{name} has dtype {array.dtype}, which JAX cannot compute with.")
    if (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        raise InvalidTypeError(
            f"{name} has dtype {array.dtype}, which a compiled step would narrow to {narrow}. "
            f"Create it as {narrow}, or turn on JAX's 64-bit mode (JAX_ENABLE_X64=1)."
        )
    return array


def narrowed(array: _arrays.Array, name: str) -> _arrays.Array:
    """Returns a copy in JAX's dtype. Floats are rounded, but integers must keep their values."""
    narrow: _arrays.Array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    is_cut = narrow.itemsize < array.itemsize and array.dtype.kind in "iu"
    if is_cut and narrow.astype(array.dtype).tobytes() != array.tobytes():
        raise InvalidArgumentError(
            f"{name} has values from {array.min()} to {array.max()}, which do not fit the "
            f"{narrow.dtype} of a compiled step. Turn on JAX's 64-bit mode (JAX_ENABLE_X64=1)."
        )
    return narrow
