"""Pools of worker processes, and a collector that runs rounds of jobs on one."""

from orbit_lite.workers._local import LocalWorkerPool
from orbit_lite.workers._ray import RayWorkerPool

__all__ = ["LocalWorkerPool", "RayWorkerPool"]
