"""Trees as flat arrays, and the way from rows of codes to their leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from polars_rfvar.arrays import Codes, Counts, NamedArrays, offsets_of
from polars_rfvar.data.grid import Grid, Routed
from polars_rfvar.kernels.routing import splits as record
from polars_rfvar.kernels.routing.route import Paths, new_walkers, route
from polars_rfvar.model.samples import EVERYTHING
from polars_rfvar.parallel import SERIAL, Workers, ranges
from polars_rfvar.tasks.leaves import Leaves

_ALL_CELLS = np.empty((0, 0), np.uint8)
_SPLITS_IN_CACHE = 24_000
_CELLS_WORTH_A_THREAD, _CELLS_A_RUN = 50_000, 2**17


@dataclass(frozen=True)
class Trees:
    """Splits and leaves are numbered through all the trees, depth first."""

    splits: Codes  # see kernels.routing.splits
    sets: Codes
    roots: Codes
    leaf_starts: Codes  # each tree's first leaf, then the number of leaves
    leaves: Leaves

    @property
    def n_trees(self) -> int:
        return len(self.roots)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def paths(self, trees: slice, rows: Routed) -> Paths:
        """Return the shape of some trees, ready for these rows."""
        first, stop, _ = trees.indices(self.n_trees)
        ordered = record.ORDERED if rows.any_missing else record.COMPLETE
        handles = record.ANYTHING if len(self.sets) else ordered
        splits_a_tree = len(self.splits) // (len(self.leaf_starts) - 1)
        cold = splits_a_tree > min(_SPLITS_IN_CACHE, 8 * rows.n_rows)
        layout = handles, rows.row_step, rows.feature_step, splits_a_tree, cold
        return Paths(
            self.splits, self.sets, *layout, self.roots[trees], self.leaf_starts[first : stop + 1]
        )

    def route(
        self, codes: Codes | Routed, trees: slice = EVERYTHING, wanted: Counts | None = None
    ) -> Codes:
        """Return each row's leaf as (trees, rows), with -1 where `wanted` is 0."""
        rows = codes if isinstance(codes, Routed) else Routed.for_trees(codes, self.n_trees)
        paths = self.paths(trees, rows)
        leaves = np.empty((len(paths.roots), rows.n_rows), np.int32)
        route(paths, rows.cells, _ALL_CELLS if wanted is None else wanted, new_walkers(), leaves)
        return leaves

    def routes(
        self, codes: Codes, workers: Workers, wanted: Counts | None = None, multiple: int = 1
    ) -> Iterator[tuple[slice, Codes]]:
        """Yield short runs of trees with their leaves, to be read while the next are routed."""
        rows = Routed.for_trees(codes, self.n_trees)
        workers = workers if self.n_trees * len(codes) > _CELLS_WORTH_A_THREAD else SERIAL
        runs = ranges(self.n_trees, _CELLS_A_RUN // max(len(codes), 1), workers.n_free, multiple)

        def of_run(run: slice) -> tuple[slice, Codes]:
            return run, self.route(rows, run, None if wanted is None else wanted[run])

        return workers.map(of_run, runs)

    def only(self, chosen: np.ndarray | slice) -> Trees:
        """Some of the trees, to `route` through. They keep their leaves' numbers."""
        return replace(self, roots=self.roots[chosen])

    def part(self, run: slice) -> Trees:
        """A run of the trees, numbered afresh and with bare leaves."""
        starts = self.leaf_starts[run.start : run.stop + 1]
        first_leaf, first_split = int(starts[0]), int(starts[0]) - run.start
        splits = self.splits[first_split : starts[-1] - run.stop].copy()
        record.relocate(splits, roots := self.roots[run].copy(), -first_split, -first_leaf, 0)
        return Trees(splits, self.sets, roots, starts - starts[0], Leaves())

    def times(self, count: int) -> Trees:
        return Trees.concatenate([self] * count)

    def _arrays(self) -> NamedArrays:
        shape = {"splits": self.splits, "sets": self.sets, "roots": self.roots}
        return shape | {"leaf_starts": self.leaf_starts[:-1]} | self.leaves

    @classmethod
    def concatenate(cls, parts: list[Trees], workers: Workers = SERIAL) -> Trees:
        """Join runs of trees. The list is emptied on the way, to keep the peak memory low."""
        pieces = dict(enumerate(parts.pop(0)._arrays() for _ in range(len(parts))))
        starts = {name: offsets_of([len(p[name]) for p in pieces.values()]) for name in pieces[0]}
        whole = {n: np.empty((starts[n][-1], *a.shape[1:]), a.dtype) for n, a in pieces[0].items()}

        def copy(index: int) -> None:
            at, placed = {name: int(starts[name][index]) for name in starts}, {}
            for name, source in pieces.pop(index).items():
                placed[name] = whole[name][at[name] :][: len(source)]
                placed[name][:] = source
            record.relocate(placed["splits"], placed["roots"], at["splits"], at["size"], at["sets"])
            placed["leaf_starts"] += at["size"]

        list(workers.map(copy, range(len(pieces))))
        splits, sets, roots, firsts = map(whole.pop, ("splits", "sets", "roots", "leaf_starts"))
        return cls(
            splits, sets, roots, np.append(firsts, np.int32(len(whole["size"]))), Leaves(whole)
        )


def onto_one_grid(parts: Sequence[tuple[Sequence[Trees], Grid]]) -> Grid:
    """Return the grid that has every part's thresholds. The trees' cuts change in place."""
    own_tables = [np.split(grid.thresholds, grid.starts[1:-1]) for _, grid in parts]
    tables = [np.unique(np.concatenate(own)) for own in zip(*own_tables, strict=True)]
    for (stages, grid), own in zip(parts, own_tables, strict=True):
        numbers = (
            np.concatenate(list(map(np.searchsorted, tables, own, strict=True))).astype(np.int32)
            + 1
        )
        for trees in stages:
            record.renumber_cuts(trees.splits, grid.starts, numbers, False)
    return Grid.of(tables, parts[0][1].n_codes)


def drop_unused_thresholds(stages: Sequence[Trees], grid: Grid) -> Grid:
    """Return a smaller grid, which is faster to search. The trees' cuts change in place."""
    numbers = np.zeros(len(grid.thresholds), np.int32)
    for trees in stages:
        record.renumber_cuts(trees.splits, grid.starts, numbers, True)
    tables = []
    for first, stop in pairwise(grid.starts):
        used = np.flatnonzero(numbers[first:stop] > 0) + first
        numbers[used] = np.arange(1, len(used) + 1)
        tables.append(grid.thresholds[used])
    for trees in stages:
        record.renumber_cuts(trees.splits, grid.starts, numbers, False)
    return Grid.of(tables, grid.n_codes)
