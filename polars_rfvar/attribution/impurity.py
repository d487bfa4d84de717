"""The fall in impurity at the splits on each feature."""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, take_codes
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.kernels.leaves.impurity import add_falls
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.model.growing import grow
from polars_rfvar.model.reading import new_sums
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.task import Task


def impurity(task: Task, trees: Trees, settings: Settings, n_features: int) -> tuple[Floats, float]:
    """Return each feature's mean over trees of rows times the fall in impurity, and its unit."""
    estimand, leaves, falls = replace(task.estimand, kerf=True), trees.leaves, np.zeros(n_features)
    cells_a_tree = len(leaves["size"]) * estimand.width // trees.n_trees
    for run in ranges(trees.n_trees, 2**20 // cells_a_tree):
        first, stop = trees.leaf_starts[[run.start, run.stop]].tolist()
        splits = trees.splits[first - run.start : stop - run.stop]
        sums = new_sums(stop - first, estimand.width)
        estimand.add(leaves, np.arange(first, stop, dtype=np.int32)[None], sums, False, False)
        totals, unit = task.impurity_totals(sums.total, sums.weight)
        nodes = np.pad(totals, [(len(splits), 0), (0, 0)]), np.pad(sums.weight, (len(splits), 0))
        add_falls(splits, first - run.start, first, settings.criterion == "entropy", *nodes, falls)
    return falls / trees.n_trees * (leaves["size"].sum() / leaves.kerf_weight.sum()), unit


def corrected_impurity(
    task: Task, data: Dataset, settings: Settings, workers: Workers
) -> tuple[Floats, float]:
    """Subtract what a shuffled copy of each feature earns, in a separate forest (Nembrini)."""
    shadows = data.codes[permutation(data.n_rows, derive(settings.seed, "shadows"))]
    doubled = replace(
        data,
        codes=take_codes(np.hstack([data.codes, shadows]), np.arange(data.n_rows)),
        grid=replace(data.grid, n_codes=np.tile(data.grid.n_codes, 2)),
        directions=data.directions * 2,
    )
    settings = replace(settings, max_features=2 * settings.max_features)
    trees, _ = grow(task, doubled, settings, workers)
    falls, unit = impurity(task, trees, settings, doubled.codes.shape[1])
    return np.subtract(*np.split(falls, 2)), unit
