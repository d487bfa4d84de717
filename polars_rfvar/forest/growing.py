"""Grow runs of trees. A tree depends on its number alone, not on the run or the thread."""

from dataclasses import replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats, Offsets
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.forest.samples import Samples
from polars_rfvar.forest.settings import SPLITTERS, Settings
from polars_rfvar.kernels.growing import workspace
from polars_rfvar.kernels.growing.grow import Growth, grow_trees
from polars_rfvar.kernels.leaves import fill
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.kernels.routing.splits import WIDTH, set_capacity
from polars_rfvar.parallel import Workers, ranges

_CELLS_A_RUN = 2**19
_WORK_A_RUN = 2**22  # keeps a run short on wide tables, so that Ctrl-C is heard
_NOTHING = np.empty(0)


def _problem(data: Dataset, settings: Settings) -> workspace.Problem:
    # Gini on two classes is squared error on 0 and 1, which is faster.
    criterion = {
        "gini": workspace.GINI if data.target.many_classes else workspace.SQUARED_ERROR,
        "entropy": workspace.ENTROPY,
        "logrank": workspace.LOGRANK,
        "squared_error": workspace.SQUARED_ERROR,
    }[settings.criterion]
    return workspace.Problem(
        codes=data.padded_codes,
        n_features=data.codes.shape[1],
        n_codes=data.grid.n_codes,
        any_categorical=bool(data.grid.n_codes.any()),
        any_missing=data.any_missing,
        target=data.response,
        weight=data.weight,
        weighted=len(data.weight) > 0,
        criterion=criterion,
        splitter=SPLITTERS.index(settings.splitter),
        n_splits=settings.n_steps or settings.n_splits,
        max_features=settings.max_features,
        min_leaf=settings.min_samples_leaf,
        min_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
        max_depth=2**31 if settings.max_depth is None else settings.max_depth,
    )


def _most_draws(counts: Counts) -> int:
    return int(counts.sum(axis=1, dtype=np.uint32).max())


def _grow_splits(
    data: Dataset, settings: Settings, counts: Counts, seed: int, first_tree: int
) -> tuple[Ensemble, Codes]:
    problem, n_trees, n_draws = _problem(data, settings), len(counts), _most_draws(counts)
    n_leaves = n_trees * settings.most_leaves(n_draws)
    # A row is on the smaller side of at most log2(n) splits.
    n_members = n_trees * n_draws * n_draws.bit_length()
    growth = Growth(
        splits=np.empty((n_leaves, WIDTH), np.int32),
        sets=np.empty(set_capacity(n_leaves, n_members) * problem.any_categorical, np.int32),
        roots=np.empty(n_trees, np.int32),
        leaf_starts=np.empty(n_trees + 1, np.int32),
        leaves=np.empty(counts.shape, np.int32),
    )
    scratch = workspace.allocate(problem, n_draws)
    n_words = grow_trees(problem, counts, seed, first_tree, scratch, growth)
    bare = Ensemble(
        splits=growth.splits[: growth.leaf_starts[-1] - n_trees].copy(),
        sets=growth.sets[:n_words].copy(),
        roots=growth.roots,
        leaf_starts=growth.leaf_starts,
        size=np.empty(0, np.int32),
        value=_NOTHING,
        weight=_NOTHING,
        noise=np.empty(0, np.float32),
        step_starts=np.zeros(1, np.int64),
        steps=np.empty((0, 2)),
    )
    return bare, growth.leaves


def leaf_means(
    data: Dataset, counts: Counts, leaves: Codes, leaf_starts: Codes, values: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the size, the weight and the weighted mean of `values` in each leaf of some trees."""
    first = int(leaf_starts[0])
    totals = np.zeros((leaf_starts[-1] - first, 3))
    scratch = np.empty(_most_draws(counts) + 1, np.int32)
    fill.sum_by_leaf(counts, leaves, first, values, data.weight, scratch, totals)
    size, weight, total = totals.T
    return size, weight, total / np.where(size, weight, 1)


def leaf_members(counts: Counts, leaves: Codes, n_leaves: int) -> tuple[Offsets, Codes]:
    """List the draws in each leaf, in row order: `members[starts[leaf]:starts[leaf + 1]]`."""
    starts, members = np.zeros(n_leaves + 2, np.int64), np.empty(counts.sum(dtype=int), np.int32)
    fill.group_by_leaf(counts, leaves, np.empty(_most_draws(counts) + 1, np.int32), starts, members)
    return starts[:-1], members


def _fill_leaves(
    trees: Ensemble, data: Dataset, counts: Counts, leaves: Codes, may_be_empty: bool
) -> Ensemble:
    target, deviations = data.target, data.outcome - data.target.centre
    size, weight, mean = leaf_means(data, counts, leaves, trees.leaf_starts, deviations)
    trees = replace(
        trees,
        size=size.astype(np.int32),
        value=_NOTHING if target.many_classes else mean + target.centre,
        weight=weight / np.maximum(size, 1) if may_be_empty or len(data.weight) else _NOTHING,
    )
    if not target.many_classes and data.events is None:
        return trees
    starts, members = leaf_members(counts, leaves, len(size))
    step_starts, steps = np.zeros(len(size) + 1, np.int64), np.empty((len(members), 2))
    if data.events is None:
        fill.class_shares(starts, members, data.outcome, data.weight, step_starts, steps)
    else:
        fill.survival_steps(
            starts,
            members,
            data.outcome,
            data.events,
            data.weight,
            target.horizon or 0.0,
            step_starts,
            steps,
            trees.value,
        )
    return replace(trees, step_starts=step_starts, steps=steps[: step_starts[-1]].copy())


def grow_run(
    data: Dataset, settings: Settings, stage: int, trees: slice
) -> tuple[Ensemble, Samples]:
    """Grow a run of trees that begins a group. Every stage uses the same samples."""
    samples = Samples.draw(settings, data.n_units, trees)
    filling = splitting = data.by_row(samples.filling())
    apart = settings.blind or settings.honest
    if apart:
        splitting = (data.by_row(samples.counts()) - filling) * np.uint8(not settings.blind)
    seed = derive(settings.seed, "splits", stage)
    bare, leaves = _grow_splits(data, settings, splitting, seed, trees.start)
    if apart:
        leaves = bare.route(data.codes, wanted=filling)
    return _fill_leaves(bare, data, filling, leaves, apart), samples


def tree_runs(data: Dataset, settings: Settings, workers: Workers) -> list[slice]:
    """Cut the trees into runs of whole groups, each a short task."""
    cells = max(data.n_rows, settings.most_leaves(0))
    most = min(_CELLS_A_RUN, _WORK_A_RUN // settings.max_features) // cells
    return ranges(settings.n_estimators, most, workers.n_threads, settings.group_size)


def grow(
    data: Dataset, settings: Settings, workers: Workers, stage: int = 0
) -> tuple[Ensemble, Samples]:
    """Grow all the trees of one stage."""
    task, runs = partial(grow_run, data, settings, stage), tree_runs(data, settings, workers)
    parts, samples = map(list, zip(*workers.spread(task, runs, "Growing trees"), strict=True))
    return Ensemble.concatenate(parts, workers), Samples.concatenate(samples)
