"""The traversal: from rows of codes to leaves.

Hundreds of walkers advance a step at a time. Their loads do not wait for each other and no
branch depends on the data, so one row through many trees is as fast as many rows through one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined, kernel
from polars_rfvar.kernels.compiler.lanes import (
    LANES,
    aligned,
    gather,
    gather_records,
    highest_bit,
    lane_bits,
    lane_numbers,
    load,
    store,
    where,
)
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, prefetch, raw
from polars_rfvar.kernels.routing.splits import (
    ANYTHING,
    COMPLETE,
    FEATURE_SHIFT,
    ORDERED,
    WIDTH,
    goes_right,
)

WALKERS = 256
SKIPPED = -1  # in place of a leaf, for a row that a tree was not asked about
_ROOM = 2 * WALKERS + 5 * LANES


class Paths(NamedTuple):
    """The shape of some trees."""

    splits: Pointer  # int32 (splits, WIDTH)
    sets: Pointer
    handles: int
    cold: bool  # whether most splits will not be in the cache
    roots: Pointer
    leaf_starts: Pointer  # each tree's first leaf, then the number of leaves


class Walkers(NamedTuple):
    """Rows on their way down. Holds up to 2 * WALKERS."""

    nodes: Pointer
    offsets: Pointer  # where the row's codes begin
    cells: Pointer  # where its leaf is to be written
    fetched: Pointer


def new_walkers() -> Walkers:
    block = aligned(8 * _ROOM, np.int32)
    return Walkers(block, block[_ROOM:], block[2 * _ROOM :], block[3 * _ROOM :])


@inlined
def _fetch_splits(paths: Paths, walkers: Walkers, count: int) -> None:
    """The first half of a step. Short chains of loads keep more of them in flight."""
    store(walkers.nodes, count, 0)  # the last vector's spare lanes must point somewhere
    store(walkers.offsets, count, 0)
    for i in range(count if paths.cold else 0):
        prefetch(paths.splits, as_int(walkers.nodes[i]) * WIDTH)
    for i in range(0, count, LANES):
        rule, cut, left, right = gather_records(paths.splits, advance(walkers.nodes, i))
        fetched = advance(walkers.fetched, 5 * i)
        store(fetched, 0, load(walkers.offsets, i) + (rule >> FEATURE_SHIFT))
        store(fetched, LANES, rule)
        store(fetched, 2 * LANES, cut)
        store(fetched, 3 * LANES, left)
        store(fetched, 4 * LANES, right)


@inlined
def _descend(paths: Paths, codes: Pointer, walkers: Walkers, count: int, handles: int) -> None:
    for i in range(0, count, LANES):
        fetched = advance(walkers.fetched, 5 * i)
        rule, cut, code = load(fetched, LANES), load(fetched, 2 * LANES), gather(codes, fetched)
        side = goes_right(rule, cut, code, paths.sets, fetched, handles)
        store(walkers.nodes, i, where(side > 0, load(fetched, 4 * LANES), load(fetched, 3 * LANES)))


@inlined
def _retire(walkers: Walkers, count: int, leaves: Pointer) -> int:
    """Record the walkers that have reached a leaf, and fill their places from the end."""
    nodes, offsets, cells, _ = walkers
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
    while True:
        count = _retire(walkers, count, leaves)
        if count <= until:
            return count
        _fetch_splits(paths, walkers, count)
        if paths.handles == COMPLETE:
            _descend(paths, codes, walkers, count, COMPLETE)
        elif paths.handles == ORDERED:
            _descend(paths, codes, walkers, count, ORDERED)
        else:
            _descend(paths, codes, walkers, count, ANYTHING)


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
    count = 0
    for tree in range(n_trees):
        root, base = paths.roots[tree], tree * n_rows
        for first in range(0, n_rows, WALKERS):
            size, cells = min(WALKERS, n_rows - first), advance(walkers.cells, count)
            if wanted.size:
                kept = 0
                for cell in range(base + first, base + first + size):
                    cells[kept], found[cell] = cell, SKIPPED
                    kept += raw(wanted)[cell] != 0
                size = kept
            for i in range(0, size, LANES):
                if not wanted.size:
                    store(cells, i, lane_numbers() + (base + first + i))
                store(walkers.nodes, count + i, root)
                store(walkers.offsets, count + i, (load(cells, i) - base) * width)
            count += size
            if count >= WALKERS:
                count = walk(paths, raw(codes), walkers, count, WALKERS // 2, found)
    walk(paths, raw(codes), walkers, count, 0, found)
