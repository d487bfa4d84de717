"""Score Spark DataFrames, and spread fits and refits over executors.

Executors need polars_rfvar installed. Each task uses one thread, since Spark runs a task a core.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import polars as pl
import pyarrow as pa

from polars_rfvar import checks, extras, limits
from polars_rfvar.data import labelled
from polars_rfvar.data.table import FeatureChoice
from polars_rfvar.errors import InputError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.parallel import SERIAL, Result, Task, Workers, workers_for
from polars_rfvar.verbs import fitting, importances, predicting
from polars_rfvar.verbs.rowwise import refuse_clashes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

functions = extras.require("pyspark.sql.functions", "spark")
_pandas_types = extras.require("pyspark.sql.pandas.types", "spark")
_RESULT = "__polars_rfvar_result"
_BYTES_A_WAVE = 2**28
_broadcasts: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def _column(name: str) -> Any:
    return functions.col("`" + name.replace("`", "``") + "`")


def _broadcast(frame: "DataFrame", forest: Any) -> Any:
    """Send a forest once. A worker unpacks it on first use, and keeps it for later tasks."""
    context = frame.sparkSession.sparkContext
    if _broadcasts.get(forest, (None,))[0] is not context:
        _broadcasts[forest] = context, context.broadcast(forest)
    return _broadcasts[forest][1]


def _portable(column: pl.Series) -> pa.Array:
    """Spark has no unsigned integers, and no categories."""
    if column.dtype.is_unsigned_integer():
        column = column.cast(pl.Int64)
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return (
        column.cast(pl.String).to_arrow().cast(pa.string())
        if is_text
        else column.rechunk().to_arrow()
    )


def _score(frame: "DataFrame", forest: Any, build: Callable[..., Any], prefix: str) -> "DataFrame":
    scorer = build(forest, SERIAL)
    checks.require_columns(scorer.inputs, frame.columns, "feature")
    # Spark ignores case in names.
    refuse_clashes(
        [n.lower() for n in frame.columns], [n.lower() for n in scorer.schema], prefix.lower()
    )
    fields = {
        prefix + n: _portable(pl.Series(dtype=kind)).type for n, kind in scorer.schema.items()
    }
    shared = _broadcast(frame, forest)

    def score(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        on_worker = build(shared.value, SERIAL)
        for rows in batches:
            columns = on_worker(pl.DataFrame(pa.Table.from_struct_array(rows)))
            yield pa.StructArray.from_arrays(list(map(_portable, columns)), list(fields))

    udf = functions.arrow_udf(score, _pandas_types.from_arrow_schema(pa.schema(fields)))
    # Or Spark would score a row again for each filter on a result.
    result = udf.asNondeterministic()(functions.struct(*map(_column, scorer.inputs)))
    return frame.withColumn(_RESULT, result).select("*", f"{_RESULT}.*").drop(_RESULT)


def predict(frame: "DataFrame", forest: Any, *, prefix: str = "", **options: Any) -> "DataFrame":
    """`polars_rfvar.predict` for a Spark DataFrame of any size, with its options but `oob`."""
    return _score(frame, forest, partial(predicting.estimates, **options), prefix)


def predict_se(frame: "DataFrame", forest: Any, *, prefix: str = "", **options: Any) -> "DataFrame":
    """`polars_rfvar.predict_se` for a Spark DataFrame of any size."""
    return _score(frame, forest, partial(predicting.standard_errors, **options), prefix)


def predict_interval(
    frame: "DataFrame", forest: Any, *, prefix: str = "", **options: Any
) -> "DataFrame":
    """`polars_rfvar.predict_interval` for a Spark DataFrame of any size."""
    return _score(frame, forest, partial(predicting.outcome_ranges, **options), prefix)


@dataclass(frozen=True)
class _Executors(Workers):
    """Runs of trees and resamples go to executors. The rest stays on the driver's threads."""

    session: Any = None

    def spread(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Iterator[Result]:
        context = self.session.sparkContext
        shared = context.broadcast((function, tasks))

        def run(indices: pa.Array) -> pa.Array:
            work, items = shared.value
            return pa.array(
                [pickle.dumps(work(items[i])) for i in indices.to_pylist()], pa.binary()
            )

        udf, width = functions.arrow_udf(run, "binary"), context.defaultParallelism
        try:
            # A wave of tasks is one job, and its results must fit in spark.driver.maxResultSize.
            done, wave = 0, width
            while done < len(tasks):
                stop = min(done + wave, len(tasks))
                job = self.session.range(done, stop, numPartitions=min(width, stop - done))
                results = (
                    job.select("id", udf("id").alias("result")).toArrow().sort_by("id")["result"]
                )
                yield from (pickle.loads(result.as_buffer()) for result in results)
                done, wave = stop, max(width, _BYTES_A_WAVE * len(results) // results.nbytes)
        finally:
            shared.destroy()


def _executors(frame: "DataFrame", n_jobs: int | None) -> Workers:
    return _Executors(workers_for(n_jobs).n_threads, False, frame.sparkSession)


def _training_rows(frame: "DataFrame", names: list[str]) -> pl.DataFrame:
    checks.require_columns(names, frame.columns, "training")
    rows, most = frame.select(*map(_column, names)), limits.SPARK_TRAINING_CELLS // len(names)
    if rows.limit(most + 1).count() > most:
        raise InputError(
            f"Too many training rows: every executor gets a copy, so the limit is {most:,} for "
            f"{len(names)} columns. Fit on frame.sample(...). Scoring has no limit."
        )
    return pl.DataFrame(rows.toArrow())


def fit(frame: "DataFrame", target: str, features: FeatureChoice = None, **options: Any) -> Forest:
    """`polars_rfvar.fit`, with the trees grown on executors. It gives the same trees."""
    options = fitting.with_defaults(options)
    schema = pl.DataFrame(frame.limit(0).toArrow()).schema
    roles = {name: options[name] for name in ("event", "weights", "cluster")}
    names, needed = labelled.training_columns(schema, features, target=target, **roles)
    return fitting.fit_with(
        _training_rows(frame, needed), target, names, options, _executors(frame, options["n_jobs"])
    )


def importance_ci(frame: "DataFrame", forest: Forest, **options: Any) -> pl.DataFrame:
    """`polars_rfvar.importance_ci` for a fitted forest, with the refits run on executors."""
    defaults: dict[str, Any] = importances.importance_ci.__kwdefaults__ or {}
    others = {name: value for name, value in options.items() if name not in defaults}
    given: dict[str, Any] = defaults | options | {"fit_options": others}
    rows = _training_rows(frame, model_of(forest).roles.names)
    return importances.importance_ci_with(rows, forest, given, _executors(frame, given["n_jobs"]))
