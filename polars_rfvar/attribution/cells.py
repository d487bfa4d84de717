"""Cells of rows that are alike in the features that predict a given one.

A tree on the other features draws them. Its leaf size is chosen on rows that it did not see, so a
feature that nothing predicts gets one cell, and its conditional importance is the plain one.
"""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import NOTHING, Codes, Floats
from polars_rfvar.attribution.terms import Terms
from polars_rfvar.data.dataset import Dataset, take_codes
from polars_rfvar.model.growing import grow
from polars_rfvar.model.settings import Settings
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.tasks.regression import Regression
from polars_rfvar.tasks.task import Task

_SMALLEST_LEAF = 5
_LEAST_EXPLAINED = 0.05


def _as_quantity(data: Dataset, response: Floats, feature: int) -> Floats:
    codes = data.codes[:, feature]
    if not data.grid.n_codes[feature]:
        return codes.astype(np.float64)
    # Levels have no order, so take the one that matters here: their mean outcome.
    sizes = np.bincount(codes)
    return (np.bincount(codes, response) / (sizes + _SMALLEST_LEAF))[codes]


def _cells_of(others: Dataset, values: Floats, settings: Settings) -> Codes:
    rows = replace(others, outcome=values[None])
    best, least = np.zeros(len(values), np.int32), 1 - _LEAST_EXPLAINED
    leaf = _SMALLEST_LEAF
    while 4 * leaf <= len(values) and values.std():
        tree, sample = grow(Regression(""), rows, replace(settings, min_samples_leaf=leaf), SERIAL)
        leaves, unseen = tree.route(rows.codes)[0], sample.counts()[0] == 0
        residuals = (values - tree.leaves["value"][leaves])[unseen]
        error = np.mean(residuals**2) / (values[unseen].var() or 1)
        if error < least:
            best, least = leaves, error
        leaf *= 3
    return best


def conditioning_cells(
    task: Task, data: Dataset, terms: Terms, seed: int, workers: Workers
) -> Codes:
    """Return each row's cell for each term. A group's cells are alike for all its features."""
    settings = Settings(
        n_estimators=1,
        max_features=data.codes.shape[1],
        min_samples_leaf=1,
        criterion="squared_error",
        sampling="subsample",
        max_samples=0.5,
        bias_correction=False,
        seed=seed,
    )
    response = task.response(data)[:, 0]

    def cells(members: list[int]) -> Codes:
        codes = take_codes(data.codes, np.arange(data.n_rows))
        codes[:, members] = 1
        others = replace(data, codes=codes, weight=NOTHING, clusters=None, directions=())
        joint = np.zeros(data.n_rows, np.int64)
        for feature in members:
            own = _cells_of(others, _as_quantity(data, response, feature), settings)
            joint = np.unique(joint * data.n_rows + own, return_inverse=True)[1]
        return joint.astype(np.int32)

    return np.stack(list(workers.map(cells, terms.members, "Finding cells")))
