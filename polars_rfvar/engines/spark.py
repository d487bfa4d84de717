"""Run each shape of job on a Spark DataFrame.

Executors need polars_rfvar installed. Each task uses one thread, since Spark runs a task a core.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import checks, extras, limits
from polars_rfvar.arrays import offsets_of
from polars_rfvar.data import frames, groups, labelled
from polars_rfvar.engines.common import beside_keys, computed, leading_totals
from polars_rfvar.engines.executors import Executors, functions
from polars_rfvar.errors import InputError, InputTypeError, LimitError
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

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
else:
    _sql = extras.require("pyspark.sql", "spark")
    Column, DataFrame = _sql.Column, _sql.DataFrame

_pandas_types = extras.require("pyspark.sql.pandas.types", "spark")
_RESULT = "__rf_result"
_UNREADABLE = "interval", "yearmonthinterval", "variant"
_broadcasts: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
# From the input columns, a function of the job and a batch, and its type, to the result's column.
Apply = Callable[[list[str], Callable[[Any, pl.DataFrame], pa.Array], pa.DataType], Column]


def _column(name: str) -> Any:
    return functions.col("`" + name.replace("`", "``") + "`")


def _named(names: list[str]) -> list[Any]:
    """The columns, spelled as given, whatever their case in the frame."""
    return [_column(name).alias(name) for name in names]


def _as_column(value: Any) -> Any:
    if isinstance(value, pl.Expr):
        raise InputTypeError("Spark cannot run a Polars expression. Pass a Spark Column.")
    return functions.lit(value)


def _broadcast(frame: DataFrame, forest: Any) -> Any:
    """Send a forest once. A worker unpacks it on first use, and keeps it for later tasks."""
    context = frame.sparkSession.sparkContext
    if _broadcasts.get(forest, (None,))[0] is not context:
        _broadcasts[forest] = context, context.broadcast(forest)
    return _broadcasts[forest][1]


def _portable(column: pl.Series) -> pa.Array:
    """Spark has no unsigned integers, and no categories."""
    if column.dtype == pl.List:
        lists = column.rechunk().to_arrow()
        return pa.ListArray.from_arrays(lists.offsets, _portable(pl.Series(lists.values)))
    if column.dtype.is_unsigned_integer():
        column = column.cast(pl.Int64)
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return (
        column.cast(pl.String).to_arrow().cast(pa.string())
        if is_text
        else column.rechunk().to_arrow()
    )


def _struct(columns: list[pl.Series], prefix: str = "") -> pa.Array:
    names = [prefix + column.name for column in columns]
    return pa.StructArray.from_arrays(list(map(_portable, columns)), names)


def _local(frame: DataFrame) -> pl.DataFrame:
    return frames.from_arrow(frame.toArrow())


def _schema(frame: DataFrame) -> pl.Schema:
    """A column that Arrow cannot hold is an Object, which is refused only if it is used."""
    fields = frame.schema.fields
    plain = [field for field in fields if not field.dataType.typeName().startswith(_UNREADABLE)]
    once = {field.name: index for index, field in enumerate(plain)}
    empty = _pandas_types.to_arrow_schema(type(frame.schema)(plain), timezone="UTC").empty_table()
    known = frames.from_arrow(empty.select(list(once.values()))).schema
    return pl.Schema({field.name: known.get(field.name, pl.Object()) for field in fields})


def _spelled(frame: DataFrame, names: list[str]) -> list[str]:
    """The frame's columns, spelled as `names` are. Spark ignores case."""
    wanted = {name.lower(): name for name in names}
    return [c if c in names else wanted.get(c.lower(), c) for c in frame.columns]


def _collect(frame: DataFrame, names: list[str]) -> pl.DataFrame:
    """Bring to the driver those of some columns that exist, and any whose names are nearly them."""
    wanted = set(map(checks.fold, names))
    present = [name for name in _spelled(frame, names) if checks.fold(name) in wanted]
    rows, most = (
        frame.select(*_named(present)),
        limits.SPARK_TRAINING_CELLS // len(names),
    )
    if rows.limit(most + 1).count() > most:
        raise LimitError(
            f"Too many rows to hold on one machine: the limit is {most:,} for {len(names)} "
            "columns. Use frame.sample(...). Scoring and averaging have no limit."
        )
    return _local(rows)


