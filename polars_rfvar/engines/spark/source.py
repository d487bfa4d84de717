"""A Spark DataFrame as a source. Its rows stay on the executors, unless a verb collects them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import limits
from polars_rfvar.data import frames
from polars_rfvar.data.dealing import UNUSED, Deal, Dealer
from polars_rfvar.data.sources import Lots, Lotted, OnRows, OnShard, Source
from polars_rfvar.engines.spark.executors import REPLIES, Parcel, gather, reply
from polars_rfvar.engines.spark.values import DataFrame, Window, column, functions, local, schema_of
from polars_rfvar.errors import LimitError
from polars_rfvar.parallel import SERIAL, Workers

Batches = Iterable[pa.RecordBatch]
_REPEATS = 100  # of a label, which is all that the checks on text tell apart


def _plain(names: Sequence[str]) -> list[str]:
    """Spark's Arrow functions misread some names, so columns travel under these."""
    return [f"c{index}" for index in range(len(names))]


def _rows(table: pa.Table | pa.RecordBatch, names: Sequence[str]) -> pl.DataFrame:
    return frames.from_arrow(pa.table(table.select(_plain(names)).columns, list(names)))


def _of_arrays(function: Callable[..., np.ndarray]) -> Any:
    def call(*columns: pa.Array) -> pa.Array:
        return pa.array(function(*(own.to_numpy(zero_copy_only=False) for own in columns)))

    return functions.arrow_udf(call, "int")


class _Lotted(Lotted):
    """Each pass works the lots out again, since serverless Spark caches nothing."""

    def __init__(self, frame: DataFrame, dealer: Dealer) -> None:
        def keys(rows: pa.Array) -> pa.Array:
            found = dealer.keys(_rows(pa.Table.from_struct_array(rows), dealer.names))
            return pa.StructArray.from_arrays(list(map(pa.array, found)), ["cell", "hash"])

        self._names, plain, own = dealer.names, _plain(dealer.names), functions.col
        key = functions.arrow_udf(keys, "cell int, hash long")(functions.struct(*plain))
        facts = [functions.lit(0)] * 3
        if dealer.cluster is None:
            apart = functions.when(own("key.cell") == UNUSED, own("key.hash"))
            cell = Window.partitionBy(own("key.cell"), apart)
            least, most = (end("key.hash").over(cell) for end in (functions.min, functions.max))
            rank = functions.row_number().over(cell.orderBy("key.hash")) - 1
            facts = [rank, functions.count("*").over(cell), least == most]
        ranked = frame.withColumn("key", key).select(*plain, "key.cell", *facts)
        ranked = ranked.toDF(*plain, "cell", "rank", "size", "are_copies")
        lot = _of_arrays(dealer.lots)("cell", "rank", "size", "are_copies")
        self._frame = ranked.select(*plain, lot.alias("lot"))

    def survey[Result](self, function: Callable[[Lots], Result]) -> Iterable[Result]:
        names = self._names

        def run(batches: Batches) -> Iterator[pa.RecordBatch]:
            lots = ((_rows(batch, names), batch["lot"].to_numpy()) for batch in batches)
            return reply(lambda: function(lots))

        return gather(self._frame.mapInArrow(run, REPLIES))

    def map[Result](
        self, function: OnShard[Result], deal: Deal, shards: range, workers: Workers, label: str
    ) -> Iterator[Result]:
        names, parcel = self._names, Parcel(function)
        threads = workers.here() if len(shards) == 1 else SERIAL  # Spark runs a task on each core

        def run(batches: Batches) -> Iterator[pa.RecordBatch]:
            if held := list(batches):
                shard, rows = held[0]["shard"][0].as_py(), _rows(pa.Table.from_batches(held), names)
                del held
                yield from reply(lambda: parcel.open()(shard, rows, None, threads), shard)

        dealt = self._frame.withColumn("shard", _of_arrays(deal.shards)("lot"))
        chosen = dealt.filter(dealt.shard.between(shards[0], shards[-1]))
        return gather(
            chosen.repartitionById(shards.stop, "shard").mapInArrow(run, REPLIES), shards.stop
        )


class SparkSource(Source):
    def __init__(self, frame: DataFrame) -> None:
        self._frame = frame

    @cached_property
    def _schema(self) -> pl.Schema:
        return schema_of(self._frame)

    def collect_schema(self) -> pl.Schema:
        return self._schema

    @cached_property
    def height(self) -> int:
        return self._frame.count()

    def _selected(self, names: Sequence[str]) -> DataFrame:
        return self._frame.select(*map(column, names)).toDF(*_plain(names))

    def collect(self, names: Sequence[str]) -> pl.DataFrame:
        rows, most = self._selected(names), limits.SPARK_COLLECTED_CELLS // len(names)
        if rows.limit(most + 1).count() > most:
            raise LimitError(
                f"Too many rows to hold on the driver: the limit is {most:,} for {len(names)} "
                "columns. Use frame.sample(...). Fitting, scoring and averaging have no limit."
            )
        return _rows(rows.toArrow(), names)

    def apply[Result](self, function: OnRows[Result], names: list[str], workers: Workers) -> Result:
        frames.require_rows(self)
        threads = workers.here()

        def run(batches: Batches) -> Iterator[pa.RecordBatch]:
            rows = _rows(pa.Table.from_batches(list(batches)), names)
            return reply(lambda: function(frames.in_any_order(rows, names), threads))

        replies = self._selected(names).repartition(1).mapInArrow(run, REPLIES)
        (result,) = gather(replies, 1, n_parts=8)
        return result

    def each_group[Result](
        self, function: OnRows[Result], keys: list[str], names: list[str], workers: Workers
    ) -> Iterator[Result]:
        def run(table: pa.Table) -> pa.Table:
            rows = frames.in_any_order(_rows(table, names), names)
            return pa.Table.from_batches(list(reply(lambda: function(rows, SERIAL))))

        by = [_plain(names)[names.index(key)] for key in keys]
        grouped = self._selected(names).groupBy(*by)
        return gather(grouped.applyInArrow(run, REPLIES))

    def labels(self, name: str) -> pl.Series:
        counted = self._selected([name]).groupBy("c0").count().limit(limits.LEVELS + 2)
        found = local(counted)
        repeats = found["count"].to_numpy().clip(max=_REPEATS if found.height < _REPEATS else 1)
        return found["c0"].gather(np.repeat(np.arange(found.height), repeats))

    def lotted(self, dealer: Dealer) -> nullcontext[Lotted]:
        return nullcontext(_Lotted(self._selected(dealer.names), dealer))
