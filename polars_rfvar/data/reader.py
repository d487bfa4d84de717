"""Choose a table's features, and read them for scoring."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data.features import Feature, values_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.errors import InputError, InputTypeError, UnseenWarning

FeatureChoice = str | pl.Expr | Iterable[str | pl.Expr] | None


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
        elif taken.get(item) not in (None, "weights", "cluster", "propensity"):
            raise InputError(f"{item!r} is the {taken[item]}, so it cannot be in features too.")
        else:
            names.append(item)
    checks.require_columns(names, schema.names(), "feature")
    if not names:
        raise InputError("There is no feature to learn from. Check features= and the columns.")
    return list(dict.fromkeys(names))


class FeatureReader:
    """Reads the features of one query's batches, and warns once of each column's new labels."""

    def __init__(self, features: Sequence[Feature], unseen: str = "missing") -> None:
        self._features, self._strict = features, unseen == "error"
        self._reported: dict[str, object] = {}

    def read(self, frame: pl.DataFrame) -> FeatureValues:
        checks.require_columns((f.name for f in self._features), frame.columns, "feature")
        columns, notes = [], []
        for feature in self._features:
            if feature.is_plain and (series := frame.get_column(feature.name)).dtype == pl.Float64:
                columns.append(series.to_numpy())  # on a wide table, even the checks below are felt
                continue
            series = values_of(frame, feature.name)
            columns.append(feature.numbers(series))
            if feature.levels and np.isnan(columns[-1]).sum() > series.null_count():
                notes.append(self._describe_unseen(feature, series, np.isnan(columns[-1])))
        if any(notes):
            if self._strict:
                raise InputError(f"{''.join(notes)}Map them to known labels, or drop unseen=.")
            message = f"{''.join(notes)}They count as missing; unseen='error' refuses them."
            checks.warn(message, UnseenWarning)
        return columns

    def _describe_unseen(self, feature: Feature, series: pl.Series, lost: Any) -> str:
        # `setdefault` is atomic, so only one thread is first.
        if series.dtype.is_float() or not (
            self._strict or self._reported.setdefault(feature.name, mine := object()) is mine
        ):
            return ""
        labels = series.filter(pl.Series(lost)).drop_nulls().unique(maintain_order=True).to_list()
        known = {checks.fold(level): level for level in feature.levels}
        near = [(label, known[key]) for label in labels if (key := checks.fold(label)) in known]
        hint = f" Is {near[0][0]!r} meant to be {near[0][1]!r}?" if near else ""
        return f"{feature.name!r} has labels unseen in training: {checks.listed(labels)}.{hint} "
