"""A real terminal and a log file to show progress on, with a clock that the test moves."""

import contextlib
import os
import pty
import sys
import termios
import threading

from orbit_lite.summary import _progress

_MARK = b"\0"


def as_shown(text):
    """The lines that a terminal is left with. A carriage return goes back and erases nothing."""
    lines = []
    for written in text.split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return lines


class Screen:
    """Stands in for stderr. With `columns` it is a terminal, and otherwise a pipe."""

    def __init__(self, monkeypatch, columns=None):
        self._reading, writing = os.pipe() if columns is None else pty.openpty()
        self.stream = open(writing, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        if columns is not None:
            self.resize(columns)
        self.now = 0.0
        self._monkeypatch = monkeypatch
        self._data = b""
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        monkeypatch.setattr(sys, "stderr", self.stream)
        monkeypatch.setattr(_progress, "monotonic", lambda: self.now)
        monkeypatch.setattr(_progress, "_TICK_SECONDS", 0.002)

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._reading, 2**16):
                with self._changed:
                    self._data += data
                    self._changed.notify_all()

    def stop_ticking(self):
        """Leaves only the looks at a start, a line and the end, which makes rates exact."""
        self._monkeypatch.setattr(_progress, "_TICK_SECONDS", 600)

    def resize(self, columns):
        termios.tcsetwinsize(self.stream, (24, columns))

    def _text(self):
        return self._data.replace(_MARK, b"").decode(errors="ignore")

    def text(self):
        """All that has been written until now."""
        with self._changed:
            marks = self._data.count(_MARK)
        os.write(self.stream.fileno(), _MARK)
        with self._changed:
            assert self._changed.wait_for(lambda: self._data.count(_MARK) > marks, 60)
            return self._text()

    def lines(self):
        *lines, unended = as_shown(self.text())
        assert not unended
        return lines

    def wait_for(self, *parts):
        return self.wait_until(lambda line: all(part in line for part in parts))

    def wait_until(self, condition):
        """Returns the last line, once it meets `condition`."""

        def found():
            last = ["", *filter(None, as_shown(self._text()))][-1]
            return last if condition(last) else None

        with self._changed:
            line = self._changed.wait_for(found, 60)
            assert line, as_shown(self._text())
            return line

    def close(self):
        self.stream.close()
        self._reader.join()
        os.close(self._reading)
