"""The forests of one database, the jobs planned for them, and its access to files."""

import glob
import json
import pickle
import threading
import time
import uuid
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import MISSING, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import duckdb

from polars_rfvar import checks, limits
from polars_rfvar.data.spool import Spool
from polars_rfvar.engines.duckdb.tally import Tally
from polars_rfvar.engines.duckdb.values import speller
from polars_rfvar.errors import InputError, InputTypeError, LimitError
from polars_rfvar.forest.public import AnyForest
from polars_rfvar.jobs.registry import VERBS
from polars_rfvar.jobs.shapes import Job
from polars_rfvar.options import Takes, takes
from polars_rfvar.storage.files import local_path

_MOST_TRANSACTIONS, _IDLE_SECONDS = 10_000, 1800
NAMED_ONLY = "*"  # a parameter that catches an option passed by position, as in Python


def read_options(text: str) -> dict[str, Any]:
    """A macro passes NULL for each option that was not given."""
    return {name: value for name, value in json.loads(text).items() if value is not None}


def plan(name: str, options: dict[str, Any]) -> Job:
    verb = VERBS[name]
    if NAMED_ONLY in options:
        raise InputTypeError(f"Pass the options of rf_{name} by name, as in name := value.")
    required = {declared.name: None for declared in verb.parameters if declared.default is MISSING}
    call = verb.call(**required | options)
    workers = call.workers()
    return verb.plan(call, replace(workers, progress=False) if verb.streams else workers)


@cache
def _other_forests(verb: str) -> list[str]:
    return [own.name for own in VERBS[verb].parameters if takes(own) is Takes.FOREST]


def _plan(verb: str, forest: AnyForest, options: str, **others: AnyForest) -> Job:
    given, spell = read_options(options), speller(getattr(forest, "features", []))
    if "feature" in given:
        given["feature"] = spell(given["feature"])
    if isinstance(groups := given.get("groups"), dict):
        given["groups"] = {name: spell(members) for name, members in groups.items()}
    if isinstance(grid := given.get("grid"), dict):
        given["grid"] = {spell(name): values for name, values in grid.items()}
    return plan(verb, given | others | {"forest": forest})


_users: weakref.WeakKeyDictionary[Any, Database] = weakref.WeakKeyDictionary()
_by_key: weakref.WeakValueDictionary[str, Database] = weakref.WeakValueDictionary()


class Database:
    """It lasts as long as some connection that was passed to `register`."""

    @classmethod
    def opened_by(cls, con: duckdb.DuckDBPyConnection, key: str) -> Database:
        _users[con] = _by_key.setdefault(key, cls())
        return _users[con]

    @classmethod
    def find(cls, key: str) -> Database:
        return _by_key.get(key) or cls()

    def __init__(self) -> None:
        self.forests: dict[str, AnyForest] = {}
        self.moment, self._changing = 0, threading.Lock()  # it counts the forests added
        self._added: dict[str, int] = {}
        self._moments: dict[int, int] = {}
        self._retired = deque[tuple[str, int, int, AnyForest]](maxlen=limits.SQL_REPLACED_FORESTS)
        self._planned = lru_cache(4096)(_plan)  # a query asks for its job with each chunk
        self._informed: OrderedDict[str, tuple[str, int, Job]] = OrderedDict()
        self._intakes: dict[str, tuple[Any, float]] = {}

    def _retire(self, name: str) -> None:
        """A query that is under way keeps the forest that it began with."""
        self._planned.cache_clear()  # or the old forest would stay in memory
        self._informed = OrderedDict(i for i in list(self._informed.items()) if i[1][0] != name)
        self._retired.append((name, self._added.get(name, 0), self.moment + 1, self.forests[name]))
        self._added[name] = self.moment + 1  # a new name has always been there

    def add(self, name: str, forest: AnyForest) -> AnyForest:
        with self._changing:
            if name in self.forests:
                self._retire(name)
            self.forests[name] = forest
            self.moment += 1
        return forest

    def drop(self, name: str) -> AnyForest:
        """Free it and its earlier versions at once, though a query that is under way then stops."""
        with self._changing:
            forest = self.forest(name)
            self._retire(name)
            others = [own for own in self._retired if own[0] != name]
            self._retired = deque(others, self._retired.maxlen)
            del self.forests[name]
            self.moment += 1
        return forest

    def intake[Intake: (Spool, Tally)](self, key: str, make: Callable[[], Intake]) -> Intake:
        """Return what takes a query's rows. A query that failed leaves it to expire."""
        with self._changing:
            intake, now = self._intakes.pop(key, (None,))[0] or make(), time.monotonic()
            self._intakes = {
                k: own for k, own in self._intakes.items() if now < own[1] + _IDLE_SECONDS
            }
            self._intakes[key] = intake, now
        return intake

    def finished_intake[Intake: (Spool, Tally)](
        self, key: str, make: Callable[[], Intake], n_rows: int
    ) -> Intake:
        with self._changing:
            intake = self._intakes.pop(key, (None,))[0] or make()
        if intake.n_rows != n_rows:
            raise LimitError(
                "This query paused for so long that its rows were let go: run it again. Or it is "
                "in a correlated subquery, which mixed them up: call it in a MATERIALIZED CTE."
            )
        return intake

    def moment_of(self, transaction: int) -> str:
        """The moment at which a transaction first scored a row."""
        with self._changing:
            moment = self._moments[transaction] = self._moments.pop(transaction, self.moment)
            if len(self._moments) > _MOST_TRANSACTIONS:
                del self._moments[next(iter(self._moments))]
        return str(moment)

    def catch_up(self, transaction: int) -> str:
        """Return the moment, and let a transaction see what it goes on to change."""
        with self._changing:
            self._moments.pop(transaction, None)
        return str(self.moment)

    def job(self, verb: str, name: str, options: str, moment: str | None = None) -> Job:
        others = {
            own: self._forest_at(checks.text(own, read_options(options).get(own)), moment)
            for own in _other_forests(verb)
        }
        return self._planned(verb, self._forest_at(name, moment), options, **others)

    def _forest_at(self, name: str, moment: str | None) -> AnyForest:
        with self._changing:
            if moment is None or self._added.get(name, 0) <= int(moment):
                return self.forest(name)
            for own, added, replaced, forest in self._retired:
                if own == name and added <= int(moment) < replaced:
                    return forest
        raise LimitError(f"The forest {name!r} changed while this query ran. Run it again.")

    def keep(self, name: str, job: Job) -> str:
        """Hold a job that has seen its reference. No query says when it ends, so the longest
        unused go once they take much memory."""
        arrays: list[pickle.PickleBuffer] = []
        size = 2**18 + len(pickle.dumps(job.learnt, 5, buffer_callback=arrays.append))
        held, token = self._informed, f"kept {uuid.uuid4().hex}"
        held[token] = name, size + sum(array.raw().nbytes for array in arrays), job
        while (
            len(held) > 8 and sum(item[1] for item in list(held.values())) > limits.SQL_HELD_BYTES
        ):
            held.popitem(last=False)
        return token

    def kept(self, token: str) -> Job:
        try:
            self._informed.move_to_end(token)
            return self._informed[token][2]
        except KeyError:
            raise LimitError(
                "What this query learnt from its second table is gone: its forest was replaced, "
                "or later calls needed the memory. Run it again, on its own."
            ) from None

    def forest(self, name: str) -> AnyForest:
        if name not in self.forests:
            raise InputError(
                f"There is no forest named {name!r}.{checks.suggestion(str(name), self.forests)} "
                "rf_models() lists them; rf_fit, rf_load and register add them."
            )
        return self.forests[name]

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
