"""Input pipelines that resume exactly, and tell where their time goes.

A `Dataset` describes a pipeline, and `iter(dataset)` runs it. Over a source with random access a
pipeline is a function of a position, so resuming is a seek.
"""

from orbit_lite._histogram import Histogram
from orbit_lite.data._dataset import Dataset
from orbit_lite.data._iterator import DatasetIterator
from orbit_lite.data._profile import Profile, profile
from orbit_lite.data._statistics import StatsAggregator, bytes_produced_stats, latency_stats

__all__ = [
    "Dataset",
    "DatasetIterator",
    "Histogram",
    "Profile",
    "StatsAggregator",
    "bytes_produced_stats",
    "latency_stats",
    "profile",
]
