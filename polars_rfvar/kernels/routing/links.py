"""Check and convert the child numbers of trees that come from outside."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.compiler.pointers import raw
from polars_rfvar.kernels.routing.splits import LEFT, RIGHT, WIDTH


@kernel
def link_children(
    leaf_starts: NDArray[np.int32],
    stack: NDArray[np.int64],
    splits: NDArray[np.int32],
    roots: NDArray[np.int32],
) -> bool:
    """Turn children numbered within their tree (splits, then leaves) into the traversal's form.

    Returns False unless each tree numbers its splits and its leaves depth first, left before
    right. That rules out cycles, shared or lost nodes, and numbers out of range.
    """
    slots = raw(splits)
    for tree in range(len(roots)):
        first_leaf, first_split = leaf_starts[tree], leaf_starts[tree] - tree
        n_splits = leaf_starts[tree + 1] - first_leaf - 1
        roots[tree] = first_split if n_splits else ~first_leaf
        if n_splits == 0:
            continue
        stack[0], stack[1] = first_split * WIDTH + RIGHT, first_split * WIDTH + LEFT
        top, next_split, next_leaf = 2, 1, 0
        while top:
            top -= 1
            slot = stack[top]
            if slots[slot] == next_split < n_splits:
                slots[slot] = first_split + next_split
                stack[top], stack[top + 1] = slots[slot] * WIDTH + RIGHT, slots[slot] * WIDTH + LEFT
                top, next_split = top + 2, next_split + 1
            elif slots[slot] == n_splits + next_leaf:
                slots[slot] = ~(first_leaf + next_leaf)
                next_leaf += 1
            else:
                return False
        if next_split != n_splits:
            return False
    return True
