"""The fall in impurity at each split, worked out from the leaves upwards."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel
from polars_rfvar.kernels.routing.splits import FEATURE_SHIFT, LEFT, RIGHT, RULE


@kernel
def add_falls(
    splits: NDArray[np.int32],
    first_split: int,
    first_leaf: int,
    entropy: bool,
    sums: Floats,
    weights: Floats,
    falls: Floats,
) -> None:
    """Add each split's weight times its fall in impurity to `falls`, by feature.

    `sums` (nodes, outputs) and `weights` have room for the splits, and then hold the leaves.
    """
    n_splits = len(splits)
    for index in range(n_splits - 1, -1, -1):
        left, right = splits[index, LEFT], splits[index, RIGHT]
        left = left - first_split if left >= 0 else n_splits + ~left - first_leaf
        right = right - first_split if right >= 0 else n_splits + ~right - first_leaf
        weights[index], fall = weights[left] + weights[right], 0.0
        for output in range(sums.shape[1]):
            sums[index, output] = sums[left, output] + sums[right, output]
            mean = sums[index, output] / weights[index]
            for child in (left, right):
                total = sums[child, output]
                if entropy and total > 0:
                    fall += total * np.log2(total / weights[child] / mean)
                elif not entropy and weights[child] > 0:
                    fall += weights[child] * (total / weights[child] - mean) ** 2
        falls[splits[index, RULE] >> FEATURE_SHIFT] += fall
