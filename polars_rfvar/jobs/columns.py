"""How an estimand's outputs become columns, in the target's units."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.errors import TruthEstimator
from polars_rfvar.inference.intervals import (
    FOUR_COLUMNS,
    as_series,
    normal_interval,
    probability_interval,
)
from polars_rfvar.inference.variance import Estimator
from polars_rfvar.jobs.shapes import Schema, floats
from polars_rfvar.tasks.estimand import UNBOUNDED, Estimand, Shown


def schema_of(estimand: Estimand, stems: Iterable[str]) -> Schema:
    return floats(stem + shown.suffix for shown in estimand.shown for stem in stems)


def bounds_of(estimand: Estimand, shown: Shown, difference: bool = False) -> tuple[float, float]:
    low, high = estimand.own_bounds[shown.output] if estimand.own_bounds else estimand.bounds
    return (low - high, high - low) if difference else (low, high)


def in_units(
    estimand: Estimand, measures: Floats, difference: bool = False
) -> Iterator[tuple[Shown, int, Floats]]:
    """Yield each shown output, its place in `measures` (..., outputs), and its values there."""
    for shown in estimand.shown:
        bounds = bounds_of(estimand, shown, difference)
        place = shown.output if len(estimand.kept) > 1 else 0
        origin = 0 if difference else estimand.centres[shown.output]
        values = measures[..., place] * estimand.units[shown.output] + origin
        values = (not difference) - values if shown.complement else values
        most = estimand.most_known[shown.output] if estimand.most_known else np.inf
        if most < np.inf:
            values = np.where((values > most) | difference, np.nan, 0.0)
        yield shown, place, values if bounds == UNBOUNDED else np.clip(values, *bounds)


@dataclass(frozen=True)
class Intervals:
    """The four columns or, for an estimator that is not calibrated, five."""

    estimator: Estimator | TruthEstimator
    conf_level: float

    @property
    def stems(self) -> tuple[str, ...]:
        return FOUR_COLUMNS if self.estimator.calibrate else (*FOUR_COLUMNS, "variance")

    def columns(self, measures: Floats, difference: bool = False) -> list[pl.Series]:
        """`measures` is the estimates and the variances, as (2, rows, outputs)."""
        estimand, calibrated = self.estimator.estimand, self.estimator.calibrate
        columns: dict[str, Floats] = {}
        for shown, place, estimate in in_units(estimand, measures[0], difference):
            variance, unit = measures[1, :, place], estimand.units[shown.output]
            is_past = estimand.most_known and estimand.most_known[shown.output] < np.inf
            variance = np.where(np.isnan(estimate), np.nan, 0.0 if is_past else variance)
            std_error = np.sqrt(np.where(variance < 0, np.nan, variance)) * unit
            if estimand.is_probability and calibrated and not difference:
                found = probability_interval(estimate, std_error, self.conf_level)
            else:
                bounds = bounds_of(estimand, shown, difference)
                found = normal_interval(estimate, std_error, self.conf_level, bounds)
            found |= {} if calibrated else {"variance": variance * unit**2}
            columns |= {stem + shown.suffix: values for stem, values in found.items()}
        return as_series(columns)
