"""Read predictions from leaves, and add them up in tree order so that batches cannot matter."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import as_int, inlined, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, prefetch, raw
from polars_rfvar.kernels.leaves.fill import Steps

_AHEAD, _VALUES_IN_CACHE = 128, 2**20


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


@inlined
def _weigh_all(leaves: Pointer, size: int, weights: Pointer, weighted: bool, out: Pointer) -> None:
    for i in range(size):
        out[i] = _weigh(leaves[i], weights, weighted)


@inlined
def _look_up(
    table: Pointer, width: int, leaves: Pointer, size: int, n_ahead: int, out: Pointer
) -> None:
    """The first `n_ahead` also start to fetch what a later one will want."""
    if n_ahead >= size:
        for i in range(size):
            prefetch(table, leaves[i + _AHEAD] * width)
            out[i] = table[max(leaves[i], 0) * width]
    else:
        for i in range(size):
            out[i] = table[max(leaves[i], 0) * width]


@inlined
def _add(terms: Pointer, size: int, step: int, totals: Pointer) -> None:
    for i in range(size):
        totals[i * step] += terms[i]


@kernel
def read_values(
    leaves: NDArray[np.int32],
    values: Floats,
    centres: Floats,
    scales: Floats,
    noise: NDArray[np.float32],
    weights: Floats,
    uneven: bool,
    scratch: Floats,
    sums: Sums,
) -> None:
    """Read each of a leaf's values, as `(value - centre) * scale`, and any noise.

    `uneven` says that there are weights or skipped cells. Without it, no weight is recorded.
    """
    (n_trees, n_rows), width, most = leaves.shape, len(centres), scratch.shape[1]
    out, terms, shares = raw(sums), raw(scratch), advance(raw(scratch), most)
    n_ahead = leaves.size - _AHEAD if len(values) > _VALUES_IN_CACHE else 0
    for i in range(most):
        shares[i] = 1
    # Each step has a loop to itself, so that those with no look-up become vector code.
    for tree in range(n_trees):
        for row in range(0, n_rows, most):
            first, size = tree * n_rows + row, min(most, n_rows - row)
            found = advance(raw(leaves), first)
            if uneven:
                _weigh_all(found, size, raw(weights), len(weights) > 0, shares)
                _add(shares, size, 1, advance(out.weight, row))
                for i in range(size * out.keep_trees):
                    out.each_weight[first + i] = shares[i]
            for output in range(width):
                ahead, centre, scale = n_ahead - first, centres[output], scales[output]
                _look_up(advance(raw(values), output), width, found, size, ahead, terms)
                for i in range(size):
                    terms[i] = shares[i] * ((terms[i] - centre) * scale)
                _add(terms, size, width, advance(out.total, row * width + output))
                for i in range(size * out.keep_trees):
                    out.each[(first + i) * width + output] = terms[i]
                if len(noise):
                    _look_up(advance(raw(noise), output), width, found, size, ahead, terms)
                    for i in range(size):
                        terms[i] *= shares[i]
                    _add(terms, size, width, advance(out.noise, row * width + output))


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
