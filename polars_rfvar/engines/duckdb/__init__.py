"""The DuckDB adapter: Python functions behind the macros in `sql/`."""

import threading
import uuid
from collections.abc import Mapping
from types import MappingProxyType

import duckdb
from duckdb.func import FunctionNullHandling, PythonUDFType

from polars_rfvar.engines.duckdb import macros
from polars_rfvar.engines.duckdb.database import Database
from polars_rfvar.engines.duckdb.functions import Functions
from polars_rfvar.errors import InputTypeError
from polars_rfvar.forest.public import AnyForest, GroupedForests, model_of

# DuckDB keeps calling a function after the connection that added it is gone, without holding a
# reference to it. These are small: they find their forests by key.
_kept_alive: list[object] = []
_registering = threading.Lock()


def _create_functions(con: duckdb.DuckDBPyConnection, key: str) -> None:
    functions = Functions(key).by_name()
    _kept_alive.append(functions)
    for name, function in functions.items():
        con.create_function(
            name,
            function.call,
            None,
            duckdb.sqltype(function.returns),
            type=PythonUDFType.ARROW,
            null_handling=FunctionNullHandling.SPECIAL,
            side_effects=function.volatile,
        )


def _database_key(con: duckdb.DuckDBPyConnection) -> str:
    """Functions belong to a database, which all its connections share, so it can be asked."""
    if con.sql("FROM duckdb_functions() WHERE function_name = '_rf_database'").fetchall():
        return con.sql("SELECT _rf_database(true)").fetchall()[0][0]
    key = uuid.uuid4().hex
    try:
        _create_functions(con, key)
    except duckdb.NotImplementedException:  # a rollback undid them, but left their names taken
        _create_functions(con.cursor(), key)
    return key


def register(
    con: duckdb.DuckDBPyConnection, forests: Mapping[str, AnyForest]
) -> Mapping[str, AnyForest]:
    if not isinstance(con, duckdb.DuckDBPyConnection):
        raise InputTypeError(f"Expected a DuckDB connection, not {type(con).__name__}.")
    if not isinstance(forests, Mapping) or not all(isinstance(name, str) for name in forests):
        raise InputTypeError("forests must map names to forests, as in {'price': forest}.")
    for forest in forests.values():
        if not isinstance(forest, GroupedForests):
            model_of(forest)
    with _registering:
        database = Database.opened_by(con, _database_key(con))
    # Temporary, so that no export or copy of the database holds them.
    con.execute(macros.script().replace("CREATE MACRO", "CREATE OR REPLACE TEMP MACRO"))
    con.execute(f"SELECT {macros.MOMENT}").fetchall()
    for name, forest in forests.items():
        database.add(name, forest)
    return MappingProxyType(database.forests)
