"""Event files for TensorBoard: a view of one file of the record, which mends itself from that.

The files hold the record's values in order of step, up to some step. Whenever that is in doubt,
they are cut back and the rest is written again. Readers that are already running keep their place
in a file, so a file that was cut is neither removed nor added to. The next one tells them what to
forget.
"""

import contextlib
import importlib.util
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from orbit_lite import _files
from orbit_lite.summary import _event_format, _record
from orbit_lite.summary._writer import Kind, Row, Writer

_FOLDER = "tensorboard"
_PREFIX, _SUFFIX = "events.out.tfevents.", ".orbit_lite"
_LONGEST_NAME = 48
_PLAIN_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789_-.")


def is_wanted_by_default() -> bool:
    """Whether the `tensorboard` extra is installed. It is never imported."""
    try:
        return importlib.util.find_spec("tensorboardX") is not None
    except ImportError:
        return False


class EventFiles(Writer):
    """Takes the rows of one kind, each after the record has."""

    def __init__(self, record: Path, kind: Kind, evaluators: Iterable[str], is_on: bool) -> None:
        """While it is off, it still cuts void rows out of files that were written earlier."""
        self._record = record
        self._folder = record.parent / _FOLDER
        self._kind = kind
        self._own_runs = [kind, *(_run_name(kind, name) for name in evaluators)]
        self._is_on = is_on
        # Empty while the files may differ from the record.
        self._runs: dict[str, _Run] = {}
        self._places: dict[str, tuple[str, str]] = {}
        self._held: list[Row] = []
        self._awaited_step: int | None = None

    def start(self, step: int, target: int | None) -> None:
        """Catches up with rows that came without event files, even if no more will come."""
        if self._is_on and not self._runs and self._record.exists():
            with self._changing():
                times = [path.stat().st_mtime for run in self._on_disk() for path in run.files()]
                if max(times, default=0) < self._record.stat().st_mtime:
                    self._catch_up(step + 1)

    def write(self, row: Row) -> None:
        if self._is_on and row.kind == self._kind:
            self._held.append(row)
            if row.step == self._awaited_step:
                return
            self._write_held()
            if self._kind == "eval":  # evaluate() holds no lock, so another process may write next.
                self.flush()

    @contextlib.contextmanager
    def awaiting_output(self, step: int) -> Iterator[None]:
        """A row of `step` waits for the output. Readers complain of a value that is replaced."""
        self._awaited_step = step
        try:
            yield
        finally:
            self._awaited_step = None

    def flush(self) -> None:
        """There is no need to sync, since the record can mend what a power cut takes."""
        self._write_held()
        for run in self._runs.values():
            run.close()

    def cut_after(self, step: int) -> None:
        with self._changing():
            self._forget()
            for run in self._on_disk():
                run.cut(step + 1, with_last=False)

    def _write_held(self) -> None:
        rows, self._held = self._held, []
        values = {name: value for row in rows for name, value in row.values.items()}
        if values:
            step = rows[0].step
            with self._changing():
                if self._runs and all(run.can_take(step) for run in self._runs.values()):
                    for run, tagged in self._by_run(values):
                        run.append(step, tagged)
                else:
                    self._catch_up(step)

    def _catch_up(self, step: int) -> None:
        """Writes the record again from `step`, or from where the files end if that is earlier."""
        self._forget()
        runs = [*(_Run(self._folder / name) for name in self._own_runs), *self._on_disk()]
        self._runs = {run.folder.name: run for run in runs}
        # A kill may have come between two rows of the last step.
        times = {run: run.cut(step, with_last=True) for run in self._runs.values()}
        first = min(run.step for run in times)
        by_step: dict[int, dict[str, Any]] = {}
        for row_step, values in _record.rows(self._record, first):
            if row_step >= first:
                by_step.setdefault(row_step, {}).update(values)
        for row_step, values in sorted(by_step.items()):
            for run, tagged in self._by_run(values):
                if row_step >= run.step:
                    run.append(row_step, tagged, times[run].get(row_step))

    def _by_run(self, values: Mapping[str, Any]) -> Iterator[tuple["_Run", dict[str, Any]]]:
        parts: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            run, tag = self._places.get(name) or self._places.setdefault(name, self._place(name))
            _add(parts.setdefault(run, {}), tag, value)
        return ((self._runs[run], tagged) for run, tagged in parts.items())

    def _place(self, name: str) -> tuple[str, str]:
        """The run and the tag. An evaluator's own name may have slashes too."""
        evaluator = name
        while "/" in evaluator:
            evaluator = evaluator.rpartition("/")[0]
            if (run := _run_name(self._kind, evaluator)) in self._runs:
                return run, name[len(evaluator) + 1 :]
        return self._kind, name

    def _on_disk(self) -> list["_Run"]:
        """Also the runs of evaluators that this program does not have."""
        return [_Run(folder) for folder in self._folder.glob(f"{self._kind}*")]

    def _forget(self) -> None:
        runs, self._runs, self._places = self._runs, {}, {}
        for run in runs.values():
            run.close()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._forget()
            with _files.explained(f"write the event files in {self._folder}"):
                raise


