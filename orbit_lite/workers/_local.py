"""Workers as processes of this machine. Each is the child of a warden, and behind a socket."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orbit_lite.workers import _signals, _warden
from orbit_lite.workers._channel import Channel
from orbit_lite.workers._link import CLEAN_UP_SECONDS, LOAD_SECONDS, WorkerDied
from orbit_lite.workers._pool import Pool, thread_limits


class LocalWorkerPool(Pool):
    """Runs tasks in `count` new processes, each of which keeps one worker object.

    It returns when the first worker is ready, and raises `WorkerError` if the worker's constructor
    raises. Use it as a context manager, or call `close`. Needs the `workers` extra.

    Args:
        worker_class: Called in each process to make its object. Like the arguments of tasks, it
            may be defined anywhere, also in a notebook or a function.
        count: The number of workers.
        worker_args: Positional arguments of `worker_class`.
        worker_kwargs: Its keyword arguments.
        task_timeout: Seconds from when a ready worker begins a task until it is killed with its
            child processes. The task then fails with `TaskTimeoutError`, and is not retried.
        max_retries: How often a task is run again after its worker has died.
        threads_per_worker: The BLAS and OpenMP threads of each worker. By default 1, or what
            `OMP_NUM_THREADS` and its like say.
    """

    def __init__(
        self,
        worker_class: Callable[..., Any],
        count: int,
        worker_args: Sequence[Any] = (),
        worker_kwargs: Mapping[str, Any] | None = None,
        task_timeout: float | None = None,
        max_retries: int = 2,
        *,
        threads_per_worker: int | None = None,
    ) -> None:
        # All taken now, so that a replacement starts as the first workers did.
        path = [entry for entry in sys.path if isinstance(entry, str)]
        environment = os.environ | thread_limits(threads_per_worker, os.environ)
        lists = [str(len(path)), *path, *map(str, sys.argv)]
        transport = contextlib.nullcontext(
            functools.partial(_LocalLink, lists, os.getcwd(), environment)
        )
        super().__init__(
            transport, worker_class, count, worker_args, worker_kwargs, task_timeout, max_retries
        )


class _LocalLink:
    def __init__(self, lists: list[str], folder: str, environment: dict[str, str]) -> None:
        self._deciding = threading.RLock()
        self._awaiting = threading.RLock()
        self._kill_time: float | None = None
        # The worker's exit code, and whether it left a call unread.
        self._report: list[int] = []
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            near, far = [], []
            for _ in range(2):
                our_end, their_end = socket.socketpair()
                near.append(ours.enter_context(our_end))
                far.append(theirs.enter_context(their_end).fileno())
                our_end.setblocking(True)  # Whatever the default timeout of sockets is.
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            arguments = ["local", *map(str, [os.getpid(), *far]), *lists]
            with _signals.blocked():
                self._warden = subprocess.Popen(
                    [sys.executable, *flags, "-P", _warden.__file__, *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=far,
                    cwd=folder,
                    env=environment,
                    start_new_session=True,
                )
            ours.pop_all()
        self._lifeline, self._channel = near[0], Channel(near[1])

    def call(self, call: bytes, timeout: float | None) -> bytes:
        channel = self._channel
        has_begun = False
        try:
            if timeout is not None:
                channel.socket.settimeout(max(timeout, LOAD_SECONDS))
            channel.send(call, is_timed=timeout is not None)
            has_begun = True
            if timeout is not None:
                channel.receive()
                channel.socket.settimeout(timeout)
            return channel.receive()[0]
        except ConnectionError:
            self.end(gently=True)
            self.await_end()
        code, has_unread_call = self._report
        how = f"with exit code {code}"
        if code < 0:
            how = f"of signal {-code} ({signal.strsignal(-code)})"
        is_excused = not has_begun or bool(has_unread_call) or -code in _signals.STOP_SIGNALS
        raise WorkerDied(how, is_excused)

    def end(self, gently: bool) -> None:
        with self._deciding:
            if self._kill_time is None:
                self._kill_time = time.monotonic() + gently * CLEAN_UP_SECONDS
                _shut(self._channel.socket if gently else self._lifeline)

    def await_end(self) -> None:
        assert self._kill_time is not None
        with self._awaiting:
            if self._report:
                return
            self._lifeline.settimeout(max(self._kill_time - time.monotonic(), 1e-3))
            try:
                report = self._lifeline.recv(16, socket.MSG_PEEK)
            except TimeoutError:
                _shut(self._lifeline)
                self._lifeline.settimeout(None)
                report = self._lifeline.recv(16, socket.MSG_PEEK)
            if not report:  # The warden was killed before it could do this.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._warden.pid, signal.SIGKILL)
            code = self._warden.wait()
            self._report = list(map(int, report.split())) or [code, False]

    def release(self) -> None:
        self._channel.close()
        self._lifeline.close()


def _shut(connection: socket.socket) -> None:
    """Unlike closing, it is felt at the far end even if a fork of ours holds the socket too."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
