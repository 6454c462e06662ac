"""Public names whose modules load on first use, so that a run imports only what it needs."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns a package's `__getattr__` and `__dir__`.

    `homes` gives each name's module. Any other name in `__all__` is itself a submodule.
    """
    names = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in names["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        return names.setdefault(name, getattr(module, name) if name in homes else module)

    return load, lambda: list(names["__all__"])
