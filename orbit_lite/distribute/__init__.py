"""Strategies, which run a step on replicas."""

from orbit_lite.distribute._strategy import (
    ReplicaContext,
    Strategy,
    get_replica_context,
    get_strategy,
)

__all__ = ["ReplicaContext", "Strategy", "get_replica_context", "get_strategy"]
