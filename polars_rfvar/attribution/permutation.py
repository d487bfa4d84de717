"""The rise in a task's loss when a term is shuffled among the rows that a tree is scored on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.kernels.routing.reroute import Groups, new_scratch, reroute
from polars_rfvar.kernels.routing.route import new_walkers
from polars_rfvar.model.reading import mean_of, new_sums
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.task import Task

_CELLS_A_RUN = 2**18
_MOST_CELLS = 2**25


@dataclass(frozen=True)
class Shuffling:
    """Some trees, and the rows and terms to test them with."""

    task: Task
    trees: Trees
    data: Dataset
    scored: Callable[[slice], Counts]  # (trees, rows) for a run of trees
    groups: Groups
    seed: int

    @property
    def n_terms(self) -> int:
        return len(self.groups.starts) - 1

    def _leaves(self, run: slice, terms: slice) -> Codes:
        """Return (trees, 1 + terms, rows): the true leaves, then those with each term shuffled."""
        codes, by_row = self.data.codes, {"row_step": self.data.codes.shape[1], "feature_step": 1}
        paths = self.trees.paths(run, self.data.routed._replace(**by_row))
        true = self.trees.route(self.data.routed, run, self.scored(run))
        leaves = np.repeat(true[:, None], 1 + terms.stop - terms.start, axis=1)
        scratch = new_scratch(len(codes), codes.shape[1], np.diff(paths.leaf_starts).max())
        starts, cells = self.groups.starts[terms.start : terms.stop + 1], self.groups.cells[terms]
        groups = self.groups._replace(starts=starts, cells=cells)
        reroute(paths, codes, groups, self.seed, run.start, scratch, new_walkers(), leaves)
        return leaves

    def map[Result](
        self, function: Callable[[Codes, slice], Result], terms: slice, workers: Workers
    ) -> Iterator[Result]:
        cells = self.data.n_rows * (1 + terms.stop - terms.start)
        runs = ranges(self.trees.n_trees, _CELLS_A_RUN // cells, workers.n_threads)
        return workers.map(lambda run: function(self._leaves(run, terms), run), runs, "Permuting")

    def term_blocks(self, width: int = 1) -> list[slice]:
        return ranges(self.n_terms, _MOST_CELLS // (self.data.n_rows * width))

    def tree_rises(self, workers: Workers) -> Floats:
        """Return (trees, terms), with NaN for a tree that has nothing to be scored on."""
        of_trees = self.task.tree_rises(self.trees.leaves, self.data)
        starts = self.trees.leaf_starts

        def rises(leaves: Codes, run: slice) -> Floats:
            return of_trees(leaves, starts[run.start : run.stop + 1])

        return np.hstack([np.vstack(list(self.map(rises, t, workers))) for t in self.term_blocks()])

    def forest_rises(self, workers: Workers) -> Floats:
        """Return the rise in the loss of the whole forest, for each term."""
        estimand, rises = self.task.estimand, []
        for terms in self.term_blocks(estimand.width):
            shape = 1 + terms.stop - terms.start, self.data.n_rows
            sums = new_sums(shape[0] * shape[1], estimand.width)
            for leaves in self.map(lambda leaves, _: leaves, terms, workers):
                estimand.add(self.trees.leaves, leaves.reshape(len(leaves), -1), sums, True, False)
            versions = estimand.link(mean_of(sums))[0].reshape(*shape, -1)
            with np.errstate(invalid="ignore"):
                losses = [self.task.loss(self.data, version) for version in versions]
            rises += [loss - losses[0] for loss in losses[1:]]
        return np.array(rises)
