"""Every use of a part of Numba that is not documented. `pyproject.toml` caps its version."""

from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

from numba.core.types.misc import unliteral

# Kernels allocate nothing, so they need no reference counting, and nothing calls them from C.
LEAN = {"_nrt": False, "no_cfunc_wrapper": True}
NOT_FROM_PYTHON = {"no_cpython_wrapper": True}


def tag_cache_entry(function: Any, tag: str) -> None:
    """Numba names a cache file after its function."""
    function.__qualname__ += f"_{tag}"


def forgive_cache(compiled: Any) -> None:
    """A cache that is damaged, or cannot be written, only means compiling again."""
    cache = compiled._cache
    load, save = cache.load_overload, cache.save_overload

    def load_or_clear(*given: Any) -> Any:
        try:
            return load(*given)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                cache.flush()

    def save_if_possible(*given: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            save(*given)

    cache.load_overload, cache.save_overload = load_or_clear, save_if_possible


def ignore_constants(compiled: Any) -> None:
    """Left alone, Numba compiles a further copy for each constant that is passed in."""
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda args, named: resolve(tuple(map(unliteral, args)), named)


def processor_features(context: Any) -> list[str]:
    return context.codegen().magic_tuple()[2].split(",")


def raise_index_error(context: Any, builder: Any, message: str) -> None:
    context.call_conv.return_user_exc(builder, IndexError, (message,))
