"""Predictions, their standard errors, and the range of new outcomes."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import table
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.public import Forest, GroupedForests
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.verbs.grouped import GroupScorer, scorer_for
from polars_rfvar.verbs.rowwise import Frame, attach, prefixed, refuse_clashes
from polars_rfvar.verbs.scorers import ErrorPredictor, Predictor, RangePredictor
from polars_rfvar.verbs.selection import Selection

Fitted = Forest | GroupedForests
ForestScorer = Predictor | GroupScorer


def estimates(
    forest: Fitted, workers: Workers, unseen: str = "missing", **choice: Any
) -> ForestScorer:
    """The scorer behind `predict`, for every engine. `choice` goes to `Selection.of`."""

    def build(model: Model) -> Predictor:
        return Predictor(model, Selection.of(model.roles.target, **choice), unseen, workers)

    return scorer_for(forest, build, unseen)


def standard_errors(
    forest: Fitted, workers: Workers, unseen: str = "missing", **options: Any
) -> ForestScorer:
    """The scorer behind `predict_se`."""
    return scorer_for(
        forest, lambda model: ErrorPredictor(model, workers, unseen=unseen, **options), unseen
    )


def outcome_ranges(
    forest: Fitted, workers: Workers, conf_level: float = 0.95, unseen: str = "missing"
) -> ForestScorer:
    """The scorer behind `predict_interval`."""
    return scorer_for(
        forest, lambda model: RangePredictor(model, conf_level, unseen, workers), unseen
    )


def _run(frame: Frame, scorer: ForestScorer, oob: bool, prefix: str) -> Frame:
    if not checks.flag("oob", oob):
        return attach(frame, scorer, prefix)
    refuse_clashes(table.names_of(frame), list(scorer.schema), prefix)
    train = table.eager(frame)  # the fingerprint needs every row at once
    scored = train.hstack(prefixed(scorer.out_of_bag(train), prefix))
    return scored.lazy() if isinstance(frame, pl.LazyFrame) else scored


def _workers(frame: Any, n_jobs: int | None, progress: bool | None) -> Workers:
    return workers_for(n_jobs, progress if isinstance(frame, pl.DataFrame) else False)


def predict(
    frame: Frame,
    forest: Fitted,
    *,
    oob: bool = False,
    aggregate: str = "mean",
    label: Any = None,
    time: float | None = None,
    times: Sequence[float] | None = None,
    prefix: str = "",
    unseen: str = "missing",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """Add each row's `estimate`.

    A classifier adds `predicted_class` and `estimate_<label>`. A survival forest gives the
    restricted mean survival time.

    Parameters
    ----------
    oob
        Score the training frame, each row by the trees that did not draw it.
    aggregate
        `"kerf"` weights the trees by the size of the row's leaf.
    label
        Give only this class's probability, without a suffix.
    time, times
        Give the chance of surviving past one time, or past each with the suffix `_<time>`.
    prefix
        Put before each new column's name.
    unseen
        A label that training did not see counts as `"missing"`, or is an `"error"`.
    """
    choice = {"label": label, "time": time, "times": times, "aggregate": aggregate}
    return _run(
        frame, estimates(forest, _workers(frame, n_jobs, progress), unseen, **choice), oob, prefix
    )


def predict_se(
    frame: Frame,
    forest: Fitted,
    *,
    method: str | None = None,
    conf_level: float = 0.95,
    oob: bool = False,
    calibrate: bool = True,
    aggregate: str = "mean",
    label: Any = None,
    time: float | None = None,
    times: Sequence[float] | None = None,
    prefix: str = "",
    unseen: str = "missing",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """Add `estimate`, `std_error`, `conf_low` and `conf_high`.

    The interval is for the forest's expected prediction over training sets. It covers neither
    the forest's bias nor the scatter of new outcomes. Other options are as in `predict`.

    Parameters
    ----------
    method
        `"pooled"`, `"matched"`, `"jackknife"`, `"infinitesimal_jackknife"`, `"balanced"`,
        `"little_bags"` or `"mentch_hooker"`. None picks the best for the forest's `sampling`.
    calibrate
        False gives the published formula untouched, as a signed `variance`. `std_error` is null
        where that is negative.
    """
    choice = {"label": label, "time": time, "times": times, "aggregate": aggregate}
    workers = _workers(frame, n_jobs, progress)
    scorer = standard_errors(
        forest, workers, unseen, method=method, conf_level=conf_level, calibrate=calibrate, **choice
    )
    return _run(frame, scorer, oob, prefix)


def prediction(
    forest: Fitted, *, prefix: str = "", n_jobs: int | None = None, **options: Any
) -> pl.Expr:
    """`predict_se` as a struct expression named `prediction`. It takes that verb's options.

    Take the fields with `.struct.unnest()`: Polars runs the expression again for each
    `.struct.field(...)`.
    """
    return (
        standard_errors(forest, workers_for(n_jobs), **options)
        .expression(prefix)
        .alias("prediction")
    )


def predict_interval(
    frame: Frame,
    forest: Fitted,
    *,
    conf_level: float = 0.95,
    oob: bool = False,
    prefix: str = "",
    unseen: str = "missing",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """Add `estimate`, `pred_low` and `pred_high`: the range of a new outcome.

    It is calibrated on out-of-bag residuals, and is wider where they were larger.
    """
    scorer = outcome_ranges(forest, _workers(frame, n_jobs, progress), conf_level, unseen)
    return _run(frame, scorer, oob, prefix)
