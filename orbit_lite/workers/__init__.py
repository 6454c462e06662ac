"""Pools of worker processes, and a collector that runs rounds of jobs on one."""
