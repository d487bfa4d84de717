"""The kernel estimators of infinite forests, which need no trees."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.data import frames
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.data.reader import FeatureChoice, FeatureReader
from polars_rfvar.data.sources import Source
from polars_rfvar.fitting.rows import (
    RoleOptions,
)
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.jobs.shapes import RowJob, TableJob, floats
from polars_rfvar.model.roles import Roles
from polars_rfvar.neighbors.infinite import Smoother
from polars_rfvar.options import Takes, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.verbs.arguments import Prefixed, Threaded
from polars_rfvar.verbs.declare import verb
from polars_rfvar.verbs.fitting import FEATURES

Cuts = Literal["centered", "uniform"]
_KERNEL = "Where the infinite forest cuts a cell."


@dataclass(frozen=True, kw_only=True)
class _Smoothed(Threaded):
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)

    def smoother(
        self, train: AnyFrame | Source, target: str, kernel: Cuts
    ) -> tuple[Roles, Smoother]:
        checks.require_columns([target], frames.names_of(train), "target")
        roles, rows = RoleOptions(task="regression").learn_roles(train, target, self.features)
        roles.require_ordered("kerf")
        rows.warn_of_missing()
        columns = FeatureReader(roles.features).read(rows.frame)
        (outcome,) = roles.task.read(rows.frame)
        return roles, Smoother.of(columns, outcome, kernel)


class _Smoothing(RowJob):
    def __init__(self, roles: Roles, smoother: Smoother, depth: int, workers: Workers) -> None:
        self.reader = FeatureReader(roles.features)
        self.predict = partial(smoother.predict, depth=depth, workers=workers)
        self.inputs, self.schema = roles.feature_names, floats(["estimate"])

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        return as_series({"estimate": self.predict(self.reader.read(batch))})


@dataclass(frozen=True)
class Kerf(_Smoothed, Prefixed):
    train: AnyFrame
    target: str
    kernel: Cuts = option("centered", _KERNEL)
    depth: int | None = option(
        None, "By default, the best in `kerf_errors`.", check=within(0, limits.KERF_DEPTH)
    )


@verb(Kerf, engines=())
def kerf(call: Kerf, workers: Workers) -> RowJob:
    """Add `estimate` from the kernel of an infinite forest.

    A row outside the training range counts as being on its edge. One that shares a cell with no
    training row gets null.
    """
    roles, smoother = call.smoother(call.train, call.target, call.kernel)
    depth = int(smoother.left_out_errors(workers).argmin()) if call.depth is None else call.depth
    return call.named(_Smoothing(roles, smoother, depth, workers))


@dataclass(frozen=True)
class KerfErrors(_Smoothed):
    target: str
    kernel: Cuts = option("centered", _KERNEL)


@verb(KerfErrors, engines=())
def kerf_errors(call: KerfErrors, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return each `depth` and its leave-one-out `mse`, from up to 1,000 of the training rows."""

    def run(frame: Source) -> pl.DataFrame:
        errors = call.smoother(frame, call.target, call.kernel)[1].left_out_errors(workers)
        return pl.DataFrame({"depth": range(len(errors)), "mse": errors})

    return TableJob([], {}, run)
