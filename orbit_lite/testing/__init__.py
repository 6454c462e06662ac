"""Checks for users' own tests."""

from orbit_lite.testing._iterators import assert_iterator_restores
from orbit_lite.testing._resuming import assert_resumes_exactly

__all__ = ["assert_iterator_restores", "assert_resumes_exactly"]
