"""Score each row with the forest of its group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import table
from polars_rfvar.errors import InputError
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.public import GroupedForests, model_of
from polars_rfvar.verbs.rowwise import Scorer
from polars_rfvar.verbs.scorers import Predictor


@contextmanager
def naming_group(key: Any, by: list[str]) -> Iterator[None]:
    """Name the group in any complaint about its rows."""
    try:
        yield
    except (ValueError, TypeError) as error:
        values = key if len(by) > 1 else (key,)
        group = ", ".join(f"{name}={value!r}" for name, value in zip(by, values, strict=True))
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In the group {group}: {error}") from error


class GroupScorer(Scorer):
    """Rows of a group with no forest get nulls, and so do classes that a group never had."""

    def __init__(self, forests: GroupedForests, build: Callable[[Model], Predictor], unseen: str):
        self.by, self.strict, self.warned = forests.by, unseen == "error", False
        self.members = {}
        for key, forest in forests.items():
            with naming_group(key, self.by):
                self.members[key] = build(model_of(forest))
        self.inputs = list(dict.fromkeys([*self.by, *next(iter(self.members.values())).inputs]))
        self.schema = {name: kind for m in self.members.values() for name, kind in m.schema.items()}

    def _score(self, batch: pl.DataFrame, score: Callable[..., list[pl.Series]]) -> list[pl.Series]:
        parts, order, unknown = [pl.DataFrame(schema=self.schema)], [np.empty(0, int)], []
        keys, runs = table.runs_of(table.collect(batch, self.by, "by"))
        for values, rows in zip(keys.iter_rows(), runs, strict=False):
            key = table.key_of(values)
            if key in self.members:
                with naming_group(key, self.by):
                    parts.append(pl.DataFrame(score(self.members[key], batch[rows])))
            else:
                unknown.append(key)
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
            checks.warn(f"{message} Those rows get nulls; unseen='error' refuses them.")

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        return self._score(batch, Predictor.__call__)

    def out_of_bag(self, train: pl.DataFrame) -> list[pl.Series]:
        return self._score(train, Predictor.out_of_bag)


def scorer_for(
    forest: Any, build: Callable[[Model], Predictor], unseen: str
) -> Predictor | GroupScorer:
    if isinstance(forest, GroupedForests):
        return GroupScorer(forest, build, unseen)
    return build(model_of(forest))
