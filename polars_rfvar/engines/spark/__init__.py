"""Run each shape of job on a Spark DataFrame.

Executors need polars_rfvar installed. Each task uses one thread, since Spark runs a task a core.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of
from polars_rfvar.data import frames, groups, labelled
from polars_rfvar.engines.common import RunningTotals, beside_keys, computed
from polars_rfvar.engines.spark.executors import Executors, Parcel
from polars_rfvar.engines.spark.source import SparkSource
from polars_rfvar.engines.spark.values import (
    Column,
    DataFrame,
    arrow_types,
    as_struct,
    column,
    functions,
    local,
    named,
    schema_of,
    spelled,
)
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.jobs.registry import VERBS, Verb
from polars_rfvar.jobs.shapes import (
    COMPUTED,
    Job,
    ListJob,
    RowJob,
    TableJob,
    TotalJob,
    refuse_clashes,
)
from polars_rfvar.options import Takes
from polars_rfvar.parallel import SERIAL

_RESULT = "__rf_result"
_parcels = WeakKeyDictionary[Any, dict[bool, Parcel]]()
# From the input columns, a function of the job and a batch, and its type, to the result's column.
Apply = Callable[[list[str], Callable[[Any, pl.DataFrame], pa.Array], pa.DataType], Column]


def _as_column(value: Any) -> Any:
    if isinstance(value, pl.Expr):
        raise InputTypeError("Spark cannot run a Polars expression. Pass a Spark Column.")
    return functions.lit(value)


def _parcel(forest: Any, with_plain_trees: bool) -> Parcel:
    """A forest keeps its parcel, so that workers know it again."""
    known = _parcels.setdefault(forest, {})
    if with_plain_trees not in known:
        known[with_plain_trees] = Parcel(forest, with_plain_trees)
    return known[with_plain_trees]


def _source(frame: DataFrame, names: list[str]) -> SparkSource:
    return SparkSource(frame.toDF(*spelled(frame, names)))


def run(verb: Verb, frame: DataFrame, call: Any) -> Any:
    if not isinstance(frame, DataFrame):
        raise InputTypeError("Expected a Spark DataFrame. For Polars, use polars_rfvar itself.")
    job = verb.plan(call, Executors(call.workers().n_threads, False, frame.sparkSession))
    if isinstance(job, TableJob):
        return job.run(_source(frame, job.inputs))
    for name, _ in call.taking(Takes.PAIRED_ROWS):
        raise InputError(f"Spark's rows have no position to pair {name} by. Use to= and against=.")
    if COMPUTED in job.inputs:
        sides = computed(call, _as_column, functions.struct)
        frame = frame.withColumn(COMPUTED, functions.struct(*sides))
    checks.require_columns(job.inputs, spelled(frame, job.inputs), "feature")
    if COMPUTED in job.inputs:
        job.rehearse(pl.DataFrame(schema=schema_of(frame.select(*named(job.inputs)))))
    if job.reference:
        rows = getattr(call, job.reference.option or "", frame)
        is_spark = isinstance(rows, DataFrame)
        job = job.informed(_source(rows, job.reference.columns) if is_spark else rows)
    apply = _sent(verb, call, job)
    if isinstance(job, TotalJob):
        return _total(frame, job, apply)
    if isinstance(job, ListJob):
        return _listed(frame, job, apply)
    assert isinstance(job, RowJob)
    return _attach(frame, job, apply)


def _sent(verb: Verb, call: Any, job: Job) -> Apply:
    """Executors plan the job again, from its parcels and the rest of the call."""
    forest, name = _parcel(call.forest, job.reads_plain_trees), verb.name
    learnt = job.reference and Parcel(job.learnt)
    unsent = [
        "forest",
        *dict(call.taking(Takes.EXPRESSIONS)),
        job.reference and job.reference.option,
    ]
    call = replace(call, **{option: [] for option in unsent if option})

    def apply(names: list[str], function: Any, returns: pa.DataType) -> Column:
        def on_executor(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            own = VERBS[name].plan(replace(call, forest=forest.open()), SERIAL)
            own = own.knowing(learnt.open()) if learnt else own
            for rows in batches:
                yield function(own, frames.from_arrow(pa.Table.from_struct_array(rows)))

        udf = functions.arrow_udf(on_executor, arrow_types.from_arrow_type(returns))
        if not isinstance(job, RowJob):  # or Spark would call it again to drop the empty lists
            udf = udf.asNondeterministic()
        return udf(functions.struct(*named(list(dict.fromkeys(names)))))

    return apply


def _attach(frame: DataFrame, job: RowJob, apply: Apply) -> DataFrame:
    if job.needs_all_rows:
        raise InputError("oob=True needs every row at once. Collect the frame, and use Polars.")
    present, prefix = [name.lower() for name in frame.columns], job.prefix
    refuse_clashes(present, map(str.lower, job.schema), prefix.lower())  # Spark ignores case
    returns = as_struct(pl.DataFrame(schema=job.schema).get_columns(), prefix).type
    result = apply(job.inputs, lambda own, batch: as_struct(own(batch), prefix), returns)
    return frame.withColumn(_RESULT, result).select("*", f"{_RESULT}.*").drop(_RESULT, COMPUTED)


def _listed(frame: DataFrame, job: ListJob, apply: Apply) -> DataFrame:
    def lists(own: ListJob, batch: pl.DataFrame) -> pa.Array:
        counts, columns = own(batch)
        return pa.ListArray.from_arrays(offsets_of(counts), as_struct(columns))

    checks.require_columns([name := job.require_id()], frame.columns, "id")
    result = apply(job.inputs, lists, lists(job, pl.DataFrame(schema=job.inputs)).type).alias(
        _RESULT
    )
    return frame.select(column(name).alias("row"), result).select("row", functions.inline(_RESULT))


def _total(frame: DataFrame, job: TotalJob, apply: Apply) -> pl.DataFrame:
    """Executors total each batch, Spark adds those up, and only the sums reach the driver."""
    keys, weights, largest = job.keys, checks.as_list(job.weights), 1.0
    checks.require_columns(keys, spelled(frame, keys), "by")
    checks.require_columns(weights, spelled(frame, weights), "weights")
    refuse_clashes(keys, job.schema)
    for name in weights:
        top = pl.DataFrame(frame.select(functions.max(column(name)).alias(name)).toArrow())
        largest = labelled.read_weights(top.drop_nulls(), name).max(initial=0)

    def add_up(own: TotalJob, batch: pl.DataFrame) -> pa.Array:
        """Give the first row of each group that group's totals, and other rows an empty list."""
        places = groups.places_of(frames.collect(batch, keys), batch.height)[1]
        firsts, running = np.unique(places, return_index=True)[1], RunningTotals(own)
        running.add(batch, range(len(firsts)), np.argsort(np.argsort(firsts))[places], largest)
        sizes = np.zeros(batch.height, np.int32)
        sizes[firsts] = np.prod(own.totals_shape)
        return pa.ListArray.from_arrays(offsets_of(sizes), running.totals.ravel())

    plain = [f"key_{index}" for index in range(len(keys))]
    result = apply(job.inputs + keys + weights, add_up, pa.list_(pa.int64()))
    parts = frame.select(*map(column, keys), result).toDF(*plain, _RESULT)
    sums = parts.select(*plain, functions.posexplode(_RESULT)).groupBy(*plain, "pos").sum("col")
    found = local(sums.orderBy(*plain, "pos"))
    distinct = found.filter(pos=0).select(plain).rename(dict(zip(plain, keys, strict=True)))
    totals = found.to_series(-1).to_numpy().copy()
    job.make_room(totals, distinct.height if keys else 1)
    return beside_keys(distinct, job.finish(totals))
