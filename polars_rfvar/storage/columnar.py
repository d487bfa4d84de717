"""Trees as plain columns: thresholds and child numbers that need no code to be understood."""

from collections.abc import Sequence

import numpy as np

from polars_rfvar.arrays import Codes, NamedArrays, Offsets, offsets_of
from polars_rfvar.data.grid import Grid
from polars_rfvar.kernels.routing import splits as record
from polars_rfvar.kernels.routing.links import link_children
from polars_rfvar.model.trees import Trees
from polars_rfvar.tasks.leaves import STATISTICS, Leaves


def _level_sets(trees: Trees, n_codes: Codes) -> tuple[Offsets, Codes]:
    starts, levels = np.zeros(len(trees.splits) + 1, np.int64), np.empty(0, np.int32)
    if not len(trees.sets):
        return starts, levels
    record.list_sets(trees.splits, n_codes, trees.sets, starts, levels)
    levels = np.empty(starts[-1], np.int32)
    record.list_sets(trees.splits, n_codes, trees.sets, starts, levels)
    owners = np.repeat(np.arange(len(trees.splits)), np.diff(starts))
    return starts, np.sort(owners << 32 | levels).astype(np.int32)


def flatten(trees: Trees, grid: Grid) -> NamedArrays:
    """Return each column's values for all the trees, end to end."""
    rule, cut = trees.splits[:, record.RULE], trees.splits[:, record.CUT]
    feature = rule >> record.FEATURE_SHIFT
    categorical = rule & record.CATEGORICAL != 0
    has_threshold = ~categorical & (cut <= np.diff(grid.starts)[feature])
    threshold = np.where(categorical, np.nan, np.inf)
    threshold[has_threshold] = grid.thresholds[(grid.starts[feature] + cut - 1)[has_threshold]]
    level_starts, levels = _level_sets(trees, grid.n_codes)
    missing_left = rule & record.MISSING_RIGHT == 0
    missing_left[categorical] = levels[level_starts[:-1][categorical]] != 0

    n_splits = np.diff(trees.leaf_starts) - 1
    first_split = np.repeat(trees.leaf_starts[:-1] - np.arange(trees.n_trees, dtype="i4"), n_splits)
    leaf_shift = np.repeat(n_splits - trees.leaf_starts[:-1], n_splits)
    left, right = (
        np.where(child < 0, ~child + leaf_shift, child - first_split)
        for child in (trees.splits[:, record.LEFT], trees.splits[:, record.RIGHT])
    )
    return {
        "feature": feature,
        "threshold": threshold,
        "missing_left": missing_left,
        "left": left,
        "right": right,
        "n_levels": np.diff(level_starts).astype(np.int32),
        "levels": levels,
        **{name: trees.leaves[name] for name in STATISTICS},
    }


def _by_feature(columns: NamedArrays, n_features: int) -> list[np.ndarray]:
    """List the splits that have a threshold, for each feature."""
    keys = columns["feature"].astype(np.uint16)
    keys[~(columns["threshold"] < np.inf)] = n_features
    stops = np.cumsum(np.bincount(keys, minlength=n_features + 1))
    return np.split(np.argsort(keys, kind="stable").astype(np.int32), stops[:-1])[:-1]


def shared_grid(stages: Sequence[NamedArrays], n_codes: Codes) -> tuple[Grid, list[Codes]]:
    """Return the grid of the thresholds, which leave `stages`, and each stage's cuts in it."""
    chosen, tables = [_by_feature(columns, len(n_codes)) for columns in stages], []
    thresholds = [columns.pop("threshold") for columns in stages]
    cuts = [np.full(len(own), record.ABOVE_ALL, np.int32) for own in thresholds]
    for splits in zip(*chosen, strict=True):
        values = np.concatenate(list(map(np.take, thresholds, splits, strict=True)))
        table, places = np.unique(values, return_inverse=True)
        for own_cuts, own in zip(cuts, splits, strict=True):
            own_cuts[own], places = places[: len(own)] + 1, places[len(own) :]
        tables.append(table)
    return Grid.of(tables, n_codes), cuts


def assemble(columns: NamedArrays, cuts: Codes, n_leaves: Offsets, n_codes: Codes) -> Trees | None:
    """Undo `flatten` for splits whose values are in range. Returns None if they form no trees."""
    splits = np.empty((len(cuts), record.WIDTH), np.int32)
    splits[:, record.RULE] = columns.pop("feature") << record.FEATURE_SHIFT
    splits[:, record.RULE] |= ~columns["missing_left"]
    splits[:, record.CUT] = cuts
    splits[:, record.LEFT], splits[:, record.RIGHT] = columns.pop("left"), columns.pop("right")
    leaf_starts, roots = offsets_of(n_leaves).astype(np.int32), np.empty(len(n_leaves), np.int32)
    if not link_children(leaf_starts, np.empty(n_leaves.max() + 2, np.int64), splits, roots):
        return None
    sets = record.packed_sets(splits, n_codes, columns["n_levels"], columns["levels"])
    return Trees(splits, sets, roots, leaf_starts, Leaves())
