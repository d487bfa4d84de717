"""The DuckDB adapter: Python functions behind the macros in `sql/`."""

import contextlib
import weakref
from collections.abc import Mapping
from importlib.resources import files
from types import MappingProxyType

import duckdb

from polars_rfvar.engines.duckdb.database import Database
from polars_rfvar.engines.duckdb.functions import Functions
from polars_rfvar.forest.public import Forest, model_of

_MACRO_FILES = ("calls.sql", "models.sql", "scoring.sql", "averages.sql")
# Functions belong to a database, which keeps its entry here alive and can say which one it is.
_databases: weakref.WeakValueDictionary[str, Database] = weakref.WeakValueDictionary()


def _database_of(con: duckdb.DuckDBPyConnection) -> Database:
    if con.sql("FROM duckdb_functions() WHERE function_name = '_rf_database'").fetchall():
        return _databases[con.sql("SELECT _rf_database(true)").fetchall()[0][0]]
    database = Database()
    for name, function in Functions(database).table().items():
        with contextlib.suppress(duckdb.Error):  # a rollback leaves the name on the connection
            con.remove_function(name)
        con.create_function(
            name,
            function.call,
            None,
            duckdb.sqltype(function.returns),
            type="arrow",  # type: ignore[call-overload]
            null_handling="special",
            side_effects=function.volatile,
        )
    _databases[database.key] = database
    return database


def register(con: duckdb.DuckDBPyConnection, forests: Mapping[str, Forest]) -> Mapping[str, Forest]:
    if not isinstance(con, duckdb.DuckDBPyConnection):
        raise TypeError(f"Expected a connection from duckdb.connect(), not {type(con).__name__}.")
    if not isinstance(forests, Mapping) or not all(isinstance(name, str) for name in forests):
        raise TypeError("forests must map names to forests, as in {'price': forest}.")
    for forest in forests.values():
        model_of(forest)
    database = _database_of(con)
    script = "\n".join(
        files("polars_rfvar.sql").joinpath(n).read_text("utf-8") for n in _MACRO_FILES
    )
    con.execute(script.replace("CREATE MACRO", "CREATE OR REPLACE TEMP MACRO"))
    # Cursors cannot see temporary macros. Lasting ones are safe only where nothing is saved.
    in_memory = "database_name = current_database() AND type = 'duckdb' AND path IS NULL"
    if con.sql(f"FROM duckdb_databases() WHERE {in_memory} AND NOT readonly").fetchall():
        con.execute(script.replace("CREATE MACRO", "CREATE OR REPLACE MACRO"))
    database.connections.add(con)
    for name, forest in forests.items():
        database.add(name, forest)
    return MappingProxyType(database.forests)
