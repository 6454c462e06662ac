"""Reading a million summary rows against 100,000: time and memory for each row."""

import contextlib
import importlib.util
import io
import json
import os
import random
import statistics
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import orbit_lite as ol
from benchmarks._compare import report
from orbit_lite.cli import main

FEW, MANY = 100_000, 1_000_000
# Growth in step with the size is 1. Growth with its square would be 10.
TARGET = 1.5
# A process's size is known to about a megabyte, so fewer bytes for each row count as this many.
LEAST_BYTES = 10


def write_rows(folder, count):
    folder.mkdir()
    rng = random.Random(0)
    with open(folder / "train.jsonl", "w") as file:
        for step in range(1, count + 1):
            values = {"loss": rng.random(), "accuracy": rng.random()}
            print(json.dumps({"step": step, "values": values}), file=file)


def command(name, folder):
    options = ["-o", str(folder / "curves.png")] if name == "plot" else []
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([name, str(folder), *options]) == 0


def parse_alone(folder):
    with open(folder / "train.jsonl") as file:
        for line in file:
            json.loads(line)


def cost(read, folder):
    """The processor seconds and peak bytes of a child that reads."""
    if not (child := os.fork()):
        try:
            read(folder)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    assert status == 0
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit


def compare(root):
    folders = {count: root / str(count) for count in (1, FEW, MANY)}
    for count, folder in folders.items():
        write_rows(folder, count)
    names = ["show", "verify", *(["plot"] if importlib.util.find_spec("matplotlib") else [])]
    readers = {"summary.read": ol.summary.read, **{name: partial(command, name) for name in names}}
    for read in readers.values():
        read(folders[1])  # The children inherit the imports.
    timed, seconds, peaks = {"json.loads alone": parse_alone, **readers}, {}, {}
    for name, read in timed.items():
        costs = {count: [] for count in folders}
        for count in (1, FEW, FEW, MANY, FEW, FEW):  # A long reading evens out its own noise.
            costs[count].append(cost(read, folders[count]))
        for count, each in costs.items():
            seconds[name, count], peaks[name, count] = map(
                statistics.median, zip(*each, strict=True)
            )

    report(f"{MANY:,} rows", {name: seconds[name, MANY] for name in timed}, "json.loads alone")
    for name in readers:
        per_row = {f"{count:,} rows": seconds[name, count] / count for count in (FEW, MANY)}
        report(f"Time for each row: {name}", per_row, f"{FEW:,} rows", {f"{MANY:,} rows": TARGET})

    size = (folders[MANY] / "train.jsonl").stat().st_size
    print(f"\nPeak memory for each row, at {FEW:,} and {MANY:,} rows of {size / MANY:.0f} bytes")
    for name in readers:
        few, many = ((peaks[name, count] - peaks[name, 1]) / count for count in (FEW, MANY))
        ratio = max(many, LEAST_BYTES) / max(few, LEAST_BYTES)
        verdict = f"target {TARGET:g}x: {'met' if ratio <= TARGET else 'MISSED'}"
        print(f"  {name:<12} {few:7.2f} B {many:7.2f} B {ratio:6.2f}x  ({verdict})", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary))
