"""The worker's side: it keeps the user's object, and answers every call with a message."""

import contextlib
import difflib
import functools
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

from orbit_lite.workers import _messages

# What terminals and job schedulers send to ask for a stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Host:
    """The first call that it is given makes the object. The others go to the object's methods."""

    def __init__(self) -> None:
        self._worker: Any = None
        self._answer: Callable[[], bytes] = bytes

    def load(self, call: bytes) -> None:
        """Unpickles a call. That may import much, so it is not part of the task's time."""
        try:
            self._answer = functools.partial(self._call, *pickle.loads(call))
        except BaseException as error:
            message = (
                f"A worker cannot unpickle what it was sent ({_messages.describe(error)}). The "
                "modules of all classes and functions in it must be importable there."
            )
            self._answer = functools.partial(_messages.pack_error, error, message)

    def run(self) -> bytes:
        answer, self._answer = self._answer, bytes
        reply = answer()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # The task may have closed or replaced it.
                stream.flush()
        return reply

    def _call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        try:
            if isinstance(target, str):
                return _messages.pack_result(f"`{target}`", self._method(target)(*args, **kwargs))
            self._worker = target(*args, **kwargs)
            return _messages.pack_result("the constructor", None)
        except Exception as error:
            return _messages.pack_error(error)
        except BaseException as error:
            # Raised again by `Future.result`, it would end the user's program without a word.
            message = (
                f"The worker's code raised {error!r}, which would end a program. Return a value, "
                "or raise an ordinary exception."
            )
            return _messages.pack_error(error, message)

    def _method(self, name: str) -> Any:
        try:
            return getattr(self._worker, name)
        except AttributeError as error:
            for close in difflib.get_close_matches(name, dir(self._worker), n=1):
                error.add_note(f"Did you mean {close!r}?")
            raise


def outlast_stop_signals() -> None:
    """Lets this process finish its task while the run is saved.

    A handler, unlike a mask or SIG_IGN, is not passed on to the programs that a task starts.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, _on_stop_signal)
    os.register_at_fork(after_in_child=_restore_stop_signals)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _restore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is _on_stop_signal:
            signal.signal(number, signal.SIG_DFL)


def _on_stop_signal(number: int, frame: object) -> None:
    # The signal may have hit our children too, and spoilt the task. The pool will run it again.
    if _has_had_children():
        _restore_stop_signals()
        signal.raise_signal(number)


def _has_had_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0
    return True