def _add(tagged: dict[str, Any], tag: str, value: Any) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            _add(tagged, f"{tag}/{index}", item)
    else:
        tagged[tag] = value


def _run_name(kind: Kind, evaluator: str) -> str:
    """One folder for each name, also where the file system ignores case or joins accents."""
    kept = evaluator[:_LONGEST_NAME]
    if kept == evaluator and _PLAIN_CHARACTERS.issuperset(kept):
        return f"{kind}-{kept}"
    kept = "".join(char if char.isprintable() and char not in "/\\" else "_" for char in kept)
    return f"{kind}-{kept}~{zlib.crc32(evaluator.encode(errors='surrogatepass')):08x}"


class _Run:
    """What TensorBoard calls a run: a folder whose files it reads in order of name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # No earlier step may be appended.
        self.step = 0
        self._values_at_step: dict[str, Any] = {}
        self._path: Path | None = None
        self._file: BinaryIO | None = None
        self._left_with: list[tuple[Path, int]] = []

    def files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))

    def cut(self, step: int, with_last: bool) -> dict[int, float]:
        """Drops `step` and all after it, and returns their wall times.

        `with_last` drops the last step that the files have, if that is earlier.
        """
        files, times = self.files(), {}
        place: tuple[Path, int] | None = None
        last = -1
        for path in files:
            for offset, found, wall_time in _event_format.summaries_in(path):
                if found >= step:
                    times[found] = wall_time
                if last < step and found != last and (with_last or found >= step):
                    place, last, times = (path, offset), found, {found: wall_time}
        if place is not None:
            for path in reversed(files[files.index(place[0]) :]):
                os.truncate(path, place[1] if path == place[0] else 0)
        self.step, self._left_with = max(0, min(step, last)), self._newest()
        return times

    def can_take(self, step: int) -> bool:
        return step >= self.step and (self._file is not None or self._newest() == self._left_with)

    def append(self, step: int, values: dict[str, Any], wall_time: float | None = None) -> None:
        wall_time = wall_time or time.time()
        data = b"" if self._path else _event_format.header(wall_time, self.step)
        if step > self.step:
            self.step, self._values_at_step = step, {}
        is_repeat = not self._values_at_step.keys().isdisjoint(values)
        self._values_at_step |= values
        if is_repeat:
            data += _event_format.restart(wall_time, step)
        data += _event_format.summary(
            wall_time, step, self._values_at_step if is_repeat else values
        )
        file = self._file or self._open()
        file.write(data)
        file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # That of a write, which has been raised already.
                file.close()
            self._left_with = self._newest()

    def _open(self) -> BinaryIO:
        if self._path is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Two starts may fall in one second, and two machines' clocks may differ.
            taken = [int(path.name[len(_PREFIX) : -len(_SUFFIX)]) for path in self.files()]
            number = max(int(time.time()), max(taken, default=0) + 1)
            self._path = self.folder / f"{_PREFIX}{number:010d}{_SUFFIX}"
        self._file = open(self._path, "ab")  # noqa: SIM115
        return self._file

    def _newest(self) -> list[tuple[Path, int]]:
        return [(path, path.stat().st_size) for path in self.files()[-1:]]
