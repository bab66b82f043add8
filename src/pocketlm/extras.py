"""Libraries that only some commands need."""

import importlib
from typing import Any

from .errors import PocketError


def required(module: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PocketError(
            f"{error.name} is not installed: run pip install {package or module}, "
            'or pip install ".[all]" in the clone'
        ) from None
