"""What a pool and its workers send each other: calls one way, results and exceptions the other."""

import contextlib
import pickle
import traceback
from typing import Any

from orbit_lite import _extras
from orbit_lite.errors import InvalidTypeError, WorkerError


class RemoteTraceback(Exception):
    """The cause of an exception that came from a worker. Its message is the traceback there."""


def dumps(value: Any) -> bytes:
    cloudpickle = _extras.require("cloudpickle", "workers", "A worker pool")
    return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def pack_call(name: str, call: tuple[Any, ...]) -> bytes:
    try:
        return dumps(call)
    except Exception as error:
        raise InvalidTypeError(
            f"The arguments of {name} cannot be sent to a worker ({describe(error)}). Make open "
            "files, locks and the like inside the worker."
        ) from error


def pack_result(name: str, result: Any) -> bytes:
    try:
        return dumps((result, None))
    except Exception as error:
        message = (
            f"The result of {name}, of type {type(result).__name__}, cannot be sent back "
            f"({describe(error)}). Return data that can be pickled."
        )
        return pack_error(error, message)


def pack_error(error: BaseException, message: str | None = None) -> bytes:
    """With a `message`, it arrives as a `WorkerError` and only its traceback is kept."""
    forms = [] if message else [dumps(error)]
    text = "".join(traceback.format_exception(error)).rstrip()
    return dumps((None, (forms, message or describe(error), text)))


def unpack(name: str, reply: bytes) -> tuple[Any, BaseException | None]:
    """Returns the result and the exception, of which one is None."""
    try:
        result, failure = pickle.loads(reply)
    except BaseException as cause:
        error = WorkerError(
            f"The result of {name} cannot be unpickled in this process ({describe(cause)}). "
            "Return plain data, or objects of classes that can be imported here."
        )
        error.__cause__ = cause
        return None, error
    return result, failure and _rebuild_error(*failure)


def _rebuild_error(forms: list[bytes], message: str, text: str) -> BaseException:
    error: BaseException = WorkerError(message)
    for form in forms:
        with contextlib.suppress(Exception):
            error = pickle.loads(form)
            break
    error.__cause__ = RemoteTraceback(f"in a worker:\n{text}")
    return error
