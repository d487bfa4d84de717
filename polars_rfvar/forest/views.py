"""A model's nodes and inbag counts as tables for people to query."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar.arrays import offsets_of
from polars_rfvar.data.target import Target
from polars_rfvar.forest.columnar import Columns, flatten
from polars_rfvar.forest.model import Model
from polars_rfvar.parallel import ranges

NODES: dict[str, Any] = {
    "tree": pl.Int32,
    "stage": pl.Int32,
    "node": pl.Int32,
    "is_leaf": pl.Boolean,
    "feature": pl.String,
    "threshold": pl.Float64,
    "right_levels": pl.List(pl.String),
    "missing_left": pl.Boolean,
    "left": pl.Int32,
    "right": pl.Int32,
    "size": pl.Int32,
    "weight": pl.Float64,
    "value": pl.Float64,
    "classes": pl.List(pl.Struct({"label": pl.String, "share": pl.Float64})),
    "curve": pl.List(pl.Struct({"time": pl.Float64, "survival": pl.Float64})),
}
INBAG = pl.Schema({"tree": pl.Int32, "row": pl.Int32, "count": pl.Int32, "fills_leaf": pl.Boolean})


def _lists(sizes: np.ndarray, values: pl.Series) -> pl.Series:
    return pl.Series(pa.LargeListArray.from_arrays(offsets_of(sizes), values.rechunk().to_arrow()))


def _numbered(sizes: np.ndarray, first: np.ndarray | int) -> dict[str, np.ndarray]:
    nodes = np.arange(sizes.sum()) - np.repeat(offsets_of(sizes)[:-1] - first, sizes)
    return {"tree": np.repeat(np.arange(len(sizes)), sizes), "node": nodes}


def _splits(model: Model, columns: Columns, n_splits: np.ndarray) -> pl.DataFrame:
    features, feature = model.roles.features, columns["feature"]
    labels = pl.Series([level for f in features for level in (None, *f.levels)], dtype=pl.String)
    first_label = offsets_of([len(f.levels) + 1 for f in features])[feature]
    levels = labels.gather(np.repeat(first_label, columns["n_levels"]) + columns["levels"])
    frame = pl.DataFrame(
        _numbered(n_splits, 0)
        | {name: columns[name] for name in ("threshold", "missing_left", "left", "right")}
        | {
            "feature": pl.Series(model.roles.feature_names).gather(feature),
            "right_levels": _lists(columns["n_levels"], levels),
        }
    )
    return frame.with_columns(
        pl.when(pl.col("threshold").is_nan()).then(pl.col("right_levels").list.drop_nulls()),
        pl.col("threshold").fill_nan(None),
        is_leaf=False,
    )


def _classes(target: Target, columns: Columns) -> pl.Series:
    sizes, classes, shares = columns["n_steps"], columns["step_key"], columns["step_value"]
    if not target.many_classes:
        both = np.column_stack([1 - columns["value"], columns["value"]])
        both *= columns["size"][:, None] > 0
        sizes, classes, shares = (both > 0).sum(axis=1), np.nonzero(both)[1], both[both > 0]
    labels = target.labels.cast(pl.String).gather(classes.astype(np.int64))
    return _lists(sizes, pl.DataFrame({"label": labels, "share": shares}).to_struct())


def _leaves(target: Target, columns: Columns, n_splits: np.ndarray) -> pl.DataFrame:
    weight = columns["weight"] if len(columns["weight"]) else np.ones(len(columns["size"]))
    frame = pl.DataFrame(_numbered(n_splits + 1, n_splits) | {"size": columns["size"]})
    frame = frame.with_columns(weight=weight, is_leaf=True)
    if target.classes:
        return frame.with_columns(classes=_classes(target, columns))
    if target.task == "survival":
        steps = pl.DataFrame({"time": columns["step_key"], "survival": columns["step_value"]})
        frame = frame.with_columns(curve=_lists(columns["n_steps"], steps.to_struct()))
    return frame.with_columns(value=pl.when(pl.col("size") > 0).then(pl.Series(columns["value"])))


def nodes(model: Model) -> pl.DataFrame:
    parts = [pl.DataFrame(schema=NODES)]
    for stage, trees in enumerate(model.stages):
        columns, n_splits = flatten(trees, model.grid), np.diff(trees.leaf_starts) - 1
        for part in (
            _splits(model, columns, n_splits),
            _leaves(model.roles.target, columns, n_splits),
        ):
            part = part.with_columns(stage=stage)
            parts.append(part.cast({name: NODES[name] for name in part.columns}))
    return pl.concat(parts, how="diagonal").sort("stage", "tree", "node")


def inbag(model: Model) -> pl.DataFrame:
    order = np.argsort(model.positions)
    units = order if model.clusters is None else model.clusters[order]
    parts = []
    for trees in ranges(model.settings.n_estimators, 2**22 // len(order)):
        counts, filling = model.samples.counts(trees), model.samples.filling(trees)
        tree, row = np.nonzero(counts[:, units])
        cells = tree, units[row]
        drawn = [tree + trees.start, model.positions[order[row]], counts[cells], filling[cells] > 0]
        parts.append(pl.DataFrame(dict(zip(INBAG, drawn, strict=True)), INBAG))
    return pl.concat(parts)
