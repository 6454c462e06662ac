"""Strategies, which run one step on several replicas: threads, MPI or torch.distributed."""

from orbit_lite.distribute._local import LocalStrategy
from orbit_lite.distribute._mpi import MpiStrategy
from orbit_lite.distribute._rendezvous import Rendezvous
from orbit_lite.distribute._strategy import (
    ReplicaContext,
    Strategy,
    get_replica_context,
    get_strategy,
)
from orbit_lite.distribute._torch import TorchStrategy

__all__ = [
    "LocalStrategy",
    "MpiStrategy",
    "Rendezvous",
    "ReplicaContext",
    "Strategy",
    "TorchStrategy",
    "get_replica_context",
    "get_strategy",
]
