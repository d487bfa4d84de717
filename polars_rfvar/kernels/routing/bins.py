"""Turn numbers into codes: 0 if missing, else 1 + the number of thresholds below the value."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, kernel
from polars_rfvar.kernels.compiler.lanes import LANES, count_bits, lane_bits, load
from polars_rfvar.kernels.compiler.pointers import advance, pick, raw

MOST_LAYERS = 8


class Index(NamedTuple):
    keys: NDArray[np.float64]
    layer_starts: NDArray[np.int64]  # (features, MOST_LAYERS), from the bottom
    n_layers: NDArray[np.int64]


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
        stride, layer = 1, 0
        while layer == 0 or stride <= count:
            index.layer_starts[feature, layer] = used
            for place in range((count // stride // LANES + 1) * LANES):
                source = (place + 1) * stride - 1
                index.keys[used] = thresholds[first + source] if source < count else np.inf
                used += 1
            stride, layer = stride * LANES, layer + 1
        index.n_layers[feature] = layer


@kernel
def apply_thresholds(
    columns: NDArray[np.float64],
    index: Index,
    n_codes: NDArray[np.int32],
    scratch: NDArray[np.int64],
    codes: NDArray[np.int32],
) -> None:
    """Fill `codes` (rows, features) from `columns` (features, rows). Categories are copied."""
    width, n_rows = columns.shape
    below = raw(scratch)
    for feature in range(width):
        for first in range(0, n_rows, len(scratch)):
            size = min(len(scratch), n_rows - first)
            values = advance(raw(columns), feature * n_rows + first)
            for i in range(size):
                below[i] = 0
            # The searches advance together, so their cache misses overlap.
            for layer in range(index.n_layers[feature] - 1, -1, -1):
                keys = advance(raw(index.keys), index.layer_starts[feature, layer])
                for i in range(size):
                    block = below[i] * LANES
                    below[i] = block + count_bits(lane_bits(load(keys, block) < values[i]))
            out, categorical = advance(raw(codes), first * width + feature), n_codes[feature] != 0
            for i in range(size):
                code = as_int(values[i]) if categorical else below[i] + 1
                out[i * width] = pick(values[i] == values[i], code, 0)
