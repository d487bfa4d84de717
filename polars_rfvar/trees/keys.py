"""Lay a node's rows out for the split search: a vector a row, a candidate feature a lane.

An ordered feature's key is its code. A categorical feature's key follows the mean response of
its level in the node, since the best set of levels is a cut in that order.
"""

import numpy as np

from polars_rfvar.trees.jit import helper, inlined
from polars_rfvar.trees.lanes import (
    LANES,
    convert,
    lane_min,
    lane_numbers,
    load,
    permute,
    reinterpret,
    splat,
    store,
    where,
)
from polars_rfvar.trees.pointers import Pointer, advance, prefetch
from polars_rfvar.trees.splits import ABOVE_ALL
from polars_rfvar.trees.streams import below
from polars_rfvar.trees.workspace import RANDOM, Batch, Levels, Node, Problem, Response

_LEVEL_KEYS = 2**20


@helper
def order_levels(
    problem: Problem,
    node: Node,
    feature: int,
    lane: int,
    response: Response,
    levels: Levels,
    stream: Pointer,
) -> None:
    """List the levels of `feature` that are in the node, and give each a key."""
    present = advance(levels.present, lane * levels.stride)
    keys = advance(levels.keys, lane * levels.stride)
    column, totals, count = advance(problem.codes, feature), levels.totals, 0
    for i in range(node.size):
        level = column[node.rows[i] * problem.n_features]
        present[count] = level
        count += totals[level] == 0
        weight = response.weights[i] if problem.weighted else 1
        totals[level] += (response.values[i] << 32) + weight
    levels.n_present[lane] = count
    largest = 1e-30
    for index in range(count):
        total = totals[present[index]]
        largest = max(largest, abs((total >> 32) / (total & 0xFFFFFFFF)))
    for index in range(count):
        level = present[index]
        mean = (totals[level] >> 32) / (totals[level] & 0xFFFFFFFF)
        keys[level] = 1 + _LEVEL_KEYS + np.int32(mean * (_LEVEL_KEYS / largest))
        if problem.splitter == RANDOM:
            keys[level] = 1 + below(stream, _LEVEL_KEYS)
        totals[level] = 0


@inlined
def gather_keys(
    problem: Problem, rows: Pointer, step: int, size: int, batch: Batch, levels: Levels
) -> None:
    """Fill `batch.keys` from `size` rows, `step` apart."""
    width, keys = problem.n_features, batch.keys
    # One load and one shuffle serve all the candidates within 16 columns of each other.
    wanted = load(batch.features, 0)
    first = lane_min(wanted)
    while first < width:
        window, sources = advance(problem.codes, first), wanted - first
        served, sources = sources < LANES, sources & (LANES - 1)
        for i in range(size):
            prefetch(window, rows[(i + 24) * step if i + 24 < size else 0] * width)
            codes = permute(load(window, rows[i * step] * width), sources)
            store(keys, i * LANES, where(served, codes, load(keys, i * LANES)))
        wanted = where(served, splat(width + LANES, np.int32), wanted)
        first = lane_min(wanted)
    if problem.any_categorical:
        for lane in range(LANES):
            if levels.n_present[lane]:
                level_keys = advance(levels.keys, lane * levels.stride)
                for cell in range(lane, size * LANES, LANES):
                    keys[cell] = level_keys[keys[cell]]


@inlined
def fit_buckets(batch: Batch, size: int, n_buckets: int) -> None:
    """Spread the buckets over the range of the gathered keys.

    Bucket 0 holds missing values and bucket 1 what is below the range.
    """
    low, high = splat(ABOVE_ALL, np.int32), splat(1, np.int32)
    for i in range(size):
        keys = load(batch.keys, i * LANES)
        low, high = min(low, where(keys > 0, keys, ABOVE_ALL)), max(high, keys)
    low = min(low, high)
    # The exponent of the width, as a float, is the shift that makes the range fit.
    width = convert(high - low, np.float32) * (1 / (n_buckets - 3))
    store(batch.shift, 0, max((reinterpret(width, np.int32) >> 23) - 126, 0))
    store(batch.low, 0, low)


@inlined
def assign_slots(batch: Batch, first: int, size: int, n_buckets: int) -> None:
    """Fill `batch.slots` with the histogram cell of each key, from row `first` on."""
    low, shift = load(batch.low, 0), load(batch.shift, 0)
    for i in range(size):
        keys = load(batch.keys, (first + i) * LANES)
        buckets = min(max(((keys - low) >> shift) + 2, 1), n_buckets - 1)
        store(batch.slots, i * LANES, where(keys > 0, buckets * LANES, 0) + lane_numbers())


@inlined
def highest_key(batch: Batch, lane: int, bucket: int, n_buckets: int) -> int:
    """Return the highest key that falls in a bucket."""
    if bucket == n_buckets - 1:
        return ABOVE_ALL
    return batch.low[lane] + ((bucket - 1) << batch.shift[lane]) - 1 if bucket else 0
