"""The verbs that take a whole table, or none, and return a small one."""

import json
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.data import table
from polars_rfvar.engines.duckdb import values
from polars_rfvar.engines.duckdb.database import Database
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest import files
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference import metrics
from polars_rfvar.parallel import workers_for
from polars_rfvar.verbs import evaluating, fitting, importances, kernels
from polars_rfvar.verbs.selection import FOUR_COLUMNS

_ROLES = ("target", "event", "weights", "cluster")
_MODELS: dict[str, Any] = {
    **dict.fromkeys(["name", "task", "target"], pl.String),
    "features": pl.List(pl.String),
    "n_estimators": pl.Int64,
    "n_rows": pl.Int64,
}
_ON_ROWS: dict[str, Any] = {
    "importance": importances.importance,
    "importance_ci": importances.importance_ci,
    "evaluate": evaluating.evaluate,
}


def is_file(source: str | None) -> bool:
    if not isinstance(source, str):
        raise InputTypeError(f"A path or a table's name must be text, not {source!r}.")
    local = "://" not in source or source.startswith("file://")
    return local and "*" not in source and (source.endswith(".parquet") or "/" in source)


def as_names(choice: Any) -> list[Any]:
    return choice if isinstance(choice, list) else [choice]


def columns_read(
    database: Database, verb: str, name: str, options: dict[str, Any]
) -> list[str] | None:
    """The columns that a call needs, or None for all."""
    if verb == "fit" and "features" in options:
        return [*as_names(options["features"]), *(options[r] for r in _ROLES if r in options)]
    if verb in _ON_ROWS or verb == "index":
        return model_of(database.forest(name)).roles.names
    return None


def structure(database: Database, verb: str, name: str, options: dict[str, Any]) -> str:
    """The result's columns, in the form that `from_json` takes."""
    schema: dict[str, Any] = _MODELS
    if verb == "summary":
        schema = database.forest(name).summary().schema
    elif verb == "evaluate":
        schema = {"n_rows": pl.Int64} | dict.fromkeys(
            metrics.NAMES[database.forest(name).task], pl.Float64
        )
    elif verb in _ON_ROWS:
        numbers = ("estimate", "relative") if verb == "importance" else (*FOUR_COLUMNS, "p_value")
        schema = {"term": pl.String} | dict.fromkeys(numbers, pl.Float64)
        schema |= {"replicates": pl.List(pl.Float64)} if options.get("replicates") else {}
    return json.dumps([{column: values.sql_type(dtype) for column, dtype in schema.items()}])


def _listing(database: Database, names: list[str]) -> pl.DataFrame:
    forests = zip(names, map(database.forest, names), strict=True)
    rows = [
        (n, f.task, f.target, f.features, f.n_estimators, len(model_of(f).positions))
        for n, f in forests
    ]
    return pl.DataFrame(rows, _MODELS, orient="row")


def _fit(rows: pa.Array, options: dict[str, Any]) -> Forest:
    frame = values.frame_of(rows)
    spelled = {values.folded(name): name for name in frame.columns}

    def spell(name: Any) -> Any:
        return spelled.get(values.folded(name), name) if isinstance(name, str) else name

    options |= {role: spell(options[role]) for role in _ROLES if role in options}
    if "features" in options:
        options["features"] = list(map(spell, as_names(options["features"])))
    # A query's rows have no order, and `inbag` numbers them.
    sortable = [table.column(name) for name, dtype in frame.schema.items() if not dtype.is_nested()]
    frame = frame.sort(sortable, nulls_last=True) if sortable else frame
    return fitting.fit(frame, options.pop("target", None), **options)


def _load(database: Database, name: str, rows: pa.Array, options: dict[str, Any]) -> Forest:
    if is_file(options["source"]):
        stored = files.read(database.permitted(options["source"]), None)
    else:
        stored = pa.Table.from_struct_array(rows)
    if "name" in stored.column_names:
        wanted, names = options.get("name", name), pc.unique(stored["name"]).to_pylist()
        if wanted in names:
            stored = stored.filter(pc.equal(stored["name"], wanted))
        elif len(names) > 1 or "name" in options:
            raise InputError(
                f"No stored forest is named {wanted!r}. "
                f"Pick one of {checks.listed(names)} with name :=."
            )
    return Forest.from_arrow(stored)


def run(
    database: Database, verb: str, name: str, options: dict[str, Any], rows: pa.Array
) -> pl.DataFrame:
    if verb == "models":
        return _listing(database, sorted(database.forests))
    if not isinstance(name, str):
        raise InputTypeError(f"A forest's name must be text, not {name!r}.")
    if verb == "fit":
        database.add(name, _fit(rows, options))
    elif verb == "load":
        database.add(name, _load(database, name, rows, options))
    forest = database.forest(name)
    if verb == "summary":
        return forest.summary()
    if verb == "save":
        if not is_file(path := options.get("path")) and "://" not in str(path):
            raise InputError(f"rf_load would take {path!r} for a table. End the name in .parquet.")
        forest.save(database.permitted(options["path"]))
    elif verb in _ON_ROWS or verb == "index":
        frame = values.frame_of(rows, model_of(forest).roles.names)
        if verb != "index":
            return _ON_ROWS[verb](frame, forest, **options)
        database.indexes[forest] = kernels.training_index(
            model_of(forest), frame, "mean", workers_for(None)
        )
    return _listing(database, [name])
