"""Import an optional dependency, or say how to install it."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. In a clone of polars_rfvar, run: pip install ".[{extra}]"'
        ) from error
