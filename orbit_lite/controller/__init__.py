"""The outer loop: when to evaluate, save, report and stop."""

from orbit_lite.controller._controller import Controller

__all__ = ["Controller"]
