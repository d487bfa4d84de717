"""Averages, differences and covariances of predictions, with the rows' dependence accounted for."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import frames
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.jobs.dependence import Dependence
from polars_rfvar.jobs.predictors import Contraster
from polars_rfvar.jobs.shapes import RowJob, TableJob, TotalJob
from polars_rfvar.jobs.totals import MeanDifferences, Means
from polars_rfvar.model.reading import Prediction
from polars_rfvar.options import Takes, option
from polars_rfvar.parallel import Workers
from polars_rfvar.verbs.arguments import Prefixed, WithErrors
from polars_rfvar.verbs.declare import verb

By = str | Sequence[str] | None
_BY = "The columns that form the groups."


@dataclass(frozen=True)
class _Mean(WithErrors):
    forest: Forest
    _: KW_ONLY
    weights: str | None = option(None, "A column to weight the mean by.", Takes.COLUMNS)


@dataclass(frozen=True)
class Average(_Mean):
    by: By = option(None, _BY, Takes.COLUMNS)


@verb(Average)
def average(call: Average, workers: Workers) -> TotalJob:
    """The four columns for the mean of the rows, or of each group, sorted by key.

    At the defaults it estimates the true mean, so it may differ from the mean of `predict`.
    The rows are taken as given: the error is the forest's, and not that of sampling these rows.
    A lazy frame streams.
    """
    return Means(*call.errors(model_of(call.forest), workers, "means"), call.by, call.weights)


@dataclass(frozen=True)
class Contrast(_Mean, Prefixed):
    other: AnyFrame | None = option(
        None, "Rows to subtract, paired by position.", Takes.PAIRED_ROWS
    )
    _: KW_ONLY
    to: Mapping[str, Any] | None = option(
        None, "Features' values or expressions for the first side.", Takes.EXPRESSIONS
    )
    against: Mapping[str, Any] | None = option(
        None, "The same for the side that is subtracted.", Takes.EXPRESSIONS
    )
    average: bool = option(False, "Return the mean difference, as `average` does.")
    by: By = option(None, f"{_BY} It implies `average`.", Takes.COLUMNS)


@verb(Contrast)
def contrast(call: Contrast, workers: Workers) -> RowJob | TotalJob:
    """Add the four columns for the difference between the predictions for two versions of a row.

    A side that is left out is the row as it is, and `by` groups the rows as they are. At the
    defaults it estimates the true difference, which `predict` shrinks toward 0.
    """
    model = model_of(call.forest)
    if call.average or call.by is not None:
        return MeanDifferences(*call.errors(model, workers, "means"), call.by, call.weights)
    if call.weights is not None:
        raise InputError("weights apply to a mean, so they need average=True or by=.")
    return call.named(Contraster(*call.errors(model, workers, "differences")))


@dataclass(frozen=True)
class PartialDependence(_Mean):
    feature: str | Sequence[str]
    by: By = option(None, _BY, Takes.COLUMNS)
    _: KW_ONLY
    grid: int | Sequence[Any] | pl.Series | Mapping[str, Any] | None = option(
        None,
        "The values, how many quantiles, or either for each feature by name. By default 20 "
        "quantiles, or 10 each of two features. A category uses all its levels.",
        Takes.CELLS,
    )


@verb(PartialDependence)
def partial_dependence(call: PartialDependence, workers: Workers) -> TotalJob:
    """The mean prediction when every row's `feature`, or two, is set to each point of a grid.

    The default grid ends with null, if the column has missing values.
    """
    errors = call.errors(model_of(call.forest), workers, "means")
    names = checks.as_list(call.feature)
    return Dependence(*errors, call.by, call.weights, names, call.grid)


@dataclass(frozen=True)
class Covariance(WithErrors):
    forest: Forest


@verb(Covariance, engines=())
def covariance(call: Covariance, workers: Workers) -> TableJob[pl.DataFrame]:
    """The covariance matrix of the rows' predictions. Column `row_<i>` belongs to row `i`.

    The diagonal is `predict_se`'s variances. Correlations are those among the trees, plus a part
    that all rows share; for the error of a mean or a difference, `average` and `contrast` are
    more exact. The options must pick a single output.
    """
    model = model_of(call.forest)
    scoring, intervals = call.errors(model, workers)
    scoring, estimand = replace(scoring, keep_trees=True, with_noise=True), scoring.estimand
    if len(estimand.shown) > 1 or not call.calibrate:
        raise InputError("covariance is for one calibrated output. Pick it with label= or time=.")

    def measure(found: Prediction) -> Floats:
        return np.concatenate([intervals.estimator.of_points(found)[None], found.deviations])

    def run(table: Source) -> pl.DataFrame:
        fix = "Use average or contrast."
        limits.check(table.height, limits.COVARIANCE_ROWS, "rows for a covariance", fix)
        rows = frames.collect(table, model.roles.feature_names)
        measures = scoring.measure(rows.height, scoring.of(rows), measure)[:, :, 0]
        std_errors = np.sqrt(measures[0]) * estimand.units[estimand.kept[0]]
        deviations = measures[1:]
        shared, lengths = scoring.shared, np.linalg.norm(deviations, axis=0)
        directions = deviations / np.where(lengths > 0, lengths, 1) * (1 - shared) ** 0.5
        factors = np.vstack([directions, np.full(rows.height, shared**0.5)]) * std_errors
        names = [f"row_{index}" for index in range(rows.height)]
        return pl.DataFrame(as_series(dict(zip(names, factors.T @ factors, strict=True))))

    return TableJob(model.roles.feature_names, {}, run)
