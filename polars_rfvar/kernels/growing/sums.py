"""Add up what lies left of each cut, for a feature in each lane.

In a small node every row's key is a cut, and comparing all pairs is faster than sorting. In a
larger one the cuts are the buckets of a histogram over the node's own range.
"""

from typing import NamedTuple

import numpy as np

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined
from polars_rfvar.kernels.compiler.lanes import Vector, convert, where
from polars_rfvar.kernels.compiler.native import LANES, load, splat, store
from polars_rfvar.kernels.compiler.pointers import Pointer, advance
from polars_rfvar.kernels.growing.keys import assign_slots
from polars_rfvar.kernels.growing.workspace import (
    CHUNK_ROWS,
    EXACT_ROWS,
    SPARE_BUCKETS,
    Batch,
    Node,
    Problem,
)

_COUNT_BITS = 7


class Cuts(NamedTuple):
    """The cuts on offer. Each has missing values on its left; a second copy has them right."""

    size: int
    with_copies: int
    n_lanes: int


@inlined
def _record(batch: Batch, cut: int, packed: Vector) -> None:
    store(batch.sums, cut * LANES, convert(packed >> _COUNT_BITS, np.float32))
    store(batch.counts, cut * LANES, packed & (2**_COUNT_BITS - 1))


@inlined
def _compare_pairs(batch: Batch, values: Pointer, first: int, stop: int, cuts: Cuts) -> None:
    keys, packed, zero = batch.keys, batch.slots, splat(0, np.int32)
    for i in range(first, stop, LANES):
        store(packed, i, (load(values, i) << _COUNT_BITS) + 1)
    for cut in range(0, cuts.size, 4):
        key0, key1 = load(keys, cut * LANES), load(keys, (cut + 1) * LANES)
        key2, key3 = load(keys, (cut + 2) * LANES), load(keys, (cut + 3) * LANES)
        sum0, sum1, sum2, sum3 = zero, zero, zero, zero
        for i in range(first, stop):
            key, value = load(keys, i * LANES), packed[i]
            sum0 = where(key <= key0, sum0 + value, sum0)
            sum1 = where(key <= key1, sum1 + value, sum1)
            sum2 = where(key <= key2, sum2 + value, sum2)
            sum3 = where(key <= key3, sum3 + value, sum3)
        _record(batch, cut, sum0)
        _record(batch, cut + 1, sum1)
        _record(batch, cut + 2, sum2)
        _record(batch, cut + 3, sum3)
    if cuts.with_copies > cuts.size:
        missing = zero
        for i in range(first, stop):
            missing = where(load(keys, i * LANES) == 0, missing + packed[i], missing)
        _record(batch, cuts.size, missing)


@inlined
def _add_rows(batch: Batch, values: Pointer, size: int, n_lanes: int) -> None:
    histogram = batch.histogram
    for lane in range(0, n_lanes, 2):
        slots = advance(batch.slots, lane)
        for i in range(size):
            packed = (as_int(values[i]) << 32) + 1
            histogram[slots[i * LANES]] += packed
            histogram[slots[i * LANES + 1]] += packed


@inlined
def _accumulate(batch: Batch, cuts: Cuts) -> None:
    packed = splat(0, np.int64)
    for spare in range(SPARE_BUCKETS if cuts.with_copies > cuts.size else 0):
        packed += load(batch.histogram, (cuts.size + spare) * LANES)
    for cell in range(0, cuts.size * LANES, LANES):
        packed += load(batch.histogram, cell)
        store(batch.sums, cell, convert(convert(packed >> 32, np.int32), np.float32))
        store(batch.counts, cell, convert(packed, np.int32))
    store(batch.sums, cuts.size * LANES, load(batch.sums, 0))
    store(batch.counts, cuts.size * LANES, load(batch.counts, 0))


@helper
def sum_left(
    problem: Problem,
    node: Node,
    values: Pointer,
    first: int,
    stop: int,
    cuts: Cuts,
    batch: Batch,
) -> None:
    """Fill `batch.sums` and `batch.counts` from the node's rows `first` to `stop`."""
    if node.size <= EXACT_ROWS:
        _compare_pairs(batch, values, first, stop, cuts)
    else:
        for cell in range(0, min(cuts.with_copies, cuts.size + SPARE_BUCKETS) * LANES, LANES):
            store(batch.histogram, cell, 0)
        for start in range(first, stop, CHUNK_ROWS):
            size = min(CHUNK_ROWS, stop - start)
            assign_slots(batch, start, size, cuts.size, problem.any_missing)
            _add_rows(batch, advance(values, start), size, cuts.n_lanes)
        _accumulate(batch, cuts)
    # Either route left the missing values' own sum and count in the first copy.
    copies = cuts.size * LANES
    missing_sum, missing_count = load(batch.sums, copies), load(batch.counts, copies)
    for cell in range(0, (cuts.with_copies - cuts.size) * LANES, LANES):
        store(batch.sums, copies + cell, load(batch.sums, cell) - missing_sum)
        store(batch.counts, copies + cell, load(batch.counts, cell) - missing_count)
