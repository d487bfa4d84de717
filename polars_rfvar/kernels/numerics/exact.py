"""Sums that do not depend on the order of their terms: fixed point, in four int64 parts."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, inlined, kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw

N_PARTS = 4
PART = 2.0**28  # each part is this much finer than the last, and has room for 2**35 terms


@inlined
def _add_part(total: int, value: float) -> tuple[int, float]:
    whole = np.rint(value * PART)
    return total + as_int(whole), value * PART - whole


@kernel
def add_exactly(
    terms: NDArray[np.float64],
    factors: NDArray[np.float64],
    starts: NDArray[np.int64],
    totals: NDArray[np.int64],
) -> None:
    """Fill `totals` (runs, layers, outputs, parts) from runs of rows of `terms * factors`.

    `terms` is (layers, rows, outputs), and a run is `starts[run]` to `starts[run + 1]`.
    """
    n_layers, n_rows, width = terms.shape
    for layer in range(n_layers):
        for run in range(len(starts) - 1):
            for output in range(width):
                column = advance(raw(terms), layer * n_rows * width + output)
                first, second, third, fourth = 0, 0, 0, 0
                for row in range(starts[run], starts[run + 1]):
                    rest = column[row * width] * raw(factors)[row]
                    first, rest = _add_part(first, rest if rest == rest else 0.0)
                    second, rest = _add_part(second, rest)
                    third, rest = _add_part(third, rest)
                    fourth, rest = _add_part(fourth, rest)
                for part, total in enumerate((first, second, third, fourth)):
                    totals[run, layer, output, part] = total
