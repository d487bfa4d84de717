"""Which rows of one table share leaves with the rows of another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Codes, Floats, Offsets, offsets_of
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.leaves.pairs import Occupants, Pairs, find_quantiles, share_leaves
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.leaves import Draws

_CELLS_A_BLOCK = 2**20
_PAIRS_A_BLOCK = 2**24


@dataclass(frozen=True)
class LeafIndex:
    """The rows of a table, listed by leaf."""

    occupants: Occupants
    rows: Codes  # each member's position in its frame
    outcome: Floats  # ascending; empty if the rows have none
    most_pairs: int  # a bound on the members that one row can meet

    def blocks(self, n_rows: int, n_trees: int, workers: Workers) -> list[slice]:
        """Cut rows into blocks with a bounded number of pairs."""
        most = min(_CELLS_A_BLOCK // n_trees, _PAIRS_A_BLOCK // max(self.most_pairs, 1))
        return ranges(n_rows, most, workers.n_threads if n_rows > 256 else 1)

    def pairs(self, leaves: Codes) -> Pairs:
        """Return the members that share the leaves (rows, trees) of some rows."""
        room, n_members = len(leaves) * self.most_pairs, len(self.rows)
        pairs = Pairs(np.zeros(len(leaves) + 1, np.int64), np.empty(room, np.int32), np.empty(room))
        seen = np.zeros((n_members + 63) // 64, np.int64)
        share_leaves(leaves, self.occupants, np.zeros(n_members), seen, pairs)
        count = pairs.starts[-1]
        return Pairs(pairs.starts, pairs.members[:count], pairs.totals[:count])

    def quantiles(self, leaves: Codes, levels: Floats) -> Floats:
        """Return (rows, levels) for ascending levels."""
        quantiles = np.empty((len(leaves), len(levels)))
        find_quantiles(self.pairs(leaves), self.outcome, levels, quantiles)
        return quantiles


def _list_members(
    model: Model, codes: Codes, data: Dataset | None, workers: Workers
) -> tuple[Offsets, Codes, int]:
    trees = model.stages[0]

    def members(run: slice) -> tuple[np.ndarray, Codes]:
        counts = np.ones((run.stop - run.start, len(codes)), np.uint8)
        if data is not None:
            counts = data.by_row(model.samples.filling(run))
        leaf_starts = trees.leaf_starts[run.start : run.stop + 1]
        starts, rows = Draws(counts, trees.route(codes, run, counts), leaf_starts).members()
        return np.diff(starts), rows

    runs = ranges(trees.n_trees, _CELLS_A_BLOCK // max(len(codes), 1), workers.n_threads)
    sizes, rows = map(np.concatenate, zip(*workers.map(members, runs), strict=True))
    return offsets_of(sizes), rows, min(len(codes), trees.n_trees * int(sizes.max()))


def index_rows(model: Model, codes: Codes, workers: Workers) -> LeafIndex:
    """Index any rows, so that a pair's total is the number of trees in which it shares a leaf."""
    starts, members, most = _list_members(model, codes, None, workers)
    occupants = Occupants(starts, members, np.ones(len(codes)), per_leaf=False)
    return LeafIndex(occupants, np.arange(len(codes), dtype=np.int32), np.empty(0), most)


def index_training(
    model: Model, data: Dataset, kerf: bool, workers: Workers
) -> Iterator[LeafIndex]:
    """Index the rows that fill the leaves, so that totals are in proportion to forest weights.

    It yields the index in the order of each column of the outcome.
    """
    if len(model.stages) > 1:
        raise InputError(
            "A bias-corrected prediction is not a weighted mean of training rows. "
            "Refit with bias_correction=False."
        )
    starts, members, most = _list_members(model, data.codes, data, workers)
    for outcome in data.outcome:
        order = np.argsort(outcome, kind="stable")
        ranks = np.argsort(order).astype(np.int32)
        occupants = Occupants(starts, ranks[members], data.row_weights[order], per_leaf=not kerf)
        yield LeafIndex(occupants, data.positions[order], outcome[order], most)
