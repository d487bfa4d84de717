"""A vector type for kernels, of 16 lanes unless `vectors_of` is asked for another width.

It compiles to plain LLVM vector code, which uses whatever instructions the machine has. Nothing
is fused or reordered, so every machine gives the same bits. Operators work lane by lane, and a
scalar on their right is converted to the vector's type.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from polars_rfvar.kernels.compiler.checked import address

LANES = 16
Vector = Any


def aligned(size: int, dtype: Any) -> Any:
    """Allocate on a cache line, with room for two more vectors at the end."""
    block = np.empty(size + 3 * LANES, dtype)
    return block[-block.ctypes.data % 64 // block.itemsize :][: size + 2 * LANES]


class Lanes(types.Type):
    """The Numba type of a vector."""

    def __init__(self, dtype: Any, width: int = LANES) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype} x {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        item = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(item, kind.width))


def _indices(values: Any) -> Any:
    return ir.Constant(ir.VectorType(cgutils.int32_t, len(items := list(values))), items)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, wanted: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    blank = ir.Constant(context.get_value_type(wanted), None)
    item = context.cast(builder, value, kind, wanted.dtype)
    first = builder.insert_element(blank, item, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, _indices([0] * wanted.width))


def _is_float(kind: Lanes) -> bool:
    return isinstance(kind.dtype, types.Float)


def _compare(builder: Any, symbol: str, kind: Lanes, left: Any, right: Any) -> Any:
    compare = builder.fcmp_ordered if _is_float(kind) else builder.icmp_signed
    return compare(symbol, left, right)


def _define(functions: list[Any], emit: Callable[..., Any], result: Any = None) -> None:
    """Teach Numba a binary operation whose left operand is a vector."""

    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number)):
            return Lanes(result or left.dtype, left.width)
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        return emit(builder, left, args[0], _broadcast(context, builder, args[1], right, left))

    for function in functions:
        type_callable(function)(lambda _: typer)
        lower_builtin(function, Lanes, Lanes)(lower)
        lower_builtin(function, Lanes, types.Number)(lower)


def _instruction(for_integers: str, for_floats: str = "") -> Callable[..., Any]:
    return lambda builder, kind, left, right: getattr(
        builder, for_floats if _is_float(kind) else for_integers
    )(left, right)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, kind, left, right: _compare(builder, symbol, kind, left, right)


def _extreme(symbol: str) -> Callable[..., Any]:
    return lambda builder, kind, left, right: builder.select(
        _compare(builder, symbol, kind, left, right), left, right
    )


_ADD = _instruction("add", "fadd")
_define([operator.add, operator.iadd], _ADD)
_define([operator.sub, operator.isub], _instruction("sub", "fsub"))
_define([operator.mul], _instruction("mul", "fmul"))
_define([operator.truediv], _instruction("", "fdiv"))
_define([operator.and_], _instruction("and_"))
_define([operator.or_], _instruction("or_"))
_define([operator.lshift], _instruction("shl"))
_define([operator.rshift], _instruction("ashr"))
_define([min], _extreme("<"))
_define([max], _extreme(">"))
for _function, _symbol in [
    (operator.eq, "=="),
    (operator.lt, "<"),
    (operator.le, "<="),
    (operator.gt, ">"),
    (operator.ge, ">="),
]:
    _define([_function], _comparison(_symbol), types.boolean)


def _address(context: Any, builder: Any, kind: Lanes, pointer: Any, index: Any) -> Any:
    start = address(context, builder, pointer, index, kind.width)
    return builder.bitcast(start, context.get_value_type(kind).as_pointer())


class Makers(NamedTuple):
    """The operations that cannot tell their width from their arguments."""

    load: Any
    store: Any
    splat: Any
    lane_numbers: Any
    gather: Any


def vectors_of(width: int) -> Makers:
    @intrinsic
    def load(_: Any, pointer: Any, index: Any) -> Any:
        """Read the items from `pointer[index]` on."""
        kind = Lanes(pointer.dtype, width)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(_address(context, builder, kind, *args), align=1)

        return kind(pointer, types.int64), emit

    @intrinsic
    def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
        """Write a vector, or copies of a scalar, from `pointer[index]` on."""
        kind = Lanes(pointer.dtype, width)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = _broadcast(context, builder, args[2], value, kind)
            builder.store(vector, _address(context, builder, kind, *args[:2]), align=1)
            return context.get_dummy_value()

        return types.none(pointer, types.int64, value), emit

    @intrinsic
    def splat(_: Any, value: Any, dtype: Any) -> Any:
        """Make a vector of copies of `value`."""
        kind = Lanes(dtype.instance_type, width)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _broadcast(context, builder, args[0], value, kind)

        return kind(value, dtype), emit

    @intrinsic
    def lane_numbers(_: Any) -> Any:
        """Make the int32 vector 0, 1, 2, ..."""
        return Lanes(types.int32, width)(), lambda *_: _indices(range(width))

    @intrinsic
    def gather(_: Any, pointer: Any, indices: Any) -> Any:
        """Read `pointer[indices[i]]` into each lane. Plain loads beat the gather instructions."""
        kind = Lanes(pointer.dtype, width)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = ir.Constant(context.get_value_type(kind), None)
            for lane in map(cgutils.int32_t, range(width)):
                if isinstance(indices, Lanes):
                    index = builder.extract_element(args[1], lane)
                else:
                    index = builder.load(address(context, builder, args[1], lane))
                item = builder.load(address(context, builder, args[0], index))
                result = builder.insert_element(result, item, lane)
            return result

        return kind(pointer, indices), emit

    return Makers(load, store, splat, lane_numbers, gather)


load, store, splat, lane_numbers, gather = vectors_of(LANES)


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane to another type. Floats are truncated to integers."""
    kind = Lanes(dtype.instance_type, vector.width)
    wider = kind.dtype.bitwidth > vector.dtype.bitwidth
    instruction = {
        (False, False): "sext" if wider else "trunc",
        (False, True): "sitofp",
        (True, False): "fptosi",
        (True, True): "fpext" if wider else "fptrunc",
    }[_is_float(vector), _is_float(kind)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(kind))

    return kind(vector, dtype), emit


