"""A pointer that knows its array's ends. With POLARS_RFVAR_CHECKED=1, every pointer is one."""

import operator
import os
from typing import Any

from numba import types
from numba.extending import intrinsic, models, overload, register_model

from polars_rfvar.kernels.compiler.internals import raise_index_error

CHECKED = os.environ.get("POLARS_RFVAR_CHECKED") == "1"


class CheckedPointer(types.Type):
    """The Numba type of an address, with its array's first address and the one past its last."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"CheckedPointer({dtype})")


@register_model(CheckedPointer)
class _CheckedModel(models.StructModel):
    def __init__(self, manager: Any, kind: CheckedPointer) -> None:
        members = [(name, types.CPointer(kind.dtype)) for name in ("here", "first", "end")]
        super().__init__(manager, kind, members)


def address(context: Any, builder: Any, pointer: Any, index: Any, count: int = 1) -> Any:
    """Emit the address of `count` items from `pointer[index]` on, checked if the mode is on."""
    if not CHECKED:
        return builder.gep(pointer, [index])
    here, first, end = (builder.extract_value(pointer, member) for member in range(3))
    start = builder.gep(here, [index])
    below = builder.icmp_unsigned("<", start, first)
    above = builder.icmp_unsigned(">", builder.gep(start, [index.type(count)]), end)
    with builder.if_then(builder.or_(below, above), likely=False):
        raise_index_error(context, builder, "a kernel's pointer is out of bounds")
    return start


@intrinsic
def _item(_: Any, pointer: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return address(context, builder, *args)

    return types.CPointer(pointer.dtype)(pointer, types.int64), emit


def _get(pointer: Any, index: Any) -> Any:
    return _item(pointer, index)[0]


def _set(pointer: Any, index: Any, value: Any) -> Any:
    _item(pointer, index)[0] = value


@overload(operator.getitem)
def _reading(pointer: Any, index: Any) -> Any:
    return _get if isinstance(pointer, CheckedPointer) else None


@overload(operator.setitem)
def _writing(pointer: Any, index: Any, value: Any) -> Any:
    return _set if isinstance(pointer, CheckedPointer) else None
