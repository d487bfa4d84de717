"""Draw the units (rows, or clusters of rows) that each tree is grown on."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import advance, raw
from polars_rfvar.kernels.numerics import streams

DISJOINT, WITH_REPLACEMENT, WITHIN_A_HALF, AROUND_AN_ANCHOR = range(4)


@kernel
def draw_counts(
    scheme: int,
    n_draws: int,
    group_size: int,
    seed: int,
    first_tree: int,
    state: NDArray[np.uint64],
    scratch: NDArray[np.int32],
    counts: NDArray[np.uint8],
) -> None:
    """Fill the zeroed `counts` (trees, units). `first_tree` must begin a group."""
    n_trees, n_units = counts.shape
    stream, units = raw(state), raw(scratch)
    for tree in range(n_trees):
        member, drawn = tree % group_size, advance(raw(counts), tree * n_units)
        if member == 0:
            streams.start(stream, seed, first_tree + tree)
            for unit in range(n_units):
                units[unit] = unit
        if scheme == WITH_REPLACEMENT:
            for _ in range(n_draws):
                drawn[streams.below(stream, n_units)] += 1
            continue
        first, shared, pool = member * n_draws, 0, n_units
        if scheme == WITHIN_A_HALF:
            first, pool = 0, n_units // 2
            streams.shuffle(stream, units, 0, pool * (member == 0), n_units)
        elif scheme == AROUND_AN_ANCHOR:
            first, shared = 0, min(member, 1)
        streams.shuffle(stream, units, first + shared, first + n_draws, pool)
        for place in range(first, first + n_draws):
            drawn[units[place]] = 1


@kernel
def hold_back_half(
    counts: NDArray[np.uint8],
    seed: int,
    first_tree: int,
    state: NDArray[np.uint64],
    held: NDArray[np.uint8],
) -> None:
    """Mark in `held` a random half, rounded up, of the units that each tree drew."""
    n_trees, n_units = counts.shape
    for tree in range(n_trees):
        streams.start(raw(state), seed, first_tree + tree)
        left = 0
        for unit in range(n_units):
            left += counts[tree, unit] > 0
        needed = (left + 1) // 2
        for unit in range(n_units):
            drawn = counts[tree, unit] > 0
            chosen = drawn & (streams.below(raw(state), left) < needed)
            held[tree, unit] = chosen
            left, needed = left - drawn, needed - chosen


def counts_of(
    scheme: int, n_draws: int, group_size: int, seed: int, trees: slice, n_units: int
) -> NDArray[np.uint8]:
    """Return how often each of a run of trees draws each unit."""
    counts = np.zeros((trees.stop - trees.start, n_units), np.uint8)
    state, scratch = np.empty(1, np.uint64), np.empty(n_units, np.int32)
    draw_counts(scheme, n_draws, group_size, seed, trees.start, state, scratch, counts)
    return counts


@kernel
def _shuffle_all(items: NDArray[np.int32], seed: int, state: NDArray[np.uint64]) -> None:
    streams.start(raw(state), seed, 0)
    streams.shuffle(raw(state), raw(items), 0, len(items), len(items))


def permutation(size: int, seed: int) -> NDArray[np.int32]:
    """Return 0 to `size - 1` in a random order."""
    items = np.arange(size, dtype=np.int32)
    _shuffle_all(items, seed, np.empty(1, np.uint64))
    return items


@kernel
def thin(
    allowed: NDArray[np.uint8], share: float, seed: int, first_tree: int, state: NDArray[np.uint64]
) -> None:
    """Keep each draw of `allowed` (trees, rows) with chance `share`."""
    n_trees, n_rows = allowed.shape
    for tree in range(n_trees):
        streams.start(raw(state), seed, first_tree + tree)
        for row in range(n_rows):
            allowed[tree, row] &= streams.below(raw(state), 2**24) < share * 2**24
