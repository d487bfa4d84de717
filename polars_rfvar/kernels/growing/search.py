"""Choose a node's split."""

from typing import NamedTuple

import numpy as np

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined
from polars_rfvar.kernels.compiler.lanes import convert, lane_max, lane_min, where
from polars_rfvar.kernels.compiler.native import LANES, lane_numbers, load, splat, store
from polars_rfvar.kernels.compiler.pointers import Pointer, advance
from polars_rfvar.kernels.growing.criteria import prepare_response, score_cuts
from polars_rfvar.kernels.growing.keys import fit_buckets, gather_codes, highest_key
from polars_rfvar.kernels.growing.levels import choose_levels, order_levels
from polars_rfvar.kernels.growing.response import Whole, sum_budget
from polars_rfvar.kernels.growing.sums import Cuts
from polars_rfvar.kernels.growing.workspace import (
    CENTERED,
    EXACT_ROWS,
    MAX_BUCKETS,
    RANDOM,
    Batch,
    Node,
    Problem,
    Workspace,
)
from polars_rfvar.kernels.numerics.streams import below, shuffle
from polars_rfvar.kernels.routing.splits import ABOVE_ALL, CUT, FEATURE_SHIFT, RIGHT, RULE, WIDTH

_DRAWN_AT_ONCE = 16  # features. It sets the order of the random numbers, so it is not LANES


class Choice(NamedTuple):
    """A split, or none if `gain` is negative."""

    gain: float
    feature: int
    cut: int  # for a categorical feature, how many levels `Levels.chosen` holds
    n_cuts: int  # from that one on, all alike for the node, if one is still to be drawn
    missing_right: int
    n_left: int


@inlined
def no_split() -> Choice:
    return Choice(-1.0, 0, 0, 0, 0, 0)


@helper
def choose_blindly(problem: Problem, depth: int, splits: Pointer, work: Workspace) -> Choice:
    """Cut a random feature at the middle of the cell, or anywhere in it, whatever the data."""
    feature = below(work.stream, problem.n_features)
    low, high = 0, problem.n_splits
    for level in range(1, depth + 1):
        slot = work.path[level]
        ancestor = advance(splits, slot - slot % WIDTH)
        if ancestor[RULE] >> FEATURE_SHIFT == feature:
            low, high = (ancestor[CUT], high) if slot % WIDTH == RIGHT else (low, ancestor[CUT])
    if high - low < 2:
        cut = high
    elif problem.splitter == CENTERED:
        cut = (low + high) // 2
    else:
        cut = low + 1 + below(work.stream, high - low - 1)
    return Choice(0.0, feature, cut, 0, below(work.stream, 2), 0)


@helper
def _keep_random_cuts(batch: Batch, cuts: Cuts, n_kept: int, stream: Pointer) -> None:
    """Rule out all but `n_kept` of each lane's cuts."""
    cells = batch.slots
    for lane in range(cuts.n_lanes):
        count = 0
        for cell in range(lane, cuts.with_copies * LANES, LANES):
            cells[count] = cell
            count += batch.gains[cell] >= 0
        shuffle(stream, cells, 0, min(n_kept, count), count)
        for index in range(n_kept, count):
            batch.gains[cells[index]] = -1


@inlined
def _last_of_gap(batch: Batch, lane: int, cut: int, key: int, size: int, cuts: Cuts) -> int:
    """Return the highest key that divides the node's rows as `key` does."""
    if size <= EXACT_ROWS:
        nearest = splat(ABOVE_ALL + 1, np.int32)
        for i in range(size):
            keys = load(batch.keys, i * LANES)
            nearest = where(keys > key, min(keys, nearest), nearest)
        return lane_min(where(lane_numbers() == lane, nearest, ABOVE_ALL + 1)) - 1
    last, counts = cut, advance(batch.counts, lane)
    while last + 1 < cuts.size and counts[(last + 1) * LANES] == counts[cut * LANES]:
        last += 1
    return highest_key(batch, lane, last, cuts.size)


@inlined
def _mark_sides(
    work: Workspace, lane: int, size: int, cut: int, missing_right: int, swapped: bool
) -> None:
    keys = advance(work.batch.keys, lane)
    for i in range(size):
        key = keys[i * LANES]
        work.sides[i] = ((key > cut) | (key < missing_right)) ^ swapped


