"""Standard errors for any function of a frame."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import frames, labelled
from polars_rfvar.data.dataset import count_units
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.resampling import BOOTSTRAPS, Plan
from polars_rfvar.jobs.registry import Call
from polars_rfvar.jobs.shapes import TableJob
from polars_rfvar.model.settings import SEEDS
from polars_rfvar.options import Takes, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.verbs.arguments import Level
from polars_rfvar.verbs.declare import verb


@dataclass(frozen=True, kw_only=True)
class Resampled(Level):
    interval: Literal["normal", "quantile"] = option(
        "normal", "From the standard error, or from the replicates' quantiles."
    )
    replicates: bool = option(False, "Add a list column of each resample's result.")

    def columns(
        self, plan: Plan, estimate: Floats, replicates: Floats, about_estimate: bool
    ) -> dict[str, Floats]:
        return resampling.summarise(
            estimate,
            replicates,
            plan.scale,
            about_estimate=about_estimate,
            percentile=plan.method in BOOTSTRAPS,
            interval=self.interval,
            conf_level=self.conf_level,
        )

    def table(
        self, terms: list[str], columns: dict[str, Floats], replicates: Floats
    ) -> pl.DataFrame:
        if not self.replicates:
            return by_term(terms, columns)
        lists = pl.Series(np.ascontiguousarray(replicates.T)).arr.to_list()
        return by_term(terms, columns).with_columns(
            replicates=lists.list.eval(pl.element().fill_nan(None))
        )


def by_term(terms: list[str], columns: dict[str, Floats]) -> pl.DataFrame:
    return pl.DataFrame([pl.Series("term", terms, pl.String), *as_series(columns)])


def _named(result: Any) -> dict[Any, Any]:
    if isinstance(result, pl.DataFrame | pl.LazyFrame):
        result = frames.eager(result)
        if {"term", "estimate"} <= set(result.columns):
            return dict(zip(result["term"], result["estimate"], strict=True))
        if result.height == 1:
            return result.row(0, named=True)
        raise InputError("A statistic's frame needs one row, or the columns term and estimate.")
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, pl.Series | list | tuple) or np.ndim(result):
        return dict(enumerate(result))
    return {"statistic": result}


def _terms(result: Any) -> dict[str, float]:
    terms = {}
    for name, value in _named(result).items():
        if value is not None and (np.ndim(value) or not hasattr(value, "__float__")):
            raise InputTypeError(f"The statistic must give numbers, but {name!r} is {value!r}.")
        terms[str(name)] = np.nan if value is None else float(value)
    return terms


@dataclass(frozen=True)
class Resample(Resampled, Call):
    statistic: Callable[[pl.DataFrame], Any] | pl.Expr
    method: Literal["bootstrap", "jackknife", "delete_d"] = option(
        "bootstrap", "The jackknife leaves each row out in turn, and suits smooth statistics."
    )
    _: KW_ONLY
    n_resamples: int = option(200, "The jackknife has one for each row.", check=within(2))
    cluster: str | None = option(None, "A column of labels, to resample whole.", Takes.COLUMNS)
    subsample_size: int | float | None = option(None, "For `delete_d`. By default, half.")
    seed: int = option(0, "It governs every resample.", check=SEEDS)

    def plan(self, rows: pl.DataFrame) -> Plan:
        clusters, name = None, self.cluster
        if name is not None and rows.height:
            clusters = labelled.read_clusters(frames.collect(rows, [name], "cluster"), name)
        n_units, size = count_units(rows.height, clusters), self.subsample_size
        kept = n_units // 2
        if size is not None:
            kept = checks.count_or_share("subsample_size", size, n_units, "rows or clusters")
        if not 0 < kept < n_units:
            raise InputError(
                f"Resampling needs 2 rows or clusters, and one to spare, not {kept} of {n_units}."
            )
        count = n_units if self.method == "jackknife" else self.n_resamples
        limits.check(count, limits.RESAMPLES, "resamples", "Use method='delete_d' with fewer.")
        return Plan(self.method, rows.height, clusters, count, kept, self.seed)


@verb(Resample, engines=())
def resample(call: Resample, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return `term` and the four columns for a statistic, by resampling rows or clusters.

    `statistic` is an aggregating expression, or a function of a frame. It may return a number, a
    sequence, a dict, a frame of one row, or a frame with `term` and `estimate`. It runs on one
    thread, since it may use the others itself.
    """
    statistic = call.statistic
    if call.method == "jackknife":
        checks.one_of("interval", call.interval, ["normal"])
    if not callable(statistic) and not isinstance(statistic, pl.Expr):
        raise InputTypeError(f"statistic must be a function or an expression, not {statistic!r}.")

    def apply(part: pl.DataFrame) -> dict[str, float]:
        return _terms(part.select(statistic) if isinstance(statistic, pl.Expr) else statistic(part))

    def apply_to_resample(part: pl.DataFrame) -> dict[str, float]:
        context = copy_context()
        context.run(resampling.WITH_COPIES.set, call.method in BOOTSTRAPS)
        return context.run(apply, part)

    def run(table: Source) -> pl.DataFrame:
        plan, whole = call.plan(rows := table.collect(frames.names_of(table))), apply(rows)
        results = resampling.replicate(
            lambda draw: apply_to_resample(rows[draw.rows]), plan, workers
        )
        values = np.array([[result.get(term, np.nan) for term in whole] for result in results])
        if count := int(np.isnan(values).any(axis=1).sum()):
            checks.warn(
                f"A term was undefined in {count} of {len(values)} resamples, which it skips."
            )
        estimate = np.array(list(whole.values()))
        return call.table(list(whole), call.columns(plan, estimate, values, False), values)

    return TableJob([], {}, run)
