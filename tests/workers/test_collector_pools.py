"""The collector on real worker processes."""

import functools
import os
import signal
import time

import pytest

import orbit_lite as ol
from orbit_lite import errors
from tests.helpers import finish, start_python

pytest.importorskip("cloudpickle")


def test_all_copies_of_a_task_see_none_and_then_the_stored_values():
    def runner(task, policy, baseline, moving_average):
        return (task, policy, baseline, moving_average), 1, 2, 3

    with ol.workers.DataCollector(["t"] * 100, 9, runner, tuple, num_workers=4) as collector:
        assert collector.collect_data("p")[0] == (("t", "p", None, None),) * 9
        assert collector.collect_data("q")[0] == (("t", "q", 1, 2),) * 9


def runner_class():
    class Runner:
        def __init__(self, first):
            self.calls = first

        def __call__(self, *_):
            self.calls += 1
            return (os.getpid(), self.calls), 1, 1, 1

    return Runner


@pytest.mark.parametrize(
    "runner", [runner_class()(10), functools.partial(runner_class(), 10)], ids=["object", "class"]
)
def test_a_runner_lives_once_in_a_worker_until_the_collector_closes(runner):
    with ol.workers.DataCollector(range(3), 2, runner, list, num_workers=1) as collector:
        examples = collector.collect_data(None)[0] + collector.collect_data(None)[0]
    processes, calls = zip(*examples, strict=True)
    assert calls == (11, 12, 13, 14)
    with pytest.raises(ProcessLookupError):
        os.kill(processes[0], 0)
    collector.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        collector.collect_data(None)


def test_a_runner_that_cannot_be_made_fails_the_constructor():
    with pytest.raises(errors.WorkerError, match="missing 1 required positional argument"):
        ol.workers.DataCollector([1], 1, runner_class(), list)


def test_the_users_pool_runs_a_method_or_a_function_and_stays_open():
    class Worker:
        def compile(self, task, *_):
            return f"method {task}", 1, 1, 1

    with ol.workers.LocalWorkerPool(Worker, 1) as pool:
        for runner, expected in [
            ("compile", "method a"),
            (lambda task, *_: (f"function {task}", 1, 1, 1), "function a"),
        ]:
            with ol.workers.DataCollector(["a"], 1, runner, list, pool=pool) as collector:
                assert collector.collect_data(None)[0] == [expected]
        with pytest.raises(errors.NoResultsError, match="Did you mean 'compile'"):
            ol.workers.DataCollector([1], 1, "compiel", list, pool=pool).collect_data(None)


def test_a_straggler_runs_on_and_joins_a_later_round(tmp_path):
    def runner(task, policy, *_):
        while (task, policy) == (0, "first") and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return (task, policy), 1, 1, 1

    with ol.workers.DataCollector(
        range(10), 10, runner, list, num_workers=2, use_stale_results=True, deadline=None
    ) as collector:
        _, report = collector.collect_data("first")
        ((task, future),) = collector.unfinished_work
        assert (task, report.successes, report.stragglers) == (0, 9, 1)
        (tmp_path / "go").touch()
        future.result()
        assert collector.collect_data("second")[0][-1] == (0, "first")


def test_a_hung_job_is_killed_by_the_task_timeout():
    with (
        ol.workers.DataCollector(
            [1], 1, lambda *_: time.sleep(1000), list, task_timeout=0.1, wait_for_all=True
        ) as collector,
        pytest.raises(errors.NoResultsError, match="TaskTimeoutError"),
    ):
        collector.collect_data(None)


def test_the_deadline_ends_a_real_wait_and_closing_reports_no_failure(caplog):
    with ol.workers.DataCollector(
        [1, 2], 2, lambda *_: time.sleep(1000), list, num_workers=1, deadline=0.05
    ) as collector:
        with pytest.raises(errors.NoResultsError, match="2 did not finish in time"):
            collector.collect_data(None)
        assert len(collector.unfinished_work) == 2
    assert (collector.unfinished_work, caplog.messages) == ([], [])


def test_ctrl_c_ends_the_wait_and_the_workers():
    program = """
import os, signal, time
import orbit_lite as ol
signal.signal(signal.SIGINT, signal.default_int_handler)
def runner(*_):
    print(os.getpid(), flush=True)
    time.sleep(1000)
with ol.workers.DataCollector([1], 1, runner, list, wait_for_all=True) as collector:
    collector.collect_data(None)
"""
    process = start_python("-c", program)
    worker = int(process.stdout.readline())
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, -signal.SIGINT)[1].endswith("KeyboardInterrupt\n")
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
