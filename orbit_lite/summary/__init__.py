"""The record of a run: what its loops, evaluations and steps report."""

from orbit_lite.summary._in_step import histogram, scalar
from orbit_lite.summary._record import read
from orbit_lite.summary._writer import Row, Writer

__all__ = ["Row", "Writer", "histogram", "read", "scalar"]
