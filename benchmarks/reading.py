"""Reading a million summary rows against 100,000: time and memory for each row."""

import contextlib
import importlib.util
import io
import json
import random
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import orbit_lite as ol
from benchmarks._compare import medians, report
from orbit_lite.cli import main

FEW, MANY = 100_000, 1_000_000
# Growth in step with the size is 1. Growth with its square would be 10.
TARGET = 1.5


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


def peak_bytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare(root):
    folders = {count: root / str(count) for count in (FEW, MANY)}
    for count, folder in folders.items():
        write_rows(folder, count)
    names = ["show", "verify", *(["plot"] if importlib.util.find_spec("matplotlib") else [])]
    readers = {"summary.read": ol.summary.read, **{name: partial(command, name) for name in names}}
    timed = {"json.loads alone": parse_alone, **readers}
    seconds = medians({(r, n): partial(timed[r], folders[n]) for r in timed for n in folders}, 3)

    report(f"{MANY:,} rows", {name: seconds[name, MANY] for name in timed}, "json.loads alone")
    for name in readers:
        per_row = {f"{count:,} rows": seconds[name, count] / count for count in folders}
        report(f"Time for each row: {name}", per_row, f"{FEW:,} rows", {f"{MANY:,} rows": TARGET})

    size = (folders[MANY] / "train.jsonl").stat().st_size
    print(f"\nPeak memory for each row, at {FEW:,} and {MANY:,} rows of {size / MANY:.0f} bytes")
    for name, read in readers.items():
        few, many = (peak_bytes(partial(read, folders[count])) / count for count in folders)
        verdict = f"target {TARGET:g}x: {'met' if many / few <= TARGET else 'MISSED'}"
        print(
            f"  {name:<12} {few:7.2f} B {many:7.2f} B {many / few:6.2f}x  ({verdict})", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary))
