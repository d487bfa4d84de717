"""Every use of a part of Numba that is not documented. `pyproject.toml` caps its version."""

from contextlib import suppress
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

from numba.core import config
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.types.misc import unliteral

# Kernels allocate nothing, so they need no reference counting, and nothing calls them from C.
LEAN = {"_nrt": False, "no_cfunc_wrapper": True}


class _Unoptimised(JITCodeLibrary):
    """A helper runs only as a part of a kernel, so it needs no machine code of its own."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def define_pipelines(self) -> Any:
        name = self.state.func_id.func_qualname
        self.state.library = _Unoptimised(self.state.targetctx.codegen(), name)
        return super().define_pipelines()


NOT_FROM_PYTHON = {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}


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


def processor_features() -> list[str]:
    """Those that kernels are compiled for, such as "+avx2"."""
    chosen = getattr(config, "CPU_FEATURES", None)
    return (get_host_cpu_features() if chosen is None else chosen).split(",")


def raise_index_error(context: Any, builder: Any, message: str) -> None:
    context.call_conv.return_user_exc(builder, IndexError, (message,))
