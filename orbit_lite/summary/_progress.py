"""One plain line on stderr for each loop and each evaluation."""

import sys
from typing import Any

from orbit_lite.summary._writer import Row, Writer


def printable(text: str) -> str:
    """Escapes what a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class ProgressLines(Writer):
    def __init__(self) -> None:
        self._target: int | None = None

    def start(self, step: int, target: int | None) -> None:
        self._target = target

    def write(self, row: Row) -> None:
        if row.in_step:
            return
        of_target = f"/{self._target}" if row.kind == "train" and self._target else ""
        parts = [f"{row.kind:<5}", f"step {row.step}{of_target}"]
        parts += [
            f"{printable(name)} {_short(value)}"
            for name, value in row.values.items()
            if isinstance(value, int | float)
        ]
        print(" | ".join(parts), file=sys.stderr, flush=True)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
