"""Run each shape of job on eager and lazy Polars frames, and hold the `rf` namespace."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames, groups, labelled
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.data.spool import FrameSource
from polars_rfvar.engines.common import RunningTotals, beside_keys, computed
from polars_rfvar.errors import InputError
from polars_rfvar.jobs.registry import Call, Verb
from polars_rfvar.jobs.shapes import (
    COMPUTED,
    ListJob,
    RowJob,
    StreamedListJob,
    TableJob,
    TotalJob,
    refuse_clashes,
)
from polars_rfvar.options import Takes

_RESULT = "__rf_result"


@pl.api.register_dataframe_namespace("rf")
@pl.api.register_lazyframe_namespace("rf")
class Namespace:
    """`frame.rf.verb(...)` is `polars_rfvar.verb(frame, ...)`."""

    def __init__(self, frame: AnyFrame) -> None:
        self._frame = frame


def run(verb: Verb, frame: AnyFrame, call: Call) -> Any:
    frame, workers = frames.as_polars(frame), call.workers()
    if isinstance(frame, pl.LazyFrame) and verb.streams:  # or each batch would show a bar
        workers = replace(workers, progress=False)
    job = verb.plan(call, workers)
    if isinstance(job, TableJob):
        return job.run(FrameSource(frame))
    features = [name for name in job.inputs if name != COMPUTED]
    role = "training" if isinstance(job, RowJob) and job.needs_all_rows else "feature"
    checks.require_columns(features, frames.names_of(frame), role)
    if job.reference:
        job = job.informed(getattr(call, job.reference.option or "", frame))
    rows = frame
    if COMPUTED in job.inputs:
        rows = _with_computed(frame, call, features)
        job.rehearse(frames.eager(rows.clear()))
    if isinstance(job, TotalJob):
        return _total(rows, job)
    if isinstance(job, ListJob):
        return _listed(rows, job)
    assert isinstance(job, RowJob)
    return _attach(rows, job) if rows is frame else _attach(rows, job).drop(COMPUTED)


def _with_computed(frame: Any, call: Call, features: list[str]) -> AnyFrame:
    sides = computed(call, lambda v: v if isinstance(v, pl.Expr) else pl.lit(v), pl.struct)
    for name, given in call.taking(Takes.PAIRED_ROWS):
        other = frames.as_polars(given)
        checks.require_columns(features, frames.names_of(other), "feature")
        if len(set(heights := list(map(frames.height_of, (frame, other))))) > 1:
            raise InputError(
                f"contrast pairs rows by position, but the frames have {heights[0]:,} and "
                f"{heights[1]:,} rows. Make the other one with with_columns."
            )
        _require_a_change(frame, other, features)
        paired = other.lazy().select(pl.struct(map(frames.column, features)).alias(COMPUTED))
        paired = paired.collect() if isinstance(frame, pl.DataFrame) else paired
        frame = pl.concat([frame, paired], how="horizontal")
        sides.append(pl.col(COMPUTED).alias(name))
    return frame.with_columns(pl.struct(sides).alias(COMPUTED))


def _require_a_change(frame: AnyFrame, other: AnyFrame, features: list[str]) -> None:
    """A misspelt feature makes a new column, and a difference of exactly 0."""
    if not (isinstance(frame, pl.DataFrame) and isinstance(other, pl.DataFrame)):
        return
    first, second = frame.to_dict(), other.to_dict()
    changed = [
        n
        for n in first | second
        if n not in first or n not in second or not first[n].equals(second[n])
    ]
    if changed and not set(changed) & set(features) and frame.height:
        hint = checks.suggestion(changed[0], features)
        raise InputError(
            f"The two frames differ only in {checks.listed(changed)}, and that is not among the "
            f"forest's features, so every difference would be 0.{hint}"
        )


def _prefixed(job: RowJob, batch: pl.DataFrame) -> list[pl.Series]:
    columns = job(batch)
    return [column.alias(job.prefix + column.name) for column in columns] if job.prefix else columns


def _row_by_row(
    inputs: list[str], function: Callable[[pl.DataFrame], pl.Series], dtype: Any
) -> pl.Expr:
    # Polars merges filters unless one may fail, as a strict cast may. So must this, or it would
    # meet rows that an earlier filter removed.
    may_fail = frames.column(inputs[0]).is_null().cast(pl.Int64).cast(pl.Int8).alias(_RESULT)
    rows = pl.struct(*map(frames.column, inputs), may_fail)
    return rows.map_batches(partial(_unpacked, function), dtype, is_elementwise=True)


def _unpacked(function: Callable[[pl.DataFrame], pl.Series], rows: pl.Series) -> pl.Series:
    return function(rows.struct.unnest().drop(_RESULT))


def expression(job: RowJob) -> pl.Expr:
    """Return the new columns as one struct."""
    dtype = pl.Struct({job.prefix + name: kind for name, kind in job.schema.items()})
    return _row_by_row(job.inputs, partial(_as_struct, job), dtype)


def _as_struct(job: RowJob, batch: pl.DataFrame) -> pl.Series:
    return pl.DataFrame(_prefixed(job, batch)).to_struct()


def _attach(frame: AnyFrame, job: RowJob) -> AnyFrame:
    """A lazy frame stays lazy, and streams unless the job needs all its rows."""
    refuse_clashes(frames.names_of(frame), job.schema, job.prefix)
    if isinstance(frame, pl.DataFrame):
        return frame.hstack(_prefixed(job, frame))
    if job.needs_all_rows:
        return _attach(frame.collect(), job).lazy()
    return frame.with_columns(expression(job).alias(_RESULT)).unnest(_RESULT)


def _as_lists(job: ListJob, batch: pl.DataFrame) -> pl.Series:
    counts, columns = job(batch)
    return frames.as_lists(counts, pl.DataFrame(columns).to_struct())


def _listed(frame: AnyFrame, job: ListJob) -> AnyFrame:
    if isinstance(frame, pl.LazyFrame) and isinstance(job, StreamedListJob):
        checks.require_columns(checks.as_list(job.id), frames.names_of(frame), "id")
        row = pl.col(_RESULT).cast(pl.Int64) if job.id is None else frames.column(job.id)
        lists = _row_by_row(job.inputs, partial(_as_lists, job), pl.List(pl.Struct(job.schema)))
        listed = frame.with_row_index(_RESULT).select(row.alias("row"), lists.alias(_RESULT))
        return listed.explode(_RESULT).unnest(_RESULT)
    rows = frames.collect(frame, job.inputs + checks.as_list(job.id), "id")
    counts, columns = job(rows)
    owners = pl.Series(np.repeat(np.arange(rows.height), counts))
    owners = owners if job.id is None else rows.get_column(job.id).gather(owners)
    return pl.DataFrame([owners.alias("row"), *columns])


def _total(frame: AnyFrame, job: TotalJob) -> pl.DataFrame:
    """Stream a frame through the job. Memory follows the groups, not the rows."""
    found, weights, largest = [frames.collect(frame.clear(), job.keys, "by")], job.weights, 1.0
    refuse_clashes(job.keys, job.schema)
    if weights is not None:
        parts = (labelled.read_weights(part, weights) for part in frames.batches(frame, [weights]))
        largest = max((part.max() for part in parts if len(part)), default=1)
    running = RunningTotals(job)
    for batch in frames.batches(frame, job.inputs + job.keys + checks.as_list(weights)):
        distinct, places = groups.places_of(frames.collect(batch, job.keys), batch.height)
        n_known, keys = len(running.numbers), map(groups.identity, groups.keys_of(distinct))
        numbers = running.add(batch, keys if job.keys else [()], places, largest)
        found.append(distinct.filter(numbers >= n_known) if job.keys else distinct)
    job.make_room(running.totals, len(running.numbers) if job.keys else 1)
    return beside_keys(pl.concat(found), job.finish(running.totals))