@intrinsic
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """View each lane's bits as another type of the same width."""
    kind = Lanes(dtype.instance_type, vector.width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind))

    return kind(vector, dtype), emit


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane. `if_false` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        other = _broadcast(context, builder, args[2], if_false, if_true)
        return builder.select(args[0], args[1], other)

    return if_true(mask, if_true, if_false), emit


def _x86(builder: Any, name: str, *args: Any) -> Any:
    """LLVM has no portable spelling of these that becomes one instruction."""
    shape = ir.FunctionType(args[0].type, [argument.type for argument in args])
    function = cgutils.get_or_insert_function(builder.module, shape, f"llvm.x86.{name}")
    return builder.call(function, args)


@intrinsic
def permute(_: Any, vector: Any, sources: Any) -> Any:
    """Give lane `i` of a native int32 vector the value of lane `sources[i]`. It needs AVX2."""
    name = {16: "avx512.permvar.si.512", 8: "avx2.permd"}[vector.width]
    return vector(vector, sources), lambda _, builder, __, args: _x86(builder, name, *args)


@intrinsic
def compress(_: Any, vector: Any, mask: Any) -> Any:
    """Move the chosen lanes of an int32 vector to its front. It needs AVX-512."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _x86(builder, "avx512.mask.compress.v16i32", args[0], *args)

    return vector(vector, mask), emit


@intrinsic
def lane_bits(_: Any, mask: Any) -> Any:
    """Pack a comparison into an integer, lane 0 lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def highest_bit(_: Any, bits: Any) -> Any:
    """Return the position of the highest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.xor(builder.ctlz(args[0], cgutils.true_bit), args[0].type(63))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """Count the bits that are set."""
    return types.int64(types.int64), lambda _, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lane_of(_: Any, vector: Any, lane: Any) -> Any:
    """Read one lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return vector.dtype(vector, types.int64), emit


@intrinsic
def gather_records(_: Any, pointer: Any, indices: Any) -> Any:
    """Read 16 records of four int32s, by their numbers in `indices`, as a vector for each field."""
    fields = types.UniTuple(Lanes(types.int32), 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        record = ir.VectorType(cgutils.int32_t, 4)

        def read(lanes: range) -> Any:
            if len(lanes) == 1:
                index = builder.load(address(context, builder, args[1], cgutils.int32_t(lanes[0])))
                first = builder.mul(builder.sext(index, cgutils.intp_t), cgutils.intp_t(4))
                start = address(context, builder, args[0], first, 4)
                return builder.load(builder.bitcast(start, record.as_pointer()), align=4)
            half, size = len(lanes) // 2, 4 * len(lanes)
            joined = ir.VectorType(cgutils.int32_t, size)(list(range(size)))
            return builder.shuffle_vector(read(lanes[:half]), read(lanes[half:]), joined)

        def weave(pair: list[Any], pattern: tuple[int, ...]) -> Any:
            places = (quarter + place for quarter in range(0, LANES, 4) for place in pattern)
            return builder.shuffle_vector(*pair, _indices(places))

        # Four 4 x 4 transposes, side by side.
        rows = [read(range(first, LANES, 4)) for first in range(4)]
        columns = []
        for low in (0, 2):
            pairs = [weave(rows[i : i + 2], (low, 16 + low, low + 1, 17 + low)) for i in (0, 2)]
            columns += [weave(pairs, (half, half + 1, 16 + half, 17 + half)) for half in (0, 2)]
        return context.make_tuple(builder, fields, columns)

    return fields(pointer, indices), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, distance = args[0], vector.width
            while distance := distance // 2:
                partners = _indices(lane ^ distance for lane in range(vector.width))
                other = builder.shuffle_vector(value, value, partners)
                value = combine(builder, vector, value, other)
            return builder.extract_element(value, cgutils.int32_t(0))

        return vector.dtype(vector), emit

    return intrinsic(reduce)


lane_sum = _reduction(_ADD)
lane_max = _reduction(_extreme(">"))
lane_min = _reduction(_extreme("<"))