def run(verb: Verb, frame: DataFrame, call: Any) -> Any:
    if not isinstance(frame, DataFrame):
        raise InputTypeError("Expected a Spark DataFrame. For Polars, use polars_rfvar itself.")
    job = verb.plan(call, Executors(call.workers().n_threads, False, frame.sparkSession))
    if isinstance(job, TableJob):
        names = job.select(_schema(frame)) if job.select else job.inputs
        return job.run(_collect(frame, names))
    for name, _ in call.taking(Takes.PAIRED_ROWS):
        raise InputError(f"Spark's rows have no position to pair {name} by. Use to= and against=.")
    if COMPUTED in job.inputs:
        sides = computed(call, _as_column, functions.struct)
        frame = frame.withColumn(COMPUTED, functions.struct(*sides))
    checks.require_columns(job.inputs, _spelled(frame, job.inputs), "feature")
    if COMPUTED in job.inputs:
        job.rehearse(pl.DataFrame(schema=_schema(frame.select(*_named(job.inputs)))))
    if job.reference:
        rows = getattr(call, job.reference.option or "", frame)
        is_spark = isinstance(rows, DataFrame)
        job = job.informed(_collect(rows, job.reference.columns) if is_spark else rows)
    apply = _sent(frame, verb, call, job)
    if isinstance(job, TotalJob):
        return _total(frame, job, apply)
    if isinstance(job, ListJob):
        return _listed(frame, job, apply)
    assert isinstance(job, RowJob)
    return _attach(frame, job, apply)


def _sent(frame: DataFrame, verb: Verb, call: Any, job: Job) -> Apply:
    """Executors plan the job again, from what was broadcast and the rest of the call."""
    forest, name = _broadcast(frame, call.forest), verb.name
    learnt = job.reference and frame.sparkSession.sparkContext.broadcast(job.learnt)
    unsent = [
        "forest",
        *dict(call.taking(Takes.EXPRESSIONS)),
        job.reference and job.reference.option,
    ]
    call = replace(call, **{option: [] for option in unsent if option})

    def apply(names: list[str], function: Any, returns: pa.DataType) -> Column:
        def on_executor(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            own = VERBS[name].plan(replace(call, forest=forest.value), SERIAL)
            own = own.knowing(learnt.value) if learnt else own
            for rows in batches:
                yield function(own, frames.from_arrow(pa.Table.from_struct_array(rows)))

        udf = functions.arrow_udf(on_executor, _pandas_types.from_arrow_type(returns))
        if not isinstance(job, RowJob):  # or Spark would call it again to drop the empty lists
            udf = udf.asNondeterministic()
        return udf(functions.struct(*_named(list(dict.fromkeys(names)))))

    return apply


def _attach(frame: DataFrame, job: RowJob, apply: Apply) -> DataFrame:
    if job.needs_all_rows:
        raise InputError("oob=True needs every row at once. Collect the frame, and use Polars.")
    present, prefix = [name.lower() for name in frame.columns], job.prefix
    refuse_clashes(present, map(str.lower, job.schema), prefix.lower())  # Spark ignores case
    returns = _struct(pl.DataFrame(schema=job.schema).get_columns(), prefix).type
    result = apply(job.inputs, lambda own, batch: _struct(own(batch), prefix), returns)
    return frame.withColumn(_RESULT, result).select("*", f"{_RESULT}.*").drop(_RESULT, COMPUTED)


def _listed(frame: DataFrame, job: ListJob, apply: Apply) -> DataFrame:
    def lists(own: ListJob, batch: pl.DataFrame) -> pa.Array:
        counts, columns = own(batch)
        return pa.ListArray.from_arrays(offsets_of(counts), _struct(columns))

    checks.require_columns([name := job.require_id()], frame.columns, "id")
    result = apply(job.inputs, lists, lists(job, pl.DataFrame(schema=job.inputs)).type).alias(
        _RESULT
    )
    return frame.select(_column(name).alias("row"), result).select("row", functions.inline(_RESULT))


def _total(frame: DataFrame, job: TotalJob, apply: Apply) -> pl.DataFrame:
    """Executors total each batch, Spark adds those up, and only the sums reach the driver."""
    keys, weights, largest = job.keys, checks.as_list(job.weights), 1.0
    checks.require_columns(keys, _spelled(frame, keys), "by")
    checks.require_columns(weights, _spelled(frame, weights), "weights")
    refuse_clashes(keys, job.schema)
    for name in weights:
        top = pl.DataFrame(frame.select(functions.max(_column(name)).alias(name)).toArrow())
        largest = labelled.read_weights(top.drop_nulls(), name).max(initial=0)

    def add_up(own: TotalJob, batch: pl.DataFrame) -> pa.Array:
        owners = np.zeros(batch.height, np.int64)
        for number, rows in enumerate(
            groups.runs_of(frames.collect(batch, keys))[1] if keys else []
        ):
            owners[rows] = number
        return leading_totals(own, batch, owners, largest)

    plain = [f"key_{index}" for index in range(len(keys))]
    result = apply(job.inputs + keys + weights, add_up, pa.list_(pa.int64()))
    parts = frame.select(*map(_column, keys), result).toDF(*plain, _RESULT)
    sums = parts.select(*plain, functions.posexplode(_RESULT)).groupBy(*plain, "pos").sum("col")
    found = _local(sums.orderBy(*plain, "pos"))
    distinct = found.filter(pos=0).select(plain).rename(dict(zip(plain, keys, strict=True)))
    totals = found.to_series(-1).to_numpy().copy()
    job.make_room(totals, distinct.height if keys else 1)
    return beside_keys(distinct, job.finish(totals))
