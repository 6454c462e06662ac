"""`LocalWorkerPool` against `ProcessPoolExecutor`, with two workers each."""

import concurrent.futures
import functools
import multiprocessing

import orbit_lite as ol
from benchmarks._compare import medians, report

FLOOR, OURS = "ProcessPoolExecutor", "LocalWorkerPool"


def compute(rounds):
    total = 0
    for number in range(rounds):
        total += number * number % 7
    return total


class Worker:
    compute = staticmethod(compute)


def all_at_once(submit, count, rounds):
    for future in [submit(rounds) for _ in range(count)]:
        future.result()


def one_by_one(submit, count, rounds):
    for _ in range(count):
        submit(rounds).result()


def main():
    sample = 10**6
    rounds = round(sample * 0.05 / medians({"": lambda: compute(sample)})[""])
    spawn = multiprocessing.get_context("spawn")
    with (
        concurrent.futures.ProcessPoolExecutor(2, spawn) as executor,
        ol.workers.LocalWorkerPool(Worker, 2) as pool,
        ol.workers.LocalWorkerPool(Worker, 2, task_timeout=60) as timed_pool,
    ):
        submitters = {
            FLOOR: functools.partial(executor.submit, compute),
            OURS: functools.partial(pool.submit, "compute"),
            "with a task_timeout": functools.partial(timed_pool.submit, "compute"),
        }
        for title, run, count, size, target in [
            ("An empty task, of 2,000 submitted at once", all_at_once, 2000, 0, 1.5),
            ("An empty task, submitted when the last is done", one_by_one, 1000, 0, 1.5),
            ("A task that computes for 50 ms, of 40", all_at_once, 40, rounds, 1 / 0.95),
        ]:
            seconds = medians(
                {
                    name: functools.partial(run, submit, count, size)
                    for name, submit in submitters.items()
                },
                rounds=11,
            )
            per_task = {name: value / count for name, value in seconds.items()}
            report(title, per_task, FLOOR, dict.fromkeys(list(submitters)[1:], target))


if __name__ == "__main__":
    main()
