"""Workers and tasks for the tests of pools. Workers import this, so it imports little."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 120


class Worker:
    def __init__(self, prepare=None, *args, **kwargs):
        self.calls = 0
        self.prepared = prepare and prepare(*args, **kwargs)

    def run(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)

    def count(self):
        self.calls += 1
        return os.getpid(), self.calls

    def compile(self, task, *_):
        return task.upper(), 1, 1, 1


def until(condition):
    """Other processes give no event to wait on."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def note(path, *numbers):
    with open(path, "a") as file:
        file.write(" ".join(map(str, numbers or [os.getpid()])) + "\n")


def noted(path):
    return list(map(int, Path(path).read_text().split())) if os.path.exists(path) else []


def meet(path, count):
    """Returns when `count` have come."""
    note(path)
    until(lambda: len(noted(path)) >= count)
    return os.getpid()


def first_time(path):
    note(path)
    return len(noted(path)) == 1


def open_file(folder):
    """The text reaches the file only if the worker finalizes its object."""
    file = open(folder / f"file-{os.getpid()}", "w")  # noqa: SIM115
    file.write("buffered")
    return file


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


def segfault():
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def start_family(path):
    """Notes this process, a child, a grandchild, an orphan, a fork and, on Linux, a daemon."""

    def shell(script, **options):
        process = subprocess.Popen(["/bin/sh", "-c", script], stdout=subprocess.PIPE, **options)
        _running.append(process)
        return process.pid, int(process.stdout.readline())

    start = "trap '' TERM; /bin/sleep 600 & echo $!"
    family = [os.getpid(), *shell(f"{start}; wait"), shell(start)[1]]
    if sys.platform == "linux":
        family.append(shell(start, start_new_session=True, env={})[1])
    libc = ctypes.PyDLL(None)
    if not (fork := libc.fork()):  # It holds every descriptor of the worker open.
        libc.sleep(600)
        libc._exit(0)
    note(path, *family, fork)


_running = []


def hang_with_family(path):
    start_family(path)
    hold_the_gil()


def _processes():
    command = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="]
    rows = map(str.split, subprocess.check_output(command, text=True).splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


def alive(pids):
    return set(pids) & set(_processes())


def with_descendants(pid):
    """Parents come first."""
    processes, family = _processes(), [pid]
    for member in family:
        family += [child for child, parent in processes.items() if parent == member]
    return family


def send(pids, number=signal.SIGKILL):
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            continue
