"""One kind of importance, for a fitted forest or for a refit on resampled rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from polars_rfvar.arrays import Counts, Floats
from polars_rfvar.attribution.cells import conditioning_cells
from polars_rfvar.attribution.impurity import corrected_impurity, impurity
from polars_rfvar.attribution.permutation import Shuffling
from polars_rfvar.attribution.terms import Terms
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError
from polars_rfvar.inference.resampling import Resample, spread_about
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.kernels.routing.reroute import Groups
from polars_rfvar.model.growing import grow
from polars_rfvar.model.samples import Samples
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.tasks.task import Task

PERMUTATIONS = ("permutation", "forest_permutation", "conditional")
Kind = Literal["permutation", "forest_permutation", "conditional", "impurity", "corrected_impurity"]
_NEGLIGIBLE = 1e-7  # of the target's variance
Scored = Callable[[slice], Counts]


def out_of_bag(data: Dataset, samples: Samples, copies_count: bool = True) -> Scored:
    """Score each tree on the rows that it did not draw.

    With `copies_count` false, a row is scored once, and only if the tree drew no copy of it.
    """

    def scored(run: slice) -> Counts:
        counts = data.by_row(samples.counts(run))
        if copies_count:
            return (counts == 0).view(np.uint8)
        firsts = np.flatnonzero(np.diff(data.positions, prepend=-1))  # copies are adjacent
        wanted = np.zeros_like(counts)
        wanted[:, firsts] = np.maximum.reduceat(counts, firsts, axis=1) == 0
        return wanted

    return scored


def every_row(data: Dataset) -> Scored:
    return lambda run: np.ones((run.stop - run.start, data.n_rows), np.uint8)


@dataclass(frozen=True)
class Measure:
    """A kind of importance and its terms. Results are in the target's units."""

    task: Task
    kind: Kind
    terms: Terms
    scale: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        if self.scale and self.kind not in ("permutation", "conditional"):
            raise InputError("scale needs a value a tree: kind='permutation' or 'conditional'.")
        if self.normalize and self.kind != "impurity":
            raise InputError("normalize makes shares of a total, so it needs kind='impurity'.")

    def of_impurity(self, falls: Floats, unit: float) -> Floats:
        if self.normalize:
            return self.terms.add_up(falls) / (falls.sum() or np.nan)
        return self.terms.add_up(falls) * unit

    def _of_shuffles(
        self,
        trees: Trees,
        data: Dataset,
        cells_from: Dataset,
        scored: Scored,
        seed: int,
        workers: Workers,
    ) -> Floats:
        task, conditional, cells = self.task, self.kind == "conditional", np.empty((0, 0), np.int32)
        if conditional:
            cells = conditioning_cells(task, cells_from, self.terms, derive(seed, "cells"), workers)
        groups = Groups(*self.terms.flat(), conditional, cells)
        shuffling = Shuffling(task, trees, data, scored, groups, derive(seed, "shuffles"))
        if self.kind == "forest_permutation":
            return shuffling.forest_rises(workers) * task.loss_unit
        rises = shuffling.tree_rises(workers)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(rises, axis=0) / (~np.isnan(rises)).sum(axis=0)
        if self.scale:
            spread = spread_about(rises, None)
            return mean / np.where(spread == 0, np.inf, spread)
        return mean * task.loss_unit

    def of_forest(
        self,
        trees: Trees,
        settings: Settings,
        data: Dataset,
        coded: Dataset,
        scored: Scored,
        workers: Workers,
    ) -> Floats:
        """`coded` is `data` on the grid that the trees use."""
        if self.kind in PERMUTATIONS:
            return self._of_shuffles(trees, coded, data, scored, settings.seed, workers)
        if self.kind == "impurity":
            return self.of_impurity(*impurity(self.task, trees, settings, data.codes.shape[1]))
        return self.of_impurity(*corrected_impurity(self.task, data, settings, workers))

    def of_refit(
        self, data: Dataset, settings: Settings, method: str, resample: Resample
    ) -> Floats:
        part = data.take(resample.rows)
        if part.clusters is not None:
            part = replace(part, clusters=resample.units)
        settings = replace(settings, seed=resample.seed)
        trees, samples = grow(self.task, part, settings, SERIAL)
        scored = out_of_bag(part, samples, copies_count=method != "double_bootstrap")
        values = self.of_forest(trees, settings, part, part, scored, SERIAL)
        # Impurity is a total over rows, so a subsample's is brought up to the full size.
        is_total = self.kind not in PERMUTATIONS and not self.normalize
        return values * (data.n_rows / part.n_rows) if is_total else values

    def floored(self, values: Floats, blind_loss: float) -> Floats:
        """Apply Minitab's rule that a tiny or negative rise in the forest's loss is 0."""
        if self.kind != "forest_permutation":
            return values
        return np.where(values < _NEGLIGIBLE * blind_loss, 0.0, values)
