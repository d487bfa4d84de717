"""Order a categorical feature's levels by their mean response in the node.

The best set of levels is a cut in that order, so the search can treat the order as a number.
"""

import numpy as np

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined
from polars_rfvar.kernels.compiler.lanes import convert
from polars_rfvar.kernels.compiler.native import LANES, load, splat, store
from polars_rfvar.kernels.compiler.pointers import advance
from polars_rfvar.kernels.growing.workspace import (
    CHUNK_ROWS,
    RANDOM,
    Levels,
    Node,
    Problem,
    Workspace,
)
from polars_rfvar.kernels.numerics.streams import below

_FARTHEST = 512.0  # level means beyond this many typical deviations share a key


@inlined
def _add_rows(
    problem: Problem, node: Node, lane: int, first: int, size: int, work: Workspace
) -> None:
    levels, codes = work.levels, advance(work.batch.keys, first * LANES + lane)
    totals = advance(levels.totals, lane * levels.stride)
    listed = advance(levels.listed, lane * levels.stride)
    for i in range(size):
        totals[codes[i * LANES]] += work.levels.found[i]
    if node.size < problem.n_codes[work.batch.features[lane]]:  # rows are the shorter list
        for i in range(size):
            listed[first + i] = codes[i * LANES]


@inlined
def _assign_keys(problem: Problem, node: Node, lane: int, scale: float, work: Workspace) -> None:
    levels, base = work.levels, lane * work.levels.stride
    n_codes, found = problem.n_codes[work.batch.features[lane]], levels.found
    totals, listed = advance(levels.totals, base), advance(levels.listed, base)
    keys, by_row, count = advance(levels.keys, base), node.size < n_codes, 0
    for index in range(min(node.size, n_codes)):
        level = listed[index] if by_row else index
        listed[count], found[count] = level, totals[level]
        count += totals[level] != 0
        totals[level] = 0
    for first in range(0, count, LANES):
        total = load(found, first)
        sums = convert(convert(total >> 32, np.int32), np.float64)
        weights = convert(max(convert(total, np.int32), 1), np.float64)
        means = min(max(sums * (splat(1, np.float64) / weights) * scale, -_FARTHEST), _FARTHEST)
        store(
            levels.ranked, first, convert((means + _FARTHEST) * (2**29 / _FARTHEST), np.int32) + 1
        )
    for index in range(count):
        keys[listed[index]] = levels.ranked[index]
    for index in range(count if problem.splitter == RANDOM else 0):
        keys[listed[index]] = 1 + below(levels.stream, 2**20)
    levels.n_present[lane] = count


@helper
def order_levels(problem: Problem, node: Node, n_lanes: int, scale: float, work: Workspace) -> None:
    """Replace the codes in each categorical lane with keys. `scale` makes a typical mean 1."""
    batch, levels, categorical = work.batch, work.levels, False
    for lane in range(n_lanes):
        categorical |= problem.n_codes[batch.features[lane]] != 0
    for first in range(0, node.size * categorical, CHUNK_ROWS):
        size = min(CHUNK_ROWS, node.size - first)
        for i in range(size):
            weight = work.response.weights[first + i] if problem.weighted else 1
            levels.found[i] = (as_int(work.response.values[first + i]) << 32) + weight
        for lane in range(n_lanes):
            if problem.n_codes[batch.features[lane]]:
                _add_rows(problem, node, lane, first, size, work)
    for lane in range(n_lanes):
        if problem.n_codes[batch.features[lane]]:
            _assign_keys(problem, node, lane, scale, work)
    for first in range(0, node.size * categorical, CHUNK_ROWS):
        for lane in range(n_lanes):
            keys, cells = (
                advance(levels.keys, lane * levels.stride),
                advance(batch.keys, first * LANES + lane),
            )
            for i in range(min(CHUNK_ROWS, node.size - first) if levels.n_present[lane] else 0):
                cells[i * LANES] = keys[cells[i * LANES]]


@helper
def choose_levels(levels: Levels, lane: int, key: int, low_side: bool) -> int:
    """List in `levels.chosen` the levels on one side of `key`."""
    base, count = lane * levels.stride, 0
    for index in range(levels.n_present[lane]):
        level = levels.listed[base + index]
        levels.chosen[count] = level
        count += (levels.keys[base + level] <= key) == low_side
    return count
