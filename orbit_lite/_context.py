"""The execution context: what upper layers set, and lower ones read without importing them."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from orbit_lite.errors import FailedPreconditionError

logger = logging.getLogger("orbit_lite")


class Opaque:
    """Marks classes whose instances the state search does not enter."""

    __slots__ = ()


class Clock:
    """The number of finished steps. The inner loop writes `step` directly, for speed."""

    __slots__ = ("in_step", "is_exact", "step")

    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.in_step = False
        # False inside a loop that the user runs and does not count for us.
        self.is_exact = True

    def read(self) -> Any:
        return self.step


class SummarySink(Protocol):
    """Takes the values of `summary.scalar` and `summary.histogram`."""

    def record(self, name: str, value: Any, finish: Callable[[Any], Any]) -> None:
        """If this step records, stores `finish(value as a NumPy array)` under `name`."""


class Context(NamedTuple):
    clock: Clock | None = None
    strategy: Any = None
    # Set inside `strategy.run`, if there are several replicas.
    replica: Any = None
    sink: SummarySink | None = None
    # Set while a step is traced, when it stands between the step and all state.
    tracer: Any = None
    # The controller's side of the loop that is running: a `loops.Supervision`.
    supervision: Any = None
    # Child processes that feed the loop must outlive these signals.
    stop_signals: tuple[int, ...] = ()
    # The running trainer's or evaluator's slots with their paths. Its data may share some.
    slots: Callable[[], dict[Any, Any]] = dict


_current = contextvars.ContextVar("orbit_lite", default=Context())  # noqa: B039 (immutable)
current = _current.get


@contextlib.contextmanager
def using(**changes: Any) -> Iterator[None]:
    token = _current.set(current()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


def current_step() -> Any:
    """Returns the number of finished training steps, in a step, a hook or an action."""
    clock = current().clock
    if clock is None:
        raise FailedPreconditionError(
            "current_step() was called outside a step, hook or action. Elsewhere, read "
            "`controller.global_step.value`."
        )
    return clock.read()
