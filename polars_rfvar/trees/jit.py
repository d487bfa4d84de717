"""How kernels are compiled and cached."""

import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.core.types.misc import unliteral

Function = TypeVar("Function", bound=Callable[..., Any])
as_int: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # `int` would not widen

# Numba checks only a kernel's own file for changes, not its callees' files, so the name of each
# cache entry carries a digest of the whole package.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))

# Kernels allocate nothing, so they need no reference counting (`_nrt`).
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile an entry point on first use, and keep the result on disk."""
    function.__qualname__ += f"_{_DIGEST:08x}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache folder: compile in each process
        return numba.njit(**_OPTIONS)(function)


def helper(function: Function, *, inline: bool = False) -> Function:
    """Compile a function that only kernels call."""
    compiled: Any = numba.njit(no_cpython_wrapper=True, forceinline=inline, **_OPTIONS)(function)
    # Left alone, Numba compiles a further copy for each constant that is passed in.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: resolve(
        tuple(map(unliteral, args)), keywords
    )
    return compiled


def inlined(function: Function) -> Function:
    """Compile a helper into each of its callers."""
    return helper(function, inline=True)


class _CompileNotice(event.Listener):
    """Tell the user, once, why the first call is slow."""

    shown = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if not self.shown and module.startswith(__package__):
            self.shown = True
            print(
                "polars_rfvar: compiling for this machine. It takes a few seconds, once.",
                file=sys.stderr,
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
