"""Turn numbers into codes: 0 if missing, else 1 + the number of thresholds below the value."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import inlined, kernel
from polars_rfvar.kernels.compiler.lanes import (
    LANES,
    convert,
    count_bits,
    lane_bits,
    load,
    splat,
    store,
    where,
)
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw

MOST_LAYERS = 8
_MOST_ON_TOP = 2 * LANES


class Index(NamedTuple):
    keys: NDArray[np.float64]
    layer_starts: NDArray[np.int64]  # (features, MOST_LAYERS), from the bottom
    n_layers: NDArray[np.int64]
    n_on_top: NDArray[np.int64]


@kernel
def rank_sorted(
    values: NDArray[np.float64],
    order: NDArray[np.int64],
    codes: NDArray[np.int32],
    thresholds: NDArray[np.float64],
) -> int:
    """Code `values[order]`, which ascend, with a threshold between each two that differ."""
    count, previous = 0, values[order[0]]
    for row in order:
        value = values[row]
        middle = previous / 2 + value / 2
        thresholds[count] = (middle if previous <= middle < value else previous) + 0.0  # never -0.0
        count += value != previous
        codes[row], previous = count + 1, value
    return count


@kernel
def index_thresholds(
    thresholds: NDArray[np.float64], starts: NDArray[np.int64], index: Index
) -> None:
    """Lay each feature's thresholds out as a 16-way search tree.

    A layer holds the last of every 16 keys of the layer below, and ends in infinities.
    """
    used = 0
    for feature in range(len(starts) - 1):
        first, count = starts[feature], starts[feature + 1] - starts[feature]
        stride, layer, on_top = 1, 0, count
        while layer == 0 or on_top > _MOST_ON_TOP:
            on_top = count // stride
            index.layer_starts[feature, layer] = used
            for place in range((on_top // LANES + 1) * LANES):
                source = (place + 1) * stride - 1
                index.keys[used] = thresholds[first + source] if source < count else np.inf
                used += 1
            stride, layer = stride * LANES, layer + 1
        index.n_layers[feature], index.n_on_top[feature] = layer, on_top


@inlined
def _count_below(keys: Pointer, count: int, values: Pointer, size: int, below: Pointer) -> None:
    """Search a top layer, whose keys are the same for all the values."""
    for i in range(0, size, LANES):
        own, total = load(values, i), splat(0, np.int64)  # as wide as the comparison
        for key in range(count):
            total = where(own > keys[key], total + 1, total)
        store(below, i, convert(total, np.int32))


@kernel
def apply_thresholds(
    values: NDArray[np.float64],
    n_rows: int,
    features: tuple[int, int],
    index: Index,
    n_codes: NDArray[np.int32],
    scratch: NDArray[np.int32],
    codes: NDArray[np.int32],
) -> None:
    """Fill a run of the rows of `codes` (features, at least `n_rows`). Categories are copied.

    `values` has those features end to end, and room for one more vector.
    """
    below = raw(scratch)
    for feature in range(*features):
        top, categorical = index.n_layers[feature] - 1, n_codes[feature] != 0
        for first in range(0, n_rows, len(scratch)):
            size = min(len(scratch), n_rows - first)
            own = advance(raw(values), (feature - features[0]) * n_rows + first)
            keys = advance(raw(index.keys), index.layer_starts[feature, top])
            _count_below(keys, index.n_on_top[feature], own, size, below)
            # The searches advance together, so their cache misses overlap.
            for layer in range(top - 1, -1, -1):
                keys = advance(raw(index.keys), index.layer_starts[feature, layer])
                for i in range(size):
                    block = below[i] * LANES
                    below[i] = block + count_bits(lane_bits(load(keys, block) < own[i]))
            out = advance(raw(codes), feature * codes.shape[1] + first)
            for i in range(0, size, LANES):
                value = load(own, i)
                if categorical:
                    store(out, i, convert(where(value == value, value, 0), np.int32))
                else:
                    store(out, i, where(value == value, load(below, i) + 1, 0))
