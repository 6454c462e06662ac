"""What all commands share: errors, terminals, pipes and signals."""

import contextlib
import io
import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

import orbit_lite as ol
from orbit_lite.checkpoint._reading import Archive
from orbit_lite.cli import main
from tests.cli.helpers import FIXTURE, cli, refusal, saved, shown, write_rows
from tests.helpers import ROOT, finish, run_python, start_python


def each_command(path):
    return [
        ("show", path),
        ("show", path, "--json"),
        ("verify", path),
        ("diff", path, FIXTURE / "run"),
        ("diff", FIXTURE / "run", path),
        ("plot", path, "-o", "never.png"),
    ]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nowhere", "nothing at nowhere"),
        ("ckpt-7", "ckpt-7. Check the path"),
        ("new\nline\x1b[2J", r"new\nline\x1b[2J"),
        ("empty", "empty holds no run"),
        ("notes.txt", "notes.txt is a file, not a run"),
        ("notes.txt/below", "notes.txt/below"),
        ("loop", "loop"),
        ("x" * 300, "x" * 300),
        ("", "the path is empty"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_a_wrong_path_gets_one_line_and_exit_code_2(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("notes.txt").touch()
    Path("loop").symlink_to("loop")
    for command in each_command(path):
        assert cause in refusal(*command)


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 99},
        {"format": "1"},
        {"nodes": []},
        {"nodes": [{"group": [["x", 1]]}, {"value": {"type": "unheard of"}}]},
        {"nodes": [{"group": [["x", 1]]}, {"value": {"type": "array", "member": "lost"}}]},
        {"nodes": [{"group": [["x", 1]]}, {"value": {"keys": [1, 2], "items": [1]}}]},
    ],
)
def test_a_bad_manifest_gets_one_line_and_exit_code_2(tmp_path, changes):
    with zipfile.ZipFile(saved(tmp_path, x=1) / "state.npz") as archive:
        manifest = json.loads(archive.read("manifest.json"))
    with zipfile.ZipFile(tmp_path / "state.npz", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | changes))
    assert str(tmp_path) in refusal("show", tmp_path)
    assert str(tmp_path) in refusal("diff", tmp_path, tmp_path)
    assert cli("verify", tmp_path).code in (1, 2)


def test_an_npz_of_someone_else_gets_one_line(tmp_path):
    np.savez(tmp_path / "other.npz", x=[1])
    assert "not a checkpoint of orbit_lite" in refusal("show", tmp_path / "other.npz")


@pytest.mark.parametrize(
    "line",
    [
        b"step,loss",
        b'{"step": 1, "values": {"loss": null}}',
        b'{"step": 1, "values": {"loss": "0.5"}}',
        b'{"step": 1, "values": {"loss": {"sum": [], "buckets": []}}}',
        b'{"step": 1%s, "values": {}}' % (b"0" * 400),
    ],
    ids=["csv", "null", "string", "histogram", "huge_step"],
)
def test_a_bad_summary_line_gets_one_line_with_its_number(tmp_path, line):
    (tmp_path / "eval.jsonl").write_bytes(b"\n" + line + b"\n")
    assert "Line 2 of" in refusal("show", tmp_path)
    assert "Line 2 of" in refusal("plot", tmp_path, "-o", tmp_path / "a.png")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_summaries_in_another_encoding_get_one_line_that_says_so(tmp_path, encoding):
    (tmp_path / "eval.jsonl").write_text('{"step": 1, "values": {"coût": 1}}', encoding)
    assert "eval.jsonl is not UTF-8" in refusal("show", tmp_path)
    assert cli("verify", tmp_path).code == 1


def test_a_lack_of_memory_is_not_taken_for_a_difference(monkeypatch):
    monkeypatch.setattr(Archive, "read_bits", lambda *_: np.empty(2**62, np.uint8))
    assert "Out of memory" in refusal("diff", FIXTURE / "run", FIXTURE / "run")


def test_a_closed_stdout_is_not_taken_for_damage():
    with contextlib.redirect_stdout(None):
        assert main(["verify", str(FIXTURE)]) == 0


