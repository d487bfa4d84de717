"""A model's nodes and inbag counts as tables for people to query."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar.arrays import NamedArrays, offsets_of
from polars_rfvar.data.frames import as_lists
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import ranges
from polars_rfvar.storage.columnar import flatten
from polars_rfvar.tasks.leaves import Leaves
from polars_rfvar.tasks.task import Task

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
SEVERAL_VALUES: dict[str, Any] = {"values": pl.List(pl.Float64)}
INBAG = pl.Schema({"tree": pl.Int32, "row": pl.Int32, "count": pl.Int32, "fills_leaf": pl.Boolean})


def _numbered(sizes: np.ndarray, first: np.ndarray | int) -> dict[str, np.ndarray]:
    nodes = np.arange(sizes.sum()) - np.repeat(offsets_of(sizes)[:-1] - first, sizes)
    return {"tree": np.repeat(np.arange(len(sizes)), sizes), "node": nodes}


def _splits(model: Model, columns: NamedArrays, n_splits: np.ndarray) -> pl.DataFrame:
    features, feature = model.roles.features, columns["feature"]
    labels = pl.Series([level for f in features for level in (None, *f.levels)], dtype=pl.String)
    first_label = offsets_of([len(f.levels) + 1 for f in features])[feature]
    levels = labels.gather(np.repeat(first_label, columns["n_levels"]) + columns["levels"])
    frame = pl.DataFrame(
        _numbered(n_splits, 0)
        | {name: columns[name] for name in ("threshold", "missing_left", "left", "right")}
        | {
            "feature": pl.Series(model.roles.feature_names).gather(feature),
            "right_levels": as_lists(columns["n_levels"], levels),
        }
    )
    return frame.with_columns(
        pl.when(pl.col("threshold").is_nan()).then(pl.col("right_levels").list.drop_nulls()),
        pl.col("threshold").fill_nan(None),
        is_leaf=False,
    )


def _terms(leaves: Leaves) -> dict[str, pl.Series]:
    """A committee's leaf holds a term of each output's sum."""
    values, width = pl.Series(leaves["value"]), len(leaves["value"]) // len(leaves["size"])
    return (
        {"values": as_lists(np.full(len(leaves["size"]), width), values)}
        if width > 1
        else {"value": values}
    )


def _leaves(task: Task, leaves: Leaves, n_splits: np.ndarray, is_plain: bool) -> pl.DataFrame:
    weight = leaves["weight"] if len(leaves["weight"]) else np.ones(len(leaves["size"]))
    described = task.describe_leaves(leaves) if is_plain else _terms(leaves)
    frame = pl.DataFrame(_numbered(n_splits + 1, n_splits) | described)
    frame = frame.with_columns(size=leaves["size"], weight=weight, is_leaf=True)
    if not is_plain:
        return frame
    values = [name for name in frame.columns if name == "value" or name in task.node_schema]
    return frame.with_columns(pl.when(pl.col("size") > 0).then(name) for name in values)


def node_schema(model: Model) -> dict[str, Any]:
    wide = model.correction and len(model.task.sum_units) > 1
    return NODES | model.task.node_schema | (SEVERAL_VALUES if wide else {})


def nodes(model: Model) -> pl.DataFrame:
    schema = node_schema(model)
    parts = [pl.DataFrame(schema=schema)]
    for index, (trees, stages, numbers) in enumerate(model.numbered()):
        columns, n_splits = flatten(trees, model.grid), np.diff(trees.leaf_starts) - 1
        leaves = _leaves(model.task, trees.leaves, n_splits, index < len(model.stages))
        for part in _splits(model, columns, n_splits), leaves:
            part = part.with_columns(stage=stages[part["tree"]], tree=numbers[part["tree"]])
            parts.append(part.cast({name: schema[name] for name in part.columns}))
    return pl.concat(parts, how="diagonal").sort("stage", "tree", "node")


def _drawn(bag: Bag, first_row: int) -> Iterator[pl.DataFrame]:
    """Rows that had no positions are numbered through the shards."""
    n_rows = bag.n_rows
    positions = bag.positions if len(bag.positions) else first_row + np.arange(n_rows)
    order = np.argsort(positions)
    units = order if bag.clusters is None else bag.clusters[order]
    for trees in ranges(len(bag.samples.bits), 2**22 // n_rows):
        counts, filling = bag.samples.counts(trees), bag.samples.filling(trees)
        tree, row = np.nonzero(counts[:, units])
        cells, tree = (tree, units[row]), tree + trees.start + bag.trees.start
        drawn = [tree, positions[order[row]], counts[cells], filling[cells] > 0]
        yield pl.DataFrame(dict(zip(INBAG, drawn, strict=True)), INBAG)


def inbag(model: Model) -> pl.DataFrame:
    firsts = offsets_of([bag.n_rows for bag in model.bags])[:-1]
    return pl.concat(chain.from_iterable(map(_drawn, model.bags, firsts, strict=True)))
