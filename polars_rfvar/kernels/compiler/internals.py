"""Every use of a part of Numba that is not documented. `pyproject.toml` caps its version."""

from typing import Any

from numba.core.types.misc import unliteral

# Kernels allocate nothing, so they need no reference counting, and nothing calls them from C.
LEAN = {"_nrt": False, "no_cfunc_wrapper": True}
NOT_FROM_PYTHON = {"no_cpython_wrapper": True}


def tag_cache_entry(function: Any, tag: str) -> None:
    """Numba names a cache file after its function."""
    function.__qualname__ += f"_{tag}"


def ignore_constants(compiled: Any) -> None:
    """Left alone, Numba compiles a further copy for each constant that is passed in."""
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda args, named: resolve(tuple(map(unliteral, args)), named)


def processor_features(context: Any) -> list[str]:
    return context.codegen().magic_tuple()[2].split(",")


def raise_index_error(context: Any, builder: Any, message: str) -> None:
    context.call_conv.return_user_exc(builder, IndexError, (message,))
