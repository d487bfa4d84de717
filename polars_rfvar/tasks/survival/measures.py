"""Concordance and the Brier score, among the rows that were under observation."""

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.kernels.leaves.losses import concordance
from polars_rfvar.tasks.survival.histories import History

BRIER_TIMES = 16


def ranks_of(values: Floats) -> Codes:
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


class Concordance:
    """Harrell's C: the mean over causes, each against all who were at risk beside it."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.by_entry = np.argsort(history.entries, kind="stable").astype(np.int32)

    def of_ranks(self, ranks: Codes, cause: int) -> Floats:
        """Score each row of `ranks`, which are high for the safest rows; -1 skips one."""
        results, tally = np.empty(len(ranks)), np.empty(ranks.max() + 2)
        concordance(ranks, *self.history, self.by_entry, cause, tally, results)
        return results


def safeties(areas: Floats) -> Floats:
    """Order rows, for each cause, by their restricted mean or else by the time lost to it."""
    return areas.T if areas.shape[1] == 1 else -areas.T[1:]


def mean_over_causes(scores: list[Floats]) -> Floats:
    """A cause with no pair to compare is left out."""
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=0) / (~np.isnan(scores)).sum(axis=0)


def integrated_brier(history: History, times: Floats, curves: Floats) -> float:
    """Graf's score. `curves` is (states, rows, times): survival, then each cause's incidence.

    A row counts from its entry, by the inverse chance of being still uncensored. With several
    causes, its loss is half of the sum over the states.
    """
    exits, causes, entries, weights = history
    ends, places = np.unique(exits, return_inverse=True)
    censored, failed = (np.bincount(places, weights * own) for own in (causes == 0, causes > 0))
    left = np.maximum(history.at_risk(ends, weights) - failed, censored)  # events come first
    stays = 1 - censored / np.maximum(left, 1e-300)
    logs = np.append(0, np.cumsum(np.log(np.where(stays > 1e-12, stays, 1))))
    alive, observed = exits[:, None] > times, entries[:, None] < times
    reached = np.where(alive, np.searchsorted(ends, times, "right"), places[:, None])
    inverse = np.exp(logs[np.searchsorted(ends, entries, "right"), None] - logs[reached])
    truth = np.where(alive, 0, causes[:, None]) == np.arange(len(curves))[:, None, None]
    losses = np.square(truth - _from_entry(curves, times, entries)).sum(axis=0) / 2
    counted = observed * (alive | (causes[:, None] > 0))
    totals, masses = weights @ (losses * inverse * counted), weights @ observed
    return float(np.mean(totals[masses > 0] / masses[masses > 0])) if masses.any() else np.nan


def _from_entry(curves: Floats, times: Floats, entries: Floats) -> Floats:
    """Condition on having reached the entry, where the curves are read by interpolation."""
    if entries.max() <= 0:
        return curves
    start = np.zeros((*curves.shape[:2], 1))
    start[0] = 1
    places = np.interp(entries, [0, *times], np.arange(len(times) + 1))
    nearness = np.maximum(1 - np.abs(places[:, None] - np.arange(len(times) + 1)), 0)
    at_entry = (np.concatenate([start, curves], axis=2) * nearness).sum(axis=2, keepdims=True)
    return start + (curves - at_entry) / np.maximum(at_entry[0], 1e-12)
