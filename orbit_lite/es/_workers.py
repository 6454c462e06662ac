"""Where a learner's calls run: here, on the user's pool, or on a pool of its own."""

from collections.abc import Callable
from typing import Any

from orbit_lite import _arguments, _context, _extras
from orbit_lite.errors import InvalidArgumentError, InvalidTypeError
from orbit_lite.es._calls import Calls, Target
from orbit_lite.workers._local import LocalWorkerPool
from orbit_lite.workers._pool import Pool


class RewardWorker:
    """The function is sent to each worker once, and stays."""

    def __init__(self, reward: Callable[..., Any]) -> None:
        self.reward = reward


class Workers(_context.Opaque):
    def __init__(
        self, target: Target, pool: Pool | None, count: int, timeout: float | None, pass_seed: bool
    ) -> None:
        self._target = target
        self._users_pool = _checked(pool)
        self._count = _arguments.integer("num_workers", count, minimum=0)
        self._timeout = _arguments.optional_seconds("task_timeout", timeout)
        self._pass_seed = pass_seed
        self._own_pool: Pool | None = None
        self._logged: set[type] = set()
        if count and (pool is not None or isinstance(target, str)):
            raise InvalidArgumentError(
                "`num_workers` makes a pool that runs a function. With a `pool` of your own, or "
                "the name of its workers' method, leave `num_workers` out."
            )
        if timeout is not None and not (timeout and count):
            raise InvalidArgumentError(
                f"`task_timeout` must be above 0 and needs `num_workers`, but they are {timeout} "
                f"and {count}. For a `pool` of your own, set it on the pool."
            )
        if count:
            _extras.require("cloudpickle", "workers", "`num_workers`")

    def calls(self, pool: Pool | None) -> Calls:
        target, pool = self._target, _checked(pool) or self._users_pool
        if pool is None and self._count:
            # Started late, so that a finished run, started again, needs no workers.
            self._own_pool = self._own_pool or LocalWorkerPool(
                RewardWorker, self._count, (target,), task_timeout=self._timeout
            )
            target, pool = "reward", self._own_pool
        return Calls(target, pool, self._pass_seed, self._logged)

    def close(self) -> None:
        pool, self._own_pool = self._own_pool, None
        if pool is not None:
            pool.close()


def _checked(pool: Pool | None) -> Pool | None:
    if pool is not None and not (hasattr(pool, "submit") and hasattr(pool, "count")):
        raise InvalidTypeError(
            f"`pool` must be one of `ol.workers`, but is of type {type(pool).__name__}. For a "
            "pool of the learner's own, pass `num_workers`."
        )
    return pool
