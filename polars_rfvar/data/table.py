"""Which columns of a table play which role, and how its features are read for scoring."""

import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import Codes, offsets_of
from polars_rfvar.data.features import Feature, values_of
from polars_rfvar.data.grid import Columns
from polars_rfvar.data.target import Target
from polars_rfvar.errors import InputError, InputTypeError

FeatureChoice = str | pl.Expr | Iterable[str | pl.Expr] | None


@dataclass(frozen=True)
class Roles:
    """The columns that a forest was fitted on."""

    target: Target
    features: tuple[Feature, ...]
    weights: str | None
    cluster: str | None

    @cached_property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def n_codes(self) -> Codes:
        return np.array([feature.n_codes for feature in self.features], np.int32)

    def require_ordered(self, what: str) -> None:
        if unordered := [feature.name for feature in self.features if feature.levels]:
            raise InputTypeError(
                f"{what} cuts ranges, and the category {checks.listed(unordered)} has none. "
                "Use .to_dummies(...), or leave it out."
            )

    @property
    def names(self) -> list[str]:
        others = [self.target.name, self.target.event, self.weights, self.cluster]
        return list(dict.fromkeys(self.feature_names + [n for n in others if n is not None]))


def column(name: str) -> pl.Expr:
    """Refer to a column whose name may look like a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def collect(frame: Any, names: Sequence[str], role: str = "feature") -> pl.DataFrame:
    """Return just the named columns of an eager or lazy frame."""
    checks.require_columns(names, names_of(frame), role)
    if isinstance(frame, pl.LazyFrame):
        return frame.select(map(column, names)).collect()
    return pl.DataFrame({name: frame.get_column(name) for name in names})


def names_of(frame: Any) -> list[str]:
    return frame.columns if isinstance(frame, pl.DataFrame) else schema_of(frame).names()


def schema_of(frame: Any) -> pl.Schema:
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise InputTypeError(
            f"Expected a Polars DataFrame or LazyFrame, not {type(frame).__name__}. "
            "Convert it with pl.DataFrame(...)."
        )
    return frame.collect_schema()


def eager(frame: Any) -> pl.DataFrame:
    schema_of(frame)
    return frame.collect() if isinstance(frame, pl.LazyFrame) else frame


def key_names(by: Any, frame: Any) -> list[str]:
    """Read a `by=` option."""
    if by is None:
        return []
    names = list(dict.fromkeys(by)) if isinstance(by, list | tuple) else [by]
    checks.require_columns(names, names_of(frame), "by")
    return names


def key_of(values: tuple[Any, ...]) -> Any:
    """Return a group's key for a dict, in which NaN is found only as one and the same object."""
    values = tuple(math.nan if value != value else value for value in values)
    return values if len(values) > 1 else values[0]


def runs_of(keys: pl.DataFrame) -> tuple[pl.DataFrame, list[np.ndarray]]:
    """Return the distinct keys in sorted order, and the rows that have each."""
    columns = (c.alias(f"key_{index}") for index, c in enumerate(keys))
    plain = pl.DataFrame([c.replace(-0.0, 0.0) if c.dtype.is_float() else c for c in columns])
    groups = plain.with_row_index().group_by(plain.columns).agg("index").sort(plain.columns)
    rows = groups["index"].explode().to_numpy()
    starts = offsets_of(groups["index"].list.len().to_numpy())
    distinct = plain[rows[starts[:-1]]]
    distinct.columns = keys.columns
    return distinct, np.split(rows, starts[1:-1])


def choose_features(schema: pl.Schema, choice: FeatureChoice, taken: dict[str, str]) -> list[str]:
    """Resolve names and selectors. `taken` maps the columns that have another role to it."""
    if choice is None:
        choice = [name for name in schema if name not in taken]
    names: list[str] = []
    for item in (
        choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    ):
        if isinstance(item, pl.Expr) and item.meta.is_column_selection():
            matched = pl.LazyFrame(schema=schema).select(item).collect_schema()
            names += [name for name in matched if name not in taken]
        elif not isinstance(item, str):
            raise InputTypeError(f"features takes column names and selectors, not {item!r}.")
        elif taken.get(item) in ("target", "event"):
            raise InputError(f"{item!r} is the {taken[item]}, so it cannot be in features too.")
        else:
            names.append(item)
    checks.require_columns(names, schema.names(), "feature")
    if not names:
        raise InputError("There is no feature to learn from. Check features= and the columns.")
    return list(dict.fromkeys(names))


class FeatureReader:
    """Reads the features of one query's batches, and warns once of each column's new labels."""

    def __init__(self, roles: Roles, unseen: str = "missing") -> None:
        checks.one_of("unseen", unseen, ("missing", "error"))
        self._roles, self._strict = roles, unseen == "error"
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def read(self, frame: pl.DataFrame) -> Columns:
        checks.require_columns(self._roles.feature_names, frame.columns, "feature")
        columns, notes = [], []
        for feature in self._roles.features:
            series = values_of(frame, feature.name)
            columns.append(feature.numbers(series))
            if feature.levels and np.isnan(columns[-1]).sum() > series.null_count():
                notes.append(self._describe_unseen(feature, series, np.isnan(columns[-1])))
        if any(notes):
            if self._strict:
                raise InputError(f"{''.join(notes)}Map them to known labels, or drop unseen=.")
            checks.warn(f"{''.join(notes)}They count as missing; unseen='error' refuses them.")
        return columns

    def _describe_unseen(self, feature: Feature, series: pl.Series, lost: Any) -> str:
        with self._lock:
            if series.dtype.is_float() or (feature.name in self._reported and not self._strict):
                return ""
            self._reported.add(feature.name)
        labels = series.filter(pl.Series(lost)).drop_nulls().unique(maintain_order=True).to_list()
        known = {checks.fold(level): level for level in feature.levels}
        near = [(label, known[key]) for label in labels if (key := checks.fold(label)) in known]
        hint = f" Is {near[0][0]!r} meant to be {near[0][1]!r}?" if near else ""
        return f"{feature.name!r} has labels unseen in training: {checks.listed(labels)}.{hint} "
