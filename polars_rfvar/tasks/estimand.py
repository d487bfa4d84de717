"""What a verb estimates: the statistics that it reads, and the columns that they become."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import scipy

from polars_rfvar.arrays import Codes, Floats, Mask
from polars_rfvar.kernels.leaves.readout import Sums, read_values
from polars_rfvar.tasks.leaves import Leaves
from polars_rfvar.tasks.links import Link

UNBOUNDED = (-np.inf, np.inf)
_NO_NOISE = np.empty(0, np.float32)


def stacked(blocks: Sequence[Any]) -> Floats:
    """Join blocks of rows from `Estimand.for_measures`, which may be sparse."""
    is_dense = isinstance(blocks[0], np.ndarray)
    return np.concatenate(blocks) if is_dense else scipy.sparse.vstack(blocks)


def in_full(estimate: Any) -> Floats:
    """Undo that, for what is not a measure."""
    return estimate if isinstance(estimate, np.ndarray) else estimate.toarray()


def has_estimate(estimate: Floats) -> Mask:
    return ~np.isnan(estimate[:, :1].sum(axis=1))


class Shown(NamedTuple):
    """An output as users see it: its columns' suffix, and its position among the outputs."""

    suffix: str = ""
    output: int = 0
    complement: bool = False  # show 1 minus the output


class Between(NamedTuple):
    """An output as a blend of two whose errors a correction stores. None is one with no error."""

    first: int | None
    second: int
    share: float  # of the second


@dataclass(frozen=True)
class Estimand:
    """By default, the mean over trees of each of a leaf's values. A task overrides what differs.

    Arithmetic is on `(value - centre) / unit`, which cannot overflow.
    """

    centres: tuple[float, ...] = (0.0,)  # one for each statistic, and so for each output
    units: tuple[float, ...] = (1.0,)
    pools: tuple[int, ...] = (0,)  # for each output, its place in the forest's calibration
    shown: tuple[Shown, ...] = (Shown(),)
    bounds: tuple[float, float] = UNBOUNDED
    is_probability: bool = False
    own_bounds: tuple[tuple[float, float], ...] = ()  # for each output, in place of `bounds`
    most_known: tuple[
        float, ...
    ] = ()  # for each output, infinity, or where it turns from 0 to null
    keeps_all: bool = False  # even if one output is shown
    kerf: bool = False  # whether a tree counts by the size of its leaf

    @property
    def width(self) -> int:
        """The statistics that are read from each leaf."""
        return len(self.centres)

    @cached_property
    def kept(self) -> list[int]:
        """The outputs that are worked out: all, unless a single one is shown."""
        is_single = len(self.shown) == 1 and not self.keeps_all
        return [self.shown[0].output] if is_single else list(range(len(self.pools)))

    @cached_property
    def _scaling(self) -> tuple[Floats, Floats]:
        return np.array(self.centres), 1 / np.array(self.units)

    def of_stage(self, stage: int) -> Self:
        """Later stages add to the first, so their values are not about the centres."""
        return replace(self, centres=(0.0,) * self.width) if stage else self

    def add(self, leaves: Leaves, reached: Codes, sums: Sums, skips: bool, noise: bool) -> bool:
        """Add the reached leaves to `sums`. Returns whether the trees' weights may differ."""
        weights = leaves.kerf_weight if self.kerf else leaves["weight"]
        uneven = skips or len(weights) > 0
        self.read(leaves, reached, weights, uneven, leaves["noise"] if noise else _NO_NOISE, sums)
        return uneven

    def read(
        self,
        leaves: Leaves,
        reached: Codes,
        weights: Floats,
        uneven: bool,
        noise: np.ndarray,
        sums: Sums,
    ) -> None:
        scratch = np.empty((2, 256))
        read_values(reached, leaves["value"], *self._scaling, noise, weights, uneven, scratch, sums)
        if not uneven:  # no weights were recorded
            sums.weight[:] += len(reached)

    def link(self, means: Floats) -> tuple[Floats, Floats | None]:
        """From the statistics' means to the outputs, and their gradient if they differ.

        The gradient is (rows, statistics, outputs). It carries each tree's deviation over to the
        outputs, so that every variance estimator applies to them.
        """
        return means, None

    def from_sums(self, link: Link, sums: Floats) -> Floats:
        """From a committee's sums to the outputs."""
        return link.mean(sums)

    def sensitivity(self, link: Link, sums: Floats, estimate: Floats) -> tuple[Floats, Floats]:
        """For a link with no noise of its own: how far an error in the sums moves each output,
        and the variance that the output has apart from them."""
        return estimate * (1 - estimate), np.zeros_like(estimate)

    @cached_property
    def among_references(self) -> list[Between]:
        return [Between(None, output, 1.0) for output in range(self.width)]

    def at(self, times: Floats) -> Estimand:
        """For a curve: the same one, at these ascending times."""
        raise NotImplementedError

    def whole(self) -> Self:
        """Keep whatever `in_order` needs."""
        return self

    def in_order(self, means: Floats) -> Floats:
        """Mend adjusted means (..., outputs) that break a rule among the outputs."""
        return means

    def typical_error(self, among_trees: Floats, noise: Floats | None) -> Floats | None:
        """The mean absolute error of nearby training rows, where that can be said."""
        return noise

    def for_measures(self, estimate: Floats) -> Floats:
        """Return a block's estimates in the form that `stacked` and the task's measures read."""
        return estimate

    def verdicts(self, estimate: Floats) -> list[pl.Series]:
        """Any columns that come before the estimates, in a verb that scores single rows."""
        return []

    def likely(self, estimate: Floats, least: float) -> pl.Series:
        """For classes: the likeliest, and any other whose chance is at least `least`."""
        raise NotImplementedError

    @cached_property
    def verdict_schema(self) -> dict[str, pl.DataType]:
        return {v.name: v.dtype for v in self.verdicts(np.empty((0, len(self.kept))))}
