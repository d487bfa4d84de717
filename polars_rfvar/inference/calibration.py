"""Learn from out-of-bag rows how the forest's variance relates to the spread of its trees.

One row's estimate is mostly noise, but the ratio changes little from row to row, so thousands of
rows pin it down. It is stored with the forest, and no batch can change it.
"""

import math
from typing import Any

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, coarsen
from polars_rfvar.forest.model import Calibration, Model
from polars_rfvar.forest.outputs import Quantity
from polars_rfvar.inference.jackknives import FORMS
from polars_rfvar.inference.out_of_bag import map_out_of_bag
from polars_rfvar.inference.variance import Estimator, shape_of, spread_of
from polars_rfvar.parallel import Workers

# A wide prior (Student's t on the logarithm), which matters only with few rows or trees.
_TYPICAL_RATIO, _PRIOR_WIDTH = 0.05, 0.6
_RATIOS = _TYPICAL_RATIO * 1.01 ** np.arange(-500, 701)
_ALLOWANCE = 1.05  # a noisy standard error covers less often than its mean suggests
_MOST_RESIDUALS = 1999
_SETTLED = 0.1  # the Monte Carlo noise of a standard error, as a share of it


def _pooled_rows(data: Dataset, estimator: Estimator, width: int) -> np.ndarray:
    wanted = max(4000 // max(1, width // 3), min(data.n_rows // 25, 20_000) // width)
    if estimator.method in FORMS:  # a row's noise grows with the training rows
        scale = min(1.0, (500 / estimator.model.settings.n_estimators) ** 2)
        wanted = max(wanted, int(scale * data.n_units / 4 / width))
    count = min(max(wanted, 500), data.n_rows)
    return np.arange(count) * data.n_rows // count


def _quantity(data: Dataset) -> Quantity:
    if data.events is None:
        return Quantity(data.target)
    quartiles = np.quantile(data.outcome[data.events == 1], [0.25, 0.5, 0.75], method="lower")
    return Quantity(data.target, np.unique(quartiles))


def _pool(unbiased: Floats, noise: Floats, v: Floats, shape: Floats) -> tuple[float, float, float]:
    """Return the ratio to v, the ratio to `shape`, and the first one's standard error."""
    if not len(v):
        return _TYPICAL_RATIO, _TYPICAL_RATIO, 1.0
    weights = (v / noise) ** 2 / shape  # rows count by relative error, as users see it
    total = (weights * v).sum()
    found, error = (
        (weights * unbiased).sum() / total,
        np.sqrt(((weights * noise) ** 2).sum()) / total,
    )
    log_prior = -2.5 * np.log1p((np.log(_RATIOS / _TYPICAL_RATIO) / _PRIOR_WIDTH) ** 2 / 4)
    log_posterior = log_prior - ((_RATIOS - found) / error) ** 2 / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    ratio = _ALLOWANCE * (posterior * _RATIOS).sum() / posterior.sum()
    return ratio, ratio * total / (weights * shape).sum(), error


def _stable(value: float) -> float:
    """Drop the last bits, which vary with the machine's BLAS and its exponential function."""
    return float(np.float32(value))


def _residual_table(errors: Floats, weights: Floats) -> tuple[float, ...]:
    order, count = np.argsort(errors), min(len(errors), _MOST_RESIDUALS)
    if not count:
        return ()
    cumulative = np.cumsum(weights[order])
    wanted = np.arange(1, count + 1) / (count + 1) * cumulative[-1]
    return tuple(errors[order][np.searchsorted(cumulative, wanted)].astype(np.float32).tolist())


def _variance_of_mean(data: Dataset, residuals: Floats) -> float:
    terms = np.nan_to_num(residuals) * data.row_weights / data.row_weights.sum()
    totals = terms if data.clusters is None else np.bincount(data.clusters, terms)
    return float((totals**2).sum())


def calibrate(
    model: Model, data: Dataset, residuals: Floats | None, workers: Workers
) -> tuple[Calibration, dict[str, Any]]:
    """Return the calibration, and the part of the summary that says how noisy it is.

    `residuals` are out of bag, in the target's unit, for the tasks that have them.
    """
    settings, quantity = model.settings, _quantity(data)
    estimator = Estimator.of(model, None)
    rows = _pooled_rows(data, estimator, quantity.width)

    def measure(outputs: Any) -> Floats:
        with np.errstate(all="ignore"):
            spread = spread_of(outputs, settings.group_size)
            estimate, v = estimator.estimate(spread), spread.among_trees
            chance = estimate.noise if estimator.method in FORMS else spread.pair_noise(0 * v)
        noise = np.full_like(v, np.nan) if outputs.noise is None else outputs.noise
        return np.stack([estimate.unbiased, chance, v, noise])

    parts = map_out_of_bag(model, data, rows, quantity, measure, workers, keep_trees=True)
    unbiased, chance, v, noise = np.concatenate(parts, axis=1)
    shaped = len(model.stages[0].noise) > 0
    shape = shape_of(v, noise) if shaped else v
    known = np.isfinite(unbiased) & (chance > 0) & (v > 1e-60)
    ratio, shaped_ratio, error = _pool(unbiased[known], chance[known], v[known], shape[known])

    shared, floor, table = 1 / (1 + ratio * data.n_units), 0.0, ()
    if residuals is not None and known.any():
        shared = min(_variance_of_mean(data, residuals) / (ratio * v[known].mean()), 0.9)
    if residuals is not None and data.target.task == "regression":
        seen = np.isfinite(residuals[rows] + noise)
        floor = _stable(max(0.02 * noise[seen].mean(), 1e-30)) if seen.any() else 0.0
        scaled = residuals[rows][seen] / (noise[seen] + floor)
        table = _residual_table(coarsen(scaled), data.row_weights[rows][seen])
    found = Calibration(_stable(ratio), _stable(shaped_ratio), _stable(shared), floor, table)
    return found, _settledness(
        ratio, error, settings.n_estimators, shaped, bool(known.any() or v.max() != 0)
    )


def _settledness(
    ratio: float, error: float, n_trees: int, shaped: bool, trees_differ: bool
) -> dict[str, Any]:
    # A standard error goes with the square root of the ratio, and of v or of its square root.
    # The relative noise of v is about 2 / sqrt(B) for the heavy tails that trees have.
    noise = math.hypot(error / ratio / 2, (0.25 if shaped else 0.5) * 2 / math.sqrt(n_trees))
    noise = _stable(noise) if trees_differ else 0.0
    needed = 100 * math.ceil(n_trees * (noise / _SETTLED) ** 2 / 100)
    return {
        "std_error_noise": noise,
        "enough_trees": noise <= _SETTLED,
        "suggested_n_estimators": n_trees if noise <= _SETTLED else needed,
    }
