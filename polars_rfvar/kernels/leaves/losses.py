"""The loss of single trees, each on the rows that it has a leaf for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import inlined, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw
from polars_rfvar.kernels.leaves.fill import Steps


@kernel
def squared_losses(
    leaves: NDArray[np.int32],
    values: Floats,
    steps: Steps,
    outcome: Floats,
    weight: Floats,
    scratch: NDArray[np.int32],
    rises: Floats,
) -> None:
    """Fill `rises` (trees, variants) with the change in mean squared error, or in Brier score.

    `leaves` is (trees, 1 + variants, rows), with the original leaves first. The error is summed
    over the columns of `outcome` (rows, columns) or, with no `values`, over the classes.
    """
    (n_trees, n_versions, n_rows), width = leaves.shape, outcome.shape[1]
    moved, table, truth, weights = raw(scratch), raw(values), raw(outcome), raw(weight)
    for tree in range(n_trees):
        before = advance(raw(leaves), tree * n_versions * n_rows)
        mass = 0.0
        for row in range(n_rows):
            mass += weights[row] * (before[row] >= 0)
        for version in range(1, n_versions):
            after, count, rise = advance(before, version * n_rows), 0, 0.0
            for row in range(n_rows):
                moved[count] = row
                count += after[row] != before[row]
            for i in range(count):
                row = moved[i]
                old, new, change = before[row], after[row], 0.0
                if len(values):
                    for column in range(width):
                        y = truth[row * width + column]
                        error = (table[new * width + column] - y) ** 2
                        change += error - (table[old * width + column] - y) ** 2
                else:
                    for leaf, sign in ((new, 1), (old, -1)):
                        for step in range(steps.starts[leaf], steps.starts[leaf + 1]):
                            share, right = steps.values[step], steps.keys[step] == truth[row]
                            change += sign * share * (share - 2 * right)
                rise += weights[row] * change
            rises[tree, version - 1] = rise / mass


@inlined
def _tally(sums: Pointer, size: int, rank: Any, weight: Any) -> float:
    """Add to a Fenwick tree, unless the rank is negative. Returns what was added."""
    place = rank + 1
    while 0 < place < size:
        sums[place] += weight
        place += place & -place
    return weight * (rank >= 0)


@kernel
def concordance(
    ranks: NDArray[np.int32],
    exits: Floats,
    causes: Floats,
    entries: Floats,
    weight: Floats,
    by_entry: NDArray[np.int32],
    cause: int,
    tally: Floats,
    results: Floats,
) -> None:
    """Fill `results` with Harrell's C for each row of `ranks`, or NaN if no pair is comparable.

    `ranks` orders the predicted survival, from 0 to below `len(tally) - 1`; negative ones are
    skipped. Rows are sorted by exit, with events first. Tied predictions count a half.
    """
    n_rows, size = ranks.shape[1], len(tally)
    for index in range(len(ranks)):
        rank, sums = advance(raw(ranks), index * n_rows), raw(tally)
        for place in range(size):
            sums[place] = 0
        later, pairs, discordant, added, entered = 0.0, 0.0, 0.0, n_rows, n_rows
        for row in range(n_rows - 1, -1, -1):
            if rank[row] < 0 or causes[row] != cause:
                continue
            while exits[added - 1] > exits[row] or not causes[added - 1]:  # they outlived it
                added -= 1
                later += _tally(sums, size, rank[added], weight[added])
            while entries[by_entry[entered - 1]] >= exits[row]:  # but were not yet at risk
                entered -= 1
                later += _tally(sums, size, rank[by_entry[entered]], -weight[by_entry[entered]])
            for start in (rank[row] + 0, rank[row] + 1):
                place = start
                while place:
                    discordant += weight[row] * sums[place] / 2
                    place &= place - 1
            pairs += weight[row] * later
        results[index] = 1 - discordant / pairs
