"""Checks of users' arguments, with messages that name the argument."""

import numbers
import operator
from typing import Any

from orbit_lite.errors import InvalidArgumentError, InvalidTypeError


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Returns `value`, an int or a 0-d integer array, as an int."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"`{name}` must be an integer, but is {value!r}.") from None
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"`{name}` must be at least {minimum}, but is {number}.")
    return number


def evaluation_steps(name: str, value: Any) -> int:
    count = integer(name, value, minimum=-1)
    if not count:
        raise InvalidArgumentError(f"`{name}` must be at least 1, or -1 for all data, but is 0.")
    return count


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, minimum=1)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"`{name}` must be a number, but is {value!r}.")
    if not float(value) >= 0:
        raise InvalidArgumentError(f"`{name}` must be 0 or more, but is {value}.")
    return float(value)


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else non_negative(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidTypeError(f"`{name}` must be True or False, but is {value!r}.")
    return value


def instance(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise InvalidTypeError(
            f"`{name}` must be an instance of {expected.__name__}, but is of type "
            f"{type(value).__name__}."
        )


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise InvalidTypeError(f"`{name}` must be callable, but is of type {type(value).__name__}.")


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise InvalidArgumentError(
            f"`{name}` must be one of {', '.join(map(repr, allowed))}, but is {value!r}."
        )
