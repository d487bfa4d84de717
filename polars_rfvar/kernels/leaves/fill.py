"""Summarise the training rows in each leaf.

`counts` and `leaves` are (trees, rows): how often each row was drawn, and its leaf if it was.
"""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw
from polars_rfvar.kernels.growing.grow import list_draws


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
    """Add to `totals` (leaves, 3) each leaf's draws, their weight and their weighted values."""
    n_trees, n_rows = counts.shape
    rows, weighted = raw(scratch), len(weight) > 0
    for tree in range(n_trees):
        found = advance(raw(leaves), tree * n_rows)
        for i in range(list_draws(advance(raw(counts), tree * n_rows), n_rows, rows)):
            row = rows[i]
            total = advance(raw(totals), 3 * (found[row] - first_leaf))
            share = raw(weight)[row] if weighted else 1.0
            total[0] += 1
            total[1] += share
            total[2] += share * raw(values)[row]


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
    classes: Floats,
    weight: Floats,
    step_starts: NDArray[np.int64],
    steps: Floats,
) -> None:
    """Write (class, share) for each class in each leaf. Rows are sorted by class."""
    count = 0
    for leaf in range(len(starts) - 1):
        first, total = count, 0.0
        for row in members[starts[leaf] : starts[leaf + 1]]:
            if count == first or steps[count - 1, 0] != classes[row]:
                steps[count, 0], steps[count, 1] = classes[row], 0
                count += 1
            share = weight[row] if len(weight) else 1.0
            steps[count - 1, 1] += share
            total += share
        for step in range(first, count):
            steps[step, 1] /= total
        step_starts[leaf + 1] = count


@kernel
def survival_steps(
    starts: NDArray[np.int64],
    members: NDArray[np.int32],
    times: Floats,
    events: Floats,
    weight: Floats,
    horizon: float,
    step_starts: NDArray[np.int64],
    steps: Floats,
    mean_times: Floats,
) -> None:
    """Write (time, survival) at each leaf's event times, and the area under it to `horizon`.

    Survival is exp(-H), with H the Nelson-Aalen hazard. Rows are sorted by time.
    """
    count = 0
    for leaf in range(len(starts) - 1):
        first, at_risk, failing = count, 0.0, 0.0
        for place in range(starts[leaf + 1] - 1, starts[leaf] - 1, -1):
            row = members[place]
            share = weight[row] if len(weight) else 1.0
            at_risk += share
            failing += share * events[row]
            if failing and (place == starts[leaf] or times[members[place - 1]] != times[row]):
                steps[count, 0], steps[count, 1] = times[row], failing / at_risk
                count, failing = count + 1, 0.0
        for step in range(first, (first + count) // 2):  # they were found latest first
            other = first + count - 1 - step
            steps[step, 0], steps[other, 0] = steps[other, 0], steps[step, 0]
            steps[step, 1], steps[other, 1] = steps[other, 1], steps[step, 1]
        hazard, survival, area, since = 0.0, 1.0, 0.0, 0.0
        for step in range(first, count):
            area += survival * (steps[step, 0] - since)
            hazard += steps[step, 1]
            survival, since = np.exp(-hazard), steps[step, 0]
            steps[step, 1] = survival
        mean_times[leaf] = area + survival * (horizon - since)
        step_starts[leaf + 1] = count
