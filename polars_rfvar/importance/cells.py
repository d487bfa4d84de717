"""Cells of rows that are alike in the features that predict a given one.

A tree on the other features draws them. Its leaf size is chosen on rows that it did not see, so a
feature that nothing predicts gets one cell, and its conditional importance is the plain one.
"""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data.dataset import UNWEIGHTED, Dataset, take_codes
from polars_rfvar.data.target import Target
from polars_rfvar.forest.growing import grow_run
from polars_rfvar.forest.settings import Settings
from polars_rfvar.importance.terms import Terms
from polars_rfvar.parallel import Workers

_SMALLEST_LEAF = 5
_LEAST_EXPLAINED = 0.05


def _as_quantity(data: Dataset, feature: int) -> Floats:
    codes = data.codes[:, feature]
    if not data.grid.n_codes[feature]:
        return codes.astype(np.float64)
    # Levels have no order, so take the one that matters here: their mean outcome.
    sizes = np.bincount(codes)
    return (np.bincount(codes, data.response) / (sizes + _SMALLEST_LEAF))[codes]


def _cells_of(others: Dataset, values: Floats, settings: Settings) -> Codes:
    task = replace(others, target=Target("", "regression"), outcome=values)
    best, least = np.zeros(len(values), np.int32), 1 - _LEAST_EXPLAINED
    leaf = _SMALLEST_LEAF
    while 4 * leaf <= len(values) and values.std():
        tree, sample = grow_run(task, replace(settings, min_samples_leaf=leaf), 0, slice(0, 1))
        leaves, unseen = tree.route(task.codes)[0], sample.counts()[0] == 0
        error = np.mean((values - tree.value[leaves])[unseen] ** 2) / (values[unseen].var() or 1)
        if error < least:
            best, least = leaves, error
        leaf *= 3
    return best


def conditioning_cells(data: Dataset, terms: Terms, seed: int, workers: Workers) -> Codes:
    """Return each row's cell for each term. A group's cells are alike for all its features."""
    settings = Settings(
        n_estimators=1,
        max_features=data.codes.shape[1],
        min_samples_leaf=1,
        min_samples_split=2,
        max_depth=None,
        criterion="squared_error",
        splitter="best",
        n_splits=1,
        sampling="subsample",
        sample_share=0.5,
        group_size=1,
        honest=False,
        bias_correction=False,
        seed=seed,
    )

    def cells(members: list[int]) -> Codes:
        codes = take_codes(data.codes, np.arange(data.n_rows))
        codes[:, members] = 1
        others = replace(data, codes=codes, events=None, weight=UNWEIGHTED, clusters=None)
        joint = np.zeros(data.n_rows, np.int64)
        for feature in members:
            own = _cells_of(others, _as_quantity(data, feature), settings)
            joint = np.unique(joint * data.n_rows + own, return_inverse=True)[1]
        return joint.astype(np.int32)

    return np.stack(list(workers.map(cells, terms.members, "Finding cells")))
