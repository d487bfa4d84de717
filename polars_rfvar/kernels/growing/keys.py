"""Lay a node's rows out for the split search: a vector a row, a candidate feature a lane.

An ordered feature's key is its code, and a categorical feature's comes from `levels`.
"""

import numpy as np

from polars_rfvar.kernels.compiler.jit import inlined
from polars_rfvar.kernels.compiler.lanes import (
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
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, prefetch
from polars_rfvar.kernels.growing.workspace import (
    CHUNK_ROWS,
    SPARE_BUCKETS,
    Batch,
    Levels,
    Problem,
)
from polars_rfvar.kernels.routing.splits import ABOVE_ALL

_LOOKAHEAD = 2 * LANES  # within the padding of `lanes.aligned`


@inlined
def gather_codes(problem: Problem, rows: Pointer, step: int, size: int, batch: Batch) -> None:
    """Fill `batch.keys` with the codes of `size` rows, `step` apart."""
    width, keys = problem.n_features, batch.keys
    # One load and one shuffle serve all the candidates within 16 columns of each other. Each pass
    # over the rows takes two such windows.
    wanted, unused = load(batch.features, 0), width + 2 * LANES
    first = lane_min(wanted)
    while first < width:
        sources = wanted - first
        in_first = sources < LANES
        second = lane_min(where(in_first, splat(unused, np.int32), wanted))
        second = second if second < width else first
        served = wanted < second + LANES
        sources = where(in_first, sources, wanted - second) & (LANES - 1)
        window, other = advance(problem.codes, first), advance(problem.codes, second)
        for i in range(size):
            if step > 1 or size == CHUNK_ROWS:  # a large node's rows are not in the cache
                ahead = rows[i * step + _LOOKAHEAD] * width
                prefetch(window, ahead)
                prefetch(other, ahead + LANES - 1)
            row = rows[i * step] * width
            codes = permute(load(other, row), sources)
            codes = where(in_first, permute(load(window, row), sources), codes)
            store(keys, i * LANES, where(served, codes, load(keys, i * LANES)))
        wanted = where(served, splat(unused, np.int32), wanted)
        first = lane_min(wanted)


@inlined
def key_levels(problem: Problem, size: int, batch: Batch, levels: Levels) -> None:
    """Replace the gathered codes of categorical features with their levels' keys."""
    for lane in range(LANES if problem.any_categorical else 0):
        if levels.n_listed[lane]:
            level_keys = advance(levels.keys, lane * levels.stride)
            for cell in range(lane, size * LANES, LANES):
                batch.keys[cell] = level_keys[batch.keys[cell]]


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
    """Fill `batch.slots` with the histogram cell of each key, from row `first` on.

    Missing values take turns at some spare buckets: additions to one cell would wait in line.
    """
    low, shift = load(batch.low, 0), load(batch.shift, 0)
    for i in range(size):
        keys = load(batch.keys, (first + i) * LANES)
        buckets = min(max(((keys - low) >> shift) + 2, 1), n_buckets - 1)
        buckets = where(keys > 0, buckets, n_buckets + (i & (SPARE_BUCKETS - 1)))
        store(batch.slots, i * LANES, buckets * LANES + lane_numbers())


@inlined
def highest_key(batch: Batch, lane: int, bucket: int, n_buckets: int) -> int:
    """Return the highest key that falls in a bucket."""
    if bucket == n_buckets - 1:
        return ABOVE_ALL
    return batch.low[lane] + ((bucket - 1) << batch.shift[lane]) - 1 if bucket else 0
