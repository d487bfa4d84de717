"""Learn from out-of-bag rows how the forest's variance relates to the spread of its trees.

One row's estimate is mostly noise, but the ratio changes little from row to row, so thousands of
rows pin it down. It is stored with the forest, and no batch can change it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.inference import constants
from polars_rfvar.inference.jackknives import FORMS
from polars_rfvar.inference.out_of_bag import map_out_of_bag
from polars_rfvar.inference.variance import Estimator, shape_of, spread_of
from polars_rfvar.model.model import Model, Pool
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import Workers

_MULTIPLES = 1.01 ** np.arange(-500, 701)  # of the typical ratio: the grid for its posterior
_MOST_RESIDUALS = 1999
_SETTLED = 0.1  # the Monte Carlo noise of a standard error, as a share of it


def _pooled_rows(data: Dataset, estimator: Estimator, width: int) -> np.ndarray:
    wanted = max(4000 // max(1, width // 3), min(data.n_rows // 25, 20_000) // width)
    if estimator.method in FORMS:  # a row's noise grows with the training rows
        scale = min(1.0, (500 / estimator.model.settings.n_estimators) ** 2)
        wanted = max(wanted, int(scale * data.n_units / 4 / width))
    count = min(max(wanted, 500), data.n_rows)
    return np.arange(count) * data.n_rows // count


def _ratios(columns: Floats, leaf_size: float) -> tuple[float, float, float]:
    """Return the ratios to the spread and to the shape, and their relative standard error."""
    (unbiased, scatter, v, shape), typical = columns, constants.TYPICAL_RATIO
    if not len(v):
        return typical, typical, 1.0
    weights = (v / scatter) ** 2 / shape  # rows count by relative error, as users see it
    total, ratios = (weights * v).sum(), typical * _MULTIPLES
    found = (weights * unbiased).sum() / total
    error = np.sqrt(((weights * scatter) ** 2).sum()) / total
    log_prior = -2.5 * np.log1p((np.log(ratios / typical) / constants.PRIOR_WIDTH) ** 2 / 4)
    log_posterior = log_prior - ((ratios - found) / error) ** 2 / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    ratio = (posterior * ratios).sum() / posterior.sum()
    allowance = 1 + constants.FEW_ROWS * (ratio / leaf_size) ** 2
    ratio *= min(max(constants.LEAST_ALLOWANCE, allowance), constants.MOST_ALLOWANCE)
    return _stable(ratio), _stable(ratio * total / (weights * shape).sum()), error / ratio


def _stable(value: float) -> float:
    """Drop the last bits, which vary with the machine's BLAS and its exponential function."""
    return float(np.float32(value))


def residual_table(
    errors: Floats, weights: Floats, most: int = _MOST_RESIDUALS
) -> tuple[float, ...]:
    """Return ascending values that are equally likely."""
    order, count = np.argsort(errors), min(len(errors), most, _MOST_RESIDUALS)
    if not count:
        return ()
    cumulative = np.cumsum(weights[order])
    wanted = np.arange(1, count + 1) / (count + 1) * cumulative[-1]
    return tuple(errors[order][np.searchsorted(cumulative, wanted)].astype(np.float32).tolist())


def _measure(estimator: Estimator, data: Dataset, rows: np.ndarray, workers: Workers) -> Floats:
    """Return (5, rows, outputs): the variance, its scatter, v, the shape, and the local error."""
    model, estimand = estimator.model, estimator.estimand

    def measure(found: Prediction) -> Floats:
        with np.errstate(all="ignore"):
            spread = spread_of(found, model.settings.trees_a_group)
            estimate, v = estimator.estimate(spread), spread.among_trees
            # Weights that rose and fell with a row's own estimate would bias the pool.
            scatter = estimate.scatter if estimator.method in FORMS else spread.pair_scatter(0 * v)
        noise = np.full_like(v, np.nan) if found.noise is None else found.noise.ravel()
        columns = np.stack([estimate.unbiased, scatter, v, shape_of(v, found, estimand), noise])
        return columns.reshape(-1, *found.estimate.shape)

    parts = map_out_of_bag(
        model, model.bags[0].samples, data, rows, estimand, measure, workers, keep_trees=True
    )
    return np.concatenate(parts, axis=1)


def _scaled_residuals(
    residuals: Floats, noise: Floats, weights: Floats
) -> tuple[float, tuple[float, ...]]:
    seen = np.isfinite(residuals + noise)
    if not seen.any():
        return 0.0, ()
    floor = _stable(max(constants.NOISE_FLOOR * noise[seen].mean(), 1e-30))
    return floor, residual_table(residuals[seen] / (noise[seen] + floor), weights[seen])


def _pool(
    model: Model, data: Dataset, rows: np.ndarray, columns: Floats, residuals: Floats | None
) -> tuple[Pool, float]:
    """Return the pool of some outputs, and the relative standard error of its ratios."""
    unbiased, scatter, v, _, noise = columns
    known = np.isfinite(unbiased) & (scatter > 0) & (v > 1e-60)
    leaf_size = max(float(model.stages[0].leaves["size"].mean()), 1)
    ratio, to_shape, error = _ratios(columns[:4, known], leaf_size)
    shared, floor, table = 1 / (1 + ratio * data.n_units), 0.0, tuple[float, ...]()
    if residuals is not None and known.any():
        shared = data.variance_of_mean(residuals) / (ratio * v[known].mean())
        shared = min(shared, constants.MOST_SHARED)
    if residuals is not None and "predict_quantiles" in model.task.offers:
        floor, table = _scaled_residuals(residuals[rows], noise, data.row_weights[rows])
    return Pool(ratio, to_shape, _stable(shared), floor, table), error if v.any() else 0.0


def calibrate(
    model: Model, data: Dataset, residuals: Floats | None, workers: Workers
) -> tuple[tuple[Pool, ...], dict[str, Any]]:
    """Return the pools, and the part of the summary that says how noisy they are.

    `residuals` are out of bag, for the tasks that have them. Each such output has its own pool.
    """
    pools: list[Pool] = []
    errors = []
    for estimand in model.task.to_calibrate(data):
        estimator, numbers = Estimator.of(model, estimand), np.unique(estimand.pools)
        rows = _pooled_rows(data, estimator, len(estimand.pools) // len(numbers))
        measured = _measure(estimator, data, rows, workers)
        for number in numbers:
            columns = measured[:, :, estimand.pools == number].reshape(len(measured), -1)
            own = None if residuals is None else residuals[:, number]
            pool, error = _pool(model, data, rows, columns, own)
            # The correlation comes from the forest, and not from what is read from it.
            pools.append(
                pool if own is not None or not pools else replace(pool, shared=pools[0].shared)
            )
            errors.append(error)
    error = max(errors[output] for output in model.task.estimand.pools)
    return tuple(pools), _settledness(error, model.settings.n_estimators, residuals is not None)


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
