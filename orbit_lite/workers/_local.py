"""Workers as processes of this machine, each behind a socket."""

import contextlib
import functools
import io
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orbit_lite.workers import _host, _warden
from orbit_lite.workers._pool import Pool, thread_limits
from orbit_lite.workers._scheduler import WorkerDied

# A message's length, and whether the sender wants to hear when the task begins.
_HEADER = struct.Struct("<Q?")
_SMALL_MESSAGE = 2**16
_LOAD_SECONDS = 300.0
_CLEAN_UP_SECONDS = 2.0


class LocalWorkerPool(Pool):
    """Runs tasks in `count` new processes, each of which keeps one worker object."""

    def __init__(
        self,
        worker_class: Callable[..., Any],
        count: int,
        worker_args: Sequence[Any] = (),
        worker_kwargs: Mapping[str, Any] | None = None,
        task_timeout: float | None = None,
        max_retries: int = 2,
    ) -> None:
        # Taken now, so that a replacement starts as the first workers did.
        path = [entry for entry in sys.path if isinstance(entry, str)]
        connect = functools.partial(_LocalLink, path, os.getcwd(), os.environ | thread_limits())
        super().__init__(
            connect, worker_class, count, worker_args, worker_kwargs, task_timeout, max_retries
        )


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: bytes, flag: bool = False) -> None:
        header = _HEADER.pack(len(message), flag)
        for part in [header + message] if len(message) < _SMALL_MESSAGE else [header, message]:
            self.socket.sendall(part)

    def receive(self) -> tuple[bytes, bool]:
        size, flag = _HEADER.unpack(self._read(_HEADER.size))
        return self._read(size), flag

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data


def serve(descriptor: int) -> None:
    """The main function of a worker."""
    os.set_inheritable(descriptor, False)
    _host.outlast_stop_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What a killed task printed is not lost.
    connection = socket.socket(fileno=descriptor)
    connection.settimeout(None)
    host = _host.Host()
    with (
        contextlib.closing(_Channel(connection)) as channel,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        while True:
            call, is_timed = channel.receive()
            host.load(call)
            del call
            if is_timed:
                channel.send(b"")
            channel.send(host.run())


class _LocalLink:
    def __init__(self, path: list[str], folder: str, environment: dict[str, str]) -> None:
        self._ending = threading.RLock()
        self._kill_time: float | None = None
        self._exit_code: int | None = None
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            ends = []
            for _ in range(2):
                near, far = socket.socketpair()
                ends.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
                near.settimeout(None)
            (self._lifeline, lifeline), (connection, channel) = ends
            # They stay blocked in the warden, and in the worker until it has its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _host.STOP_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            arguments = map(str, [os.getpid(), lifeline, channel, *path])
            self._warden = subprocess.Popen(
                [sys.executable, "-P", _warden.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=(lifeline, channel),
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
            ours.pop_all()
        self._channel = _Channel(connection)

    def call(self, call: bytes, timeout: float | None) -> bytes:
        channel = self._channel
        try:
            if timeout is None:
                channel.send(call)
            else:
                channel.socket.settimeout(max(timeout, _LOAD_SECONDS))
                channel.send(call, True)
                channel.receive()
                channel.socket.settimeout(timeout)
            return channel.receive()[0]
        except EOFError:
            raise self._death(has_begun=True) from None
        except ConnectionError:  # The worker left the call unread.
            raise self._death(has_begun=False) from None

    def end(self, gently: bool) -> None:
        with self._ending, contextlib.suppress(OSError):
            if self._kill_time is None:
                self._kill_time = time.monotonic() + gently * _CLEAN_UP_SECONDS
                (self._channel.socket if gently else self._lifeline).shutdown(socket.SHUT_WR)

    def await_end(self) -> None:
        with self._ending:
            if self._exit_code is not None:
                return
            assert self._kill_time is not None
            self._lifeline.settimeout(max(self._kill_time - time.monotonic(), 1e-3))
            try:
                report = self._lifeline.recv(16)
            except TimeoutError:
                with contextlib.suppress(OSError):
                    self._lifeline.shutdown(socket.SHUT_WR)
                self._lifeline.settimeout(None)
                report = self._lifeline.recv(16)
            if not report:  # The warden was killed before it could do this.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._warden.pid, signal.SIGKILL)
            code = self._warden.wait()
            self._exit_code = int(report or code)

    def release(self) -> None:
        with self._ending:
            self._channel.close()
            self._lifeline.close()

    def _death(self, has_begun: bool) -> WorkerDied:
        self.end(gently=True)
        self.await_end()
        code = self._exit_code or 0
        how = f"with exit code {code}"
        if code < 0:
            how = f"of signal {-code} ({signal.strsignal(-code)})"
        return WorkerDied(how, excused=not has_begun or -code in _host.STOP_SIGNALS)
