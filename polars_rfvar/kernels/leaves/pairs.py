"""Add up, for each row, the other rows that share its leaves."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.lanes import highest_bit
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, prefetch, raw


class Occupants(NamedTuple):
    """The members of each leaf: `members[starts[leaf]:starts[leaf + 1]]`."""

    starts: Pointer
    members: Pointer
    weight: Pointer  # a member
    per_leaf: bool  # whether a leaf's members divide one share between them


class Pairs(NamedTuple):
    """For each row, its members in ascending order and their totals."""

    starts: Pointer
    members: Pointer
    totals: Pointer


@kernel
def share_leaves(
    leaves: NDArray[np.int32],
    leaf_members: Occupants,
    tally: Floats,
    seen: NDArray[np.int64],
    pairs: Pairs,
) -> None:
    """Fill `pairs` from `leaves` (rows, trees). `tally` and the bitset `seen` stay zeroed."""
    n_rows, n_trees = leaves.shape
    inside, out, sums, bits, count = raw(leaf_members), raw(pairs), raw(tally), raw(seen), 0
    for row in range(n_rows):
        found = advance(raw(leaves), row * n_trees)
        for tree in range(n_trees):
            prefetch(inside.starts, found[min(tree + 32, n_trees - 1)])
            prefetch(inside.members, inside.starts[max(found[min(tree + 16, n_trees - 1)], 0)])
            if found[tree] < 0:
                continue
            first, stop = inside.starts[found[tree]], inside.starts[found[tree] + 1]
            share = 1 / (stop - first) if inside.per_leaf else 1.0
            for place in range(first, stop):
                member = inside.members[place]
                sums[member] += share
                bits[member >> 6] |= 1 << (member & 63)
        for word in range(len(seen)):
            while bits[word]:
                member = word * 64 + highest_bit(bits[word] & -bits[word])
                bits[word] &= bits[word] - 1
                out.members[count], out.totals[count] = member, sums[member] * inside.weight[member]
                sums[member], count = 0, count + 1
        out.starts[row + 1] = count


@kernel
def find_quantiles(pairs: Pairs, values: Floats, levels: Floats, quantiles: Floats) -> None:
    """Find the least of the ascending `values` whose share of weight reaches each level."""
    for row in range(len(quantiles)):
        place, stop = pairs.starts[row], pairs.starts[row + 1]
        whole, reached = 0.0, 0.0
        for other in range(place, stop):
            whole += pairs.totals[other]
        for index in range(len(levels)):
            wanted = levels[index] * whole * (1 - 1e-12)
            while place < stop - 1 and reached + pairs.totals[place] < wanted:
                place, reached = place + 1, reached + pairs.totals[place]
            quantiles[row, index] = values[pairs.members[place]] if place < stop else np.nan
