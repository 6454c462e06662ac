"""Times rivals in turn within one run, and prints ratios of medians."""

import statistics
import time


def medians(contestants, rounds=7):
    """Returns each function's median seconds. Taking turns spreads a machine's noise over all."""
    times = {name: [] for name in contestants}
    for round_number in range(rounds + 1):
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            if round_number:  # The first round warms up.
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def report(title, seconds, floor, targets=None):
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, value in seconds.items():
        ratio = value / seconds[floor]
        line = f"  {name:<{width}}  {_with_unit(value):>10}  {ratio:8.2f}x"
        if target := (targets or {}).get(name):
            line += f"  (target {target:g}x: {'met' if ratio <= target else 'MISSED'})"
        print(line, flush=True)


def _with_unit(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3), ("us", 1e-6)]:
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
