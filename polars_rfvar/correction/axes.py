"""Features cut into bins, and a table over one or two of them as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import Codes, Floats, Offsets, offsets_of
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

    @cached_property
    def _starts(self) -> Offsets:
        return offsets_of(np.bincount(self.of_code))

    @cached_property
    def _by_bin(self) -> Codes:
        return np.argsort(self.of_code, kind="stable").astype(np.int32)

    def split(self, middle: int, stop: int) -> tuple[list[int], Codes]:
        """Return the rule and the cut that send these bins right, and any levels that go there."""
        rule, first = self.feature << record.FEATURE_SHIFT, self._starts[middle]
        if self.ordered:
            return [rule | record.MISSING_RIGHT, first], _NO_LEVELS
        return [rule, 0], self._by_bin[first : self._starts[stop]]


def sizes_of(places: Codes, weights: Floats, n_leaves: int) -> Codes:
    """The weight in each leaf, in whole rows. What is rounded off goes to the next leaf."""
    totals = np.cumsum(np.bincount(places, weights, n_leaves))
    return np.diff(np.rint(totals), prepend=0).astype(np.int32)


def as_tree(axes: Sequence[Axis], places: Codes, weights: Floats) -> Trees:
    """Return a balanced tree whose leaves are the table's cells, in order."""
    rows: list[list[int]] = []
    levels: list[Codes] = []

    def halve(depth: int, first: int, stop: int, base: int) -> int:
        if stop - first == 1 and depth + 1 == len(axes):
            return ~(base + first)
        if stop - first == 1:
            size = axes[depth + 1].size
            return halve(depth + 1, 0, size, (base + first) * size)
        index, middle = len(rows), (first + stop) // 2
        row, right = axes[depth].split(middle, stop)
        rows.append(row)
        levels.append(right)
        row += halve(depth, first, middle, base), halve(depth, middle, stop, base)
        return index

    halve(0, 0, axes[0].size, 0)
    splits, n_codes = np.array(rows, np.int32), np.zeros(max(a.feature for a in axes) + 1, np.int32)
    for axis in axes:
        n_codes[axis.feature] = 0 if axis.ordered else len(axis.of_code)
    sets = record.packed_sets(splits, n_codes, list(map(len, levels)), np.concatenate(levels))
    sizes = sizes_of(places, weights, len(rows) + 1)
    ends = np.array([0, len(sizes)], np.int32)
    return Trees(splits, sets, np.zeros(1, np.int32), ends, Leaves(size=sizes))
