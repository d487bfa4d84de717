"""The Python functions that the macros call. Each argument arrives as a column of a chunk."""

import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.data import frames, labelled
from polars_rfvar.data.spool import Spool, SpoolSource
from polars_rfvar.engines.duckdb import calls, macros, values
from polars_rfvar.engines.duckdb.database import Database, read_options
from polars_rfvar.engines.duckdb.tally import Tally
from polars_rfvar.engines.duckdb.values import ALWAYS_THERE, PACKED, folded, frame_of, pack, single
from polars_rfvar.errors import InputError
from polars_rfvar.forest import views
from polars_rfvar.forest.public import model_of
from polars_rfvar.jobs.registry import VERBS
from polars_rfvar.jobs.shapes import (
    COMPUTED,
    Job,
    ListJob,
    RowJob,
    Schema,
    TableJob,
    TotalJob,
    floats,
    refuse_clashes,
)
from polars_rfvar.parallel import on_an_engines_thread
from polars_rfvar.storage import arrow
from polars_rfvar.tasks import TASKS

_CLASS = "predicted_class"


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


def _are_among(columns: list[str], wanted: list[str]) -> list[bool]:
    # Near misses go too, so that the error for the absent column can name them.
    near = {ALWAYS_THERE, *map(checks.fold, wanted)}
    return [checks.fold(column) in near for column in columns]


def _reads(job: Job, columns: list[str]) -> list[bool]:
    """Which input columns must cross into Python. Refuses one that an output would hide."""
    if isinstance(job, RowJob):
        refuse_clashes(list(map(folded, columns)), map(folded, job.schema), folded(job.prefix))
    if isinstance(job, TotalJob):
        return _are_among(columns, job.inputs + job.keys + checks.as_list(job.weights))
    return _are_among(columns, job.inputs) if job.inputs else [c != COMPUTED for c in columns]


def _refers(job: Any, columns: list[str]) -> list[bool]:
    return _are_among(columns, job.reference.columns)


def _is_key(job: TotalJob, columns: list[str]) -> list[bool]:
    refuse_clashes(keys := list(map(folded, job.keys)), map(folded, job.schema))
    return [folded(column) in (ALWAYS_THERE, *keys) for column in columns]


@on_an_engines_thread()
def _score(job: RowJob, rows: Any) -> pa.Array:
    return pack(job.schema, job(frame_of(single(rows), job.inputs)))


@on_an_engines_thread()
def _list(job: ListJob, rows: Any) -> pa.Array:
    counts, columns = job(frame_of(single(rows), job.inputs))
    return values.as_lists(counts, pack(job.schema, columns))


def _as_one_list(job: Job, columns: list[pl.Series]) -> pa.Array:
    return values.as_lists([len(columns[0])], pack(job.schema, columns))


def _run(job: RowJob, rows: Any) -> pa.Array:
    return _as_one_list(job, job(frame_of(values.listed_rows(rows), job.inputs)))


def _table_rows(job: Job, rows: pa.Array) -> pl.DataFrame:
    return frame_of(rows, None if job.schema is calls.MODELS else job.inputs or None)


def _weights(names: Any, rows: Any) -> pa.Array:
    name = names[0].as_py()
    frame = frames.collect(frame_of(single(rows), [name]), [name], "weights")
    return pa.array(labelled.read_weights(frame, name))


