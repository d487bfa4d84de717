"""The Python functions that the macros call. Each argument arrives as a column of a chunk."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of
from polars_rfvar.data import labelled, table
from polars_rfvar.engines.duckdb import calls, values
from polars_rfvar.engines.duckdb.database import ROW_WISE, Database, read_options
from polars_rfvar.engines.duckdb.values import ALWAYS_THERE, folded, frame_of, quoted, single
from polars_rfvar.errors import InputError
from polars_rfvar.forest import arrow, views
from polars_rfvar.forest.public import model_of
from polars_rfvar.verbs.rowwise import refuse_clashes
from polars_rfvar.verbs.selection import FOUR_COLUMNS
from polars_rfvar.verbs.totals import scaled_weights

_CLASS = "predicted_class"
_PACKED = "STRUCT(numbers DOUBLE[], label VARCHAR)"  # any scorer's columns, in one type
_SCALARS: dict[str, tuple[str, dict[str, Any]]] = {
    "_rf_predict": ("predict", dict.fromkeys(["estimate"], pl.Float64)),
    "_rf_predict_class": ("predict", {_CLASS: pl.String}),
    "_rf_predict_se": ("predict_se", dict.fromkeys(FOUR_COLUMNS, pl.Float64)),
    "_rf_predict_interval": (
        "predict_interval",
        dict.fromkeys(["estimate", "pred_low", "pred_high"], pl.Float64),
    ),
}


class Function(NamedTuple):
    call: Callable[..., Any]
    returns: str
    volatile: bool = False


def _each(function: Callable[..., Any], returns: str, volatile: bool = False) -> Function:
    """Apply a function of plain values to each row."""

    def call(*columns: Any) -> pa.Array:
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        return pa.array([function(*row) for row in rows])

    return Function(call, returns, volatile)


def _constant(function: Callable[..., Any], count: int, returns: str) -> Function:
    """Give a function its first `count` arguments as plain values, and the rest as columns."""

    def call(*columns: Any) -> pa.Array:
        return function(*(column[0].as_py() for column in columns[:count]), *columns[count:])

    return Function(call, returns, volatile=True)


def _pack(columns: list[pl.Series]) -> pa.Array:
    n_rows, has_class = len(columns[0]), columns[0].name == _CLASS
    matrix = np.column_stack([column.to_numpy() for column in columns[has_class:]])
    cells = pa.array(matrix.ravel(), from_pandas=True)  # NaN becomes null
    numbers = pa.LargeListArray.from_arrays(np.arange(n_rows + 1) * matrix.shape[1], cells)
    labels = (
        columns[0].cast(pl.String).rechunk().to_arrow()
        if has_class
        else pa.nulls(n_rows, pa.string())
    )
    return pa.StructArray.from_arrays([numbers, labels], ["numbers", "label"])


def _keys(options: dict[str, Any]) -> list[str]:
    return calls.as_names(options.get("by", []))


class Functions:
    def __init__(self, key: str) -> None:
        self.key = key

    @property
    def database(self) -> Database:
        return Database.find(self.key)

    def reads(self, verb: str, name: str, text: str, column: str) -> bool:
        """Whether an input column must cross into Python. Refuses one that an output would hide."""
        options = read_options(text)
        if verb in ROW_WISE:
            scorer = self.database.scorer(verb, name, text)
            wanted = scorer.model.roles.names if options.get("oob") else scorer.inputs
            wanted = [*wanted, *([options["weights"]] if "weights" in options else [])]
            if verb != "average" or self.is_key(text, column):
                prefix = options.get("prefix", "")
                refuse_clashes([folded(column)], list(map(folded, scorer.schema)), folded(prefix))
        else:
            wanted = calls.columns_read(self.database, verb, name, options)
        if wanted is None or column == ALWAYS_THERE:
            return True
        # Near misses go too, so that the error for the absent column can name them.
        return checks.fold(column) in {checks.fold(str(item)) for item in wanted}

    def is_key(self, text: str, column: str) -> bool:
        return column == ALWAYS_THERE or folded(column) in map(folded, _keys(read_options(text)))

    def projection(self, verb: str, name: str, text: str) -> str:
        """The query that unpacks `__rf` into named columns."""
        options, schema = read_options(text), dict(self.database.scorer(verb, name, text).schema)
        if len(set(map(folded, schema))) < len(schema):
            raise InputError("Two classes differ only in case, as SQL names cannot. Use label :=.")
        sources = (
            {_CLASS: f"__rf.label::{values.sql_type(schema.pop(_CLASS))}"}
            if _CLASS in schema
            else {}
        )
        sources |= {column: f"__rf.numbers[{index + 1}]" for index, column in enumerate(schema)}
        prefix = options.get("prefix", "")
        added = [f"{source} AS {quoted(prefix + column)}" for column, source in sources.items()]
        if verb == "average":
            keys = list(map(quoted, _keys(options)))
            order = f" ORDER BY {', '.join(keys)}" if keys else ""
            return f"SELECT {', '.join(keys + added)} FROM __rf_scored{order}"
        rows = "__rf_out_of_bag" if checks.flag("oob", options.get("oob", False)) else "__rf_scored"
        return f"SELECT * EXCLUDE (__rf), {', '.join(added)} FROM {rows}"

    def score(self, verb: str, name: str, text: str, _ready: Any, rows: Any) -> pa.Array:
        scorer = self.database.scorer(verb, name, text)
        return _pack(scorer(frame_of(single(rows), scorer.inputs)))

    def score_out_of_bag(self, verb: str, name: str, text: str, rows: Any) -> pa.Array:
        scorer = self.database.scorer(verb, name, text)
        train = frame_of(values.listed_rows(rows), scorer.model.roles.names)
        return values.as_list(_pack(scorer.out_of_bag(train)))

    def scalar(self, verb: str, schema: dict[str, Any], *columns: Any) -> pa.Array:
        """Score rows whose forest, or options, may differ from row to row."""
        names, texts, rows = map(single, columns)

        def score(first: int, part: pa.Array) -> pl.DataFrame:
            if not names[first].is_valid:
                return pl.DataFrame(schema=schema).clear(len(part))
            scorer = self.database.scorer(verb, names[first].as_py(), texts[first].as_py())
            if not schema.keys() <= scorer.schema.keys():
                raise InputError(
                    "rf_predict_class is for classifiers."
                    if _CLASS in schema
                    else "A classifier has an estimate for each class. Pick one with label :=, or "
                    "use rf_predict_class, or the table form for them all."
                )
            scored = {column.name: column for column in scorer(frame_of(part, scorer.inputs))}
            return pl.DataFrame([scored[column].cast(dtype) for column, dtype in schema.items()])

        codes = [
            pc.dictionary_encode(a, null_encoding="encode").indices.to_numpy()
            for a in (names, texts)
        ]
        batches = codes[0].astype(np.int64) * len(rows) + codes[1]
        if not batches.any():
            return values.as_struct(score(0, rows))
        order = np.argsort(batches, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(batches[order])) + 1)
        return values.as_struct(
            pl.concat(score(r[0], rows.take(r)) for r in runs)[np.argsort(order)]
        )

    def weights(self, text: str, rows: Any) -> pa.Array:
        name = read_options(text)["weights"]
        return pa.array(
            labelled.read_weights(
                table.collect(frame_of(single(rows), [name]), [name], "weights"), name
            )
        )

    def add_up(self, name: str, text: str, keys: Any, largest: Any, rows: Any) -> pa.Array:
        """Give the first row of each group in the chunk that group's totals."""
        averager, weights = (
            self.database.scorer("average", name, text),
            read_options(text).get("weights"),
        )
        frame = frame_of(single(rows), [*averager.inputs, *([weights] if weights else [])])
        row_weights = np.ones(len(keys))
        if weights is not None:
            labelled.require_some_weight(weights, largest[0].as_py())
            row_weights = scaled_weights(frame, weights, largest[0].as_py())
        groups = pc.dictionary_encode(single(keys)).indices.to_numpy()  # in order of first row
        totals = np.zeros((groups.max() + 1, *averager.totals_shape), np.int64)
        for present, part in averager.add_up(frame, groups, row_weights):
            totals[present] += part
        sizes = np.zeros(len(groups), np.int64)
        sizes[np.unique(groups, return_index=True)[1]] = totals[0].size
        return pa.LargeListArray.from_arrays(offsets_of(sizes), totals.ravel())

    def finish(self, name: str, text: str, totals: Any) -> pa.Array:
        averager = self.database.scorer("average", name, text)
        cells = single(totals).flatten().to_numpy()
        return _pack(averager.finish(cells.reshape(len(totals), *averager.totals_shape)))

    def run(self, verb: str, name: str, text: str, rows: Any) -> pa.Array:
        result = calls.run(self.database, verb, name, read_options(text), values.listed_rows(rows))
        return pa.array([result.write_json()])

    def _view(self, build: Callable[[Any], Any], schema: Any) -> Function:
        def rows(name: str) -> pa.Array:
            return values.as_list(
                values.as_struct(pl.DataFrame(build(model_of(self.database.forest(name)))))
            )

        return _constant(rows, 1, values.sql_type(pl.List(pl.Struct(schema))))

    def by_name(self) -> dict[str, Function]:
        def structure(verb: str, name: str, text: str) -> str:
            return calls.structure(self.database, verb, name, read_options(text))

        scalars = {
            name: Function(partial(self.scalar, verb, schema), values.sql_type(pl.Struct(schema)))
            for name, (verb, schema) in _SCALARS.items()
        }
        return scalars | {
            "_rf_source": _each(values.source_name, "VARCHAR"),
            "_rf_is_file": _each(calls.is_file, "BOOLEAN"),
            "_rf_reads": _each(self.reads, "BOOLEAN"),
            "_rf_is_key": _each(self.is_key, "BOOLEAN"),
            "_rf_projection": _each(self.projection, "VARCHAR"),
            "_rf_structure": _each(structure, "VARCHAR"),
            "_rf_score": _constant(self.score, 3, _PACKED),
            "_rf_score_out_of_bag": _constant(self.score_out_of_bag, 3, f"{_PACKED}[]"),
            "_rf_weights": _constant(self.weights, 1, "DOUBLE"),
            "_rf_add_up": _constant(self.add_up, 2, "BIGINT[]"),
            "_rf_finish": _constant(self.finish, 2, _PACKED),
            "_rf_run": _constant(self.run, 3, "VARCHAR"),
            "_rf_nodes": self._view(views.nodes, views.NODES),
            "_rf_inbag": self._view(views.inbag, views.INBAG),
            "_rf_export": self._view(arrow.to_table, pl.Schema(arrow.SCHEMA)),
            "_rf_database": _each(lambda _: self.key, "VARCHAR"),
        }
