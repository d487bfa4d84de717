"""Totals by a table's rows, and look-ups in it: the passes over the data that a stage makes."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw


@kernel
def total_by_place(
    places: NDArray[np.int32], slopes: Floats, curvatures: Floats, totals: Floats
) -> None:
    """Add each row's slopes and curvatures (rows, width) to `totals` (places, 2, width)."""
    n_rows, width = slopes.shape
    for row in range(n_rows):
        total = advance(raw(totals), raw(places)[row] * 2 * width)
        for column in range(width):
            total[column] += raw(slopes)[row * width + column]
            total[width + column] += raw(curvatures)[row * width + column]


@kernel
def total_by_leaf(
    leaves: NDArray[np.int32], weights: Floats, slopes: Floats, curvatures: Floats, totals: Floats
) -> None:
    """The same with a weight for each row, whose sum follows the others in `totals`."""
    n_rows, width = slopes.shape
    for row in range(n_rows):
        total, weight = advance(raw(totals), raw(leaves)[row] * (2 * width + 1)), raw(weights)[row]
        total[2 * width] += weight
        for column in range(width):
            total[column] += weight * raw(slopes)[row * width + column]
            total[width + column] += weight * raw(curvatures)[row * width + column]


@kernel
def take_step(
    places: NDArray[np.int32], steps: Floats, curvatures: Floats, sums: Floats, slopes: Floats
) -> None:
    """Add each row's place in `steps` to its sums, and move its slopes to match."""
    n_rows, width = sums.shape
    for row in range(n_rows):
        step = advance(raw(steps), raw(places)[row] * width)
        for column in range(width):
            cell = row * width + column
            raw(sums)[cell] += step[column]
            raw(slopes)[cell] -= step[column] * raw(curvatures)[cell]


@kernel
def squared_lengths(matrix: Floats, vectors: Floats, scratch: Floats, lengths: Floats) -> None:
    """Fill `lengths` with |vᵀ matrix|² for each row v, in a fixed order. Zeros cost nothing."""
    size, width = matrix.shape
    product = raw(scratch)
    for row in range(len(vectors)):
        for column in range(width):
            product[column] = 0
        for place in range(size):
            factor, line = vectors[row, place], advance(raw(matrix), place * width)
            for column in range(width if factor != 0 else 0):
                product[column] += factor * line[column]
        lengths[row] = 0
        for column in range(width):
            lengths[row] += product[column] * product[column]
