"""Standard errors for any function of a frame."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled, table
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.resampling import Plan
from polars_rfvar.parallel import workers_for
from polars_rfvar.verbs.rowwise import AnyFrame


def by_term(terms: list[str], columns: dict[str, Floats]) -> pl.DataFrame:
    return pl.DataFrame([pl.Series("term", terms, pl.String), *as_series(columns)])


def with_replicates(result: pl.DataFrame, replicates: Floats, wanted: bool) -> pl.DataFrame:
    if not checks.flag("replicates", wanted):
        return result
    lists = pl.Series(np.ascontiguousarray(replicates.T)).arr.to_list()
    return result.with_columns(replicates=lists.list.eval(pl.element().fill_nan(None)))


def _named(result: Any) -> dict[Any, Any]:
    if isinstance(result, pl.DataFrame | pl.LazyFrame):
        result = table.eager(result)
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


def resample(
    frame: AnyFrame,
    statistic: Callable[[pl.DataFrame], Any] | pl.Expr,
    method: str = "bootstrap",
    *,
    n_resamples: int = 200,
    cluster: str | None = None,
    subsample_size: int | float | None = None,
    conf_level: float = 0.95,
    interval: str = "normal",
    replicates: bool = False,
    seed: int = 0,
    progress: bool | None = None,
) -> pl.DataFrame:
    """Return `term` and the four columns for a statistic, by resampling rows or clusters.

    Parameters
    ----------
    statistic
        An aggregating expression, or a function of a frame. It may return a number, a sequence,
        a dict, a frame of one row, or a frame with `term` and `estimate`.
    method
        `"bootstrap"`; `"jackknife"`, which leaves each row out in turn and suits smooth
        statistics; or `"delete_d"`, on subsamples of `subsample_size` (by default, half).
    """
    checks.one_of("method", method, ("bootstrap", "jackknife", "delete_d"))
    checks.one_of(
        "interval", interval, ("normal",) if method == "jackknife" else ("normal", "quantile")
    )
    if not callable(statistic) and not isinstance(statistic, pl.Expr):
        raise InputTypeError(f"statistic must be a function or an expression, not {statistic!r}.")
    rows, conf_level = table.eager(frame), checks.level(conf_level)
    clusters = None
    if cluster is not None and rows.height:
        clusters = labelled.read_clusters(table.collect(rows, [cluster], "cluster"), cluster)
    n_units = rows.height if clusters is None else int(clusters.max()) + 1
    size = n_units // 2
    if subsample_size is not None:
        size = checks.count_or_share("subsample_size", subsample_size, n_units, "rows or clusters")
    if not 0 < size < n_units:
        raise InputError(
            f"Resampling needs 2 rows or clusters, and one to spare, not {size} of {n_units}."
        )
    count = n_units if method == "jackknife" else checks.integer("n_resamples", n_resamples, 2)
    limits.check(count, limits.RESAMPLES, "resamples", "Use method='delete_d' with fewer.")
    plan = Plan(method, rows.height, clusters, count, size, checks.seed(seed))

    def apply(part: pl.DataFrame) -> dict[str, float]:
        return _terms(part.select(statistic) if isinstance(statistic, pl.Expr) else statistic(part))

    whole = apply(rows)
    # One thread: the statistic is the user's code, and may use the pool itself.
    results = resampling.replicate(
        lambda draw: apply(rows[draw.rows]), plan, workers_for(1, progress)
    )
    values = np.array([[result.get(term, np.nan) for term in whole] for result in results])
    if undefined := int(np.isnan(values).any(axis=1).sum()):
        checks.warn(f"A term was undefined in {undefined} of {count} resamples, which it skips.")
    columns = resampling.summarise(
        np.array(list(whole.values())),
        values,
        resampling.scale_to_full_size(method, size / n_units, n_units),
        about_estimate=False,
        percentile=method == "bootstrap",
        interval=interval,
        conf_level=conf_level,
    )
    return with_replicates(by_term(list(whole), columns), values, replicates)
