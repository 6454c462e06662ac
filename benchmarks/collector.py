"""A collector's rounds when one job in ten is 20x slower, ended early and waiting for all."""

import concurrent.futures
import multiprocessing
import statistics
import time

import orbit_lite as ol
from benchmarks._compare import medians, report

FAST, SLOW = 0.01, 0.2
TASKS = [(number, SLOW if number % 10 == 0 else FAST) for number in range(1000)]
ROUNDS = 5


def runner(task, *_):
    """Sleeps, as a job does that waits for a compiler or a simulator."""
    time.sleep(task[1])
    return task, 1, None, 1


def measure(size, workers):
    samples, kept = [], []

    def waiting_for_all():
        samples[:] = [waiting.collect_data(None)[0] for _ in range(ROUNDS)]

    def by_hand():
        for sample in samples:
            list(executor.map(runner, sample))

    def ending_early():
        # Back to back, so that a round pays for the stragglers of the one before.
        kept.extend(early.collect_data(None)[1].successes / size for _ in range(ROUNDS))

    arguments = TASKS, size, runner, list
    spawn = multiprocessing.get_context("spawn")
    with (
        concurrent.futures.ProcessPoolExecutor(workers, spawn) as executor,
        ol.workers.DataCollector(*arguments, num_workers=workers, wait_for_all=True) as waiting,
        ol.workers.DataCollector(*arguments, num_workers=workers) as early,
    ):
        contestants = {
            "waiting for all": waiting_for_all,
            "ProcessPoolExecutor.map": by_hand,
            "ending early": ending_early,
        }
        seconds = {name: total / ROUNDS for name, total in medians(contestants, 3).items()}
    report(f"A round of {size} jobs on {workers} workers, same samples", seconds, "waiting for all")
    print(f"  Ending early kept {statistics.mean(kept):.0%} of the examples.")


if __name__ == "__main__":
    for size, workers in (20, 2), (50, 8):
        measure(size, workers)
