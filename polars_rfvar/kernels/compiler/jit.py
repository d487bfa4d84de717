"""How kernels are compiled and cached."""

import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from polars_rfvar.kernels.compiler import internals
from polars_rfvar.kernels.compiler.checked import CHECKED

as_int: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # `int` would not widen

# Numba checks only a kernel's own file for changes, not its callees' files, so the name of each
# cache entry carries a digest of the whole package.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES), CHECKED)
_OPTIONS = {"nogil": True, "error_model": "numpy", "boundscheck": CHECKED, **internals.LEAN}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point on first use, and keep the result on disk."""
    internals.tag_cache_entry(function, f"{_DIGEST:08x}")
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache folder: compile in each process
        return numba.njit(**_OPTIONS)(function)
    internals.forgive_cache(compiled)
    return compiled


def helper[Function: Callable[..., Any]](function: Function, *, inline: bool = False) -> Function:
    """Compile a function that only kernels call."""
    compiled = numba.njit(forceinline=inline, **internals.NOT_FROM_PYTHON, **_OPTIONS)(function)
    internals.ignore_constants(compiled)
    return compiled


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into each of its callers."""
    return helper(function, inline=True)


class _CompileNotice(event.Listener):
    """Tell the user, once, why the first call is slow."""

    shown = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if not self.shown and module.startswith("polars_rfvar."):
            self.shown = True
            notice = "polars_rfvar: compiling for this machine. It takes a few seconds, once."
            print(notice, file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