def test_a_folder_that_may_not_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    def scandir(path):  # Tests may run as root, whom no permission stops.
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return real(path)

    (write_rows(tmp_path, loss=[1]) / "private").mkdir()
    real = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert "private: Permission denied" in refusal("verify", tmp_path)


@pytest.mark.parametrize("arguments", [(), ("list",), ("show",), ("plot", "a"), ("diff", "a")])
def test_wrong_arguments_get_one_line_that_points_to_the_help(arguments):
    assert "--help" in refusal(*arguments)


def test_summaries_that_went_through_windows_show_the_same(tmp_path):
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    before = shown(run), cli("show", run), cli("verify", run)
    for file in run.glob("*.jsonl"):
        file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert (shown(run), cli("show", run), cli("verify", run)) == before


def test_of_several_rows_for_a_step_the_last_counts_in_whatever_order(tmp_path):
    lines = [{"step": s, "values": {"x": x}} for s, x in [(2, 9), (3, 3), (1, 1), (2, 2)]]
    (tmp_path / "train.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert ol.summary.read(tmp_path) == {"train/x": [(1, 1), (2, 2), (3, 3)]}
    assert cli("show", tmp_path).row("train/x") == ["3", "3", "1", "1", "3", "3"]


def test_names_stay_text_and_columns_stay_aligned(tmp_path):
    names = ["損失", "e\u0301", "\x1b[2J\n", "a/$b$", "\ud800"]
    write_rows(tmp_path, **{name: [1] for name in names})
    assert [
        line.partition("1     1")[0] for line in cli("show", tmp_path).out.splitlines()[5:]
    ] == [
        "train/損失            ",
        "train/e\u0301               ",
        "train/\\x1b[2J\\n       ",
        "train/a/$b$           ",
        "train/\\ud800          ",
    ]
    assert list(shown(tmp_path)["metrics"]) == [f"train/{name}" for name in names]


def test_a_very_long_name_is_whole_and_does_not_widen_the_other_rows(tmp_path):
    write_rows(tmp_path, **{"x" * 500: [1], "loss": [1]})
    long, short = cli("show", tmp_path).out.splitlines()[-2:]
    assert "x" * 500 in long
    assert len(short) < 80


def test_a_stdout_that_cannot_encode_a_name_gets_its_escapes(tmp_path):
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(out):
        assert main(["show", str(write_rows(tmp_path / "é", 損失=[1], loss=[1]))]) == 0
    lines = out.buffer.getvalue().splitlines()
    assert lines[-2].startswith(rb"train/\u640d\u5931 ")
    assert len(lines[-2]) == len(lines[-1])


def test_the_commands_import_no_optional_package():
    program = """
import sys
import attrs, numpy
before = set(sys.modules)
from orbit_lite.cli import main
run, arrays = sys.argv[1:]
commands = ["show", run], ["show", arrays], ["verify", arrays], ["diff", arrays, arrays]
assert not any([main(command) for command in commands])
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(new - set(sys.stdlib_module_names) - {"numpy"}))
"""
    out, _ = run_python("-c", program, FIXTURE / "run", FIXTURE / "frameworks")
    assert out.splitlines()[-1] == "['orbit_lite']"


@pytest.fixture
def printing(tmp_path):
    """`python -m orbit_lite`, in the middle of more output than a pipe holds."""
    write_rows(tmp_path, **{f"{number:0200}": [1] for number in range(3000)})
    process = start_python("-m", "orbit_lite", "show", tmp_path)
    assert process.stdout.readline().endswith("step 1\n")
    return process


def test_a_closed_pipe_ends_it_quietly(printing):
    printing.stdout.close()
    with printing:
        assert printing.stderr.read() == ""
    assert printing.returncode == 128 + signal.SIGPIPE


def test_ctrl_c_ends_it_quietly(printing):
    printing.send_signal(signal.SIGINT)
    assert finish(printing, 128 + signal.SIGINT)[1] == ""


def test_the_installed_command_is_main_and_the_module_exits_with_its_code():
    assert "orbit-lite = orbit_lite.cli:main" in (ROOT / "setup.cfg").read_text()
    out, err = run_python("-m", "orbit_lite", "show", "nowhere", code=2)
    assert (out, err) == ("", "orbit-lite: There is nothing at nowhere. Check the path.\n")
