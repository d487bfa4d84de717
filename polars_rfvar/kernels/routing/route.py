"""The traversal: from rows of codes to leaves.

Where there are many rows, they are swept through the top of each tree. From there on, hundreds of
walkers advance a step at a time. Their loads do not wait for each other and no branch depends on
the data, so one row through many trees is nearly as fast as many rows through one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined, kernel
from polars_rfvar.kernels.compiler.lanes import (
    LANES,
    aligned,
    compress,
    count_bits,
    gather,
    gather_records,
    highest_bit,
    lane_bits,
    lane_numbers,
    load,
    store,
    where,
)
from polars_rfvar.kernels.compiler.native import HAS_AVX512
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, prefetch, raw
from polars_rfvar.kernels.routing.splits import (
    ANYTHING,
    CATEGORICAL,
    COMPLETE,
    FEATURE_SHIFT,
    MISSING_RIGHT,
    ORDERED,
    WIDTH,
    goes_right,
)
from polars_rfvar.kernels.routing.sweep import (
    MOST_SWEPT,
    PLAN_SIZE,
    REACH,
    RUN,
    count_splits,
    plan_sweep,
    sweep,
)

WALKERS = 256
SKIPPED = -1  # in place of a leaf, for a row that a tree was not asked about
_ROWS_IN_CACHE = 8192  # they go through every tree before the next ones start
_ROOM = 2 * WALKERS + 5 * LANES


class Paths(NamedTuple):
    """The shape of some trees."""

    splits: Pointer  # int32 (splits, WIDTH)
    sets: Pointer
    handles: int
    row_step: int  # from one code to the next row's,
    feature_step: int  # and to the next feature's
    splits_a_tree: int
    cold: bool  # whether a tree is too large, or the rows too few, to fetch it whole
    roots: Pointer
    leaf_starts: Pointer  # each tree's first leaf, then the number of leaves


class Walkers(NamedTuple):
    """Rows on their way down. Holds up to 2 * WALKERS."""

    nodes: Pointer
    offsets: Pointer  # where the row's codes begin
    cells: Pointer  # where its leaf is to be written
    fetched: Pointer
    exits: Pointer  # of a sweep
    plan: Pointer
    ahead: Pointer  # what is still to be fetched of the next tree: from, to


def new_walkers() -> Walkers:
    block = aligned(9 * _ROOM + PLAN_SIZE, np.int32)
    nodes, offsets, cells, fetched, exits, plan = (block[n * _ROOM :] for n in (0, 1, 2, 3, 8, 9))
    return Walkers(nodes, offsets, cells, fetched, exits, plan, np.zeros(2, np.int64))


@inlined
def _fetch_splits(paths: Paths, walkers: Walkers, count: int) -> None:
    """The first half of a step. Short chains of loads keep more of them in flight."""
    store(walkers.nodes, count, 0)  # the last vector's spare lanes must point somewhere
    store(walkers.offsets, count, 0)
    for i in range(count if paths.cold else 0):
        prefetch(paths.splits, as_int(walkers.nodes[i]) * WIDTH)
    ahead, stop = walkers.ahead[0], walkers.ahead[1]
    walkers.ahead[0] += 2 * count
    for i in range(0, count, LANES):
        if ahead + 2 * i < stop:  # a little at a time, or the loads that are needed now would wait
            prefetch(paths.splits, ahead + 2 * i)
            prefetch(paths.splits, ahead + 2 * i + LANES)
        rule, cut, left, right = gather_records(paths.splits, advance(walkers.nodes, i))
        fetched = advance(walkers.fetched, 5 * i)
        store(fetched, 0, load(walkers.offsets, i) + (rule >> FEATURE_SHIFT) * paths.feature_step)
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
def _retire_each(walkers: Walkers, count: int, leaves: Pointer) -> int:
    nodes, offsets, cells = walkers.nodes, walkers.offsets, walkers.cells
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


@inlined
def _retire_together(walkers: Walkers, count: int, leaves: Pointer) -> int:
    found, places, kept, n_found = walkers.fetched, advance(walkers.fetched, _ROOM), 0, 0
    for i in range(0, count, LANES):
        nodes, cells = load(walkers.nodes, i), load(walkers.cells, i)
        inside = lane_numbers() < count - i
        going, arrived = inside & (nodes >= 0), inside & (nodes < 0)
        store(walkers.offsets, kept, compress(load(walkers.offsets, i), going))
        store(walkers.nodes, kept, compress(nodes, going))
        store(walkers.cells, kept, compress(cells, going))
        store(found, n_found, compress(nodes * -1 - 1, arrived))
        store(places, n_found, compress(cells, arrived))
        kept += count_bits(lane_bits(going))
        n_found += count_bits(lane_bits(arrived))
    for i in range(n_found):
        leaves[places[i]] = found[i]
    return kept


# Record the walkers that have reached a leaf, close up their places, and return how many are left.
_retire = _retire_together if HAS_AVX512 else _retire_each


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


@inlined
def _plan(paths: Paths, root: int, n_rows: int, sparse: bool, plan: Pointer) -> tuple[int, bool]:
    """Return how many of a tree's splits to sweep, and whether that is all of them."""
    size, least = 0, 1
    if paths.row_step == 1 and n_rows >= RUN:
        size = count_splits(paths.splits, root)
        if size > min(MOST_SWEPT, n_rows // 2):
            least = 1 + size * (1 + sparse) // REACH
    count = plan_sweep(paths.splits, root, size, least, paths.feature_step, plan)
    return count, count == size > 0 or root < 0


@inlined
def _aim_ahead(paths: Paths, tree: int, walkers: Walkers) -> None:
    walkers.ahead[0] = as_int(paths.roots[tree]) * WIDTH
    walkers.ahead[1] = walkers.ahead[0] + paths.splits_a_tree * WIDTH * (not paths.cold)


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
    paths, walkers, found, count = raw(trees), raw(scratch), raw(leaves), 0
    flags = CATEGORICAL + MISSING_RIGHT * (paths.handles != COMPLETE)
    n_blocks = (n_rows + _ROWS_IN_CACHE - 1) // _ROWS_IN_CACHE
    block_size = (n_rows // max(n_blocks, 1) // RUN + 1) * RUN
    for turn in range(n_blocks * n_trees):
        tree, block = turn % n_trees, turn // n_trees * block_size
        n_swept, is_whole = _plan(paths, paths.roots[tree], n_rows, wanted.size > 0, walkers.plan)
        _aim_ahead(paths, (tree + 1) % n_trees, walkers)
        for first in range(block, min(block + block_size, n_rows), RUN):
            start, size = max(min(first, n_rows - RUN), 0), min(RUN, n_rows - first)
            own = advance(raw(codes), start)
            sweep(walkers.plan, n_swept, own, paths.sets, flags, walkers.exits)
            exits, base = advance(walkers.exits, first - start), tree * n_rows + first
            nodes, cells = advance(walkers.nodes, count), advance(walkers.cells, count)
            if wanted.size:
                kept = 0
                for i in range(size):
                    nodes[kept], cells[kept], found[base + i] = exits[i], base + i, SKIPPED
                    kept += raw(wanted)[base + i] != 0
                size = kept
            elif is_whole:
                for i in range(size):
                    found[base + i] = ~exits[i]
                continue
            for i in range(0, size, LANES):
                if not wanted.size:
                    store(nodes, i, load(exits, i))
                    store(cells, i, lane_numbers() + (base + i))
                store(walkers.offsets, count + i, (load(cells, i) - tree * n_rows) * paths.row_step)
            count += size
            if count >= WALKERS:
                count = walk(paths, raw(codes), walkers, count, WALKERS // 2, found)
    walk(paths, raw(codes), walkers, count, 0, found)
