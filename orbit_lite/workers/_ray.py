"""Workers as Ray actors."""

from orbit_lite.workers._pool import Pool


class RayWorkerPool(Pool):
    """Runs tasks in `count` Ray actors, each of which keeps one worker object."""
