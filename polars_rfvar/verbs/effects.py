"""Averages, differences and covariances of predictions, with the rows' dependence accounted for."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import table
from polars_rfvar.data.features import Feature, values_of
from polars_rfvar.errors import InputError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.verbs.rowwise import HIDDEN, AnyFrame, Scorer, attach, refuse_clashes
from polars_rfvar.verbs.totals import Averager, average_by

_MOST_LEVELS_SHOWN = 200


def averager_for(forest: Forest, workers: Workers, **options: Any) -> Averager:
    averager = Averager(model_of(forest), workers, **options)
    averager.schema.pop("predicted_class", None)
    return averager


def average(
    frame: AnyFrame,
    forest: Forest,
    by: str | Sequence[str] | None = None,
    *,
    weights: str | None = None,
    n_jobs: int | None = None,
    **options: Any,
) -> pl.DataFrame:
    """The four columns for the mean prediction of the rows, or of each group, sorted by key.

    The rows are taken as given: the error is the forest's, and not that of sampling these rows.
    A lazy frame streams. `weights` names a column to weight the mean by. `options` are
    `predict_se`'s `method`, `conf_level`, `calibrate`, `label`, `time`, `times`, `aggregate` and
    `unseen`.
    """
    return average_by(averager_for(forest, workers_for(n_jobs), **options), frame, by, weights)


def _paired(frame: AnyFrame, other: Any, features: list[str]) -> AnyFrame:
    """Return the frame with the other rows' features in the struct column `HIDDEN`."""
    checks.require_columns(features, table.names_of(frame), "feature")
    checks.require_columns(features, table.names_of(other), "feature")
    heights = [rows.lazy().select(pl.len()).collect().item() for rows in (frame, other)]
    if heights[0] != heights[1]:
        raise InputError(
            f"contrast pairs rows by position, but the frames have {heights[0]:,} and "
            f"{heights[1]:,} rows. Make the other one with with_columns."
        )
    partner = other.lazy().select(pl.struct(map(table.column, features)).alias(HIDDEN))
    if isinstance(frame, pl.DataFrame):
        return frame.hstack(partner.collect())
    return pl.concat([frame, partner], how="horizontal")


class _Contraster(Scorer):
    def __init__(self, averager: Averager) -> None:
        self.averager, self.inputs, self.schema = (
            averager,
            [*averager.inputs, HIDDEN],
            averager.schema,
        )

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        averager, evaluate = self.averager, self.averager.read(batch)

        def measure(rows: slice, workers: Workers) -> Floats:
            outputs = evaluate(rows, workers)
            return np.stack([outputs.estimate, averager.estimator.of_contrasts(outputs)])

        parts = list(averager.map_blocks(batch.height, measure))
        return averager.show(np.concatenate(parts, axis=1), difference=True)


def contrast(
    frame: AnyFrame,
    forest: Forest,
    other: AnyFrame,
    *,
    average: bool = False,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    prefix: str = "",
    n_jobs: int | None = None,
    **options: Any,
) -> AnyFrame:
    """Add the four columns for this row's prediction minus that of the same row of `other`.

    With `average=True` or `by`, return the mean difference instead, as `average` does. `options`
    are as there.
    """
    averager = averager_for(forest, workers_for(n_jobs), **options)
    paired = _paired(frame, other, averager.inputs)
    if checks.flag("average", average) or by is not None:
        return average_by(averager, paired, by, weights, difference=True)
    if weights is not None:
        raise InputError("weights apply to a mean, so they need average=True or by=.")
    return attach(paired, _Contraster(averager), prefix).drop(HIDDEN)  # type: ignore[type-var]


