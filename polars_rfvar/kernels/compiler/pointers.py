"""Raw pointers for inner loops.

A Numba array costs seven machine words a call and a sign check an index; a pointer costs one word
and no check. Entry kernels convert their arguments with `raw`, and helpers index flat memory.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from polars_rfvar.kernels.compiler.checked import CHECKED, CheckedPointer

Pointer = Any
_POINTER = CheckedPointer if CHECKED else types.CPointer


def _raw_type(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return _POINTER(kind.dtype) if kind.layout == "C" else None
    if isinstance(kind, types.BaseNamedTuple):
        return types.BaseTuple.from_types([_raw_type(item) for item in kind], kind.instance_class)
    return kind


def _raw_value(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        members = [array.data, array.data, builder.gep(array.data, [array.nitems])]
        return cgutils.pack_struct(builder, members) if CHECKED else array.data
    if isinstance(kind, types.BaseNamedTuple):
        items = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        converted = [_raw_value(context, builder, *item) for item in items]
        return context.make_tuple(builder, _raw_type(kind), converted)
    return value


@intrinsic
def raw(_: Any, value: Any) -> Any:
    """Turn a C-contiguous array, or each one in a named tuple, into a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _raw_value(context, builder, value, args[0])

    return _raw_type(value)(value), emit


def _moved(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.gep(builder.extract_value(pointer, 0) if CHECKED else pointer, [count])


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """Move a pointer on by `count` items."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        moved = _moved(builder, *args)
        return builder.insert_value(args[0], moved, 0) if CHECKED else moved

    return pointer(pointer, types.int64), emit


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start loading an item into the cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_moved(builder, *args), cgutils.voidptr_t)
        word = cgutils.int32_t
        shape = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(pointer, types.int64), emit


@intrinsic
def pick(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two integers without a branch, for conditions that cannot be predicted."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choice = builder.select(*args)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.int64(types.boolean, types.int64, types.int64), emit
