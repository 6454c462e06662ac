"""The strategy interface, and the default: one replica, run inline."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from orbit_lite import _arguments, _context

_OPS = ("sum", "mean", "min", "max")


@attrs.frozen
class ReplicaContext(_context.Opaque):
    """Which replica the code runs for."""

    replica_id: int = 0
    num_replicas: int = 1

    def all_reduce(self, op: str, value: Any) -> Any:
        """Combines `value` over the replicas, and gives each the result."""
        _arguments.choice("op", op, _OPS)
        return value


class Strategy(_context.Opaque):
    """Runs a step's computation on replicas. This class has one, and runs it inline."""

    @property
    def num_replicas(self) -> int:
        return 1

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the files."""
        return True

    @contextlib.contextmanager
    def scope(self) -> Iterator["Strategy"]:
        """Makes this the strategy that `get_strategy` returns."""
        with _context.using(strategy=self):
            yield self

    def distribute_dataset(self, dataset: Any) -> Any:
        """Splits each global batch among the replicas."""
        return dataset

    def distribute_datasets_from_function(self, fn: Callable[[ReplicaContext], Any]) -> Any:
        """Gives each replica the dataset that `fn` returns for it."""
        _arguments.function("fn", fn)
        return fn(_ONLY_REPLICA)

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = ()) -> Any:
        """Calls `fn(*args)` on each replica."""
        if not isinstance(args, tuple | list):
            _arguments.instance("args", args, tuple)
        return fn(*args)

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """Returns the values of this process's replicas."""
        return (value,)

    def reduce(self, op: str, value: Any) -> Any:
        """Combines the replicas' values, element by element: "sum", "mean", "min" or "max"."""
        _arguments.choice("op", op, _OPS)
        return value

    def gather(self, value: Any) -> Any:
        """Joins the replicas' values along the first axis."""
        return value

    def broadcast(self, value: Any) -> Any:
        """Returns the chief's value in every process."""
        return value


_ONLY_REPLICA = ReplicaContext()
_DEFAULT = Strategy()


def get_strategy() -> Strategy:
    """Returns the strategy in scope, or else the default one."""
    return _context.current().strategy or _DEFAULT


def get_replica_context() -> ReplicaContext:
    """Returns the context of the replica that is running."""
    return _ONLY_REPLICA
