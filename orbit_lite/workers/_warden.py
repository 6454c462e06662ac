"""The small process beside each worker that ends all the worker's processes.

It runs none of the user's code, so it acts even when a task is stuck or the pool's own process
is gone. It is started by its path, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

_PR_SET_CHILD_SUBREAPER = 36
_PARENT_CHECK_SECONDS = 0.25


def _process_table() -> Iterator[tuple[int, int, int]]:
    """The id, parent and group of each process."""
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                _, parent, group, *_ = file.read().rpartition(b")")[2].split()
                yield int(name), int(parent), int(group)
    else:
        command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid="]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as listing:
            for line in listing.communicate()[0].splitlines():
                pid, parent, group = map(int, line.split())
                if pid != listing.pid:
                    yield pid, parent, group


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _kill_family(group: int) -> None:
    """Kills a group and all its descendants. They are frozen first, so that none slips away."""
    family = {os.getpid()}
    while found := {
        pid
        for pid, parent, its_group in _process_table()
        if pid not in family and (parent in family or its_group == group)
    }:
        family |= found
        for pid in found:
            _send(pid, signal.SIGSTOP)
    for pid in family - {os.getpid()}:
        _send(pid, signal.SIGKILL)


def _await_order(lifeline: int, parent: int) -> None:
    """Returns on a byte, or when the parent is gone, whose forks may keep the line open."""
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    while not poller.poll(1000 * _PARENT_CHECK_SECONDS) and os.getppid() == parent:
        pass


def _guard_child(worker: int, lifeline: int, parent: int) -> None:
    """Ends the family when told to or when the worker dies, and reports the worker's exit code."""
    has_ended = threading.Event()
    codes = []

    def reap() -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == worker:
                    codes.append(os.waitstatus_to_exitcode(status))
                    has_ended.set()

    def listen() -> None:
        _await_order(lifeline, parent)
        has_ended.set()

    reaper = threading.Thread(target=reap)
    reaper.start()
    threading.Thread(target=listen).start()
    has_ended.wait()
    _kill_family(os.getpid())
    reaper.join()
    with contextlib.suppress(BrokenPipeError):
        os.write(lifeline, b"%d" % codes[0])


def _start_local_worker(parent: int, lifeline: int, channel: int, path: list[str]) -> None:
    if sys.platform == "linux":
        # Orphans among our descendants now become our children, and so stay in sight.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if worker := os.fork():
        os.close(channel)
        _guard_child(worker, lifeline, parent)
        os._exit(0)
    os.close(lifeline)
    sys.path[:] = path
    from orbit_lite.workers._local import serve

    serve(channel)


if __name__ == "__main__":
    _start_local_worker(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
