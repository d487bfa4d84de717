"""The rise in loss when a term is shuffled among the rows that each tree is scored on.

The loss is squared error, the Brier score, or 1 minus Harrell's C.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.forest.outputs import Quantity, add_leaves, mean_of, new_sums
from polars_rfvar.inference import metrics
from polars_rfvar.kernels.leaves.losses import squared_losses
from polars_rfvar.kernels.routing.reroute import Groups, new_scratch, reroute
from polars_rfvar.kernels.routing.route import new_walkers
from polars_rfvar.parallel import Workers, ranges

Result = TypeVar("Result")
_CELLS_A_RUN = 2**20
_MOST_CELLS = 2**25


@dataclass(frozen=True)
class Shuffling:
    """Some trees, and the rows and terms to test them with."""

    trees: Ensemble
    data: Dataset
    scored: Callable[[slice], Counts]  # (trees, rows) for a run of trees
    groups: Groups
    seed: int

    @property
    def n_terms(self) -> int:
        return len(self.groups.starts) - 1

    def _leaves(self, run: slice, terms: slice) -> Codes:
        """Return (trees, 1 + terms, rows): the true leaves, then those with each term shuffled."""
        codes, paths = self.data.codes, self.trees.paths(run, self.data.codes)
        true = self.trees.route(codes, run, self.scored(run))
        leaves = np.repeat(true[:, None], 1 + terms.stop - terms.start, axis=1)
        scratch = new_scratch(len(codes), codes.shape[1], np.diff(paths.leaf_starts).max())
        starts, cells = self.groups.starts[terms.start : terms.stop + 1], self.groups.cells[terms]
        groups = self.groups._replace(starts=starts, cells=cells)
        reroute(paths, codes, groups, self.seed, run.start, scratch, new_walkers(), leaves)
        return leaves

    def map(
        self, function: Callable[[Codes, slice], Result], terms: slice, workers: Workers
    ) -> Iterator[Result]:
        cells = self.data.n_rows * (1 + terms.stop - terms.start)
        runs = ranges(self.trees.n_trees, _CELLS_A_RUN // cells, workers.n_threads)
        return workers.map(lambda run: function(self._leaves(run, terms), run), runs, "Permuting")

    def term_blocks(self, width: int = 1) -> list[slice]:
        return ranges(self.n_terms, _MOST_CELLS // (self.data.n_rows * width))

    @cached_property
    def _scaled(self) -> tuple[Floats, Floats]:
        centre, unit = self.data.target.centre, self.data.target.unit
        return (self.trees.value - centre) / unit, (self.data.outcome - centre) / unit

    def _squared_rises(self, leaves: Codes, run: slice) -> Floats:
        trees, (values, outcome) = self.trees, self._scaled
        rises, scratch = (
            np.empty((len(leaves), leaves.shape[1] - 1)),
            np.empty(len(outcome) + 1, "i4"),
        )
        steps = trees.step_starts, trees.steps
        squared_losses(leaves, values, *steps, outcome, self.data.row_weights, scratch, rises)
        return rises

    def _concordance_falls(self, leaves: Codes, run: slice) -> Floats:
        starts, falls = self.trees.leaf_starts[run.start : run.stop + 1], []
        for versions, first, stop in zip(leaves, starts, starts[1:], strict=False):
            ranks = np.unique(self.trees.value[first:stop], return_inverse=True)[1].astype(np.int32)
            ranked = np.where(versions[0] < 0, -1, np.take(ranks, versions - first, mode="clip"))
            c_index = metrics.c_indices(ranked, self.data)
            falls.append(c_index[0] - c_index[1:])
        return np.array(falls)

    def tree_rises(self, workers: Workers) -> Floats:
        """Return (trees, terms), with NaN for a tree that has nothing to be scored on."""
        rises = self._squared_rises if self.data.events is None else self._concordance_falls
        return np.hstack([np.vstack(list(self.map(rises, t, workers))) for t in self.term_blocks()])

    def forest_rises(self, workers: Workers) -> Floats:
        """Return the rise in the loss of the whole forest, for each term."""
        quantity, rises = Quantity(self.data.target), []
        for terms in self.term_blocks(quantity.width):
            shape = 1 + terms.stop - terms.start, self.data.n_rows
            sums = new_sums(shape[0] * shape[1], quantity.width)
            for leaves in self.map(lambda leaves, _: leaves, terms, workers):
                add_leaves(self.trees, leaves.reshape(len(leaves), -1), quantity, sums, skips=True)
            losses = [
                metrics.loss(self.data, version) for version in mean_of(sums).reshape(*shape, -1)
            ]
            rises += [loss - losses[0] for loss in losses[1:]]
        return np.array(rises)