@inlined
def _best_of_batch(size: int, whole: Whole, cuts: Cuts, work: Workspace, best: Choice) -> Choice:
    batch, levels = work.batch, work.levels
    gains, places = splat(-1, np.float32), splat(0, np.int32)
    for cut in range(cuts.with_copies):
        gain = load(batch.gains, cut * LANES)
        places, gains = where(gain > gains, splat(cut, np.int32), places), max(gain, gains)
    # Ordering levels by the response finds gain in noise, about a row's share for each level.
    # Charging for it leaves an ID-like column with none.
    spare_levels = convert(max(load(levels.n_present, 0) - 2, 0), np.float32)
    gains -= spare_levels * (whole.explainable / (size - 1))
    gains = where(lane_numbers() < cuts.n_lanes, gains, -1)
    top = np.float64(lane_max(gains))
    if top < 0 or top <= best.gain:
        return best
    lane = as_int(lane_min(where(gains == top, lane_numbers(), LANES)))
    store(batch.slots, 0, places)
    cut = as_int(batch.slots[lane])
    feature, n_left = as_int(batch.features[lane]), as_int(batch.counts[cut * LANES + lane])
    missing_right = as_int(cut >= cuts.size)
    cut -= missing_right * cuts.size
    if size <= EXACT_ROWS:
        key = as_int(batch.keys[cut * LANES + lane])
    else:
        key = highest_key(batch, lane, cut, cuts.size)
    if levels.n_present[lane]:
        # The smaller side goes right, so that levels absent from the node join the larger.
        low_side = 2 * n_left < size
        count = choose_levels(levels, lane, key, low_side)
        _mark_sides(work, lane, size, key, 0, low_side)
        return Choice(top, feature, count, 0, 0, max(n_left, size - n_left))
    if key == 0:  # missing against present
        _mark_sides(work, lane, size, ABOVE_ALL, 1, False)
        return Choice(top, feature, ABOVE_ALL, 0, 1, size - n_left)
    if batch.counts[lane] == batch.counts[(cuts.with_copies - cuts.size) * LANES + lane]:
        missing_right = as_int(2 * n_left < size)  # none here to learn from: join the larger
    _mark_sides(work, lane, size, key, missing_right, False)
    last = _last_of_gap(batch, lane, cut, key, size, cuts)
    if last == ABOVE_ALL:
        return Choice(top, feature, last, 0, missing_right, n_left)
    return Choice(top, feature, key, last - key + 1, missing_right, n_left)


@inlined
def _lay_out(problem: Problem, node: Node, whole: Whole, n_lanes: int, work: Workspace) -> Cuts:
    """Gather the keys of the batch's features, and define the cuts."""
    batch, size = work.batch, node.size
    store(work.levels.n_present, 0, 0)
    gather_codes(problem, node, batch)
    if problem.any_categorical:
        order_levels(problem, node, n_lanes, whole.weight / sum_budget(size), work)
    count = size
    if size > EXACT_ROWS:
        count = min(MAX_BUCKETS, 56 + size // 4)  # fewer would cost accuracy, and more cost time
        fit_buckets(batch, size, count)
    return Cuts(count, 2 * count if problem.any_missing else count, n_lanes)


@inlined
def _best_among(
    problem: Problem, node: Node, whole: Whole, first: int, stop: int, work: Workspace, best: Choice
) -> Choice:
    """Search a run of `work.feature_order`, a vector at a time."""
    batch = work.batch
    for start in range(first, stop, LANES):
        n_lanes = min(LANES, stop - start)
        drawn = load(work.feature_order, start)
        store(batch.features, 0, where(lane_numbers() < n_lanes, drawn, work.feature_order[start]))
        for lane in range(n_lanes if problem.any_direction else 0):
            batch.directions[lane] = problem.directions[batch.features[lane]]
        cuts = _lay_out(problem, node, whole, n_lanes, work)
        score_cuts(problem, node, whole, cuts, work)
        if problem.splitter == RANDOM:
            _keep_random_cuts(batch, cuts, problem.n_splits, work.stream)
        best = _best_of_batch(node.size, whole, cuts, work, best)
    # Cutting anywhere in the gap makes the forest interpolate across it.
    cut = best.cut + (below(work.stream, best.n_cuts) if best.n_cuts else 0)
    return Choice(best.gain, best.feature, cut, 0, best.missing_right, best.n_left)


@inlined
def choose_split(problem: Problem, node: Node, work: Workspace) -> Choice:
    """Search `max_features` random features, and more while none of them can split the node."""
    best, width = no_split(), problem.n_features
    whole = prepare_response(problem, node, work.response, work.stream)
    tried, goal = 0, problem.max_features if whole.splittable else 0
    while tried < goal:
        stop = min(tried + _DRAWN_AT_ONCE, goal)
        shuffle(work.stream, work.feature_order, tried, stop, width)
        best, tried = _best_among(problem, node, whole, tried, stop, work, best), stop
        if tried == goal and best.gain < 0:
            goal = min(width, goal + problem.max_features)
    return best
