"""The thresholds that turn each ordered feature's values into integer codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Codes, Floats, Offsets, offsets_of
from polars_rfvar.kernels.compiler.lanes import LANES, aligned
from polars_rfvar.kernels.routing.bins import (
    MOST_LAYERS,
    Index,
    apply_thresholds,
    index_thresholds,
    rank_sorted,
)
from polars_rfvar.parallel import Workers, ranges

FeatureValues = Sequence[NDArray[Any]]
_BLOCK_CELLS = 2**18


@dataclass(frozen=True)
class Grid:
    """A value is at most a feature's `c`th threshold exactly when its code is at most `c`."""

    thresholds: Floats
    starts: Offsets  # each feature's first threshold
    n_codes: Codes  # 0 for an ordered feature

    @classmethod
    def of(cls, thresholds: Sequence[Floats], n_codes: Codes) -> "Grid":
        return cls(np.concatenate(thresholds), offsets_of(list(map(len, thresholds))), n_codes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, (self.thresholds, self.starts, self.n_codes)  # the index must be aligned

    @cached_property
    def _index(self) -> Index:
        width = len(self.n_codes)
        keys = aligned(
            len(self.thresholds) * LANES // (LANES - 1) + width * MOST_LAYERS * LANES, "f8"
        )
        index = Index(keys, np.empty((width, MOST_LAYERS), np.int64), np.empty(width, np.int64))
        index_thresholds(self.thresholds, self.starts, index)
        return index

    def encode(self, columns: FeatureValues, rows: slice) -> Codes:
        """Return the codes (rows, features) of some rows."""
        block = np.array([column[rows] for column in columns], np.float64)
        codes = np.empty(block.shape[::-1], np.int32)
        scratch = np.empty(256, np.int64)
        apply_thresholds(block, self._index, self.n_codes, scratch, codes)
        return codes

    def encode_all(self, columns: FeatureValues, workers: Workers) -> Codes:
        blocks = ranges(len(columns[0]), max(256, _BLOCK_CELLS // len(columns)))
        parts = workers.map(lambda rows: self.encode(columns, rows), blocks or [slice(0)])
        return np.concatenate(list(parts))


def rank_columns(columns: FeatureValues, n_codes: Codes, workers: Workers) -> tuple[Grid, Codes]:
    """Put a threshold between every two distinct values, and return the codes too."""
    codes = np.zeros((len(columns), len(columns[0])), np.int32)

    def rank(feature: int) -> Floats:
        values = np.array(columns[feature], np.float64)
        missing = np.isnan(values)
        if n_codes[feature] or missing.all():
            codes[feature] = np.where(missing, 0, values)
            return np.empty(0)
        if missing.any():  # NaN would put the sort on its slow path
            present = np.flatnonzero(~missing)
            order = present[np.argsort(values[present])]
        else:
            order = np.argsort(values)
        thresholds = np.empty(len(order))
        return thresholds[: rank_sorted(values, order, codes[feature], thresholds)]

    def rank_some(features: slice) -> list[Floats]:
        return [rank(feature) for feature in range(len(columns))[features]]

    parts = workers.map(rank_some, ranges(len(columns), _BLOCK_CELLS // codes.shape[1]))
    thresholds = [table for part in parts for table in part]
    return Grid.of(thresholds, n_codes), np.ascontiguousarray(codes.T)


def finite_range(values: NDArray[Any]) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)


def even_grid(columns: FeatureValues, n_steps: int) -> Grid:
    """Cut each feature's range into equal steps."""
    shares = np.arange(1, n_steps) / n_steps
    spans = map(finite_range, columns)
    thresholds = [2 * (low / 2 + shares * (high / 2 - low / 2)) for low, high in spans]
    return Grid.of(thresholds, np.zeros(len(columns), np.int32))
