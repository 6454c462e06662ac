"""prefetch and threaded maps: order, position, errors and the end of their threads."""

import contextlib
import contextvars
import functools
import gc
import itertools
import os
import random
import subprocess
import sys
import threading
import traceback
import weakref

import numpy as np
import pytest

from orbit_lite.data import Dataset, _threads
from orbit_lite.errors import FailedPreconditionError
from tests.data.helpers import TIMEOUT, Boom, advanced, pipeline_threads, read, restored, stream

SOURCES = pytest.mark.parametrize("source", [Dataset.range, stream])


@pytest.fixture
def new_threads():
    """Returns a function that lists the pipeline threads which the test has started."""
    before = set(pipeline_threads())
    return lambda: [thread for thread in pipeline_threads() if thread not in before]


class Watch:
    """A function for map that notes its elements, and lets a test wait for one."""

    def __init__(self):
        self.seen = []
        self._changed = threading.Condition()

    def __call__(self, element):
        with self._changed:
            self.seen.append(element)
            self._changed.notify_all()
        return element

    def wait_for(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.seen) >= count, TIMEOUT)


@SOURCES
def test_threads_run_at_once_and_keep_the_order(source):
    finished = [threading.Event() for _ in range(9)]

    def last_of_three_first(i):
        if i % 3 < 2:
            assert finished[i + 1].wait(TIMEOUT)
        finished[i].set()
        return i

    assert read(source(9).map(last_of_three_first, num_threads=3)) == list(range(9))


@SOURCES
def test_prefetch_runs_ahead_by_its_depth_and_saves_what_was_consumed(source, tmp_path):
    watch = Watch()
    iterator = advanced(source(20).map(watch).prefetch(4), 3)
    watch.wait_for(7)
    resumed = restored(source(20).map(abs), iterator, tmp_path / "saved")
    iterator.close()
    assert watch.seen == list(range(7))
    assert read(resumed) == list(range(3, 20))


def test_prefetch_runs_on_into_the_next_pass_over_random_access():
    watch = Watch()
    iterator = advanced(Dataset.range(2).map(watch).prefetch(5).repeat(), 1)
    watch.wait_for(6)
    assert watch.seen == [0, 1] * 3
    iterator.close()


def test_an_input_that_reads_ahead_does_not_search_an_endless_plan():
    dataset = Dataset.range(3).map(abs, num_threads=2).concatenate(Dataset.range(1).repeat())
    assert read(dataset, 5) == [0, 1, 2, 0, 0]


def test_a_saved_buffer_is_untouched_by_changes_to_what_was_fetched_ahead(tmp_path):
    def negate(row):
        row *= -1
        return row

    watch = Watch()
    rows = Dataset.from_arrays(np.arange(1, 31)[:, None]).shuffle(8, seed=0).map(negate).map(watch)
    iterator = advanced(rows.prefetch(6), 2)
    watch.wait_for(8)
    assert read(restored(rows, iterator, tmp_path / "saved")) == read(rows)[2:]


@SOURCES
@pytest.mark.parametrize("threads", [0, 3])
def test_an_error_keeps_its_traceback_and_ends_the_threads(source, threads, new_threads):
    def decode(i):
        if i == 4:
            raise Boom
        return i

    iterator = advanced(source(9).map(decode, threads).prefetch(8), 4)
    with pytest.raises(Boom) as caught:
        next(iterator)
    assert traceback.extract_tb(caught.tb)[-1].name == "decode"
    assert not new_threads()


def threaded(source):
    pairs = Dataset.zip((source(10**6).map(abs, 2).prefetch(2), source(10**6).prefetch(1)))
    return pairs.repeat().batch(3).prefetch(2)


@SOURCES
@pytest.mark.parametrize(
    "finish",
    [
        lambda holder: holder[0].close(),
        lambda holder: holder.clear(),
        lambda holder: holder[0].reset(),
        lambda holder: holder[0].load_state_dict(holder[0].state_dict()),
        lambda holder: read(holder[0]),
    ],
    ids=["closed", "dropped", "reset", "loaded", "exhausted"],
)
def test_no_thread_is_left_behind(source, finish, new_threads):
    holder = [advanced(threaded(source).take(9), 2)]
    assert len(new_threads()) == 5
    finish(holder)
    assert not new_threads()


@SOURCES
def test_threads_do_not_pile_up_over_the_passes(source, new_threads):
    iterator = advanced(source(2).prefetch(1).concatenate(source(1).prefetch(1)).repeat(), 1000)
    assert len(new_threads()) <= 2
    iterator.close()


def test_an_iterator_whose_owner_feeds_it_is_still_collected(new_threads):
    class Owner:
        def __init__(self):
            self.iterator = advanced(Dataset.range(99).map(self.augment, 2).prefetch(1), 1)

        def augment(self, element):
            return element

    owner = weakref.ref(Owner())
    # Its threads hold it only until they have done what was asked for.
    for thread in itertools.islice(itertools.cycle(new_threads()), 100):
        gc.collect()
        thread.join(0.05)
        if not new_threads():
            break
    assert owner() is None
    assert not new_threads()


@pytest.mark.parametrize("depth", [0, 2])
def test_closing_closes_a_generator_in_the_thread_that_read_it(depth):
    threads = []

    def numbers():
        threads.append(threading.current_thread())
        try:
            yield from itertools.count()
        finally:
            threads.append(threading.current_thread())

    iterator = advanced(Dataset.from_generator(numbers).prefetch(depth), 1)
    iterator.close()
    opened, closed = threads
    assert opened is closed


