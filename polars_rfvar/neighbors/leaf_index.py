"""Which rows of one table share leaves with the rows of another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats, offsets_of
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.grid import Routed
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.leaves.pairs import Occupants, Pairs, find_quantiles, share_leaves
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.model import Model
from polars_rfvar.model.trees import Trees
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


class Members(NamedTuple):
    """Rows listed by leaf."""

    sizes: np.ndarray
    rows: Codes


def _list_members(
    trees: Trees,
    chosen: slice,
    codes: Codes,
    counts_of: Callable[[slice], Counts],
    workers: Workers,
) -> Members:
    routed = Routed.for_trees(codes, chosen.stop - chosen.start)

    def members(own: slice) -> tuple[np.ndarray, Codes]:
        run = slice(chosen.start + own.start, chosen.start + own.stop)
        counts, leaf_starts = counts_of(own), trees.leaf_starts[run.start : run.stop + 1]
        starts, rows = Draws(counts, trees.route(routed, run, counts), leaf_starts).members()
        return np.diff(starts), rows

    most = _CELLS_A_BLOCK // max(len(codes), 1)
    runs = ranges(chosen.stop - chosen.start, most, workers.n_threads)
    return Members(*map(np.concatenate, zip(*workers.map(members, runs), strict=True)))


def _most_pairs(model: Model, sizes: np.ndarray, n_rows: int) -> int:
    return min(n_rows, model.settings.n_estimators * int(sizes.max()))


def index_rows(model: Model, codes: Codes, workers: Workers) -> LeafIndex:
    """Index any rows, so that a pair's total is the number of trees in which it shares a leaf."""

    def once(run: slice) -> Counts:
        return np.ones((run.stop - run.start, len(codes)), np.uint8)

    trees = model.stages[0]
    sizes, members = _list_members(trees, slice(0, trees.n_trees), codes, once, workers)
    occupants = Occupants(offsets_of(sizes), members, np.ones(len(codes)), per_leaf=False)
    positions = np.arange(len(codes), dtype=np.int32)
    return LeafIndex(occupants, positions, np.empty(0), _most_pairs(model, sizes, len(codes)))


def members_of(model: Model, bag: Bag, data: Dataset, workers: Workers) -> Members:
    """List the rows that fill the leaves of a bag's trees."""
    if len(model.stages) > 1:
        raise InputError(
            "A bias-corrected prediction is not a weighted mean of training rows. "
            "Refit with bias_correction=False."
        )
    return _list_members(
        model.stages[0],
        bag.trees,
        data.codes,
        lambda run: data.by_row(bag.samples.filling(run)),
        workers,
    )


def index_training(
    model: Model, bags: list[tuple[Dataset, Members]], kerf: bool
) -> Iterator[LeafIndex]:
    """Index each bag's members, so that totals are in proportion to forest weights.

    It yields the index in the order of each column of the outcome.
    """
    parts, members = zip(*bags, strict=True)
    data, firsts = Dataset.concatenate(parts), offsets_of([own.n_rows for own in parts])
    sizes = np.concatenate([own.sizes for own in members])
    for outcome in data.outcome:
        order = np.argsort(outcome, kind="stable")
        ranks = np.argsort(order).astype(np.int32)
        listed = np.concatenate(
            [ranks[first:][own.rows] for first, own in zip(firsts, members, strict=False)]
        )
        occupants = Occupants(offsets_of(sizes), listed, data.row_weights[order], per_leaf=not kerf)
        most = _most_pairs(model, sizes, data.n_rows)
        yield LeafIndex(occupants, data.positions[order], outcome[order], most)
