"""Take a run of rows through the top of a tree, by trying every split there on all of them.

A vector compares many rows at once, so that beats walking wherever enough of the rows would come.
Each row holds the leftmost exit that it can still reach. A split moves those that hold its own
leftmost exit, and that go right, on to the leftmost exit of its right side.
"""

import numpy as np

from polars_rfvar.kernels.compiler import native
from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined
from polars_rfvar.kernels.compiler.lanes import LANES, load, splat, store, vectors_of, where
from polars_rfvar.kernels.compiler.pointers import Pointer, advance
from polars_rfvar.kernels.routing.splits import (
    ANYTHING,
    CATEGORICAL,
    CUT,
    FEATURE_SHIFT,
    FEW_LEVELS,
    LEFT,
    ORDERED,
    RIGHT,
    RULE,
    WIDTH,
    goes_right,
)

RUN = 128  # rows
_PART = RUN if native.HAS_AVX512 else 4 * native.LANES  # as many as stay in registers
MOST_SWEPT = 96  # splits. A tree with no more is swept to its leaves
REACH = 16  # a split is worth sweeping if one row in this many comes to it
_DEAR_REACH = 3  # the same for a split among many levels
_COLUMN, _RULE, _CUT, _FROM, _TO, _ENTRY = range(6)
_EXITS, _STACK = _ENTRY * MOST_SWEPT, (_ENTRY + 2) * MOST_SWEPT
PLAN_SIZE = _STACK + 3 * (MOST_SWEPT + 2)
_load_part, _store_part, _splat_part, _, _ = vectors_of(_PART)


@inlined
def count_splits(splits: Pointer, root: int) -> int:
    """Splits are numbered depth first, so the last is found by keeping right."""
    node, last = root, root - 1
    while node >= 0:
        left, right, last = splits[node * WIDTH + LEFT], splits[node * WIDTH + RIGHT], node
        node = right if right >= 0 else left
    return last - root + 1


@helper
def plan_sweep(splits: Pointer, root: int, size: int, least: int, step: int, plan: Pointer) -> int:
    """List the splits that top at least `least` of a tree's `size`, and return their number."""
    exits, stack = advance(plan, _EXITS), advance(plan, _STACK)
    stack[0], stack[1], stack[2] = root, size, -1
    top, count, n_exits, whole = 3, 0, 0, size
    while top:
        top -= 3
        node, size, right_of = as_int(stack[top]), as_int(stack[top + 1]), stack[top + 2]
        if right_of >= 0:
            plan[right_of * _ENTRY + _TO] = n_exits
        dear = size > 0 and splits[node * WIDTH + RULE] & (CATEGORICAL | FEW_LEVELS) == CATEGORICAL
        if size < least or count == MOST_SWEPT or (dear and _DEAR_REACH * size < whole):
            exits[n_exits], n_exits = node, n_exits + 1
            continue
        split, entry = advance(splits, node * WIDTH), advance(plan, count * _ENTRY)
        entry[_COLUMN], entry[_FROM] = (split[RULE] >> FEATURE_SHIFT) * step, n_exits
        entry[_RULE], entry[_CUT] = split[RULE], split[CUT]
        on_left = split[RIGHT] - node - 1 if split[RIGHT] >= 0 else size - 1
        stack[top], stack[top + 1], stack[top + 2] = split[RIGHT], size - 1 - on_left, count
        stack[top + 3], stack[top + 4], stack[top + 5] = split[LEFT], on_left, -1
        top, count = top + 6, count + 1
    for index in range(count):
        entry = advance(plan, index * _ENTRY)
        entry[_FROM], entry[_TO] = exits[entry[_FROM]], exits[entry[_TO]]
    return count


@inlined
def _sides(entry: Pointer, codes: Pointer, sets: Pointer, sides: Pointer) -> None:
    """Write 1 for each row that goes right, for a split that is more than a comparison."""
    rule, cut = splat(entry[_RULE], np.int32), splat(entry[_CUT], np.int32)
    for i in range(0, _PART, LANES):
        code, own = load(codes, i), advance(sides, i)
        if entry[_RULE] & FEW_LEVELS:
            store(own, 0, (splat(sets[entry[_CUT]], np.int32) >> code) & 1)
        elif entry[_RULE] & CATEGORICAL:
            store(own, 0, goes_right(rule, cut, code, sets, own, ANYTHING))
        else:
            store(own, 0, goes_right(rule, cut, code, sets, own, ORDERED))


@inlined
def sweep(
    plan: Pointer, count: int, codes: Pointer, sets: Pointer, flags: int, nodes: Pointer
) -> None:
    """Fill `nodes` with each row's exit. A feature's codes lie side by side.

    `flags` are those of a rule that matter for these rows.
    """
    for first in range(0, RUN, _PART):
        held, own = _splat_part(plan[_EXITS], np.int32), advance(nodes, first)
        for index in range(count):
            entry = advance(plan, index * _ENTRY)
            column, cut = advance(codes, entry[_COLUMN] + first), as_int(entry[_CUT])
            if entry[_RULE] & flags:
                _sides(entry, column, sets, own)
                column, cut = own, 0
            moves = (held == entry[_FROM]) & (_load_part(column, 0) > cut)
            held = where(moves, _splat_part(entry[_TO], np.int32), held)
        _store_part(own, 0, held)
