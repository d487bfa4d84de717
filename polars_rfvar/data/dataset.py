"""Labelled rows as arrays, in an order that does not depend on the frame's."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import NOTHING, Codes, Counts, Floats, Mask, offsets_of
from polars_rfvar.data.grid import Grid, Routed, by_feature
from polars_rfvar.data.overlap import Sketches
from polars_rfvar.kernels.compiler.lanes import LANES
from polars_rfvar.kernels.numerics.streams import hash_rows


def take_codes(codes: Codes, rows: NDArray[Any]) -> Codes:
    """Copy rows of codes, with the room past the end that the grower's vector loads need."""
    shape = len(rows), codes.shape[1]
    padded = np.zeros(shape[0] * shape[1] + LANES, np.int32)
    return np.take(codes, rows, axis=0, out=padded[:-LANES].reshape(shape), mode="clip")


def row_hashes(codes: Codes) -> NDArray[np.uint64]:
    hashes = np.empty(len(codes), np.uint64)
    hash_rows(codes, hashes)
    return hashes


def count_units(n_rows: int, clusters: Codes | None) -> int:
    """A unit is what is sampled: a cluster or, without clusters, a row."""
    return n_rows if clusters is None else int(clusters.max()) + 1


def coarsen(values: Floats) -> Floats:
    """Round to 32 significant bits, which removes the rounding left by a change of units."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.rint(mantissa * 2.0**32), exponent - 32)


@dataclass(frozen=True)
class Dataset:
    """Rows sorted by class or time, where the task has one, then by a hash of their features."""

    grid: Grid
    codes: Codes  # (rows, features)
    outcome: Floats  # (columns, rows), as the task reads them
    weight: Floats  # at most 1; empty if rows count equally
    clusters: Codes | None  # numbered from 0
    positions: Codes  # where each row was in the frame; equal only for copies of one row
    sketches: Sketches = ()
    directions: tuple[
        int, ...
    ] = ()  # for each feature, if any: the way that it may move the output
    parts: Floats = field(default_factory=lambda: NOTHING)  # (columns, rows): see `Task.centred`
    level_counts: tuple[Floats, ...] = ()  # only in a first shard: the whole table's, by feature

    @property
    def n_rows(self) -> int:
        return len(self.codes)

    @cached_property
    def n_units(self) -> int:
        return count_units(self.n_rows, self.clusters)

    @cached_property
    def padded_codes(self) -> Codes:
        """The codes, flat, with the room that `take_codes` left. A pickle loses it."""
        whole = self.codes.base
        is_padded = isinstance(whole, np.ndarray) and whole.shape == (self.codes.size + LANES,)
        return whole if is_padded else np.pad(self.codes.ravel(), (0, LANES))  # type: ignore[return-value]

    @cached_property
    def by_feature(self) -> Codes:
        """The same codes, with each feature's side by side."""
        return by_feature(self.codes)

    @cached_property
    def routed(self) -> Routed:
        return Routed.of(self.by_feature)

    @cached_property
    def any_missing(self) -> bool:
        return not self.codes.all()

    @cached_property
    def row_weights(self) -> Floats:
        return self.weight if len(self.weight) else np.ones(self.n_rows)

    def fingerprint(self, labels: tuple[Any, ...]) -> str:
        """Identify the rows. `labels` are what the outcome's numbers stand for, if anything."""
        digest = hashlib.sha256(self.codes.data)
        for part in (self.outcome, self.weight, self.clusters):
            digest.update(b"" if part is None else part.data)
        digest.update(repr(labels).encode())
        digest.update(self.grid.thresholds.view(np.uint64).sum().tobytes())
        return digest.hexdigest()

    def variance_of_mean(self, residuals: Floats) -> float:
        terms = np.nan_to_num(residuals) * self.row_weights / self.row_weights.sum()
        totals = terms if self.clusters is None else np.bincount(self.clusters, terms)
        return float((totals**2).sum())

    def by_row(self, by_unit: Counts) -> Counts:
        """Spread a (trees, units) matrix over the rows."""
        return by_unit if self.clusters is None else np.take(by_unit, self.clusters, axis=1)

    def without_features(self) -> Dataset:
        """For measures, which read only the outcome and the weights."""
        codes, grid = np.empty((self.n_rows, 0), np.int32), Grid.of([NOTHING], self.grid.n_codes)
        return replace(self, grid=grid, codes=codes, clusters=None)

    @classmethod
    def concatenate(cls, shards: Sequence[Dataset]) -> Dataset:
        """Join shards that have no features."""
        first, is_weighted = shards[0], any(len(own.weight) for own in shards)
        starts = offsets_of([own.n_units for own in shards]).tolist()
        clusters = [
            c + s for own, s in zip(shards, starts, strict=False) if (c := own.clusters) is not None
        ]
        return replace(
            first,
            codes=np.concatenate([own.codes for own in shards]),
            outcome=np.hstack([own.outcome for own in shards]),
            weight=np.hstack([own.row_weights for own in shards]) if is_weighted else NOTHING,
            clusters=np.hstack(clusters) if clusters else None,
            positions=np.hstack([own.positions for own in shards]),
            parts=np.hstack([own.parts for own in shards]),
        )

    def take(self, rows: NDArray[Any] | Mask) -> Dataset:
        """Keep the given rows, in the given order."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        clusters = self.clusters
        if clusters is not None:
            clusters = np.unique(clusters[rows], return_inverse=True)[1].astype(np.int32)
        return replace(
            self,
            codes=take_codes(self.codes, rows),
            outcome=np.take(self.outcome, rows, axis=1),
            weight=self.weight[rows] if len(self.weight) else NOTHING,
            clusters=clusters,
            positions=self.positions[rows],
            parts=self.parts[:, rows] if self.parts.size else NOTHING,
        )
