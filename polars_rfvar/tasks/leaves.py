"""What leaves hold. A task lists its statistics, and growing and storage follow that list."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Codes, Counts, Floats, NamedArrays, Offsets, offsets_of
from polars_rfvar.kernels.leaves.fill import Steps, group_by_leaf, sum_by_leaf


class Statistic(NamedTuple):
    """A flat array over the leaves, and a column of the stored forest."""

    name: str
    dtype: str
    bounds: tuple[float, float] = (-1e300, 1e300)  # a stored forest outside them is damaged
    width: int = 1  # the items of each leaf, or of each thing
    counted_by: str | None = None  # that this statistic counts
    optional: bool = False


STATISTICS: dict[str, Statistic] = {}


def declared(statistic: Statistic) -> Statistic:
    """Give a statistic a column in the format. A task may narrow its bounds or set its width."""
    return STATISTICS.setdefault(statistic.name, statistic)


SIZE = declared(Statistic("size", "i4", (0, 2**31)))  # the draws that fill a leaf
VALUE = declared(Statistic("value", "f8"))
WEIGHT = declared(Statistic("weight", "f8", (0, 2), optional=True))  # their mean weight, if not 1
NOISE = declared(Statistic("noise", "f4", (0, 1e30), optional=True))  # their out-of-bag error
N_STEPS = declared(Statistic("n_steps", "i4", (0, 2**31)))
STEP_KEY = declared(Statistic("step_key", "f8", (0, 1e300), counted_by="n_steps"))
STEP_VALUE = declared(Statistic("step_value", "f8", (0, 1), counted_by="n_steps"))


class Leaves(NamedArrays):
    """The statistics of some trees' leaves, by name. One that they lack is empty."""

    def __missing__(self, name: str) -> NDArray[Any]:
        return np.empty(0, STATISTICS[name].dtype)

    @cached_property
    def steps(self) -> Steps:
        return Steps(offsets_of(self["n_steps"]), self["step_key"], self["step_value"])

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """For arrays that a task derives from these."""
        return {}

    @cached_property
    def kerf_weight(self) -> Floats:
        return self["size"] * (self["weight"] if len(self["weight"]) else 1.0)


@dataclass(frozen=True)
class Draws:
    """The rows that fill the leaves of some trees."""

    counts: Counts  # (trees, rows)
    leaves: Codes  # (trees, rows), for the rows that were drawn
    leaf_starts: Codes  # each tree's first leaf, then the end

    def _scratch(self) -> Codes:
        return np.empty(self.counts.sum(axis=1, dtype=np.uint32).max() + 1, np.int32)

    def means(self, values: Floats, weight: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each leaf's size, weight and weighted means of `values` (columns, rows)."""
        first = int(self.leaf_starts[0])
        totals = np.zeros((self.leaf_starts[-1] - first, 2 + len(values)))
        sum_by_leaf(self.counts, self.leaves, first, values, weight, self._scratch(), totals)
        size, mass = totals[:, 0], totals[:, 1]
        return size, mass, totals[:, 2:] / np.where(size, mass, 1)[:, None]

    def members(self) -> tuple[Offsets, Codes]:
        """List each leaf's draws in row order: `members[starts[leaf]:starts[leaf + 1]]`."""
        starts = np.zeros(self.leaf_starts[-1] - self.leaf_starts[0] + 2, np.int64)
        members, first = np.empty(self.counts.sum(dtype=int), np.int32), self.leaf_starts[0]
        leaves = self.leaves - first if first else self.leaves
        group_by_leaf(self.counts, leaves, self._scratch(), starts, members)
        return starts[:-1], members

    def in_steps(self, fill: Any, *arrays: Any, most: int = 0) -> NamedArrays:
        """Return the statistics that a kernel writes as `fill(*members, steps, *arrays)`."""
        starts, members = self.members()
        most = most or len(members)
        steps = Steps(np.zeros_like(starts), np.empty(most), np.empty(most))
        fill(starts, members, steps, *arrays)
        keys, values = (part[: steps.starts[-1]].copy() for part in steps[1:])
        sizes = np.diff(steps.starts).astype(np.int32)
        return {"n_steps": sizes, "step_key": keys, "step_value": values}
