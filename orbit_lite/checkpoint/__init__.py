"""Saving and restoring state."""

from orbit_lite.checkpoint._checkpoint import Checkpoint, load
from orbit_lite.checkpoint._manager import CheckpointManager

__all__ = ["Checkpoint", "CheckpointManager", "load"]
