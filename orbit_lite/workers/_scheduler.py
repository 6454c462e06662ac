"""The queue, retries and timeouts that all pools share.

Each worker has a thread here, which takes a task whenever the worker is idle and blocks on it. So
a large message, a slow start or a slow done-callback holds up that worker alone.
"""

import collections
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from orbit_lite import _context
from orbit_lite.errors import FailedPreconditionError, TaskTimeoutError, WorkerError
from orbit_lite.workers import _messages

_START_ATTEMPTS = 3
# For each worker, how many deaths that it did not cause a task outlives beside its retries.
_EXCUSES = 3
_JOIN_SECONDS = 1.0


class WorkerDied(Exception):
    """The message says how. It is `excused` if a stop signal did it, or the task had not begun."""

    def __init__(self, how: str, excused: bool) -> None:
        super().__init__(how)
        self.excused = excused


class Link(Protocol):
    """The way to one worker. Only `end` and `await_end` are called from other threads."""

    def call(self, call: bytes, timeout: float | None) -> bytes:
        """Returns the reply, or raises `WorkerDied` or `TimeoutError`."""

    def end(self, gently: bool) -> None:
        """Starts to end the worker and its children. Gently, it may first clean up."""

    def await_end(self) -> None:
        """Returns when they are gone."""

    def release(self) -> None:
        """Frees what `call` used."""


class TaskFuture(concurrent.futures.Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._unclaimed = threading.Lock()

    def claim(self) -> bool:
        """Takes it out of the queued state, once. Returns whether this call set it running."""
        return self._unclaimed.acquire(blocking=False) and self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self.claim()  # `wait` and `as_completed` would not know until a worker came to it.
        return True

    def finish(self, result: Any, error: BaseException | None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Closing came first.
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)


class Task:
    __slots__ = ("call", "deaths", "excuses", "future", "name", "pool")

    def __init__(self, name: str, call: bytes, pool: object) -> None:
        self.name = name
        self.call = call
        self.pool = pool  # A pool with work to do is not collected.
        self.future = TaskFuture()
        self.deaths = 0
        self.excuses = 0


class Scheduler:
    def __init__(
        self,
        connect: Callable[[], Link],
        constructor: Task,
        count: int,
        task_timeout: float | None,
        max_retries: int,
    ) -> None:
        self._connect = connect
        self._constructor = constructor
        self._task_timeout = task_timeout
        self._max_retries = max_retries
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: collections.deque[Task] = collections.deque()
        # Each live link, with the task that it runs.
        self._links: dict[Link, Task | None] = {}
        self._is_closed = False
        self._failure: BaseException | None = None
        self._has_started = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_worker, name=f"orbit_lite-worker-{i}", daemon=True)
            for i in range(count)
        ]

    def start(self) -> None:
        """Returns when one worker is ready."""
        for thread in self._threads:
            thread.start()
        self._has_started.wait()
        if self._failure:
            raise self._failure_error()

    def submit(self, task: Task) -> None:
        with self._lock:
            if self._failure:
                raise self._failure_error()
            if self._is_closed:
                raise FailedPreconditionError(
                    f"Cannot submit {task.name}: the pool is closed. Make a new one."
                )
            self._queue.append(task)
            self._changed.notify()

    def retire(self) -> None:
        """Lets idle threads end their workers. It does not wait, so a finalizer may call it."""
        with self._lock:
            self._is_closed = True
            self._changed.notify_all()

    def close(self, failure: BaseException | None = None) -> None:
        with self._lock:
            if not self._is_closed:
                self._failure = failure
            self.retire()
            links = dict(self._links)
            tasks = [*filter(None, links.values()), *self._queue]
            self._queue.clear()
        for link, task in links.items():
            link.end(gently=task is None)
        for task in tasks:
            self._abandon(task)
        for link in links:
            link.await_end()
        self._has_started.set()
        if threading.current_thread() not in self._threads:
            # A done-callback may be waiting for our caller, so there is a limit.
            deadline = time.monotonic() + _JOIN_SECONDS
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(max(0, deadline - time.monotonic()))

    def _abandon(self, task: Task) -> None:
        if self._failure:
            task.future.claim()
            task.future.finish(None, self._failure_error())
        elif not task.future.cancel():
            error = WorkerError(
                f"The pool was closed while {task.name} ran. Wait for a result before closing."
            )
            task.future.finish(None, error)

    def _failure_error(self) -> WorkerError:
        error = WorkerError(
            f"The pool has failed, since it could not start a worker with {self._constructor.name}"
            f": {_messages.describe(self._failure or Exception())}"
        )
        error.__cause__ = self._failure
        return error

    def _keep_worker(self) -> None:
        try:
            while link := self._start_worker():
                self._has_started.set()
                while self._run_next(link):
                    pass
        except BaseException as error:
            self.close(error)

    def _start_worker(self) -> Link | None:
        """Returns a ready worker, or None if the pool is closed."""
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            with self._lock:
                if self._is_closed:
                    break
                link = self._connect()
                self._links[link] = self._constructor
            try:
                _, error = _messages.unpack("a worker", link.call(self._constructor.call, None))
            except WorkerDied as death:
                self._drop(link)
                if attempts_left:
                    continue
                raise WorkerError(
                    f"It died in each of {_START_ATTEMPTS} attempts, the last time {death}. Look "
                    "for its output above, and try the constructor in this process."
                ) from None
            except BaseException:
                self._drop(link)
                raise
            if error is None:
                return link
            self._drop(link)
            raise error
        return None

    def _take(self, link: Link) -> Task | None:
        with self._lock:
            self._links[link] = None
            while not self._is_closed:
                if not self._queue:
                    self._changed.wait()
                    continue
                task = self._queue.popleft()
                if task.future.claim() or task.future.running():
                    self._links[link] = task
                    return task
                del task  # Or it would keep the pool alive while we wait.
        return None

    def _run_next(self, link: Link) -> bool:
        """Runs one task. Returns whether the worker can take another."""
        task = self._take(link)
        if task is None:
            self._drop(link, gently=True)
            return False
        try:
            reply = link.call(task.call, self._task_timeout)
        except WorkerDied as death:
            self._retry(task, death)
            self._drop(link)
            return False
        except TimeoutError:
            self._drop(link)
            error = TaskTimeoutError(
                f"{task.name} ran for more than task_timeout={self._task_timeout:g} seconds, and "
                "was killed with its child processes. If it needs longer, raise `task_timeout`."
            )
            task.future.finish(None, error)
            return False
        task.future.finish(*_messages.unpack(task.name, reply))
        return True

    def _retry(self, task: Task, death: WorkerDied) -> None:
        if death.excused and task.excuses < _EXCUSES * len(self._threads):
            task.excuses += 1
        else:
            task.deaths += 1
        with self._lock:
            if self._is_closed:
                return
            if task.deaths <= self._max_retries:
                self._queue.appendleft(task)
                self._changed.notify()
        if task.deaths <= self._max_retries:
            _context.logger.warning("A worker died %s. Running %s again.", death, task.name)
        else:
            error = WorkerError(
                f"The worker that ran {task.name} died {death}, and no retry is left "
                f"(max_retries={self._max_retries}). Look for a crash or a lack of memory."
            )
            task.future.finish(None, error)

    def _drop(self, link: Link, gently: bool = False) -> None:
        link.end(gently)
        link.await_end()
        link.release()
        with self._lock:
            del self._links[link]
