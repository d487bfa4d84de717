"""The fall in impurity at the splits on each feature."""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, take_codes
from polars_rfvar.data.target import Target
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.forest.growing import grow
from polars_rfvar.forest.outputs import Quantity, add_leaves, new_sums
from polars_rfvar.forest.settings import Settings
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.kernels.leaves.impurity import add_falls
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.parallel import Workers, ranges


def impurity(trees: Ensemble, target: Target, settings: Settings, n_features: int) -> Floats:
    """Return the mean over trees of rows times the fall in impurity, for each feature."""
    quantity, falls = Quantity(target, kerf=True), np.zeros(n_features)
    cells_a_tree = len(trees.size) * quantity.width // trees.n_trees
    for run in ranges(trees.n_trees, 2**20 // cells_a_tree):
        first, stop = trees.leaf_starts[[run.start, run.stop]].tolist()
        splits = trees.splits[first - run.start : stop - run.stop]
        sums = new_sums(stop - first, quantity.width)
        add_leaves(trees, np.arange(first, stop, dtype=np.int32)[None], quantity, sums, skips=False)
        totals = sums.total
        if len(target.classes) == 2:
            totals = np.hstack([sums.weight[:, None] - totals, totals])
        nodes = np.pad(totals, [(len(splits), 0), (0, 0)]), np.pad(sums.weight, (len(splits), 0))
        add_falls(splits, first - run.start, first, settings.criterion == "entropy", *nodes, falls)
    return falls / trees.n_trees * (trees.size.sum() / trees.kerf_weight.sum())


def corrected_impurity(data: Dataset, settings: Settings, workers: Workers) -> Floats:
    """Subtract what a shuffled copy of each feature earns, in a separate forest (Nembrini)."""
    shadows = data.codes[permutation(data.n_rows, derive(settings.seed, "shadows"))]
    doubled = replace(
        data,
        codes=take_codes(np.hstack([data.codes, shadows]), np.arange(data.n_rows)),
        grid=replace(data.grid, n_codes=np.tile(data.grid.n_codes, 2)),
    )
    trees, _ = grow(doubled, replace(settings, max_features=2 * settings.max_features), workers)
    real, shadow = np.split(impurity(trees, data.target, settings, doubled.codes.shape[1]), 2)
    return real - shadow
