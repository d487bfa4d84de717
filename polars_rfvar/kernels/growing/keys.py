"""Lay a node's rows out for the split search: a vector a row, a candidate feature a lane.

An ordered feature's key is its code, and a categorical feature's comes from `levels`.
"""

import numpy as np

from polars_rfvar.kernels.compiler.jit import as_int, inlined
from polars_rfvar.kernels.compiler.lanes import (
    convert,
    lane_max,
    lane_min,
    permute,
    reinterpret,
    where,
)
from polars_rfvar.kernels.compiler.native import (
    LANES,
    gather,
    lane_numbers,
    load,
    splat,
    store,
)
from polars_rfvar.kernels.compiler.pointers import advance, prefetch
from polars_rfvar.kernels.growing.workspace import (
    SPARE_BUCKETS,
    Batch,
    Node,
    Problem,
)
from polars_rfvar.kernels.routing.splits import ABOVE_ALL

_MOST_SHIFT = 24  # keys are at most 2**30, and there are over 2**6 buckets
_SAMPLE, _ROWS_IN_CACHE = 128, 1024
_LOOKAHEAD = 32  # within the padding of `lanes.aligned`


@inlined
def _look_ahead(problem: Problem, node: Node, i: int, low: int, high: int) -> None:
    """A large node's rows are not in the cache."""
    if node.size > _ROWS_IN_CACHE:
        ahead = advance(problem.codes, node.rows[i + _LOOKAHEAD] * problem.n_features)
        prefetch(ahead, low)
        prefetch(ahead, high)


@inlined
def gather_codes(problem: Problem, node: Node, batch: Batch) -> None:
    """Fill `batch.keys` with the codes of the node's rows."""
    width, wanted = problem.n_features, load(batch.features, 0)
    low, high = as_int(lane_min(wanted)), as_int(lane_max(wanted))
    if LANES == 4 or high - low >= 3 * LANES:
        for i in range(node.size):
            _look_ahead(problem, node, i, low, high)
            row = advance(problem.codes, node.rows[i] * width)
            store(batch.keys, i * LANES, gather(row, wanted))
        return
    # One load and one shuffle serve all the candidates within a vector's reach of each other.
    second, third = min(low + LANES, high), min(low + 2 * LANES, high)
    in_second, in_third = wanted >= second, wanted >= third
    sources = where(in_third, wanted - third, where(in_second, wanted - second, wanted - low))
    for i in range(node.size):
        _look_ahead(problem, node, i, low, high)
        row = advance(problem.codes, node.rows[i] * width)
        codes = permute(load(row, low), sources)
        codes = where(in_second, permute(load(row, second), sources), codes)
        store(batch.keys, i * LANES, where(in_third, permute(load(row, third), sources), codes))


@inlined
def fit_buckets(batch: Batch, size: int, n_buckets: int) -> None:
    """Spread the buckets over the range of the keys or, in a large node, of a sample.

    Bucket 0 holds missing values and bucket 1 what is below the range.
    """
    low, high = splat(ABOVE_ALL, np.int32), splat(1, np.int32)
    count = size if size <= 2 * _SAMPLE else _SAMPLE
    for i in range(count):
        keys = load(batch.keys, i * (size // count) * LANES)
        low, high = min(low, where(keys > 0, keys, ABOVE_ALL)), max(high, keys)
    low = min(low, high)
    # The exponent of the width, as a float, is the shift that makes the range fit.
    width = convert(high - low, np.float32) * (1 / (n_buckets - 3))
    store(batch.shift, 0, max((reinterpret(width, np.int32) >> 23) - 126, 0))
    store(batch.low, 0, low)


@inlined
def assign_slots(batch: Batch, first: int, size: int, n_buckets: int, any_missing: bool) -> None:
    """Fill `batch.slots` with the histogram cell of each key, from row `first` on.

    Missing values take turns at some spare buckets: additions to one cell would wait in line.
    """
    # Not every processor can shift each lane by its own amount, so they are multiplied to match.
    shift, one = load(batch.shift, 0), splat(1, np.int32)
    width, factor = one << shift, one << (one * _MOST_SHIFT - shift)
    origin, highest = load(batch.low, 0) - width * 2, width * (n_buckets - 1)
    for i in range(size):
        keys = load(batch.keys, (first + i) * LANES)
        buckets = min(max(keys - origin, width), highest) * factor >> _MOST_SHIFT
        if any_missing:
            buckets = where(keys > 0, buckets, n_buckets + (i & (SPARE_BUCKETS - 1)))
        store(batch.slots, i * LANES, buckets * LANES + lane_numbers())


@inlined
def highest_key(batch: Batch, lane: int, bucket: int, n_buckets: int) -> int:
    """Return the highest key that falls in a bucket."""
    if bucket == n_buckets - 1:
        return ABOVE_ALL
    return batch.low[lane] + ((bucket - 1) << batch.shift[lane]) - 1 if bucket else 0
