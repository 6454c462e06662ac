"""Optional packages, imported where they are used."""

import importlib
from typing import Any

from orbit_lite.errors import MissingExtraError


def require(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs {error.name}, which is not installed. In a clone of orbit_lite, run: "
            f'pip install ".[{extra}]"'
        ) from error
