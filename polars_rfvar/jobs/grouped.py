"""Score each row with the forest of its group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames, groups
from polars_rfvar.errors import InputError, InputTypeError, UnknownOutputError, UnseenWarning
from polars_rfvar.forest.public import GroupedForests, model_of
from polars_rfvar.jobs.shapes import RowJob
from polars_rfvar.model.model import Model


@contextmanager
def naming_group(key: Any, by: list[str]) -> Iterator[None]:
    """Name the group in any complaint about its rows."""
    try:
        yield
    except (ValueError, TypeError) as error:
        values = key if len(by) > 1 else (key,)
        group = ", ".join(f"{name}={value!r}" for name, value in zip(by, values, strict=True))
        plain = InputTypeError if isinstance(error, TypeError) else InputError
        kind = type(error) if isinstance(error, plain) else plain
        raise kind(f"In the group {group}: {error}") from error


class ByGroup(RowJob):
    """Rows of a group with no forest get nulls, as do classes and causes that a group never had."""

    def __init__(self, forests: GroupedForests, build: Callable[[Model], RowJob], unseen: str):
        self.by, self.strict, self.warned = forests.by, unseen == "error", False
        self.members, self.lacking = {}, set()
        for key, forest in forests.items():
            try:
                with naming_group(key, self.by):
                    self.members[key] = build(model_of(forest))
            except UnknownOutputError:
                self.lacking.add(key)
                if len(self.lacking) == len(forests):
                    raise
        first = next(iter(self.members.values()))
        self.inputs = list(dict.fromkeys([*self.by, *first.inputs]))
        self.needs_all_rows = first.needs_all_rows
        self.schema = {name: kind for m in self.members.values() for name, kind in m.schema.items()}

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        parts, order, unknown = [pl.DataFrame(schema=self.schema)], [np.empty(0, int)], []
        keys, runs = groups.runs_of(frames.collect(batch, self.by, "by"))
        for values, rows in zip(keys.iter_rows(), runs, strict=False):
            key = groups.key_of(values)
            if key in self.members:
                with naming_group(key, self.by):
                    parts.append(pl.DataFrame(self.members[key](batch[rows])))
            else:
                unknown += [] if key in self.lacking else [key]
                parts.append(parts[0].clear(len(rows)))
            order.append(rows)
        if unknown:
            self._report(unknown)
        return pl.concat(parts, how="diagonal")[np.argsort(np.concatenate(order))].get_columns()

    def _report(self, unknown: list[Any]) -> None:
        message = f"No forest was fitted for {checks.listed(self.by)} = {checks.listed(unknown)}."
        if self.strict:
            raise InputError(f"{message} Filter those rows out, or drop unseen=.")
        if not self.warned:
            self.warned = True
            checks.warn(
                f"{message} Those rows get nulls; unseen='error' refuses them.", UnseenWarning
            )
