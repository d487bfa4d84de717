"""The thresholds that turn each ordered feature's values into integer codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from polars_rfvar import limits
from polars_rfvar.arrays import Codes, Floats, Offsets, offsets_of
from polars_rfvar.kernels.compiler.lanes import LANES, aligned
from polars_rfvar.kernels.routing.bins import (
    MOST_LAYERS,
    Index,
    apply_thresholds,
    index_thresholds,
    rank_sorted,
)
from polars_rfvar.kernels.routing.sweep import RUN
from polars_rfvar.parallel import SERIAL, Workers, ranges

FeatureValues = Sequence[NDArray[Any]]
_BLOCK_CELLS, _CELLS_IN_CACHE = 2**18, 2**16
_FEATURES_A_TREE = 4
_PADDING = np.zeros(LANES)


@dataclass(frozen=True)
class Grid:
    """A value is at most a feature's `c`th threshold exactly when its code is at most `c`."""

    thresholds: Floats
    starts: Offsets  # each feature's first threshold
    n_codes: Codes  # 0 for an ordered feature

    @classmethod
    def of(cls, thresholds: Sequence[Floats], n_codes: Codes) -> Grid:
        return cls(np.concatenate(thresholds), offsets_of(list(map(len, thresholds))), n_codes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, (self.thresholds, self.starts, self.n_codes)  # the index must be aligned

    @cached_property
    def _index(self) -> Index:
        width = len(self.n_codes)
        keys = aligned(
            len(self.thresholds) * LANES // (LANES - 1) + width * MOST_LAYERS * LANES, "f8"
        )
        index = Index(
            keys, np.empty((width, MOST_LAYERS), np.int64), *np.empty((2, width), np.int64)
        )
        index_thresholds(self.thresholds, self.starts, index)
        return index

    def encode(self, columns: FeatureValues, rows: slice, workers: Workers = SERIAL) -> Codes:
        """Return the codes (rows, features) of some rows, laid out as `by_feature` does."""
        parts = [column[rows] for column in columns]
        n_rows, index = len(parts[0]), self._index
        codes = _room_by_feature(n_rows, len(parts))

        def fill(run: slice) -> None:
            values = np.concatenate([*parts[run], _PADDING], dtype=np.float64)
            features, scratch = (run.start, run.stop), np.empty(256, np.int32)
            apply_thresholds(values, n_rows, features, index, self.n_codes, scratch, codes)

        list(workers.map(fill, ranges(len(parts), _CELLS_IN_CACHE // max(n_rows, 1))))
        return codes[:, :n_rows].T

    def encode_all(self, columns: FeatureValues, workers: Workers) -> Codes:
        """The same for every row, laid out by row."""
        codes = np.empty((len(columns[0]), len(columns)), np.int32)

        def fill(rows: slice) -> None:
            codes[rows] = self.encode(columns, rows)

        list(workers.map(fill, ranges(len(codes), max(256, _BLOCK_CELLS // len(columns)))))
        return codes


def _room_by_feature(n_rows: int, width: int) -> Codes:
    """An odd number of vectors for each feature, or they would vie for the same cache lines."""
    step = LANES * (-(-n_rows // LANES) | 1)
    return aligned(width * step, np.int32)[: width * step].reshape(width, step)


def by_feature(codes: Codes) -> Codes:
    """Lay codes (rows, features) out with each feature's side by side, which is faster to route."""
    if codes.strides[0] == codes.itemsize:
        return codes
    copy = _room_by_feature(*codes.shape)[:, : len(codes)].T
    for rows in ranges(len(codes), max(256, _CELLS_IN_CACHE // codes.shape[1])):
        copy[rows] = codes[rows]
    return copy


class Routed(NamedTuple):
    """Codes in either layout, as the traversal reads them."""

    cells: Codes  # flat
    n_rows: int
    row_step: int
    feature_step: int
    any_missing: bool

    @classmethod
    def of(cls, codes: Codes) -> Routed:
        limits.check(codes.size, limits.TRAINING_CELLS, "rows times features", "Use fewer rows.")
        n_rows, width = codes.shape
        steps = [stride // codes.itemsize for stride in codes.strides]
        size = 1 + (n_rows - 1) * steps[0] + (width - 1) * steps[1] if codes.size else 0
        cells = as_strided(codes, (size,), (codes.itemsize,))
        return cls(cells, n_rows, steps[0], steps[1], not codes.min(initial=1))

    @classmethod
    def for_trees(cls, codes: Codes, n_trees: int) -> Routed:
        """Lay the codes out by feature, if so many trees would repay the copy."""
        repays = len(codes) >= RUN and _FEATURES_A_TREE * n_trees >= codes.shape[1]
        return cls.of(by_feature(codes) if repays else codes)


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
