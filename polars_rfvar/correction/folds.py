"""The rows that each member of a committee learns from, and those that judge it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import NOTHING, Codes, Floats
from polars_rfvar.data.dataset import Dataset, coarsen, row_hashes
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.tasks.links import Link
from polars_rfvar.tasks.task import Task

_LEAST_DISTINCT = 30
# from here on, or sooner with many outputs or nuisances, there are five members
_MANY_ROWS = 20_000
_LUCK = 2.0  # in log likelihood


def with_copies_as_clusters(data: Dataset) -> Dataset:
    """A member that saw a row's copy has not missed it.

    Rows are copies if sharing all features almost always means sharing the outcome. Otherwise they
    met by chance.
    """
    if data.clusters is not None:
        return data
    alike = np.unique(row_hashes(data.codes), return_inverse=True)[1]
    if not _LEAST_DISTINCT <= alike.max() + 1 < data.n_rows:
        return data
    outcomes = np.unique(data.outcome, axis=1, return_inverse=True)[1]
    copies = np.unique(alike * data.n_rows + outcomes, return_inverse=True)[1]
    n_alike, n_copies, n_agree = (
        counts @ (counts - 1.0) for counts in map(np.bincount, (alike, copies, outcomes))
    )
    if 1 - n_copies / n_alike >= 0.1 * (1 - n_agree / (data.n_rows * (data.n_rows - 1))):
        return data
    is_common = np.bincount(copies)[copies] > max(2, data.n_rows / 50)  # as all zeros may be
    units = np.where(is_common, -1 - np.arange(data.n_rows), copies)
    return replace(data, clusters=np.unique(units, return_inverse=True)[1].astype(np.int32))


def deal(data: Dataset, n_members: int, seed: int, by_class: bool) -> Codes:
    """Return the member that misses each row. Clusters stay whole, or else classes are spread."""
    order = permutation(data.n_units, derive(seed, "folds"))
    if by_class and data.clusters is None:
        order = order[np.argsort(data.outcome[0, order], kind="stable")]
    folds = np.empty(data.n_units, np.int32)
    folds[order] = np.arange(data.n_units) % n_members
    return folds if data.clusters is None else folds[data.clusters]


@dataclass(frozen=True)
class Lesson:
    """What a committee is to learn."""

    data: Dataset
    y: Floats  # (rows, columns), as the link reads them; of a size near 1
    scales: Floats  # for each output: what turns it into the estimand's units
    link: Link
    folds: Codes
    n_members: int
    precisions: Floats = field(default_factory=lambda: NOTHING)  # see `Task.precisions`
    n_averaged: int = 1  # the fits, each to its own shard, of which this is one

    @cached_property
    def row_weights(self) -> Floats:
        return self.data.row_weights / self.data.row_weights.mean()

    @property
    def boldness(self) -> int:
        """How many times its own rows a fit may shrink as if it had."""
        return min(self.n_averaged, self.link.boldest)

    @property
    def effective_rows(self) -> float:
        return float(self.data.n_rows / np.mean(self.evened().row_weights ** 2))

    def evened(self) -> Lesson:
        """The same rows, without the part of their weights that stands for precision."""
        if not len(self.precisions):
            return self
        data = replace(self.data, weight=self.data.row_weights / self.precisions[0])
        return replace(self, data=data, precisions=NOTHING)

    def mean(self, values: Floats, rows: np.ndarray | slice = slice(None)) -> Floats:
        return np.average(values, axis=0, weights=self.row_weights[rows])

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight for each member, as (members, rows).

        Leaving rows out tilts the classes away from them, so each class keeps its whole weight.
        """
        weights = self.row_weights * (self.folds != np.arange(self.n_members)[:, None])
        if not self.link.is_probability:
            return weights
        classes = self.data.outcome[0].astype(np.int64)
        kept = np.array([np.bincount(classes, own) for own in weights])
        scaled = np.bincount(classes, self.row_weights) / np.maximum(kept, 1e-300)
        return weights * scaled[:, classes]

    def start(self) -> Floats:
        """Each member's best constant, as (members, outputs)."""
        weights = self.weights + self.row_weights * self.link.is_probability / self.data.n_rows
        return self.link.start(self.y, weights)

    def judged(self, sums: Floats) -> Floats:
        """From `sums` (members, rows, outputs), each row's by the member that missed it."""
        return sums[self.folds, np.arange(len(self.folds))]

    def loss(self, judged: Floats) -> Floats:
        return self.mean(self.link.losses(self.y, judged))

    def luck(self, loss: Floats) -> Floats | float:
        """The fall in loss that a fit to pure noise can get on the missed folds."""
        return _LUCK * self.link.dispersion(loss) / self.effective_rows


def lesson_of(task: Task, data: Dataset, seed: int, n_members: int | None = None) -> Lesson:
    """The same rows and seed give the same folds, so that they need not be stored."""
    data = with_copies_as_clusters(data)
    link, y, scales = task.link, task.expected(data), np.ones(len(task.sum_units))
    is_large = data.n_rows * max(len(scales) / 4, 1 + len(task.nuisances)) >= _MANY_ROWS
    n_members = n_members or min(5 if is_large else 10, data.n_units)
    if link.has_noise:  # the same numbers, whatever the outcome's units
        largest = np.where(y.any(axis=0), np.abs(y).max(axis=0), 1)
        y = coarsen(y / largest)
        spreads = np.where(y.any(axis=0), y.std(axis=0), 1)
        y, scales = y / spreads, largest * spreads
    folds = deal(data, n_members, seed, link.is_probability)
    return Lesson(
        data, np.ascontiguousarray(y), scales, link, folds, n_members, task.precisions(data)
    )
