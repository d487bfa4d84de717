"""Learn from out-of-bag rows how the forest's variance relates to the spread of its trees.

One row's estimate is mostly noise, but the ratio changes little from row to row, so thousands of
rows pin it down. It is stored with the forest, and no batch can change it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.forest.model import Calibration, Model, Ratios
from polars_rfvar.forest.outputs import Outputs, Quantity
from polars_rfvar.inference.jackknives import FORMS
from polars_rfvar.inference.out_of_bag import map_out_of_bag
from polars_rfvar.inference.variance import Estimator, shape_of, spread_of
from polars_rfvar.parallel import Workers

# A wide prior (Student's t on the logarithm), which matters only with few rows or trees.
_TYPICAL_RATIO, _PRIOR_WIDTH = 0.05, 0.6
_RATIOS = _TYPICAL_RATIO * 1.01 ** np.arange(-500, 701)
_MOST_RESIDUALS = 1999
_SETTLED = 0.1  # the Monte Carlo noise of a standard error, as a share of it


def _pooled_rows(data: Dataset, estimator: Estimator, width: int) -> np.ndarray:
    wanted = max(4000 // max(1, width // 3), min(data.n_rows // 25, 20_000) // width)
    if estimator.method in FORMS:  # a row's noise grows with the training rows
        scale = min(1.0, (500 / estimator.model.settings.n_estimators) ** 2)
        wanted = max(wanted, int(scale * data.n_units / 4 / width))
    count = min(max(wanted, 500), data.n_rows)
    return np.arange(count) * data.n_rows // count


def _allowance(ratio: float, leaf_size: float) -> float:
    """Widen a variance, as Student's t does, since a noisy standard error covers too seldom.

    A prediction rests on about `leaf_size / ratio` rows. With one or two features that can be
    three or four. The constants come from the coverage study.
    """
    return min(max(1.05, 1 + 15 * (ratio / leaf_size) ** 2), 2.0)


def _pool(columns: Floats, leaf_size: float) -> tuple[Ratios, float]:
    """Return the ratios, and their relative standard error."""
    unbiased, noise, v, shape = columns
    if not len(v):
        return Ratios(_TYPICAL_RATIO, _TYPICAL_RATIO), 1.0
    weights = (v / noise) ** 2 / shape  # rows count by relative error, as users see it
    total = (weights * v).sum()
    found, error = (
        (weights * unbiased).sum() / total,
        np.sqrt(((weights * noise) ** 2).sum()) / total,
    )
    log_prior = -2.5 * np.log1p((np.log(_RATIOS / _TYPICAL_RATIO) / _PRIOR_WIDTH) ** 2 / 4)
    log_posterior = log_prior - ((_RATIOS - found) / error) ** 2 / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    ratio = (posterior * _RATIOS).sum() / posterior.sum()
    ratio *= _allowance(ratio, leaf_size)
    return Ratios(_stable(ratio), _stable(ratio * total / (weights * shape).sum())), error / ratio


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


class _Pooled(NamedTuple):
    ratios: Ratios
    error: float
    rows: np.ndarray
    among_trees: Floats
    noise: Floats


def _measure(model: Model, data: Dataset, quantity: Quantity, workers: Workers) -> _Pooled:
    estimator = Estimator.of(model, None, quantity)
    rows = _pooled_rows(data, estimator, quantity.width)

    def measure(outputs: Outputs) -> Floats:
        with np.errstate(all="ignore"):
            spread = spread_of(outputs, model.settings.group_size)
            estimate, v = estimator.estimate(spread), spread.among_trees
            # Weights that rose and fell with a row's own estimate would bias the pool.
            chance = estimate.noise if estimator.method in FORMS else spread.pair_noise(0 * v)
        noise = np.full_like(v, np.nan) if outputs.noise is None else outputs.noise
        return np.stack([estimate.unbiased, chance, v, shape_of(v, outputs, model), noise])

    parts = map_out_of_bag(model, data, rows, quantity, measure, workers, keep_trees=True)
    unbiased, chance, v, _, noise = columns = np.concatenate(parts, axis=1)
    known = np.isfinite(unbiased) & (chance > 0) & (v > 1e-60)
    ratios, error = _pool(columns[:4, known], max(float(model.stages[0].size.mean()), 1))
    return _Pooled(ratios, 0.0 if not v.any() else error, rows, v[known], noise)


def _scaled_residuals(
    data: Dataset, residuals: Floats, pooled: _Pooled
) -> tuple[float, tuple[float, ...]]:
    seen = np.isfinite(residuals[pooled.rows] + pooled.noise)
    if not seen.any():
        return 0.0, ()
    rows, noise = pooled.rows[seen], pooled.noise[seen]
    floor = _stable(max(0.02 * noise.mean(), 1e-30))
    return floor, _residual_table(residuals[rows] / (noise + floor), data.row_weights[rows])


def calibrate(
    model: Model, data: Dataset, residuals: Floats | None, workers: Workers
) -> tuple[Calibration, dict[str, Any]]:
    """Return the calibration, and the part of the summary that says how noisy it is.

    `residuals` are out of bag, in the target's unit, for the tasks that have them.
    """
    pooled, curve_ratios = _measure(model, data, Quantity(data.target), workers), None
    if data.events is not None:
        times = np.quantile(data.outcome[data.events == 1], [0.25, 0.5, 0.75], method="lower")
        curve_ratios = _measure(
            model, data, Quantity(data.target, np.unique(times)), workers
        ).ratios
    ratio = pooled.ratios.to_spread
    shared = 1 / (1 + ratio * data.n_units)
    if residuals is not None and len(pooled.among_trees):
        shared = min(_variance_of_mean(data, residuals) / (ratio * pooled.among_trees.mean()), 0.9)
    floor, table = 0.0, tuple[float, ...]()
    if residuals is not None and data.target.task == "regression":
        floor, table = _scaled_residuals(data, residuals, pooled)
    found = Calibration(pooled.ratios, curve_ratios, _stable(shared), floor, table)
    return found, _settledness(pooled.error, model.settings.n_estimators, residuals is not None)


def _settledness(error: float, n_trees: int, has_noise: bool) -> dict[str, Any]:
    # A standard error goes with the square root of the ratio, and of v or of its square root.
    # The relative noise of v is about 2 / sqrt(B) for the heavy tails that trees have.
    from_spread = (0.25 if has_noise else 0.5) * 2 / math.sqrt(n_trees)
    noise = _stable(math.hypot(error / 2, from_spread)) if error else 0.0
    needed = 100 * math.ceil(n_trees * (noise / _SETTLED) ** 2 / 100)
    return {
        "std_error_noise": noise,
        "enough_trees": noise <= _SETTLED,
        "suggested_n_estimators": n_trees if noise <= _SETTLED else needed,
    }
