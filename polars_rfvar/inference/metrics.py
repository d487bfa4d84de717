"""Measures of prediction error, the same for out-of-bag rows and for a test set."""

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.target import Target
from polars_rfvar.kernels.leaves.losses import concordance

Measures = dict[str, float | None]
NAMES = {
    "regression": ("r_squared", "rmse", "mse", "mad", "mape"),
    "classification": ("error_rate", "log_loss", "brier_score", "auc"),
    "survival": ("c_index", "integrated_brier_score"),
}
_BRIER_TIMES = 16


def _mean(values: Floats, weights: Floats) -> float:
    return (values * weights).sum() / weights.sum()


def _regression(y: Floats, estimate: Floats, weights: Floats, target: Target) -> list[float]:
    errors, offsets = (y - target.centre) / target.unit - estimate, (y - y[0]) / target.unit
    mse, total = _mean(errors**2, weights), _mean((offsets - _mean(offsets, weights)) ** 2, weights)
    mad, mape = _mean(np.abs(errors), weights), _mean(np.abs(errors * target.unit / y), weights)
    return [1 - mse / total, mse**0.5 * target.unit, mse * target.unit**2, mad * target.unit, mape]


def _auc(positive: np.ndarray, scores: Floats, weights: Floats) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    yes, no = np.bincount(ranks, weights * positive), np.bincount(ranks, weights * ~positive)
    return (yes * (np.cumsum(no) - no / 2)).sum() / (yes.sum() * no.sum())


def class_shares(estimate: Floats) -> Floats:
    """Return a column a class, also when the trees hold only the second of two."""
    return estimate if estimate.shape[1] > 1 else np.hstack([1 - estimate, estimate])


def _brier(y: Floats, shares: Floats, weights: Floats) -> float:
    right = shares[np.arange(len(y)), y.astype(np.int64)]
    losses = np.maximum(np.einsum("ij,ij->i", shares, shares) - 2 * right + 1, 0)
    return _mean(losses, weights) / (2 if shares.shape[1] == 2 else 1)


def _classification(y: Floats, shares: Floats, weights: Floats) -> list[float]:
    classes = y.astype(np.int64)
    present = [1] if shares.shape[1] == 2 else np.unique(classes)
    return [
        _mean(shares.argmax(axis=1) != classes, weights),
        _mean(-np.log(np.maximum(shares[np.arange(len(y)), classes], 1e-15)), weights),
        _brier(y, shares, weights),
        float(np.mean([_auc(classes == index, shares[:, index], weights) for index in present])),
    ]


def c_indices(ranks: np.ndarray, data: Dataset) -> Floats:
    """Harrell's C for each row of `ranks`, which order the predicted survival; -1 skips a row."""
    results, tally = np.empty(len(ranks)), np.empty(ranks.max() + 2)
    concordance(ranks, data.response, data.row_weights, tally, results)
    return results


def _c_index(data: Dataset, estimate: Floats) -> float:
    ranks = np.unique(estimate[:, 0], return_inverse=True)[1].astype(np.int32)
    return c_indices(np.where(np.isnan(estimate[:, 0]), np.int32(-1), ranks)[None], data)[0]


def loss(data: Dataset, estimate: Floats) -> float:
    """Squared error in the target's `unit`, the Brier score, or 1 minus Harrell's C."""
    if data.events is not None:
        return 1 - _c_index(data, estimate)
    known, target = ~np.isnan(estimate[:, 0]), data.target
    y, weights, estimate = data.outcome[known], data.row_weights[known], estimate[known]
    with np.errstate(invalid="ignore"):
        if target.classes:
            return _brier(y, class_shares(estimate), weights)
        return _mean(((y - target.centre) / target.unit - estimate[:, 0]) ** 2, weights)


def brier_times(data: Dataset) -> Floats:
    """Even steps up to the horizon or, if sooner, the time that nine rows in ten have reached."""
    end = min(data.target.horizon or 0.0, float(np.quantile(data.outcome, 0.9)))
    return end * (np.arange(_BRIER_TIMES) + 0.5) / _BRIER_TIMES


def _integrated_brier(data: Dataset, times: Floats, curves: Floats) -> float:
    """Graf's score: rows are weighted by the inverse chance of being still uncensored."""
    assert data.events is not None
    weights, failed = data.row_weights, data.events == 1
    at_risk = np.cumsum(weights[::-1])[::-1]  # at a tie, events come first
    uncensored = np.concatenate([[1.0], np.cumprod(1 - weights * ~failed / at_risk)])
    alive = data.outcome[:, None] > times
    at_times = uncensored[np.searchsorted(data.outcome, times, side="right")]
    losses = np.where(
        alive, (1 - curves) ** 2 / at_times, curves**2 * (failed / uncensored[:-1])[:, None]
    )
    return _mean(losses.mean(axis=1), weights)


def measure(data: Dataset, estimate: Floats, curves: Floats | None = None) -> Measures:
    """Score the rows that have an estimate. `curves` is survival at `brier_times(data)`."""
    names, known = NAMES[data.target.task], ~np.isnan(estimate[:, 0])
    if not known.any():
        return dict.fromkeys(names)
    y, weights = data.outcome[known], data.row_weights[known]
    with np.errstate(all="ignore"):  # an undefined measure becomes null
        if data.events is not None:
            values = [_c_index(data, estimate), np.nan]
            if curves is not None:
                values[1] = _integrated_brier(data.take(known), brier_times(data), curves[known])
        elif data.target.classes:
            values = _classification(y, class_shares(estimate[known]), weights)
        else:
            values = _regression(y, estimate[known, 0], weights, data.target)
    return {n: float(v) if np.isfinite(v) else None for n, v in zip(names, values, strict=True)}