def test_closing_stops_a_thread_that_is_deep_inside_one_element(new_threads):
    iterator = advanced(Dataset.range(10**15).filter(lambda x: x == 0).prefetch(1), 1)
    iterator.close()
    assert not new_threads()


def test_closing_does_not_wait_for_ever_for_blocked_code(new_threads, monkeypatch, caplog):
    monkeypatch.setattr(_threads, "PATIENCE_SECONDS", 0)
    watch, release = Watch(), threading.Event()
    blocking = Dataset.range(9).map(watch).map(lambda i: i and release.wait(TIMEOUT))
    iterator = advanced(blocking.prefetch(3), 1)
    watch.wait_for(2)
    (thread,) = new_threads()
    iterator.close()
    release.set()
    thread.join(TIMEOUT)
    assert "still busy" in caplog.text
    assert not new_threads()
    assert watch.seen == [0, 1]


def test_closing_from_another_thread_wakes_the_consumer_with_an_error():
    watch = Watch()
    iterator = iter(Dataset.range(10**15).map(watch).filter(lambda x: False).prefetch(1))
    closer = threading.Thread(target=lambda: (watch.wait_for(1), iterator.close()))
    closer.start()
    with pytest.raises(FailedPreconditionError, match="closed"):
        next(iterator)
    closer.join()
    assert iterator.state_dict()["offset"] == 0


def test_threads_see_the_context_of_the_consumer():
    variable = contextvars.ContextVar("variable")
    variable.set("set")
    dataset = Dataset.range(3).map(lambda _: variable.get(), num_threads=2).prefetch(1)
    assert read(dataset) == ["set"] * 3


EXITING_SCRIPT = """
import threading
from orbit_lite.data import Dataset, _threads

_threads.PATIENCE_SECONDS = 0.05
never = threading.Event()
stuck = Dataset.range(9).map(lambda i: i and never.wait(), num_threads=2).prefetch(2)
busy = Dataset.range(10**15).filter(lambda i: i == 0).prefetch(2)
iterators = [iter(dataset) for dataset in (stuck, busy, Dataset.range(9).prefetch(2))]
print(*map(next, iterators))
raise SystemExit(3)
"""


def test_the_process_exits_with_threads_stuck_busy_and_idle(pytestconfig):
    command = [sys.executable, "-c", EXITING_SCRIPT]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert (done.returncode, done.stdout) == (3, "0 0 0\n")
    assert "Traceback" not in done.stderr


FORKING_SCRIPT = """
import os, signal
from orbit_lite.data import Dataset
from orbit_lite.errors import FailedPreconditionError

iterators = [iter(Dataset.range(99).prefetch(2)), iter(Dataset.range(99).map(abs, 2))]
print(*map(next, iterators), flush=True)
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    for iterator in iterators:
        try:
            list(iterator)
        except FailedPreconditionError as error:
            print("fork" in str(error))
print(*map(next, iterators), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_is_told_that_the_threads_are_gone(pytestconfig):
    command = [sys.executable, "-c", FORKING_SCRIPT]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=TIMEOUT)
    assert printed.split() == b"0 0 True True 1 1 1 1".split()


@SOURCES
def test_threads_do_not_pile_up_over_the_parts_of_a_concatenation(source, new_threads):
    dataset = functools.reduce(Dataset.concatenate, [source(3).map(abs, 2)] * 30)
    assert max(len(new_threads()) for _ in dataset) == 2


RUNNING_AHEAD = {
    "a threaded map": lambda d, fn: d.map(fn, 2),
    "before a threaded map": lambda d, fn: d.map(fn).map(abs, 2),
    "prefetch": lambda d, fn: d.map(fn).prefetch(2),
    "both": lambda d, fn: d.map(fn, 2).prefetch(2),
    "two threaded maps": lambda d, fn: d.map(fn, 2).map(abs, 2),
    "two parts": lambda d, fn: d.map(fn, 2).concatenate(d.map(fn).prefetch(2)),
}


@pytest.mark.parametrize("source", [Dataset.range(9), Dataset.range(9).filter(bool)])
@pytest.mark.parametrize("name", RUNNING_AHEAD)
@pytest.mark.parametrize(("owner", "draw"), [("random", random.random), ("numpy", np.random.rand)])
def test_draws_from_a_global_generator_on_a_thread_get_one_notice(
    source, name, owner, draw, caplog
):
    assert len(read(RUNNING_AHEAD[name](source, lambda _: draw()).repeat(3))) >= 24
    (notice,) = caplog.messages
    assert f"the global {owner} generator" in notice
    assert "random_map" in notice


@pytest.mark.parametrize("source", [Dataset.range(9), Dataset.range(9).filter(bool)])
@pytest.mark.parametrize("name", RUNNING_AHEAD)
def test_draws_in_the_consumers_thread_get_no_notice(source, name, caplog):
    dataset = RUNNING_AHEAD[name](source, abs).repeat(5)
    for _ in dataset.map(lambda _: np.random.rand()):
        random.random()
    for _ in dataset.prefetch(3):
        random.random()
    assert not caplog.messages


@SOURCES
@pytest.mark.parametrize("name", RUNNING_AHEAD)
def test_an_iterator_that_has_raised_ends_its_threads_when_dropped(source, name, new_threads):
    errors = [Boom]

    def fail_once(i):
        if i == 2 and errors:
            raise errors.pop()
        return i

    iterator = iter(RUNNING_AHEAD[name](source(99), fail_once))
    gc.disable()
    try:
        with contextlib.suppress(Boom):
            read(iterator)
        assert next(iterator) == 2
        del iterator
        assert not new_threads()
    finally:
        gc.enable()
