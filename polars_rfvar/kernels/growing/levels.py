"""Order a categorical feature's levels by their mean response in the node.

The best set of levels is a cut in that order, so the search can treat the order as a number.
"""

import numpy as np

from polars_rfvar.kernels.compiler.jit import helper, inlined
from polars_rfvar.kernels.compiler.lanes import LANES
from polars_rfvar.kernels.compiler.pointers import advance
from polars_rfvar.kernels.growing.keys import gather_codes
from polars_rfvar.kernels.growing.workspace import (
    CHUNK_ROWS,
    RANDOM,
    RESIDENT_ROWS,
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
    levels, response, codes = work.levels, work.response, advance(work.batch.keys, lane)
    totals = advance(levels.totals, lane * levels.stride)
    listed = advance(levels.listed, lane * levels.stride)
    for i in range(size):
        weight = response.weights[first + i] if problem.weighted else 1
        totals[codes[i * LANES]] += (response.values[first + i] << 32) + weight
    if node.size < problem.n_codes[work.batch.features[lane]]:  # rows are the shorter list
        for i in range(size):
            listed[first + i] = codes[i * LANES]


@inlined
def _assign_keys(problem: Problem, node: Node, lane: int, scale: float, work: Workspace) -> None:
    levels = work.levels
    base = lane * work.levels.stride
    n_codes = problem.n_codes[work.batch.features[lane]]
    totals = advance(levels.totals, base)
    listed = advance(levels.listed, base)
    keys = advance(levels.keys, base)
    by_row = node.size < n_codes
    count, shares = node.size * by_row, 0.0
    for level in range(0 if by_row else n_codes):
        listed[count] = level
        count += totals[level] != 0
    for index in range(count):
        total = totals[listed[index]]
        share = 1 / (total & 0xFFFFFFFF)
        mean = min(max((total >> 32) * share * scale, -_FARTHEST), _FARTHEST)
        keys[listed[index]] = 1 + np.int32((mean + _FARTHEST) * (2**29 / _FARTHEST))
        shares += share * (work.response.weights[index] if problem.weighted else 1)
    for index in range(count):
        totals[listed[index]] = 0
        if problem.splitter == RANDOM:
            keys[listed[index]] = 1 + below(work.stream, 2**20)
    levels.n_listed[lane] = count
    levels.n_present[lane] = np.int32(shares + 0.5) if by_row else count


@helper
def order_levels(problem: Problem, node: Node, n_lanes: int, scale: float, work: Workspace) -> None:
    """Give a key to each level in each categorical lane. `scale` makes a typical mean 1.

    A node small enough to be resident has its codes gathered already.
    """
    categorical, features = False, work.batch.features
    for lane in range(n_lanes):
        categorical |= problem.n_codes[features[lane]] != 0
    chunk = RESIDENT_ROWS if node.size <= RESIDENT_ROWS else CHUNK_ROWS
    for first in range(0, node.size * categorical, chunk):
        size = min(chunk, node.size - first)
        if node.size > RESIDENT_ROWS:
            gather_codes(problem, advance(node.rows, first), 1, size, work.batch)
        for lane in range(n_lanes):
            if problem.n_codes[features[lane]]:
                _add_rows(problem, node, lane, first, size, work)
    for lane in range(n_lanes):
        if problem.n_codes[features[lane]]:
            _assign_keys(problem, node, lane, scale, work)


@helper
def choose_levels(levels: Levels, lane: int, key: int, low_side: bool) -> int:
    """List in `levels.chosen` the levels on one side of `key`, perhaps with repeats."""
    base, count = lane * levels.stride, 0
    for index in range(levels.n_listed[lane]):
        level = levels.listed[base + index]
        levels.chosen[count] = level
        count += (levels.keys[base + level] <= key) == low_side
    return count
