"""Grow runs of trees. A tree depends on its number alone, not on the run or the thread."""

from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from polars_rfvar import limits
from polars_rfvar.arrays import Codes, Counts, Floats, NamedArrays
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.kernels.growing import workspace
from polars_rfvar.kernels.growing.grow import Growth, grow_trees
from polars_rfvar.kernels.leaves.monotone import HIGH, LOW, MASS, TOTAL, bound_leaves
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.kernels.routing.splits import WIDTH, set_capacity
from polars_rfvar.model.samples import Samples
from polars_rfvar.model.settings import Settings, Splitter, most_leaves
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.leaves import Draws, Leaves
from polars_rfvar.tasks.task import Filler, Task

_ROOM = 1.25  # for what is added to trees once they are grown
_CELLS_A_RUN = 2**19
_WORK_A_RUN = 2**22  # keeps a run short on wide tables, so that Ctrl-C is heard


def problem_of(
    data: Dataset, response: Floats, criterion: int, settings: Settings
) -> workspace.Problem:
    return workspace.Problem(
        codes=data.padded_codes,
        n_features=data.codes.shape[1],
        n_codes=data.grid.n_codes,
        any_categorical=bool(data.grid.n_codes.any()),
        any_missing=data.any_missing,
        directions=np.array(data.directions, np.int32),
        any_direction=any(data.directions),
        target=response,
        n_columns=response.shape[1],
        target_stride=0,
        weight=data.weight,
        weighted=len(data.weight) > 0,
        criterion=criterion,
        splitter=get_args(Splitter).index(settings.splitter),
        n_splits=settings.n_steps or settings.n_splits or 1,
        max_features=settings.max_features,
        min_leaf=settings.min_samples_leaf,
        min_split=max(settings.min_samples_split or 2, 2 * settings.min_samples_leaf),
        max_depth=2**31 if settings.max_depth is None else settings.max_depth,
    )


def grow_splits(
    problem: workspace.Problem,
    counts: Counts,
    seed: int,
    first_tree: int,
    scratch: workspace.Workspace | None = None,
) -> tuple[Trees, Codes]:
    """Return a bare tree for each row of `counts`, and the leaves of the rows that it drew."""
    n_trees, n_draws = len(counts), int(counts.sum(axis=1, dtype=np.uint32).max())
    blind = problem.splitter >= workspace.CENTERED
    n_leaves = n_trees * most_leaves(n_draws, problem.max_depth, problem.min_leaf, blind)
    # A row is on the smaller side of at most log2(n) splits.
    n_members = n_trees * n_draws * n_draws.bit_length()
    growth = Growth(
        splits=np.empty((n_leaves, WIDTH), np.int32),
        sets=np.empty(set_capacity(n_leaves, n_members) * problem.any_categorical, np.int32),
        roots=np.empty(n_trees, np.int32),
        leaf_starts=np.empty(n_trees + 1, np.int32),
        leaves=np.empty(counts.shape, np.int32),
    )
    scratch = scratch or workspace.allocate(problem, n_draws)
    n_words = grow_trees(problem, counts, seed, first_tree, scratch, growth)
    splits, sets = growth.splits[: growth.leaf_starts[-1] - n_trees], growth.sets[:n_words]
    return Trees(
        splits.copy(), sets.copy(), growth.roots, growth.leaf_starts, Leaves()
    ), growth.leaves


def made_monotone(trees: Trees, values: Floats, masses: Floats, data: Dataset) -> Floats:
    """Return the leaves' values, moved so that each tree follows the data's directions."""
    nodes = np.zeros((len(trees.splits) + len(values), 4))
    nodes[:, LOW], nodes[:, HIGH], leaves = -np.inf, np.inf, nodes[len(trees.splits) :]
    leaves[:, TOTAL], leaves[:, MASS] = values * masses, masses
    bound_leaves(trees.splits, np.array(data.directions, np.int32), nodes)
    values = np.where(masses > 0, values, leaves[:, TOTAL] / leaves[:, MASS])
    return values.clip(leaves[:, LOW], leaves[:, HIGH])


def _as_leaves(task: Task, data: Dataset, filled: NamedArrays, may_be_empty: bool) -> Leaves:
    leaves = Leaves({s.name: filled[s.name] for s in task.statistics if not s.optional})
    leaves["size"] = filled["size"].astype(np.int32)
    if may_be_empty or len(data.weight):
        leaves["weight"] = filled["weight"] / np.maximum(filled["size"], 1)
    return leaves


def _grow_run(
    task: Task, data: Dataset, response: Floats, settings: Settings, fill: Filler, trees: slice
) -> tuple[Trees, Samples]:
    """Grow a run of trees that begins a group."""
    samples = Samples.draw(settings, data.n_units, trees)
    filling = splitting = data.by_row(samples.filling())
    apart = settings.blind or settings.honest
    if apart:
        splitting = (data.by_row(samples.counts()) - filling) * np.uint8(not settings.blind)
    problem = problem_of(data, response, task.criteria[str(settings.criterion)], settings)
    bare, leaves = grow_splits(problem, splitting, derive(settings.seed, "splits", 0), trees.start)
    if apart:
        leaves = bare.route(data.routed, wanted=filling)
    draws = Draws(filling, leaves, bare.leaf_starts)
    filled = fill(draws)
    if data.directions:  # a mean of monotone trees is monotone only if they all count alike
        filled["value"] = made_monotone(bare, filled["value"], filled["weight"], data)
        filled["weight"] = np.maximum(filled["size"], 1)
    return replace(bare, leaves=_as_leaves(task, data, filled, apart)), samples


def tree_runs(data: Dataset, settings: Settings, workers: Workers) -> list[slice]:
    """Cut the trees into runs of whole groups, each a short task."""
    cells = max(data.n_rows, settings.most_leaves(0))
    most = min(_CELLS_A_RUN, _WORK_A_RUN // settings.max_features) // cells
    return ranges(settings.n_estimators, most, workers.n_threads, settings.trees_a_group)


def grow(task: Task, data: Dataset, settings: Settings, workers: Workers) -> tuple[Trees, Samples]:
    """Grow the plain trees."""
    grow_run = partial(_grow_run, task, data, task.response(data), settings, task.filler(data))
    runs = workers.spread(grow_run, tree_runs(data, settings, workers), "Growing trees")
    parts, samples, n_bytes, n_grown = [], [], 0, 0
    for trees, drawn in runs:  # those so far predict the whole, so a hopeless fit stops at once
        parts.append(trees)
        samples.append(drawn)
        n_bytes, n_grown = n_bytes + trees.nbytes + drawn.bits.nbytes, n_grown + trees.n_trees
        whole, fix = settings.n_estimators, "Lower n_estimators, or raise min_samples_leaf."
        limits.require_memory(_ROOM * n_bytes * whole / n_grown, f"{whole:,} such trees", fix)
    return Trees.concatenate(parts, workers), Samples.concatenate(samples)
