"""Tell whether a frame repeats training rows, from a few hashes and no copy of the rows."""

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.data.grid import Columns
from polars_rfvar.trees.streams import hash_rows

Sketches = tuple[tuple[int, ...], ...]
_KEPT, _HASHED_FEATURES = 256, 8


def _hashes(columns: Columns) -> NDArray[np.uint64]:
    hashes = np.empty(len(columns[0]), np.uint64)
    hash_rows(np.column_stack(columns).astype(np.float64).view(np.int32), hashes)
    return hashes >> np.uint64(11)  # exact as a JSON number


def _views(features: Columns, outcome: Floats) -> list[NDArray[np.uint64]]:
    # Two views, so that an edit to either the features or the target hides nothing.
    return [_hashes(features[:_HASHED_FEATURES]), _hashes([outcome])]


def sketch(features: Columns, outcome: Floats) -> Sketches:
    """Keep the smallest hashes of each view in which rows seldom repeat by chance."""
    sketches = []
    for hashes in _views(features, outcome):
        count = min(_KEPT, len(hashes))
        smallest = np.unique(np.partition(hashes, count - 1)[:count])
        sketches.append(tuple(smallest.tolist()) if len(smallest) > 0.95 * count else ())
    return tuple(sketches)


def repeats_training(sketches: Sketches, features: Columns, outcome: Floats) -> bool:
    """Whether most of the rows that the sketches can speak for were training rows."""
    for kept, hashes in zip(sketches, _views(features, outcome), strict=False):
        covered = hashes[hashes <= max(kept, default=0)]
        if len(covered) >= 5 and np.isin(covered, np.array(kept, np.uint64)).mean() > 0.5:
            return True
    return False
