"""Bound leaves' values, so that each tree is monotone in some features."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.routing.splits import ABOVE_ALL, CUT, FEATURE_SHIFT, LEFT, RIGHT, RULE

TOTAL, MASS, LOW, HIGH = range(4)


@kernel
def bound_leaves(splits: NDArray[np.int32], directions: NDArray[np.int32], nodes: Floats) -> None:
    """Fill LOW and HIGH of `nodes`, which has room for the splits and then holds the leaves.

    A split on a directed feature keeps its two sides apart, at the middle of their means. If those
    are in the wrong order, it is at their joint mean.
    """
    n_splits = len(splits)
    for index in range(n_splits - 1, -1, -1):
        for child in (splits[index, LEFT], splits[index, RIGHT]):
            child = child if child >= 0 else n_splits + ~child
            nodes[index, TOTAL] += nodes[child, TOTAL]
            nodes[index, MASS] += nodes[child, MASS]
    for index in range(n_splits):
        lower, upper = splits[index, LEFT], splits[index, RIGHT]
        lower = lower if lower >= 0 else n_splits + ~lower
        upper = upper if upper >= 0 else n_splits + ~upper
        low, high = nodes[index, LOW], nodes[index, HIGH]
        for child in (lower, upper):
            nodes[child, LOW], nodes[child, HIGH] = low, high
            if nodes[child, MASS] == 0:  # too light to move a mean, and it has its parent's
                nodes[child, MASS] = 1e-30 * nodes[index, MASS] + 1e-250
                nodes[child, TOTAL] = nodes[child, MASS] * (
                    nodes[index, TOTAL] / nodes[index, MASS]
                )
        direction = directions[splits[index, RULE] >> FEATURE_SHIFT]
        if direction == 0 or splits[index, CUT] == ABOVE_ALL:  # missing has no place in the order
            continue
        if direction < 0:
            lower, upper = upper, lower
        first = nodes[lower, TOTAL] / nodes[lower, MASS]
        second = nodes[upper, TOTAL] / nodes[upper, MASS]
        if first > second:
            first = second = nodes[index, TOTAL] / nodes[index, MASS]
        middle = min(max(first, low), high) / 2 + min(max(second, low), high) / 2
        nodes[lower, HIGH], nodes[upper, LOW] = middle, middle
