"""Features cut into bins, and a table over one or two of them as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from polars_rfvar.arrays import Codes, Floats, offsets_of
from polars_rfvar.kernels.routing import splits as record
from polars_rfvar.model.trees import Trees
from polars_rfvar.tasks.leaves import Leaves

_NO_LEVELS = np.empty(0, np.int32)


@dataclass(frozen=True)
class Axis:
    """An ordered feature's last bin is for missing values, and a category's first for rare ones."""

    feature: int
    of_code: Codes  # each code's bin
    blurs: Floats | None  # if ordered: the variance within each bin, in squared steps between bins

    @property
    def ordered(self) -> bool:
        return self.blurs is not None

    @cached_property
    def size(self) -> int:
        return int(self.of_code.max()) + 1


def in_whole_rows(weights: np.ndarray) -> Codes:
    """Round the weight in each leaf. What is rounded off goes to the next leaf."""
    return np.diff(np.rint(np.cumsum(weights)), prepend=0).astype(np.int32)


@lru_cache(1024)
def _halvings(size: int) -> Codes:
    """The first, the middle and the stop of each split of `range(size)`, depth first."""
    if size < 2:
        return np.empty((0, 3), np.int32)
    left, right = _halvings(size // 2), _halvings(size - size // 2) + size // 2
    return np.vstack([[0, size // 2, size], left, right], dtype=np.int32)


def _halved(axis: Axis, below: Codes, its_levels: list[Codes]) -> tuple[Codes, list[Codes]]:
    """Return the splits of a balanced tree over the axis, with a copy of `below` in each bin.

    The list has the levels that each split on a category sends right.
    """
    (first, middle, stop), bins = _halvings(axis.size).T, np.arange(axis.size)
    splits = np.empty((axis.size * (len(below) + 1) - 1, record.WIDTH), np.int32)
    # Depth first, a split follows the copies in the bins before its own, and a copy follows the
    # splits that begin at its bin or before.
    places = np.arange(len(first)) + first * len(below)
    copies = np.searchsorted(first, bins, "right") + bins * len(below)
    ends = copies if len(below) else ~bins
    starts = offsets_of(np.bincount(axis.of_code))
    splits[places, record.RULE] = (
        axis.feature << record.FEATURE_SHIFT | record.MISSING_RIGHT * axis.ordered
    )
    splits[places, record.CUT] = starts[middle] * axis.ordered
    splits[places, record.LEFT] = np.where(middle - first > 1, places + 1, ends[first])
    after = places + (middle - first) * (len(below) + 1)
    splits[places, record.RIGHT] = np.where(stop - middle > 1, after, ends[middle])
    inner, children = np.tile(below, (axis.size, 1, 1)), below[:, record.LEFT :]
    shifts = -bins[:, None, None] * (len(below) + 1), copies[:, None, None]
    inner[:, :, record.LEFT :] += np.where(children < 0, *shifts)
    splits[copies[:, None] + np.arange(len(below))] = inner
    if axis.ordered:  # categories come first, so there is none below
        return splits, []
    by_bin, levels = np.argsort(axis.of_code, kind="stable").astype(np.int32), list[Codes]()
    for own in bins:
        levels += [
            by_bin[starts[m] : starts[s]]
            for m, s in zip(middle[first == own], stop[first == own], strict=True)
        ]
        levels += its_levels
    return splits, levels


def as_tree(axes: Sequence[Axis], places: Codes, weights: Floats) -> Trees:
    """Return a balanced tree whose leaves are the table's cells, in order."""
    splits, levels = np.empty((0, record.WIDTH), np.int32), list[Codes]()
    for axis in reversed(axes):
        splits, levels = _halved(axis, splits, levels)
    n_codes = np.zeros(max(axis.feature for axis in axes) + 1, np.int32)
    for axis in axes:
        n_codes[axis.feature] = 0 if axis.ordered else len(axis.of_code)
    counts = np.zeros(len(splits), np.int64)
    counts[n_codes[splits[:, record.RULE] >> record.FEATURE_SHIFT] > 0] = list(map(len, levels))
    sets = record.packed_sets(splits, n_codes, counts, np.concatenate([_NO_LEVELS, *levels]))
    sizes = in_whole_rows(np.bincount(places, weights, len(splits) + 1))
    ends = np.array([0, len(sizes)], np.int32)
    return Trees(splits, sets, np.zeros(1, np.int32), ends, Leaves(size=sizes))
