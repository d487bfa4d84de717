"""Means of predictions over groups of rows, kept for each tree so that they have a variance.

Totals are exact integers, so neither the order of the rows nor their batches can change them.
"""

import numpy as np

from polars_rfvar.arrays import Floats, Offsets
from polars_rfvar.kernels.numerics.exact import N_PARTS, PART, add_exactly
from polars_rfvar.model.reading import Prediction

Totals = np.ndarray  # int64 (groups, 2 + trees, outputs, N_PARTS)
WEIGHT, ESTIMATE, FIRST_TREE = range(3)


def add_up(found: Prediction, weights: Floats, starts: Offsets) -> Totals:
    """Total consecutive runs of rows. Rows with no estimate count for nothing."""
    known = np.where(np.isnan(found.estimate), 0.0, 1.0)
    parts = []
    for terms in np.stack([known, found.estimate]), found.deviations:
        parts.append(np.empty((len(starts) - 1, len(terms), known.shape[1], N_PARTS), np.int64))
        add_exactly(terms, weights, starts, parts[-1])
    return np.concatenate(parts, axis=1)


def means_of(totals: Totals) -> Prediction:
    sums = np.zeros(totals.shape[:-1])
    for part in reversed(range(N_PARTS)):
        sums = (sums + totals[..., part]) / PART
    weight = np.where(sums[:, WEIGHT] > 0, sums[:, WEIGHT], np.nan)
    deviations = (sums[:, FIRST_TREE:] / weight[:, None]).transpose(1, 0, 2)
    return Prediction(sums[:, ESTIMATE] / weight, np.ascontiguousarray(deviations))
