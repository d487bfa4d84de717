"""Scornet's kernel estimators for infinite centred and uniform forests."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data.grid import FeatureValues, finite_range
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.compiler.lanes import LANES
from polars_rfvar.kernels.numerics.closed_forms import closed_form
from polars_rfvar.parallel import Workers, ranges

_LEFT_OUT_ROWS = 1000
_WORK_A_BLOCK = 2**22
_OTHERS_A_PIECE = 2**15


@lru_cache(maxsize=8)
def _binomial(n_features: int, depth: int) -> Floats:
    chance = 1 / np.arange(1, n_features + 1)[:, None, None]
    cuts, here = np.arange(depth + 1)[:, None], np.arange(depth + 1)
    ways = np.array([[math.comb(m, part) for part in here] for m in here], np.float64)
    return ways * chance**here * (1 - chance) ** np.maximum(cuts - here, 0)


def _at_every_depth(points: Floats, others: Floats, kernel: str, depth: int) -> Floats:
    values = np.empty((len(points), depth + 1, len(others)))
    scratch = np.zeros(2 * (depth + 1) * LANES)
    closed_form(
        points, others, kernel == "centered", _binomial(points.shape[1], depth), scratch, values
    )
    return values


def _blocks(n_points: int, others: Floats, depth: int) -> list[slice]:
    return ranges(n_points, _WORK_A_BLOCK // max(others.size * (depth + 1), 1))


def kernel_matrix(points: Any, others: Any, kernel: str, depth: int) -> Floats:
    checks.integer("depth", depth, 0, limits.KERF_DEPTH)
    points, others = (np.array(rows, np.float64, order="C", ndmin=2) for rows in (points, others))
    if points.ndim != 2 or others.shape[1:] != points.shape[1:] or not points.shape[1]:
        raise InputError(
            f"The points need the same features, but are {points.shape} and {others.shape}."
        )
    if any(((rows < 0) | (rows > 1)).any() for rows in (points, others)):
        raise InputError("The points must lie in [0, 1]. Scale each feature by its range.")
    limits.check(
        len(points) * len(others),
        limits.PAIRS,
        "pairs",
        "Pass fewer points at a time.",
        bytes_each=8,
    )
    matrix = np.empty((len(points), len(others)))
    for block in _blocks(len(points), others, depth):
        matrix[block] = _at_every_depth(points[block], others, kernel, depth)[:, depth]
    return matrix


def centered_kernel(x: Any, z: Any, depth: int) -> Floats:
    """The chance that a centred tree of this depth puts two points in one cell.

    `x` and `z` are (points, features) in [0, 1]. The result has a row for each point of `x`.
    """
    return kernel_matrix(x, z, "centered", depth)


def uniform_kernel(x: Any, z: Any, depth: int) -> Floats:
    """The chance that a uniform tree of this depth puts the origin and |x - z| in one cell.

    `x` and `z` are (points, features) in [0, 1]. The result has a row for each point of `x`.
    """
    return kernel_matrix(x, z, "uniform", depth)


@dataclass(frozen=True)
class Smoother:
    """Training rows, scaled to the unit cube."""

    kernel: str
    spans: Floats  # (2, features): half of each low end and half of each width
    points: Floats
    outcome: Floats

    @classmethod
    def of(cls, columns: FeatureValues, outcome: Floats, kernel: str) -> Smoother:
        low, high = np.array([finite_range(column) for column in columns]).T / 2
        spans = np.stack([low, np.where(high > low, high - low, np.inf)])
        points = _scale(columns, spans)
        order = np.lexsort([outcome, *points.T])  # sums must not follow the frame's order
        return cls(kernel, spans, points[order], outcome[order])

    def _sums(
        self, points: Floats, depth: int, own: np.ndarray | None = None
    ) -> tuple[Floats, Floats]:
        total, mass = np.zeros((2, len(points), depth + 1))
        for piece in ranges(len(self.points), _OTHERS_A_PIECE):
            values = _at_every_depth(points, self.points[piece], self.kernel, depth)
            if own is not None:
                here = (piece.start <= own) & (own < piece.stop)
                values[here, :, own[here] - piece.start] = 0
            mass += values.sum(axis=2)
            values *= self.outcome[piece] - self.outcome[0]
            total += values.sum(axis=2)
        return total, np.where(mass > 1e-13, mass, np.nan)

    def predict(self, columns: FeatureValues, depth: int, workers: Workers) -> Floats:
        """Return NaN where no training row shares a cell."""
        points = _scale(columns, self.spans)
        blocks = _blocks(len(points), self.points, depth)
        parts = workers.map(lambda block: self._sums(points[block], depth), blocks, "KeRF")
        means = [total[:, depth] / mass[:, depth] for total, mass in parts]
        return np.concatenate([np.empty(0), *means]) + self.outcome[0]

    def left_out_errors(self, workers: Workers) -> Floats:
        """The leave-one-out mean squared error at each depth. A row left alone gets the mean."""
        n_rows = len(self.points)
        depth = min(2 * n_rows.bit_length(), limits.KERF_DEPTH)
        rows = np.unique(np.arange(_LEFT_OUT_ROWS) * n_rows // _LEFT_OUT_ROWS)

        def errors(block: slice) -> Floats:
            own = rows[block]
            total, mass = self._sums(self.points[own], depth, own)
            means = np.where(np.isnan(mass), total[:, :1] / mass[:, :1], total / mass)
            return (means - (self.outcome[own] - self.outcome[0])[:, None]) ** 2

        blocks = _blocks(len(rows), self.points, depth)
        return np.concatenate(list(workers.map(errors, blocks, "Choosing the depth"))).mean(axis=0)


def _scale(columns: FeatureValues, spans: Floats) -> Floats:
    halves = np.column_stack(columns).astype(np.float64) / 2 - spans[0]
    with np.errstate(invalid="ignore"):
        return np.clip(halves / spans[1], 0, 1)
