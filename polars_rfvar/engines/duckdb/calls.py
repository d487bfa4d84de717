"""The jobs that list, add, save or drop a database's forests."""

from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.data import frames
from polars_rfvar.data.sources import Source
from polars_rfvar.engines.duckdb.database import Database, plan, read_options
from polars_rfvar.engines.duckdb.values import speller
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest.public import AnyForest, Forest, GroupedForests, model_of
from polars_rfvar.jobs.registry import VERBS
from polars_rfvar.jobs.shapes import Job, TableJob
from polars_rfvar.options import Takes, takes
from polars_rfvar.storage import files, grouped
from polars_rfvar.storage.loading import from_table

MODELS: dict[str, Any] = {
    **dict.fromkeys(["name", "task", "target"], pl.String),
    "features": pl.List(pl.String),
    "n_estimators": pl.Int64,
    "n_rows": pl.Int64,
    "by": pl.List(pl.String),
}


def is_file(source: str | None) -> bool:
    if not isinstance(source, str):
        raise InputTypeError(f"A path or a table's name must be text, not {source!r}.")
    local = "://" not in source or source.startswith("file://")
    return local and "*" not in source and (source.endswith(".parquet") or "/" in source)


def _listing(forests: Mapping[str, AnyForest]) -> pl.DataFrame:
    rows = []
    for name, forest in sorted(forests.items()):
        each = list(forest.values()) if isinstance(forest, GroupedForests) else [forest]
        first, n_rows = each[0], sum(model_of(own).n_rows for own in each)
        target, by = ", ".join(checks.as_list(first.target)), getattr(forest, "by", None)
        rows.append((name, first.task, target, first.features, first.n_estimators, n_rows, by))
    return pl.DataFrame(rows, MODELS, orient="row")


def _fitting(options: dict[str, Any]) -> Any:
    return plan("fit_by" if "by" in options else "fit", options)


def _fit(database: Database, name: str, options: dict[str, Any], table: Source) -> AnyForest:
    spell = speller(frames.names_of(table))
    columns = [d.name for d in VERBS["fit_by"].parameters if takes(d) is Takes.COLUMNS]
    if isinstance(ways := options.get("monotone"), dict):
        options["monotone"] = {spell(feature): way for feature, way in ways.items()}
    job = _fitting({n: spell(v) if n in columns else v for n, v in options.items()})
    return database.add(name, job.run(table))


def _chosen(stored: files.Stored, name: str, options: dict[str, Any]) -> AnyForest:
    if "name" in stored.column_names:
        wanted, names = options.get("name", name), pc.unique(stored.column("name")).to_pylist()
        if wanted in names:
            stored = files.whole(stored).filter(pc.equal(stored.column("name"), wanted))
        elif len(names) > 1 or "name" in options:
            raise InputError(
                f"No stored forest is named {wanted!r}. "
                f"Pick one of {checks.listed(names)} with name :=."
            )
    if grouped.is_grouped(stored):
        return GroupedForests.from_arrow(files.whole(stored))
    return Forest(from_table(stored))


def _load(database: Database, name: str, options: dict[str, Any], table: Source) -> AnyForest:
    if is_file(source := options.get("source", "")):
        with files.opened(database.permitted(source), None) as stored:
            return database.add(name, _chosen(stored, name, options))
    rows = table.collect(frames.names_of(table)).to_arrow()
    return database.add(name, _chosen(rows, name, options))


def _save(database: Database, name: str, options: dict[str, Any], _: Source) -> AnyForest:
    forest, path = database.forest(name), options.get("path")
    if not is_file(path) and "://" not in str(path):
        raise InputError(f"rf_load would take {path!r} for a table. End the name in .parquet.")
    forest.save(database.permitted(options["path"]))
    return forest


def _drop(database: Database, name: str, options: dict[str, Any], _: Source) -> AnyForest:
    return database.drop(name)


_ACTIONS = {"fit": _fit, "load": _load, "save": _save, "drop": _drop}


def job_for(database: Database, verb: str, name: str, text: str, moment: str | None = None) -> Job:
    """Return the job of one of these calls, or else of a verb."""
    checks.text("A forest's name", name)
    if verb == "models":
        return TableJob([], MODELS, lambda _: _listing(dict(database.forests)))
    if verb == "summary":
        summary = database.forest(name).summary()
        return TableJob([], dict(summary.schema), lambda _: summary)
    if (action := _ACTIONS.get(verb)) is None:
        return database.job(verb, name, text, moment)

    def run(table: Source) -> pl.DataFrame:
        return _listing({name: action(database, name, read_options(text), table)})

    return TableJob(_fitting(read_options(text)).inputs if verb == "fit" else [], MODELS, run)
