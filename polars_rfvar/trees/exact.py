"""Sums that do not depend on the order of their terms: fixed point, in two int64 parts."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.trees.jit import as_int, kernel
from polars_rfvar.trees.pointers import advance, raw

HIGH, LOW = 2.0**26, 2.0**28  # terms near 1 keep 54 bits, and 2**35 of them fit


@kernel
def add_exactly(
    terms: NDArray[np.float64],
    factors: NDArray[np.float64],
    starts: NDArray[np.int64],
    totals: NDArray[np.int64],
) -> None:
    """Fill `totals` (runs, layers, outputs, 2) from runs of rows of `terms * factors`.

    `terms` is (layers, rows, outputs), and a run is `starts[run]` to `starts[run + 1]`.
    """
    n_layers, n_rows, width = terms.shape
    for layer in range(n_layers):
        for run in range(len(starts) - 1):
            for output in range(width):
                column, high, low = advance(raw(terms), layer * n_rows * width + output), 0, 0
                for row in range(starts[run], starts[run + 1]):
                    scaled = column[row * width] * raw(factors)[row] * HIGH
                    scaled = scaled if scaled == scaled else 0.0
                    whole = np.rint(scaled)
                    high += as_int(whole)
                    low += as_int(np.rint((scaled - whole) * LOW))
                totals[run, layer, output, 0], totals[run, layer, output, 1] = high, low
