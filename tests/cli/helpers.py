"""Calling the command line in this process, and small runs to call it on."""

import contextlib
import io
import json
import re
import tracemalloc
from typing import NamedTuple

import pytest

import orbit_lite as ol
from orbit_lite.cli import main
from tests.fixtures.programs import Holder
from tests.helpers import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def row(self, first_cell):
        """The other cells that the table's row has."""
        rows = (re.split(r"  +", line) for line in self.out.splitlines())
        return next((row[1:] for row in rows if row[0] == first_cell), None)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(list(map(str, arguments)))
    return Result(code, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """Returns the one line that a command fails with."""
    code, _, err = cli(*arguments)
    assert code == 2
    assert re.fullmatch(r"orbit-lite: [^\n]+\n", err)
    assert "Errno" not in err
    return err


def shown(path):
    code, out, err = cli("show", path, "--json")
    assert (code, err) == (0, "")
    return json.loads(out, parse_constant=pytest.fail)


def saved(folder, **values):
    return ol.Checkpoint(**{name: Holder(value) for name, value in values.items()}).save(folder)


def write_rows(folder, kind="train", **series):
    """Writes `{name: values}`, at the steps from 1."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{kind}.jsonl", "w") as file:
        for step, values in enumerate(zip(*series.values(), strict=True), 1):
            row = {"step": step, "values": dict(zip(series, values, strict=True))}
            print(json.dumps(row), file=file)
    return folder


def flip_a_bit_of(checkpoint, data):
    file = checkpoint / "state.npz"
    contents = bytearray(file.read_bytes())
    contents[contents.rindex(data) + len(data) - 1] ^= 1
    file.write_bytes(contents)


def with_peak_memory(*arguments):
    tracemalloc.start()
    try:
        return cli(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
