"""Summarise the training rows in each leaf.

`counts` and `leaves` are (trees, rows): how often each row was drawn, and its leaf if it was.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw
from polars_rfvar.kernels.growing.grow import list_draws


class Steps(NamedTuple):
    """A short list for each leaf: classes and their shares, or times and the survival after."""

    starts: NDArray[np.int64]
    keys: Floats
    values: Floats


@kernel
def sum_by_leaf(
    counts: NDArray[np.uint8],
    leaves: NDArray[np.int32],
    first_leaf: int,
    values: Floats,
    weight: Floats,
    scratch: NDArray[np.int32],
    totals: Floats,
) -> None:
    """Add to each leaf's row of `totals` its draws, their weight, and their weighted `values`.

    `values` is (columns, rows).
    """
    n_trees, n_rows = counts.shape
    rows, weighted, width = raw(scratch), len(weight) > 0, len(values)
    for tree in range(n_trees):
        found = advance(raw(leaves), tree * n_rows)
        for i in range(list_draws(advance(raw(counts), tree * n_rows), n_rows, rows)):
            row = rows[i]
            total = advance(raw(totals), (2 + width) * (found[row] - first_leaf))
            share = raw(weight)[row] if weighted else 1.0
            total[0] += 1
            total[1] += share
            for column in range(width):
                total[2 + column] += share * raw(values)[column * n_rows + row]


@kernel
def group_by_leaf(
    counts: NDArray[np.uint8],
    leaves: NDArray[np.int32],
    scratch: NDArray[np.int32],
    starts: NDArray[np.int64],
    members: NDArray[np.int32],
) -> None:
    """Sort the draws by leaf. `starts` comes zeroed, with two more items than there are leaves."""
    n_trees, n_rows = counts.shape
    rows, ends = raw(scratch), advance(raw(starts), 1)
    for tree in range(n_trees):
        found = advance(raw(leaves), tree * n_rows)
        for i in range(list_draws(advance(raw(counts), tree * n_rows), n_rows, rows)):
            ends[found[rows[i]] + 1] += 1
    for leaf in range(len(starts) - 2):
        ends[leaf + 1] += ends[leaf]
    for tree in range(n_trees):
        found = advance(raw(leaves), tree * n_rows)
        for i in range(list_draws(advance(raw(counts), tree * n_rows), n_rows, rows)):
            cursor = advance(ends, found[rows[i]])
            raw(members)[cursor[0]] = rows[i]
            cursor[0] += 1


@kernel
def class_shares(
    starts: NDArray[np.int64],
    members: NDArray[np.int32],
    steps: Steps,
    classes: Floats,
    weight: Floats,
) -> None:
    """Write (class, share) for each class in each leaf. Rows are sorted by class."""
    count, keys, values = 0, steps.keys, steps.values
    for leaf in range(len(starts) - 1):
        first, total = count, 0.0
        for row in members[starts[leaf] : starts[leaf + 1]]:
            if count == first or keys[count - 1] != classes[row]:
                keys[count], values[count] = classes[row], 0
                count += 1
            share = weight[row] if len(weight) else 1.0
            values[count - 1] += share
            total += share
        for step in range(first, count):
            values[step] /= total
        steps.starts[leaf + 1] = count
