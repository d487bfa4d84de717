"""Turn numbers into codes: 0 if missing, else 1 + the number of thresholds below the value."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.trees.jit import kernel
from polars_rfvar.trees.pointers import advance, raw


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
        thresholds[count] = middle if previous <= middle < value else previous
        count += value != previous
        codes[row], previous = count + 1, value
    return count


@kernel
def apply_thresholds(
    columns: NDArray[np.float64],
    thresholds: NDArray[np.float64],
    starts: NDArray[np.int64],
    n_codes: NDArray[np.int32],
    scratch: NDArray[np.int64],
    codes: NDArray[np.int32],
) -> None:
    """Fill `codes` (rows, features) from `columns` (features, rows). Categories are copied."""
    width, n_rows = columns.shape
    below = raw(scratch)
    for feature in range(width):
        table, categorical = advance(raw(thresholds), starts[feature]), n_codes[feature] != 0
        for first in range(0, n_rows, len(scratch)):
            size = min(len(scratch), n_rows - first)
            values = advance(raw(columns), feature * n_rows + first)
            for i in range(size):
                below[i] = 0
            # The binary searches advance together, so their cache misses overlap.
            span = starts[feature + 1] - starts[feature]
            while span:
                half = (span + 1) >> 1
                for i in range(size):
                    below[i] += half * (table[below[i] + half - 1] < values[i])
                span >>= 1
            out = advance(raw(codes), first * width + feature)
            for i in range(size):
                code = np.int64(values[i]) if categorical else below[i] + 1
                out[i * width] = code if values[i] == values[i] else 0
