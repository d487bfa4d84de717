"""The jobs that list, add or save a database's forests."""

from typing import Any

import polars as pl
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.data import frames
from polars_rfvar.engines.duckdb.database import Database, plan, read_options
from polars_rfvar.engines.duckdb.values import speller
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.jobs.registry import VERBS
from polars_rfvar.jobs.shapes import Job, TableJob
from polars_rfvar.options import Takes, takes
from polars_rfvar.storage import files

MODELS: dict[str, Any] = {
    **dict.fromkeys(["name", "task", "target"], pl.String),
    "features": pl.List(pl.String),
    "n_estimators": pl.Int64,
    "n_rows": pl.Int64,
}


def is_file(source: str | None) -> bool:
    if not isinstance(source, str):
        raise InputTypeError(f"A path or a table's name must be text, not {source!r}.")
    local = "://" not in source or source.startswith("file://")
    return local and "*" not in source and (source.endswith(".parquet") or "/" in source)


def _listing(database: Database, names: list[str]) -> pl.DataFrame:
    rows = []
    for name, forest in zip(names, map(database.forest, names), strict=True):
        target, n_rows = ", ".join(checks.as_list(forest.target)), len(model_of(forest).positions)
        rows.append((name, forest.task, target, forest.features, forest.n_estimators, n_rows))
    return pl.DataFrame(rows, MODELS, orient="row")


def _fit(database: Database, name: str, options: dict[str, Any], frame: pl.DataFrame) -> None:
    spell = speller(frame.columns)
    columns = [d.name for d in VERBS["fit"].parameters if takes(d) is Takes.COLUMNS]
    if isinstance(ways := options.get("monotone"), dict):
        options["monotone"] = {spell(feature): way for feature, way in ways.items()}
    job: Any = plan("fit", {n: spell(v) if n in columns else v for n, v in options.items()})
    # A query's rows have no order, and `inbag` numbers them.
    sortable = [frames.column(n) for n, dtype in frame.schema.items() if not dtype.is_nested()]
    database.add(name, job.run(frame.sort(sortable, nulls_last=True) if sortable else frame))


def _load(database: Database, name: str, options: dict[str, Any], frame: pl.DataFrame) -> None:
    source = options.get("source", "")
    stored = files.read(database.permitted(source), None) if is_file(source) else frame.to_arrow()
    if "name" in stored.column_names:
        wanted, names = options.get("name", name), pc.unique(stored["name"]).to_pylist()
        if wanted in names:
            stored = stored.filter(pc.equal(stored["name"], wanted))
        elif len(names) > 1 or "name" in options:
            raise InputError(
                f"No stored forest is named {wanted!r}. "
                f"Pick one of {checks.listed(names)} with name :=."
            )
    database.add(name, Forest.from_arrow(stored))


def _save(database: Database, name: str, options: dict[str, Any], frame: pl.DataFrame) -> None:
    forest, path = database.forest(name), options.get("path")
    if not is_file(path) and "://" not in str(path):
        raise InputError(f"rf_load would take {path!r} for a table. End the name in .parquet.")
    forest.save(database.permitted(options["path"]))


def job_for(database: Database, verb: str, name: str, text: str, moment: str | None = None) -> Job:
    """Return the job of one of these calls, or else of a verb."""
    checks.text("A forest's name", name)
    if verb == "models":
        return TableJob([], MODELS, lambda _: _listing(database, sorted(database.forests)))
    if verb == "summary":
        summary = database.forest(name).summary()
        return TableJob([], dict(summary.schema), lambda _: summary)
    if (action := {"fit": _fit, "load": _load, "save": _save}.get(verb)) is None:
        return database.job(verb, name, text, moment)

    def run(frame: pl.DataFrame) -> pl.DataFrame:
        action(database, name, read_options(text), frame)
        return _listing(database, [name])

    return TableJob(plan(verb, read_options(text)).inputs if verb == "fit" else [], MODELS, run)
