"""From estimates and standard errors to the columns that users see."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.tasks.estimand import UNBOUNDED

FOUR_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")


@lru_cache(maxsize=64)
def critical_value(conf_level: float) -> float:
    return -NormalDist().inv_cdf((1 - conf_level) / 2)


def normal_interval(
    estimate: Floats, std_error: Floats, conf_level: float, bounds: tuple[float, float] = UNBOUNDED
) -> dict[str, Floats]:
    """Return the four columns. The interval is cut to `bounds`, and holds the estimate."""
    margin = critical_value(conf_level) * std_error
    ends = np.maximum(estimate - margin, bounds[0]), np.minimum(estimate + margin, bounds[1])
    return dict(zip(FOUR_COLUMNS, (estimate, std_error, *ends), strict=True))


def probability_interval(
    estimate: Floats, std_error: Floats, conf_level: float
) -> dict[str, Floats]:
    """Return the four columns with Wilson's interval, which leans away from 0 and 1.

    An estimate that is too near an end also has too small a standard error, so a symmetric
    interval would miss on that side.
    """
    squared_margin = (critical_value(conf_level) * std_error) ** 2
    lean = squared_margin / np.maximum(estimate * (1 - estimate), 1e-12)
    centre, half = estimate + lean / 2, np.sqrt(squared_margin + lean * lean / 4)
    low, high = (centre - half) / (1 + lean), (centre + half) / (1 + lean)
    ends = np.clip(low, 0, estimate), np.clip(high, estimate, 1)
    return dict(zip(FOUR_COLUMNS, (estimate, std_error, *ends), strict=True))


def one_sided_p_values(estimate: Floats, std_error: Floats) -> Floats:
    """The chance of so large an estimate if the truth is 0. An exact 0 gets 1."""
    with np.errstate(all="ignore"):
        scores = np.where((estimate == 0) & (std_error == 0), -np.inf, estimate / std_error)
    return np.array([math.erfc(score / math.sqrt(2)) / 2 for score in scores])


def as_series(columns: dict[str, Floats]) -> list[pl.Series]:
    """An undefined value is null, never NaN."""
    return [
        pl.Series(name, values, nan_to_null=bool(np.isnan(values).any()))
        for name, values in columns.items()
    ]
