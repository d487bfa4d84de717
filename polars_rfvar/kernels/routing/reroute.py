"""Find the leaves that rows reach once a group of features is shuffled among them.

Only rows whose path meets the group move, and they restart where it first does. With the rows
sorted by leaf, those under any split are one contiguous run.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import helper, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw
from polars_rfvar.kernels.numerics import streams
from polars_rfvar.kernels.routing.route import WALKERS, Paths, Walkers, walk
from polars_rfvar.kernels.routing.splits import FEATURE_SHIFT, LEFT, RIGHT, RULE, WIDTH


class Groups(NamedTuple):
    """The features that are shuffled together."""

    starts: Pointer
    features: Pointer
    conditional: bool
    cells: Pointer  # (groups, rows): if conditional, rows swap only within a cell, below `rows`


class Scratch(NamedTuple):
    """A place is a position in `rows`, the tree's scored rows sorted by leaf."""

    stream: Pointer
    codes: Pointer  # the codes of `rows`
    first_split: Pointer  # a list of splits for each feature, in depth-first order
    next_split: Pointer
    run_start: Pointer  # the places under each split
    run_stop: Pointer
    leaf_start: Pointer
    rows: Pointer
    shuffled: Pointer  # the places in a random order
    position: Pointer  # its inverse
    donors: Pointer
    last_in_cell: Pointer
    restart: Pointer  # the split that each moving place restarts from; -1 for the others
    moving: Pointer


def new_scratch(n_rows: int, n_features: int, n_leaves: int) -> Scratch:
    sizes = [n_rows * n_features, n_features, *[n_leaves + 2] * 4, *[n_rows + 1] * 7]
    scratch = Scratch(np.empty(1, np.uint64), *(np.empty(size, np.int32) for size in sizes))
    scratch.restart[:] = -1
    return scratch


@helper
def _sort_rows(found: Pointer, n_rows: int, first: int, n_leaves: int, work: Scratch) -> int:
    starts, size = work.leaf_start, 0
    for leaf in range(n_leaves + 2):
        starts[leaf] = 0
    for row in range(n_rows):
        work.moving[size] = row
        size += found[row] >= 0
    for i in range(size):
        starts[found[work.moving[i]] - first + 2] += 1
    for leaf in range(n_leaves):
        starts[leaf + 2] += starts[leaf + 1]
    for i in range(size):
        cursor = advance(starts, found[work.moving[i]] - first + 1)
        work.rows[cursor[0]] = work.moving[i]
        cursor[0] += 1
    return size


@helper
def _index_splits(paths: Paths, tree: int, width: int, work: Scratch) -> None:
    first_leaf, root = paths.leaf_starts[tree], paths.roots[tree]
    for feature in range(width):
        work.first_split[feature] = -1
    for index in range(paths.leaf_starts[tree + 1] - first_leaf - 2, -1, -1):
        split = advance(paths.splits, (root + index) * WIDTH)
        left, right, feature = split[LEFT], split[RIGHT], split[RULE] >> FEATURE_SHIFT
        starts = advance(work.leaf_start, -first_leaf)
        work.run_start[index] = starts[~left] if left < 0 else work.run_start[left - root]
        work.run_stop[index] = starts[~right + 1] if right < 0 else work.run_stop[right - root]
        work.next_split[index], work.first_split[feature] = work.first_split[feature], index


@helper
def _find_moving(features: Pointer, n_features: int, work: Scratch) -> int:
    count = 0
    for member in range(n_features):
        split, covered = work.first_split[features[member]], 0
        while split >= 0:
            for place in range(max(covered, work.run_start[split]), work.run_stop[split]):
                earlier = work.restart[place]
                work.restart[place] = split if earlier < 0 else min(split, earlier)
                work.moving[count] = place
                count += earlier < 0
            split, covered = work.next_split[split], max(covered, work.run_stop[split])
    return count


@helper
def _choose_donors(groups: Groups, cells: Pointer, size: int, count: int, work: Scratch) -> None:
    """Give each moving place another row's values, by rotating a random order."""
    if groups.conditional:
        for i in range(2 * size):  # the first lap finds each cell's last row
            place = work.shuffled[i - size if i >= size else i]
            last = advance(work.last_in_cell, cells[work.rows[place]])
            work.donors[place], last[0] = last[0], work.rows[place]
        return
    turn = 1 + streams.below(work.stream, size - 1)
    for i in range(count):
        other = work.position[work.moving[i]] + turn
        work.donors[work.moving[i]] = work.rows[work.shuffled[other - size * (other >= size)]]


@helper
def _copy_codes(
    codes: Pointer, width: int, feature: int, sources: Pointer, count: int, work: Scratch
) -> None:
    for i in range(count):
        place = work.moving[i]
        work.codes[place * width + feature] = codes[sources[place] * width + feature]


@helper
def _walk_moving(
    paths: Paths, root: int, width: int, count: int, work: Scratch, walkers: Walkers, out: Pointer
) -> None:
    waiting = 0
    for i in range(count):
        place = work.moving[i]
        walkers.nodes[waiting], walkers.offsets[waiting] = root + work.restart[place], place * width
        walkers.cells[waiting], work.restart[place] = work.rows[place], -1
        waiting += 1
        if waiting == WALKERS or i == count - 1:
            waiting = walk(paths, work.codes, walkers, waiting, WALKERS // 2 * (i < count - 1), out)


@kernel
def reroute(
    trees: Paths,
    matrix: NDArray[np.int32],
    terms: Groups,
    seed: int,
    first_tree: int,
    scratch: Scratch,
    walkers: Walkers,
    leaves: NDArray[np.int32],
) -> None:
    """Update `leaves` (trees, 1 + groups, rows), whose versions all start as the true leaves."""
    n_trees, n_versions, n_rows = leaves.shape
    paths, groups, work, codes = raw(trees), raw(terms), raw(scratch), raw(matrix)
    width = matrix.shape[1]
    for tree in range(n_trees):
        found, first = advance(raw(leaves), tree * n_versions * n_rows), paths.leaf_starts[tree]
        size = _sort_rows(found, n_rows, first, paths.leaf_starts[tree + 1] - first, work)
        _index_splits(paths, tree, width, work)
        streams.start(work.stream, seed, first_tree + tree)
        for place in range(size):
            work.shuffled[place] = place
            for feature in range(width):
                work.codes[place * width + feature] = codes[work.rows[place] * width + feature]
        streams.shuffle(work.stream, work.shuffled, 0, size, size)
        for i in range(size):
            work.position[work.shuffled[i]] = i
        for group in range(n_versions - 1):
            features = advance(groups.features, groups.starts[group])
            n_features = groups.starts[group + 1] - groups.starts[group]
            count = _find_moving(features, n_features, work)
            _choose_donors(groups, advance(groups.cells, group * n_rows), size, count, work)
            for member in range(n_features):
                _copy_codes(codes, width, features[member], work.donors, count, work)
            out = advance(found, (group + 1) * n_rows)
            _walk_moving(paths, paths.roots[tree], width, count, work, raw(walkers), out)
            for member in range(n_features):
                _copy_codes(codes, width, features[member], work.rows, count, work)
