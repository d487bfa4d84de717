"""Read predictions from leaves, and add them up in tree order so that batches cannot matter."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import as_int, inlined, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw
from polars_rfvar.kernels.leaves.fill import Steps


class Sums(NamedTuple):
    """Where a readout goes. `each` and `each_weight` are skipped when `keep_trees` is false."""

    total: Pointer  # (rows, outputs), zeroed: the sum over trees of weight * prediction
    weight: Pointer  # (rows,), zeroed
    noise: Pointer  # (rows, outputs), zeroed: the sum over trees of weight * noise
    keep_trees: bool
    each: Pointer  # (trees, rows, outputs): weight * prediction
    each_weight: Pointer  # (trees, rows)


@inlined
def _weigh(leaf: int, weights: Pointer, weighted: bool) -> float:
    return (leaf >= 0) * (weights[max(leaf, 0)] if weighted else 1.0)


@kernel
def read_values(
    leaves: NDArray[np.int32],
    values: Floats,
    centres: Floats,
    scales: Floats,
    noise: NDArray[np.float32],
    weights: Floats,
    uneven: bool,
    sums: Sums,
) -> None:
    """Read each of a leaf's values, as `(value - centre) * scale`, and any noise.

    `uneven` says that there are weights or skipped cells. Without it, no weight is recorded.
    """
    (n_trees, n_rows), width = leaves.shape, len(centres)
    out, weighted = raw(sums), len(weights) > 0
    for tree in range(n_trees):
        found, each = advance(raw(leaves), tree * n_rows), advance(out.each, tree * n_rows * width)
        for output in range(width):
            table, centre, scale = advance(raw(values), output), centres[output], scales[output]
            for row in range(n_rows):
                leaf, weight, cell = found[row], 1.0, row * width + output
                if uneven:
                    leaf, weight = max(leaf, 0), _weigh(leaf, raw(weights), weighted)
                    out.weight[row] += weight * (output == 0)
                    if out.keep_trees:
                        out.each_weight[tree * n_rows + row] = weight
                term = weight * ((table[leaf * width] - centre) * scale)
                if len(noise):
                    out.noise[cell] += weight * raw(noise)[leaf * width + output]
                out.total[cell] += term
                if out.keep_trees:
                    each[cell] = term


@kernel
def read_steps(
    leaves: NDArray[np.int32], steps: Steps, times: Floats, weights: Floats, sums: Sums
) -> None:
    """Read survival at the ascending `times` or, if there are none, each class's share."""
    n_trees, n_rows = leaves.shape
    n_outputs, out, (starts, keys, values) = sums.total.shape[1], raw(sums), raw(steps)
    for tree in range(n_trees):
        for row in range(n_rows):
            cell, leaf = tree * n_rows + row, leaves[tree, row]
            weight = _weigh(leaf, raw(weights), len(weights) > 0)
            total, each = advance(out.total, row * n_outputs), advance(out.each, cell * n_outputs)
            out.weight[row] += weight
            if out.keep_trees:
                out.each_weight[cell] = weight
                for output in range(n_outputs):
                    each[output] = 0
            if weight == 0:
                continue
            step, stop, term = starts[leaf], starts[leaf + 1], weight
            for index in range(len(times) if len(times) else stop - step):
                if len(times):
                    output = index
                    while step < stop and keys[step] <= times[index]:
                        step, term = step + 1, weight * values[step]
                else:
                    output = as_int(keys[step + index])
                    term = weight * values[step + index]
                total[output] += term
                if out.keep_trees:
                    each[output] = term


@kernel
def group_moments(deviations: Floats, usable: Floats, group_size: int, moments: Floats) -> None:
    """Add up the deviations (trees, columns) of the trees and of their whole groups.

    `usable` is empty, or (groups, columns) with 1 for the groups that count. Rows of the zeroed
    `moments`: over all trees, the sum and the sum of squares; over the groups that count, the sum
    of squares and the sum of squared group sums; then two of scratch.
    """
    n_trees, width = deviations.shape
    total, squares, within = moments[0], moments[1], moments[2]
    between, group_sum, group_squares = moments[3], moments[4], moments[5]
    for tree in range(n_trees):
        values = deviations[tree]
        for column in range(width):
            group_sum[column] += values[column]
            group_squares[column] += values[column] * values[column]
        whole = (tree + 1) % group_size == 0
        if not whole and tree + 1 < n_trees:
            continue
        masked = whole and usable.size > 0
        counted = advance(raw(usable), tree // group_size * width)
        for column in range(width):
            counts = counted[column] if masked else 1.0 * whole
            total[column] += group_sum[column]
            squares[column] += group_squares[column]
            within[column] += counts * group_squares[column]
            between[column] += counts * group_sum[column] * group_sum[column]
            group_sum[column], group_squares[column] = 0, 0
