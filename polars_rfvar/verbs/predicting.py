"""Predictions, their standard errors, and the range of new outcomes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from polars_rfvar.engines.polars import expression
from polars_rfvar.forest.public import Forest, GroupedForests, model_of
from polars_rfvar.inference.intervals import FOUR_COLUMNS
from polars_rfvar.jobs.grouped import ByGroup
from polars_rfvar.jobs.outcomes import RANGE_COLUMNS, outcome_range
from polars_rfvar.jobs.predictors import ErrorPredictor, Predictor
from polars_rfvar.jobs.shapes import RowJob
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Labelled, OutputOptions
from polars_rfvar.verbs.arguments import Level, OutOfBag, Prefixed, Scored, WithErrors
from polars_rfvar.verbs.declare import verb, without_frame


@dataclass(frozen=True)
class _EachRow(Prefixed, Scored):
    forest: Forest | GroupedForests

    def job(self, build: Callable[[Model], RowJob]) -> RowJob:
        if isinstance(self.forest, GroupedForests):
            return self.named(ByGroup(self.forest, build, self.unseen))
        return self.named(build(model_of(self.forest)))


@dataclass(frozen=True, kw_only=True)
class _NewOrTrainingRows(OutOfBag, _EachRow):
    def job(self, build: Callable[[Model], RowJob]) -> RowJob:
        return super().job(lambda model: self.perhaps_out_of_bag(model, build(model)))


@dataclass(frozen=True)
class Predict(OutputOptions, _NewOrTrainingRows): ...


@verb(Predict, scalar=("estimate",))
def predict(call: Predict, workers: Workers) -> RowJob:
    """Add each row's `estimate`.

    A classifier adds `predicted_class` and `estimate_<label>`. A survival forest gives the
    restricted mean survival time.
    """
    return call.job(lambda model: Predictor(call.scoring(model, workers)))


@dataclass(frozen=True)
class PredictSE(WithErrors, _NewOrTrainingRows): ...


@verb(PredictSE, scalar=FOUR_COLUMNS)
def predict_se(call: PredictSE, workers: Workers) -> RowJob:
    """Add `estimate`, `std_error`, `conf_low` and `conf_high`.

    At the defaults, the interval is for the true mean or chance at the row, bias included. For a
    plain forest it is for the forest's own expected prediction. Neither covers the scatter of new
    outcomes: see `predict_interval`.
    """
    return call.job(lambda model: ErrorPredictor(*call.errors(model, workers)))


@dataclass(frozen=True)
class AsExpression(WithErrors, _EachRow): ...


@without_frame(AsExpression)
def prediction(call: AsExpression, workers: Workers) -> pl.Expr:
    """`predict_se` as a struct expression named `prediction`.

    Take the fields with `.struct.unnest()`: Polars runs the expression again for each
    `.struct.field(...)`.
    """
    quiet = replace(workers, progress=call.progress or False)
    job = call.job(lambda model: ErrorPredictor(*call.errors(model, quiet)))
    return expression(job).alias("prediction")


@dataclass(frozen=True)
class PredictInterval(Level, Labelled, _NewOrTrainingRows): ...


@verb(PredictInterval, scalar=RANGE_COLUMNS)
def predict_interval(call: PredictInterval, workers: Workers) -> RowJob:
    """Add `estimate`, `pred_low` and `pred_high`: the range of a new outcome.

    It is calibrated on out-of-bag residuals, and is wider where they were larger. A classifier
    adds `predicted_class` and `pred_set`: the likeliest labels, enough to hold the true one.
    """
    return call.job(lambda model: outcome_range(call.scoring(model, workers), call.conf_level))
