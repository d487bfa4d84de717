"""The options that several verbs share."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from polars_rfvar import checks
from polars_rfvar.correction.errors import TruthEstimator
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.inference.variance import Estimator, Method
from polars_rfvar.jobs.columns import Intervals
from polars_rfvar.jobs.registry import Call
from polars_rfvar.jobs.scoring import CorrectedScoring, Scoring, scoring_of
from polars_rfvar.jobs.shapes import RowJob
from polars_rfvar.model.model import Model
from polars_rfvar.options import Options, option
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.tasks import OutputChoice, OutputOptions


class SparkFrame(Protocol):
    def toArrow(self) -> Any: ...


Table = AnyFrame | SparkFrame  # a second table, of the first one's engine; in SQL, its name


@dataclass(frozen=True, kw_only=True)
class Threaded(Call):
    n_jobs: int | None = option(None, "The number of threads. By default, one for each core.")

    def workers(self) -> Workers:
        return workers_for(self.n_jobs, self.progress)


@dataclass(frozen=True, kw_only=True)
class Scored(OutputChoice, Threaded):
    unseen: Literal["missing", "error"] = option("missing", "What a label unseen in training is.")

    def scoring(self, model: Model, workers: Workers, **chosen: Any) -> Scoring:
        estimand = self.estimand(model.task, chosen)
        return scoring_of(model, estimand, workers, self.unseen, self.asks_for_plain_trees)

    @property
    def asks_for_plain_trees(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class Prefixed(Options):
    prefix: str = option("", "Put before each new column's name.", check=checks.text)

    def named(self, job: RowJob) -> RowJob:
        job.prefix = self.prefix
        return job


@dataclass(frozen=True, kw_only=True)
class OutOfBag(Options):
    oob: bool = option(False, "Score the training frame, each row by the trees that missed it.")

    def perhaps_out_of_bag(self, model: Model, job: RowJob) -> RowJob:
        if self.oob:
            model.require_no_copies("oob=True")
            job.needs_all_rows, job.inputs = True, model.roles.names  # for the fingerprint
        return job


@dataclass(frozen=True, kw_only=True)
class Level(Options):
    conf_level: float = option(0.95, "How often the interval should hold.", check=checks.level)


@dataclass(frozen=True, kw_only=True)
class WithErrors(Level, OutputOptions, Scored):
    method: Method | None = option(
        None,
        "A published estimator, which describes the plain trees. By default, the error of a "
        "corrected forest, or else the best for its `sampling`.",
    )
    calibrate: bool = option(
        True,
        "False gives the published formula untouched, as a signed `variance`. `std_error` is null "
        "where that is negative.",
    )

    @property
    def asks_for_plain_trees(self) -> bool:
        return self.method is not None or not self.calibrate

    def errors(
        self,
        model: Model,
        workers: Workers,
        of: Literal["points", "differences", "means"] = "points",
    ) -> tuple[Scoring, Intervals]:
        scoring = self.scoring(model, workers)
        if not isinstance(scoring, CorrectedScoring):
            estimator = Estimator.of(model, scoring.estimand, self.method, self.calibrate)
            return scoring, Intervals(estimator, self.conf_level)
        scoring = scoring if of == "points" else scoring.of_means(crossed=of == "means")
        return scoring, Intervals(
            TruthEstimator(scoring.estimand, scoring.outputs), self.conf_level
        )
