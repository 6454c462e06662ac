"""Pools of worker processes, and a collector that runs rounds of jobs on one."""

import importlib
from typing import TYPE_CHECKING, Any

from orbit_lite.workers._local import LocalWorkerPool
from orbit_lite.workers._ray import RayWorkerPool

if TYPE_CHECKING:
    from orbit_lite.workers._collector import DataCollector
    from orbit_lite.workers._report import RoundReport

__all__ = ["DataCollector", "LocalWorkerPool", "RayWorkerPool", "RoundReport"]

# Every worker imports this package as it starts, and should not have to wait for NumPy.
_LAZY = {"DataCollector": "_collector", "RoundReport": "_report"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
