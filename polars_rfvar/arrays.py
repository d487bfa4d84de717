"""Names for the array types that pass between modules."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.int32]
Offsets = NDArray[np.int64]
Counts = NDArray[np.uint8]
Mask = NDArray[np.bool_]
NamedArrays = dict[str, NDArray[Any]]

NOTHING: Floats = np.empty(0)


def offsets_of(sizes: NDArray[np.integer] | list[int]) -> Offsets:
    """Return where each of some consecutive runs starts, then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def totals_of(parts: Iterable[list[Floats]]) -> list[Floats]:
    """Add lists of arrays place by place, as they come, so that the parts are not all held."""
    return reduce(lambda totals, own: list(map(add, totals, own, strict=True)), parts)


def by_blocks(reduction: np.ufunc, matrix: Floats, starts: np.ndarray) -> Floats:
    """Reduce each block of a square matrix, whose rows and columns are cut at `starts`."""
    return reduction.reduceat(reduction.reduceat(matrix, starts), starts, axis=1)
