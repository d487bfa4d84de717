"""A forest, and a forest for each group. Pickles name this module, so it must not move."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import polars as pl
import pyarrow as pa

from polars_rfvar import checks
from polars_rfvar.data import groups
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.fitting.pipeline import FitOptions
from polars_rfvar.forest import notebook, views
from polars_rfvar.model.model import Model
from polars_rfvar.storage import arrow, files, grouped
from polars_rfvar.storage.files import Location, StorageOptions
from polars_rfvar.storage.loading import from_table
from polars_rfvar.tasks import Target

_COUNTS = ("n_rows", "n_missing_target", "n_never_oob", "suggested_n_estimators", "n_clusters")
_DTYPES = dict.fromkeys(_COUNTS, pl.Int64) | {"enough_trees": pl.Boolean, "max_depth": pl.Int64}


def as_arrow(table: Any) -> pa.Table:
    if isinstance(table, pa.Table):  # `pa.table` would import pandas, which is slow
        return table
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if not hasattr(table, "__arrow_c_stream__"):
        kind = type(table).__name__
        raise InputTypeError(f"Expected an Arrow table, a frame or a query, not {kind}.")
    return table.to_arrow() if isinstance(table, pl.DataFrame) else pa.table(table)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """A fitted forest. It cannot be changed, and is safe to share between threads."""

    _model: Model

    @property
    def target(self) -> Target:
        return self._model.task.target

    @property
    def task(self) -> str:
        return self._model.task.name

    @property
    def features(self) -> list[str]:
        return list(self._model.roles.feature_names)

    @property
    def classes(self) -> list[Any]:
        """A classifier's labels, sorted; empty for other tasks."""
        return self._model.task.sorted_labels

    @property
    def n_estimators(self) -> int:
        return self._model.settings.n_estimators

    @property
    def options(self) -> dict[str, Any]:
        """Every option of `fit`, as it was resolved. With `target`, they give the same forest."""
        roles, settings = self._model.roles, self._model.settings
        ways = {name: way for name, way in zip(self.features, roles.monotone, strict=False) if way}
        found = asdict(settings) | roles.task.options | {"monotone": ways or None}
        found["correction_min_leaf"] = settings.correction_min_leaf or 1
        found |= {"weights": roles.weights, "cluster": roles.cluster}
        found |= {"min_samples_leaf": None} if settings.blind else {}
        return {"features": self.features} | {f.name: found.get(f.name) for f in fields(FitOptions)}

    @property
    def nodes(self) -> pa.Table:
        """A row for each split and leaf. Node 0 is a tree's root. Built on each access."""
        return views.nodes(self._model).to_arrow()

    @property
    def inbag(self) -> pa.Table:
        """A row for each tree and training row that it drew. Built on each access."""
        return views.inbag(self._model).to_arrow()

    def summary(self) -> pl.DataFrame:
        """One row: the settings, the out-of-bag error, and how settled the standard errors are."""
        self._model.require_no_copies("summary()")
        settings, task, correction = self._model.settings, self._model.task, self._model.correction
        facts = {
            "task": task.name,
            "target": ", ".join(checks.as_list(task.target)),
            "n_features": len(self.features),
            "n_estimators": settings.n_estimators,
            "sampling": settings.sampling,
            "max_samples": settings.max_samples,
            "max_features": settings.max_features,
            "min_samples_leaf": settings.min_samples_leaf,
            "max_depth": settings.max_depth,
            **task.facts,
            **({"correction": correction.description} if correction else {}),
            **self._model.report,
        }
        undefined = {name: _DTYPES.get(name, pl.Float64) for name in facts if facts[name] is None}
        return pl.DataFrame([facts], schema_overrides=undefined)

    def to_arrow(self) -> pa.Table:
        """The whole forest as one table, with a row a tree."""
        return arrow.to_table(self._model)

    @classmethod
    def from_arrow(cls, table: Any) -> Forest:
        """Undo `to_arrow`, from an Arrow table, a Polars frame or a DuckDB query, in any order."""
        return cls(from_table(as_arrow(table)))

    def save(self, path: Location, *, storage_options: StorageOptions = None) -> None:
        """Write `to_arrow()` as one Parquet file, to a path or an object store's URI."""
        files.write(self.to_arrow(), path, storage_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest.from_arrow, (self.to_arrow(),)

    def __repr__(self) -> str:
        report, headline = self._model.report, self._model.task.headline
        errors = {n: v for n, v in report.items() if n.startswith(headline) and v is not None}
        return (
            f"<Forest: {self.task} of {self.target!r} on {len(self.features)} features, "
            f"{self.n_estimators} trees, {self._model.n_rows:,} rows"
            f"{''.join(f', out-of-bag {name} {value:.4g}' for name, value in errors.items())}>"
        )

    def _repr_html_(self) -> str:
        return notebook.of_forest(self._model, self.summary().row(0, named=True))


@dataclass(frozen=True, eq=False, repr=False)
class GroupedForests(Mapping[Any, Forest]):
    """A forest for each group, from `fit_by`. Keys are values, or tuples of them."""

    _keys: pl.DataFrame
    _forests: tuple[Forest, ...]

    @property
    def by(self) -> list[str]:
        return self._keys.columns

    def __iter__(self) -> Iterator[Any]:
        return iter(groups.keys_of(self._keys))

    def __len__(self) -> int:
        return len(self._forests)

    def __getitem__(self, key: Any) -> Forest:
        if (forest := self._lookup.get(groups.identity(key))) is None:
            raise KeyError(key)
        return forest

    @cached_property
    def _lookup(self) -> dict[Any, Forest]:
        return dict(zip(map(groups.identity, self), self._forests, strict=True))

    def summary(self) -> pl.DataFrame:
        """A row for each group."""
        return self._keys.hstack(
            pl.concat((forest.summary() for forest in self._forests), how="diagonal")
        )

    def to_arrow(self) -> pa.Table:
        """Every forest's table, with its key in a struct column `group`."""
        return grouped.joined(self._keys, [forest.to_arrow() for forest in self._forests])

    @classmethod
    def from_arrow(cls, table: Any) -> GroupedForests:
        """Undo `to_arrow`."""
        keys, tables = grouped.parted(as_arrow(table))
        return cls(keys, tuple(map(Forest.from_arrow, tables)))

    def save(self, path: Location, *, storage_options: StorageOptions = None) -> None:
        """Write `to_arrow()` as one Parquet file, for `load_grouped`."""
        files.write(self.to_arrow(), path, storage_options)

    __eq__ = object.__eq__  # by identity, as for a Forest
    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedForests, (self._keys, self._forests)

    def __repr__(self) -> str:
        return f"<GroupedForests: {len(self)} forests by {', '.join(map(repr, self.by))}>"

    def _repr_html_(self) -> str:
        return notebook.titled(repr(self)[1:-1], self.summary()._repr_html_())


AnyForest = Forest | GroupedForests


def load(path: Location, *, storage_options: StorageOptions = None) -> Forest:
    """Read a saved forest. The file is checked completely, and no code in it is run."""
    with files.opened(path, storage_options) as table:
        if grouped.is_grouped(table):
            raise InputError(f"{path} holds a forest for each group. Read it with load_grouped.")
        return Forest(from_table(table))


def load_grouped(path: Location, *, storage_options: StorageOptions = None) -> GroupedForests:
    """Read the forests that `GroupedForests.save` wrote."""
    return GroupedForests.from_arrow(files.read(path, storage_options))


def keys_of(forests: GroupedForests) -> pl.DataFrame:
    return forests._keys


def model_of(forest: Any) -> Model:
    """Open a verb's `forest` argument."""
    if isinstance(forest, GroupedForests):
        raise InputTypeError(
            "This needs a single forest. Pick a group's with forests[key] in Python."
        )
    if not isinstance(forest, Forest):
        raise InputTypeError(f"Expected a Forest from fit or load, not {type(forest).__name__}.")
    return forest._model
