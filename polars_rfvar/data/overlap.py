"""Tell whether a frame repeats training rows, from a few hashes and no copy of the rows."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.kernels.numerics.streams import hash_rows

Sketches = tuple[tuple[Annotated[int, Meta(ge=0, lt=2**53)], ...], ...]
_KEPT, _HASHED_FEATURES = 256, 64
_MOST_CHANCE = 0.6  # rows that match this often by chance prove nothing


def _fold(columns: FeatureValues) -> NDArray[np.uint64]:
    folded = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        folded ^= np.ascontiguousarray(column, np.float64).view(np.uint64)
        folded ^= folded >> np.uint64(29)
        folded *= np.uint64(0x9E3779B97F4A7C15)
    return folded


def _views(features: FeatureValues, outcome: Floats) -> list[NDArray[np.uint64]]:
    """Hash whole rows, and also each part, so that an edit to the other part hides nothing."""
    parts, views = [_fold(features[:_HASHED_FEATURES]), _fold([outcome])], []
    for words in (parts[0] + 3 * parts[1], *parts):
        hashes = np.empty(len(outcome), np.uint64)
        hash_rows(words.view(np.int32).reshape(-1, 2), hashes)
        views.append(hashes >> np.uint64(11))  # exact as a JSON number
    return views


def _chance_of_match(kept: NDArray[np.uint64]) -> float:
    """A new row matches about as often as a training row has a twin."""
    return 1 - float((np.unique(kept, return_counts=True)[1] == 1).sum()) / max(len(kept), 1)


def sketch(features: FeatureValues, outcome: Floats) -> Sketches:
    """Keep the smallest hashes of each view."""
    return tuple(map(_smallest, _views(features, outcome)))


def _smallest(hashes: NDArray[np.uint64]) -> tuple[int, ...]:
    count = min(_KEPT, len(hashes))
    kept = np.sort(np.partition(hashes, count - 1)[:count])
    return tuple(kept.tolist()) if _chance_of_match(kept) < _MOST_CHANCE else ()


def joined(first: Sketches, second: Sketches) -> Sketches:
    """The sketches of two tables' rows together."""
    views = zip(first, second, strict=True)
    return tuple(_smallest(np.array(a + b, np.uint64)) if a and b else () for a, b in views)


def repeats_training(sketches: Sketches, features: FeatureValues, outcome: Floats) -> bool:
    """Whether the rows that the sketches can speak for match far more often than by chance."""
    for stored, hashes in zip(sketches, _views(features, outcome), strict=False):
        kept = np.array(stored, np.uint64)
        covered, chance = hashes[hashes <= kept.max(initial=0)], _chance_of_match(kept)
        enough = chance < _MOST_CHANCE and len(covered) >= 5 + 64 * chance / (1 - chance)
        if enough and np.isin(covered, kept).mean() > (1 + chance) / 2:
            return True
    return False


def shares_rows(sketches: Sketches, features: FeatureValues, outcome: Floats) -> bool:
    """Whether more whole rows match than chance explains, however small a part they are."""
    kept = np.array(sketches[0] if sketches else (), np.uint64)
    hashes = _views(features, outcome)[0]
    covered, chance = hashes[hashes <= kept.max(initial=0)], _chance_of_match(kept) + 1 / _KEPT
    variance = len(covered) * chance * (1 + 2 * len(covered) / max(len(kept), 1))
    return bool(np.isin(covered, kept).sum() > 1 + chance * len(covered) + 4 * variance**0.5)
