"""Score each row with the forest of its group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames, groups
from polars_rfvar.errors import (
    InputError,
    InputTypeError,
    TooFewRowsError,
    UnknownOutputError,
    UnseenWarning,
)
from polars_rfvar.forest.public import GroupedForests, keys_of, model_of
from polars_rfvar.jobs.shapes import RowJob
from polars_rfvar.model.model import Model


class EachGroup:
    """Names the group in what goes wrong, and says each kind of thing once for all of them."""

    def __init__(self, by: list[str]) -> None:
        self.by, self.warned = by, set[Any]()
        self.left_out: list[tuple[Any, InputError]] = []
        self._notes: dict[Any, list[tuple[Any, checks.Note]]] = {}

    def name(self, key: Any) -> str:
        values = key if len(self.by) > 1 else (key,)
        return ", ".join(f"{name}={value!r}" for name, value in zip(self.by, values, strict=True))

    @contextmanager
    def within(self, key: Any, *excused: type[InputError]) -> Iterator[None]:
        """An `excused` error leaves the group out."""
        try:
            with checks.gathered() as notes:
                yield
        except (ValueError, TypeError) as error:
            plain = InputTypeError if isinstance(error, TypeError) else InputError
            kind: Any = type(error) if isinstance(error, plain) else plain
            named = kind(f"In the group {self.name(key)}: {error}")
            if not isinstance(error, excused):
                raise named from error
            self.left_out.append((key, named))
        for note in notes:
            self._notes.setdefault(note.topic, []).append((key, note))

    def absorb(self, other: EachGroup) -> None:
        self.left_out += other.left_out
        for topic, notes in other._notes.items():
            self._notes.setdefault(topic, []).extend(notes)

    def report(self, n_groups: int, outcome: str = "", but: str = "") -> None:
        """`but` names a function whose warnings were given for the whole table."""
        if self.left_out and len(self.left_out) == n_groups:
            raise self.left_out[0][1]
        if small := [pair for pair in self.left_out if isinstance(pair[1], TooFewRowsError)]:
            keys = checks.listed((key for key, _ in small), 20)
            checks.warn(f"The groups {checks.listed(self.by)} = {keys} {outcome}. {small[0][1]}")
        for topic in [t for t in self._notes if t not in self.warned and t[0] != but]:
            (key, note), *rest = self._notes[topic]
            others = f" and {len(rest):,} more" if rest else ""
            checks.warn(f"In the group {self.name(key)}{others}: {note.message}", note.category)
        self.warned |= self._notes.keys()


class ByGroup(RowJob):
    """Rows of a group with no forest get nulls, as do classes and causes that a group never had."""

    def __init__(self, forests: GroupedForests, build: Callable[[Model], RowJob], unseen: str):
        self.by, self.strict, self.warned = forests.by, unseen == "error", set[Any]()
        self.keys, each = keys_of(forests), EachGroup(forests.by)
        self.members: dict[Any, RowJob | None] = dict.fromkeys(map(groups.identity, forests))
        for key, forest in forests.items():
            with each.within(key, UnknownOutputError, TooFewRowsError):
                self.members[groups.identity(key)] = build(model_of(forest))
        each.report(len(forests), "are too small for this, and get nulls")
        jobs = list(filter(None, self.members.values()))
        self.inputs = list(dict.fromkeys([*self.by, *jobs[0].inputs]))
        self.needs_all_rows = jobs[0].needs_all_rows
        self.reads_plain_trees = any(job.reads_plain_trees for job in jobs)
        self.schema = {name: kind for job in jobs for name, kind in job.schema.items()}

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        parts, order = [pl.DataFrame(schema=self.schema)], [np.empty(0, int)]
        distinct, runs = groups.runs_of(frames.collect(batch, self.by, "by"))
        groups.require_comparable(self.keys, distinct)
        keys, each = groups.keys_of(distinct), EachGroup(self.by)
        if unknown := [key for key in keys if groups.identity(key) not in self.members]:
            self._report(unknown)
        for key, rows in zip(keys, runs, strict=False):
            job = self.members.get(groups.identity(key))
            with each.within(key):
                parts.append(pl.DataFrame(job(batch[rows])) if job else parts[0].clear(len(rows)))
            order.append(rows)
        each.warned = self.warned  # once a query
        each.report(len(keys))
        return pl.concat(parts, how="diagonal")[np.argsort(np.concatenate(order))].get_columns()

    def _report(self, unknown: list[Any]) -> None:
        message = f"No forest was fitted for {checks.listed(self.by)} = {checks.listed(unknown)}."
        if self.strict:
            raise InputError(f"{message} Filter those rows out, or drop unseen=.")
        if "unknown" not in self.warned:
            self.warned.add("unknown")
            checks.warn(
                f"{message} Those rows get nulls; unseen='error' refuses them.", UnseenWarning
            )
