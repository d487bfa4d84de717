"""The traversal: from rows of codes to leaves.

Hundreds of walkers advance a step at a time. Their loads do not wait for each other and no
branch depends on the data, so one row through many trees is as fast as many rows through one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.trees.jit import helper, inlined, kernel
from polars_rfvar.trees.lanes import LANES, highest_bit, lane_bits, load, store
from polars_rfvar.trees.pointers import Pointer, advance, raw
from polars_rfvar.trees.splits import (
    ANYTHING,
    COMPLETE,
    CUT,
    FEATURE_SHIFT,
    LEFT,
    ORDERED,
    RULE,
    WIDTH,
    goes_right,
)
from polars_rfvar.trees.workspace import aligned

WALKERS = 256
SKIPPED = -1  # in place of a leaf, for a row that a tree was not asked about


class Paths(NamedTuple):
    """The shape of some trees."""

    splits: Pointer  # int32 (splits, WIDTH)
    sets: Pointer
    handles: int
    roots: Pointer
    leaf_starts: Pointer  # each tree's first leaf, then the number of leaves


class Walkers(NamedTuple):
    """Rows on their way down. Holds up to 2 * WALKERS."""

    nodes: Pointer
    offsets: Pointer  # where the row's codes begin
    cells: Pointer  # where its leaf is to be written


def new_walkers() -> Walkers:
    return Walkers(*(aligned(2 * WALKERS + 64, dtype) for dtype in ("i4", "i8", "i4")))


@inlined
def _step(paths: Paths, codes: Pointer, walkers: Walkers, count: int, handles: int) -> None:
    for i in range(count):
        split = advance(paths.splits, np.int64(walkers.nodes[i]) * WIDTH)
        rule = np.uint32(split[RULE])
        code = codes[walkers.offsets[i] + (rule >> FEATURE_SHIFT)]
        walkers.nodes[i] = split[LEFT + goes_right(rule, split[CUT], code, paths.sets, handles)]


@inlined
def _retire(walkers: Walkers, count: int, leaves: Pointer) -> int:
    """Record the walkers that have reached a leaf, and fill their places from the end."""
    nodes, offsets, cells = walkers
    for first in range(count, count + 4 * LANES, LANES):
        store(nodes, first, 0)
    for first in range((count - 1) & -64, -1, -64):
        arrived = 0
        for part in range(0, 64, LANES):
            arrived |= lane_bits(load(nodes, first + part) < 0) << part
        while arrived:
            bit = highest_bit(arrived)
            arrived ^= 1 << bit
            i, count = first + bit, count - 1
            leaves[cells[i]] = ~nodes[i]
            nodes[i], offsets[i], cells[i] = nodes[count], offsets[count], cells[count]
    return count


@helper
def walk(
    paths: Paths, codes: Pointer, walkers: Walkers, count: int, until: int, leaves: Pointer
) -> int:
    """Advance `count` walkers until at most `until` are still on their way; return how many."""
    count = _retire(walkers, count, leaves)
    while count > until:
        if paths.handles == COMPLETE:
            _step(paths, codes, walkers, count, COMPLETE)
        elif paths.handles == ORDERED:
            _step(paths, codes, walkers, count, ORDERED)
        else:
            _step(paths, codes, walkers, count, ANYTHING)
        count = _retire(walkers, count, leaves)
    return count


@kernel
def route(
    trees: Paths,
    codes: NDArray[np.int32],
    wanted: NDArray[np.uint8],
    scratch: Walkers,
    leaves: NDArray[np.int32],
) -> None:
    """Fill `leaves` (trees, rows). If `wanted` is not empty, skip the cells where it is 0."""
    n_trees, n_rows = leaves.shape
    paths, walkers, found, width = raw(trees), raw(scratch), raw(leaves), codes.shape[1]
    everything, count = wanted.size == 0, 0
    for tree in range(n_trees):
        root = paths.roots[tree]
        for first in range(0, n_rows, WALKERS):
            for row in range(first, min(first + WALKERS, n_rows)):
                cell = tree * n_rows + row
                walkers.nodes[count], walkers.offsets[count] = root, row * width
                walkers.cells[count], found[cell] = cell, SKIPPED
                count += everything or raw(wanted)[cell] != 0
            if count >= WALKERS:
                count = walk(paths, raw(codes), walkers, count, WALKERS // 2, found)
    walk(paths, raw(codes), walkers, count, 0, found)
