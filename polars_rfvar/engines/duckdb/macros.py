"""The SQL that depends on declarations: a macro for each verb, and the last step of a query."""

from collections.abc import Iterator
from dataclasses import MISSING
from functools import cache
from importlib.resources import files
from string import Template

import polars as pl

from polars_rfvar.engines.duckdb.database import NAMED_ONLY
from polars_rfvar.engines.duckdb.values import folded, literal, quoted, source_name, sql_type
from polars_rfvar.errors import InputError
from polars_rfvar.jobs.registry import VERBS, Verb
from polars_rfvar.jobs.shapes import QUOTED, Job, ListJob, RowJob, TotalJob
from polars_rfvar.options import Takes, takes

MOMENT = "(SELECT _rf_moment(epoch_us(now())))"  # asked once in each run of a query
_MOST_CHOSEN = 300  # columns
_NOT_FOR_SCALARS = ("oob", "prefix", "times", "calibrate", "n_jobs", "progress")


def _read(name: str) -> str:
    return files("polars_rfvar.sql").joinpath(name).read_text("utf-8")


def _macro(template: str, verb: Verb, left_out: tuple[str, ...] = ()) -> str:
    parameters, computed, options, cells = [], list[str](), list[str](), "NULL"
    for declared in verb.parameters:
        name, kind = quoted(declared.name), takes(declared)
        if declared.kw_only and f"{quoted(NAMED_ONLY)} := NULL" not in parameters:
            parameters.append(f"{quoted(NAMED_ONLY)} := NULL")
            options.append(f"{quoted(NAMED_ONLY)}: {quoted(NAMED_ONLY)}")
        if declared.name not in ("forest", *left_out) and kind is not Takes.PAIRED_ROWS:
            parameters.append(name if declared.default is MISSING else f"{name} := NULL")
            (computed if kind is Takes.EXPRESSIONS else options).append(f"{name}: {name}")
            cells = name if kind is Takes.CELLS else cells
    if verb.name == "fit":  # which then stands for `fit_by`
        parameters.append('"by" := NULL')
        options.append('"by": "by"')
    return Template(_read(template)).substitute(
        verb=verb.name,
        parameters=", ".join(parameters),
        options=", ".join(options),
        computed=f"{{{', '.join(computed)}}}" if computed else "NULL",
        cells=cells,
        field=f".{verb.scalar[0]}" if len(verb.scalar) == 1 else "",
    )


@cache
def script() -> str:
    verbs = [verb for verb in VERBS.values() if "sql" in verb.engines]
    tables = [_macro("table_verb.sql", verb) for verb in verbs]
    scalars = [_macro("scalar_verb.sql", verb, _NOT_FOR_SCALARS) for verb in verbs if verb.scalar]
    return "\n".join([_read("shapes.sql"), _read("models.sql"), *tables, *scalars])


def _unpacked(job: Job, reference: str) -> Iterator[str]:
    """Undo `values.pack`."""
    if len(set(map(folded, job.schema))) < len(job.schema):
        raise InputError("Two outputs differ only in case, as SQL names cannot. Use label :=.")
    prefix, n_numbers = job.prefix if isinstance(job, RowJob) else "", 0
    for count, (name, dtype) in enumerate(job.schema.items(), 1):
        n_numbers += dtype == pl.Float64
        cell = f"__rf_packed.texts[{count - n_numbers}]"
        if dtype == pl.Float64:
            cell = f"__rf_packed.numbers[{n_numbers}]"
        elif dtype is QUOTED:
            column = job.reference and job.reference.quoted
            like = f"SELECT {quoted(column or name)} FROM query('FROM ' || {reference})"
            cell = f"cast_to_type({cell}, ({like} LIMIT 0))"
        else:
            cell += f"{'::JSON' * dtype.is_nested()}::{sql_type(dtype)}"
        yield f"{cell} AS {quoted(prefix + name)}"


def query(job: Job, key: tuple[str, str, str], source: object) -> str:
    """Run a job by its shape's macro. `source` is the option that its reference names."""
    named = source_name(source) if isinstance(source, str) else "__rf_cells"
    reference = literal("__rf_input" if source is None else named)
    arguments = ", ".join(map(literal, key))
    token = f"(FROM _rf_learnt({arguments}, {reference}))" if job.reference else MOMENT
    arguments, columns = f"{arguments}, '__rf_input', {token}", list(_unpacked(job, reference))
    if isinstance(job, TotalJob):
        keys = list(map(quoted, job.keys))
        totals = f"FROM _rf_totals({arguments}, {literal(job.weights)})"
        if keys:  # an absent key binds, so that Python can name it; bytes ignore any collation
            absent = ", ".join(f"NULL AS {key}" for key in keys)
            order = ", ".join(f"create_sort_key([{key}], 'ASC NULLS LAST') ASC" for key in keys)
            order += ", __rf_place ASC"
            totals = (
                f"FROM ({totals} UNION ALL BY NAME SELECT {absent} WHERE false) ORDER BY {order}"
            )
        return f"SELECT {', '.join(keys + columns)} {totals}"
    if isinstance(job, ListJob):
        shape, columns = "_rf_lists", [f'{quoted(job.require_id())} AS "row"', *columns]
    elif isinstance(job, RowJob):
        shape = "_rf_wide_rows" if len(job.inputs) > _MOST_CHOSEN else "_rf_row_by_row"
        shape = "_rf_all_rows" if job.needs_all_rows else shape
        columns.insert(0, "* EXCLUDE (__rf_packed)")
    else:
        shape = "_rf_whole_table"
    return f"SELECT {', '.join(columns)} FROM {shape}({arguments})"
