"""The published variance estimators, from tree deviations and the sampling design.

Notation: B trees, each on k of n units; e is a tree's deviation from the forest; v is the mean of
e². Every function works on columns, one for each row and output being scored.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import Counts, Floats
from polars_rfvar.kernels.leaves.readout import group_moments
from polars_rfvar.kernels.numerics.normal import truncated_means

_ALL_GROUPS = np.empty((0, 0))


@dataclass(frozen=True)
class Estimate:
    """One estimator's answer for each column."""

    published: Floats  # as the paper or its package gives it; may be negative
    unbiased: Floats  # for a forest of infinitely many trees
    scatter: Floats  # the standard deviation of `unbiased` from the choice of trees


class Spread:
    """How trees vary, within their groups and between them."""

    def __init__(self, deviations: Floats, usable: Counts | None, group_size: int) -> None:
        """`deviations` is (trees, columns), and 0 where `usable`, of the same shape, is 0."""
        self.deviations, self.usable, self.group_size = deviations, usable, group_size
        n_trees, width = deviations.shape
        n_groups, counted = n_trees // group_size, _ALL_GROUPS
        self.n_trees: Floats | float = float(n_trees)
        self.n_groups: Floats | float = float(n_groups)
        if usable is not None:
            groups = usable[: n_groups * group_size].reshape(n_groups, group_size, width)
            counted = groups.min(axis=1).astype(np.float64, order="C")
            self.n_trees, self.n_groups = usable.sum(axis=0, dtype=np.float64), counted.sum(axis=0)
        self._moments = np.zeros((6, width))
        group_moments(deviations, counted, group_size, self._moments)

    def of(self, trees: slice) -> Spread:
        """How a run of the trees varies about its own mean."""
        own, usable = self.deviations[trees], None if self.usable is None else self.usable[trees]
        counted = np.ones((len(own), 1)) if usable is None else usable
        mean = sum(own[1:], own[0]) / counted.sum(axis=0)  # in order, whatever the batch
        return Spread((own - mean) * counted, usable, self.group_size)

    @cached_property
    def among_trees(self) -> Floats:
        """v."""
        mean, mean_square = self._moments[:2] / self.n_trees
        return np.maximum(mean_square - mean * mean, 0)

    @cached_property
    def between(self) -> Floats:
        """The mean square of the groups' mean deviations."""
        return self._moments[3] / (self.n_groups * self.group_size**2)

    @cached_property
    def within(self) -> Floats:
        """The variance within a group, over its size."""
        mean_square = self._moments[2] / (self.n_groups * self.group_size)
        return (mean_square - self.between) / (self.group_size - 1)

    def pair_scatter(self, signal: Floats) -> Floats:
        """The standard deviation of a mean product of deviations within groups."""
        n_pairs = self.group_size * (self.group_size - 1) / 2
        return np.sqrt((self.among_trees**2 / n_pairs + signal**2) / self.n_groups)


def positive_mean(centre: Floats, spread: Floats, upper: Floats | None = None) -> Floats:
    """The mean of a variance, given an unbiased estimate and a flat prior on [0, upper]."""
    means = np.empty_like(centre)
    truncated_means(centre, spread, np.full_like(centre, np.inf) if upper is None else upper, means)
    return means


def matched(spread: Spread) -> Estimate:
    """Xu, Zhu and Shao: trees on disjoint samples differ by more than trees that overlap."""
    variance = spread.within - spread.between
    unbiased = variance - spread.among_trees / spread.n_trees
    return Estimate(variance, unbiased, spread.pair_scatter(unbiased))


def little_bags(spread: Spread, as_published: bool) -> Estimate:
    """Sexton and Laake, with grf's debiasing: the variance between half-samples."""
    variance = spread.between - spread.within
    unbiased = variance + spread.among_trees / spread.n_trees
    if as_published:
        scatter = np.maximum(spread.between, spread.within) * np.sqrt(2 / spread.n_groups)
        variance = np.where(np.isnan(variance), np.nan, positive_mean(variance, scatter))
    return Estimate(variance, unbiased, spread.pair_scatter(unbiased))


def mentch_hooker(spread: Spread, n_draws: int, n_units: int) -> Estimate:
    """Mentch and Hooker, internal form: the variance between groups that share one unit."""
    n_groups, factor = spread.n_groups, n_draws**2 / n_units
    one_shared = spread.between * n_groups / np.subtract(n_groups, 1)
    variance = factor * one_shared + spread.among_trees / np.subtract(spread.n_trees, 1)
    factor *= ((n_units - 1) / (n_units - n_draws)) ** 2  # the groups reuse the same units
    scatter = factor * spread.pair_scatter(np.zeros_like(variance))
    return Estimate(variance, factor * (one_shared - spread.within), scatter)
