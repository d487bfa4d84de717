"""The forests of one database, and the scorers made from them."""

import glob
import json
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import duckdb

from polars_rfvar import checks
from polars_rfvar.errors import InputError
from polars_rfvar.forest.files import local_path
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.neighbors.shared import LeafIndex
from polars_rfvar.parallel import workers_for
from polars_rfvar.verbs import effects, predicting
from polars_rfvar.verbs.kernels import QuantileScorer

_BUILDERS: dict[str, Callable[..., Any]] = {
    "predict": predicting.estimates,
    "predict_se": predicting.standard_errors,
    "predict_interval": predicting.outcome_ranges,
    "average": effects.averager_for,
}
_FOR_THE_MACRO = ("oob", "prefix", "by", "weights", "n_jobs")
ROW_WISE = (*_BUILDERS, "predict_quantiles")


def read_options(text: str) -> dict[str, Any]:
    """A macro passes NULL for each option that was not given."""
    return {name: value for name, value in json.loads(text).items() if value is not None}


def _scorer(forest: Forest, indexes: dict[Forest, LeafIndex], verb: str, text: str) -> Any:
    given = read_options(text)
    workers = workers_for(given.get("n_jobs"))
    options = {name: value for name, value in given.items() if name not in _FOR_THE_MACRO}
    if verb != "predict_quantiles":
        return _BUILDERS[verb](forest, workers, **options)
    quantiles, unseen = options.get("quantiles"), options.get("unseen", "missing")
    return QuantileScorer(model_of(forest), lambda: indexes[forest], quantiles, unseen, workers)


_users: weakref.WeakKeyDictionary[Any, "Database"] = weakref.WeakKeyDictionary()
_by_key: weakref.WeakValueDictionary[str, "Database"] = weakref.WeakValueDictionary()


class Database:
    """It lasts as long as some connection that was passed to `register`."""

    @classmethod
    def opened_by(cls, con: duckdb.DuckDBPyConnection, key: str) -> "Database":
        _users[con] = _by_key.setdefault(key, cls())
        return _users[con]

    @classmethod
    def find(cls, key: str) -> "Database":
        return _by_key.get(key) or cls()

    def __init__(self) -> None:
        self.forests: dict[str, Forest] = {}
        self.indexes: dict[Forest, LeafIndex] = {}
        self._scorers: dict[str, Callable[[str, str], Any]] = {}

    def add(self, name: str, forest: Forest) -> None:
        if name in self.forests:
            self.indexes.pop(self.forests[name], None)
        self._scorers[name] = lru_cache(64)(partial(_scorer, forest, self.indexes))
        self.forests[name] = forest

    def forest(self, name: str) -> Forest:
        if name not in self.forests:
            raise InputError(
                f"There is no forest named {name!r}.{checks.suggestion(str(name), self.forests)} "
                "rf_models() lists them; rf_fit, rf_load and register add them."
            )
        return self.forests[name]

    def scorer(self, verb: str, name: str, options: str) -> Any:
        """A query makes a call for each chunk, so scorers are kept."""
        self.forest(name)
        return self._scorers[name](verb, options)

    def permitted(self, location: str) -> Path:
        """Return a local path, if DuckDB's own limits on file access allow it."""
        path = local_path(location)
        if path is None:
            raise InputError(
                "rf_save writes local files. Use COPY (FROM rf_export(...)) TO the URI."
            )
        for con in [con for con, database in list(_users.items()) if database is self]:
            try:
                cursor = con.cursor()
            except duckdb.ConnectionException:  # closed
                continue
            with cursor:
                cursor.execute("SELECT count(*) FROM read_blob(?)", [glob.escape(str(path))])
            return path
        raise PermissionError(
            "Call register on an open connection, so that file access can be checked."
        )