def _runs(labels: np.ndarray) -> list[np.ndarray]:
    """The rows that have each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


class Functions:
    def __init__(self, key: str) -> None:
        self.key = key

    @property
    def database(self) -> Database:
        return Database.find(self.key)

    def job(self, verb: str, name: str, text: str, moment: str | None = None) -> Any:
        return calls.job_for(self.database, verb, name, text, moment)

    def query(self, verb: str, name: str, text: str) -> str:
        text = json.dumps(read_options(text))  # without nulls: it comes with each row of each chunk
        job = self.job(verb, name, text)
        if not (job.reference and job.reference.option):
            return macros.query(job, (verb, name, text), None)
        if (source := read_options(text).get(job.reference.option)) is None or source in (
            [],
            [None],
        ):
            raise InputError(f"{job.reference.option} cannot be NULL or empty.")
        return macros.query(job, (verb, name, text), source)

    def learn(self, *columns: Any) -> pa.Array:
        verb, name, text = (column[0].as_py() for column in columns[:3])
        job = self.job(verb, name, text)
        rows = frame_of(values.listed_rows(columns[3]), job.reference.columns)
        return pa.array([self.database.keep(name, job.informed(rows))])

    def hold(self, job: Job, intakes: Any, rows: Any) -> pa.Array:
        self.database.intake(intakes[0].as_py(), Spool).add(_table_rows(job, single(rows)))
        return pa.array(np.ones(len(rows), bool))

    def table(self, job: TableJob[pl.DataFrame], intakes: Any, row: Any, count: Any) -> pa.Array:
        if len(count) > 1:
            raise InputError(
                "A correlated subquery would run this function again for each outer row. Call it "
                "once, in a MATERIALIZED CTE."
            )
        spool = self.database.finished_intake(intakes[0].as_py(), Spool, count[0].as_py())
        with closing(spool):
            source = SpoolSource(spool, _table_rows(job, single(row)).schema)
            return _as_one_list(job, job.run(source).get_columns())

    def add_up(self, job: TotalJob, *columns: Any) -> pa.Array:
        """Returns the intakes, for `finish`. In a correlated subquery, each outer row has one."""
        intakes, keys, largest, rows = map(single, columns)
        present = [name for name in rows.type.names if name != ALWAYS_THERE]
        checks.require_columns(values.speller(present)(job.keys), present, "by")
        coded = pc.dictionary_encode(intakes.cast(pa.large_string()))
        for own in _runs(coded.indices.to_numpy()):
            tally = self.database.intake(intakes[own[0]].as_py(), partial(Tally, job))
            part = rows if len(own) == len(rows) else rows.take(own)
            tally.add(keys.cast(pa.large_binary()).take(own), part, largest[own[0]].as_py())
        return intakes

    def finish(self, job: TotalJob, intakes: Any, keys: Any, counts: Any) -> pa.Array:
        each = zip(intakes.to_pylist(), keys.to_pylist(), counts.to_pylist(), strict=True)
        ended = partial(self.database.finished_intake, make=partial(Tally, job))
        return pa.concat_arrays(
            [ended(key, n_rows=n or 0).finish(own or []) for key, own, n in each]
        )

    def _about_columns(self, question: Callable[[Any, list[str]], list[bool]]) -> Function:
        def call(*columns: Any) -> pa.Array:
            job = self.job(*(column[0].as_py() for column in columns[:3]))
            return pa.array(question(job, columns[3].to_pylist()))

        return Function(call, "BOOLEAN")

    def _on_chunk(self, function: Callable[..., pa.Array], returns: str) -> Function:
        def call(*columns: Any) -> pa.Array:
            verb, name, text, token = (column[0].as_py() for column in columns[:4])
            job = (
                self.job(verb, name, text, token) if token.isdigit() else self.database.kept(token)
            )
            return function(job, *columns[4:])

        return Function(call, returns, volatile=True)

    @on_an_engines_thread()
    def scalar(self, verb: str, schema: Schema, *columns: Any) -> pa.Array:
        """Score rows whose forest, or options, may differ from row to row."""
        names, texts, began, rows = map(single, columns)
        moment = self.database.moment_of(began[0].as_py())

        def score(first: int, part: pa.Array) -> pl.DataFrame:
            if not names[first].is_valid:
                return pl.DataFrame(schema=schema).clear(len(part))
            job = self.job(verb, names[first].as_py(), texts[first].as_py(), moment)
            if not schema.keys() <= job.schema.keys():
                raise InputError(
                    "rf_predict_class is for classifiers."
                    if _CLASS in schema
                    else "This forest has several outputs. Pick one with label :=, or use the "
                    "table form for them all. rf_predict_class gives a classifier's class."
                )
            scored = {column.name: column for column in job(frame_of(part, job.inputs))}
            return pl.DataFrame([scored[column].cast(dtype) for column, dtype in schema.items()])

        codes = [
            pc.dictionary_encode(
                a.cast(pa.large_string()), null_encoding="encode"
            ).indices.to_numpy()
            for a in (names, texts)
        ]
        batches = codes[0].astype(np.int64) * len(rows) + codes[1]
        if not batches.any():
            return values.as_struct(score(0, rows))
        order = np.argsort(np.concatenate(runs := _runs(batches)))
        return values.as_struct(pl.concat(score(r[0], rows.take(r)) for r in runs)[order])

    def _view(self, build: Callable[[Any], Any], schema: Any) -> Function:
        def rows(names: Any) -> pa.Array:
            found = pl.DataFrame(build(model_of(self.database.forest(names[0].as_py()))))
            found = pl.concat([pl.DataFrame(schema=schema), found], how="diagonal")
            return values.as_lists([found.height], values.as_struct(found))

        return Function(rows, values.sql_type(pl.List(pl.Struct(schema))), volatile=True)

    def in_nodes(self, name: str, column: str) -> bool:
        return column in views.node_schema(model_of(self.database.forest(name)))

    def by_name(self) -> dict[str, Function]:
        scalars = {name: (name, floats(verb.scalar)) for name, verb in VERBS.items() if verb.scalar}
        scalars["predict_class"] = "predict", {_CLASS: pl.String}
        of_tasks = {n: kind for task in TASKS.values() for n, kind in task.node_schema.items()}
        return {
            f"_rf_{name}": Function(
                partial(self.scalar, verb, row), values.sql_type(pl.Struct(row))
            )
            for name, (verb, row) in scalars.items()
        } | {
            "_rf_source": _each(values.source_name, "VARCHAR"),
            "_rf_is_file": _each(calls.is_file, "BOOLEAN"),
            "_rf_query": _each(self.query, "VARCHAR"),
            "_rf_reads": self._about_columns(_reads),
            "_rf_refers": self._about_columns(_refers),
            "_rf_is_key": self._about_columns(_is_key),
            "_rf_learn": Function(self.learn, "VARCHAR", volatile=True),
            "_rf_score": self._on_chunk(_score, PACKED),
            "_rf_list": self._on_chunk(_list, f"{PACKED}[]"),
            "_rf_run": self._on_chunk(_run, f"{PACKED}[]"),
            "_rf_hold": self._on_chunk(self.hold, "BOOLEAN"),
            "_rf_table": self._on_chunk(self.table, f"{PACKED}[]"),
            "_rf_weights": Function(_weights, "DOUBLE", volatile=True),
            "_rf_add_up": self._on_chunk(self.add_up, "VARCHAR"),
            "_rf_finish": self._on_chunk(self.finish, f"{PACKED}[][]"),
            "_rf_in_nodes": _each(self.in_nodes, "BOOLEAN"),
            "_rf_nodes": self._view(views.nodes, views.NODES | views.SEVERAL_VALUES | of_tasks),
            "_rf_inbag": self._view(views.inbag, views.INBAG),
            "_rf_export": self._view(arrow.to_table, pl.Schema(arrow.SCHEMA)),
            "_rf_moment": _each(
                lambda began: self.database.catch_up(began), "VARCHAR", volatile=True
            ),
            "_rf_database": _each(lambda _: self.key, "VARCHAR"),
        }