def _default_grid(feature: Feature, column: pl.Series, n_points: int) -> pl.Series:
    values = (column.drop_nans() if column.dtype.is_float() else column).drop_nulls()
    distinct = values.unique().sort()
    if feature.levels:
        limits.check(len(distinct), _MOST_LEVELS_SHOWN, "levels for a default grid", "Pass grid=.")
    if feature.levels or len(distinct) <= n_points:
        return distinct
    # The outer 2% is left out: the forest has few rows there.
    places = np.linspace(0.02, 0.98, n_points) * (len(values) - 1)
    return values.sort().gather(np.rint(places).astype(np.int64)).unique(maintain_order=True)


def partial_dependence(
    frame: AnyFrame,
    forest: Forest,
    feature: str,
    *,
    grid: int | Sequence[Any] | pl.Series = 20,
    weights: str | None = None,
    n_jobs: int | None = None,
    **options: Any,
) -> pl.DataFrame:
    """The mean prediction when every row's `feature` is set to each value of a grid.

    `grid` is the values, or how many quantiles to use. A category uses all its levels in the
    frame. `options` are as in `average`.
    """
    averager = averager_for(forest, workers_for(n_jobs), **options)
    features = {known.name: known for known in averager.model.roles.features}
    if not isinstance(feature, str) or feature not in features:
        hint = checks.suggestion(str(feature), features)
        raise InputError(f"{feature!r} is not one of the forest's features.{hint}")
    refuse_clashes([feature], list(averager.schema), "")
    if weights == feature:
        raise InputError(f"{feature!r} is overwritten by the grid. Copy it to use it as weights.")
    if not isinstance(grid, Iterable) or isinstance(grid, str):
        column = values_of(table.collect(frame, [feature]), feature)
        values = _default_grid(features[feature], column, checks.integer("grid", grid, 2, 10_000))
    else:
        values = pl.Series("values", grid, strict=False)
    if values.is_empty():
        raise InputError(f"There is no value of {feature!r} for the grid. Pass some with grid=.")
    settings = (pl.lit(values[i : i + 1]).first().alias(feature) for i in range(len(values)))
    means = [average_by(averager, frame.with_columns(value), None, weights) for value in settings]
    return pl.concat(means).insert_column(0, values.alias(feature))


def covariance(
    frame: AnyFrame, forest: Forest, *, n_jobs: int | None = None, **options: Any
) -> pl.DataFrame:
    """The covariance matrix of the rows' predictions. Column `row_<i>` belongs to row `i`.

    The diagonal is `predict_se`'s variances. Correlations are those among the trees, plus a part
    that all rows share; for the error of a mean or a difference, `average` and `contrast` are
    more exact. `options` are as in `average`, and must pick a single output.
    """
    scorer = averager_for(forest, workers_for(n_jobs), **options)
    if len(scorer.selection.picks) > 1 or not scorer.estimator.calibrate:
        raise InputError("covariance is for one calibrated output. Pick it with label= or time=.")
    scorer.with_noise = True
    rows = table.collect(frame.head(limits.COVARIANCE_ROWS + 1), scorer.inputs)
    limits.check(
        rows.height, limits.COVARIANCE_ROWS, "rows for a covariance", "Use average or contrast."
    )
    evaluate = scorer.read(rows)

    def measure(block: slice, workers: Workers) -> Floats:
        outputs = evaluate(block, workers)
        return np.vstack([scorer.estimator.of_points(outputs).T, outputs.deviations[:, :, 0]])

    measures = np.hstack(list(scorer.map_blocks(rows.height, measure)))
    std_errors, deviations = np.sqrt(measures[0]) * scorer.selection.quantity.unit, measures[1:]
    shared, lengths = scorer.estimator.calibration.shared, np.linalg.norm(deviations, axis=0)
    directions = deviations / np.where(lengths > 0, lengths, 1) * (1 - shared) ** 0.5
    factors = np.vstack([directions, np.full(rows.height, shared**0.5)]) * std_errors
    names = [f"row_{index}" for index in range(rows.height)]
    return pl.DataFrame(as_series(dict(zip(names, factors.T @ factors, strict=True))))
