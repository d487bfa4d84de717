"""Shapley values of some trees, and the rules that carry them over to a prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data.grid import Routed
from polars_rfvar.kernels.compiler.lanes import LANES
from polars_rfvar.kernels.leaves.shapley import (
    Rule,
    Shape,
    add_contributions,
    measure_trees,
    new_trail,
)
from polars_rfvar.model.samples import EVERYTHING
from polars_rfvar.model.trees import Trees

_MOST_POINTS = 64  # exact for 128 features on a path, and to rounding for far more
_PATH_POINTS, _NUDGE = 16, 1e-7


@cache
def _gauss(n_points: int) -> Floats:
    """The points and the weights of the rule on (0, 1)."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return np.array([points + 1, weights]) / 2


@cache
def _rules(most: int) -> Rule:
    return Rule(most, *np.hstack([_gauss(n_points) for n_points in range(1, most + 1)]))


@dataclass(frozen=True)
class Game:
    """Trees, in which a feature that is not known follows the training weight."""

    trees: Trees
    n_features: int

    @cached_property
    def _shape(self) -> Shape:
        trees, covers = self.trees, self.trees.leaves.kerf_weight
        by_tree = (np.empty(trees.n_trees, np.int32) for _ in range(2))
        shape = Shape(covers, np.empty(len(trees.splits)), *by_tree)
        heights = np.empty(np.diff(trees.leaf_starts).max(), np.int32)
        paths = trees.paths(EVERYTHING, Routed.of(np.empty((0, 0), np.int32)))
        measure_trees(paths, heights, np.full(self.n_features, -1, np.int32), shape)
        return shape

    def baselines(self, run: slice, values: Floats) -> Floats:
        """Each tree's mean of `values` (leaves, outputs), which begin at the run's first leaf."""
        starts = self.trees.leaf_starts[run.start : run.stop + 1]
        covers = self._shape.covers[starts[0] : starts[-1], None]
        totals, masses = (
            np.add.reduceat(v, starts[:-1] - starts[0]) for v in (covers * values, covers)
        )
        return totals / np.maximum(masses, 1e-300)

    def contributions(self, run: slice, values: Floats, codes: Codes, n_layers: int) -> Floats:
        """Return (layers, rows, features, outputs). The run's trees add to the layers by turns."""
        depths, n_used = self._shape.depths[run], self._shape.n_used[run]
        rules = _rules(int(np.clip((np.minimum(depths, n_used).max() + 1) // 2, 1, _MOST_POINTS)))
        shape = self._shape._replace(depths=depths, n_used=n_used)
        paths = self.trees.paths(run, Routed.of(codes))
        trail = new_trail(self.n_features, depths.max(), rules.most)
        columns, sizes = (
            np.pad(codes.T.ravel(), (0, LANES)),
            (n_layers, self.n_features, len(codes)),
        )
        out = np.zeros((values.shape[1], n_layers * codes.size + LANES))
        for own, part in zip(np.ascontiguousarray(values.T), out, strict=True):
            add_contributions(paths, shape, own, columns, rules, trail, sizes, part)
        return out[:, :-LANES].reshape(len(out), *sizes).transpose(1, 3, 2, 0)


def carried(
    function: Callable[[Floats], Floats], start: Floats, end: Floats, parts: Floats
) -> Floats:
    """Multiply `parts` (layers, rows, terms, sums) by a function's mean slope on the straight way
    from `start` to each row's `end`. The first term is the baseline, and takes the slope there."""
    width = parts.shape[-1]
    nudges = _NUDGE * np.eye(1 + width, width, -1)

    def slopes(sums: Floats) -> Floats:
        found = function((sums[:, None] + nudges).reshape(-1, width))
        found = found.reshape(len(sums), 1 + width, found.shape[1])
        return (found[:, 1:] - found[:, :1]) / _NUDGE

    along = sum(weight * slopes(start + t * (end - start)) for t, weight in _gauss(_PATH_POINTS).T)
    assert isinstance(along, np.ndarray)
    result = np.zeros((*parts.shape[:-1], along.shape[-1]))
    at_start = slopes(start[None])
    for index in range(width):  # a matrix product would make a row's last bits depend on its batch
        result[:, :, :1] += parts[:, :, :1, [index]] * at_start[:, None, index]
        result[:, :, 1:] += parts[:, :, 1:, [index]] * along[:, None, index]
    return result


def total_of(parts: Floats) -> Floats:
    """Sum (..., terms, outputs) over the terms, in order."""
    return np.cumsum(parts, axis=-2)[..., -1, :]


def adding_up_to(prediction: Floats, parts: Floats) -> Floats:
    """Share what `parts` (rows, terms, outputs) miss among the features, by their sizes."""
    sizes = np.abs(parts)
    sizes[:, 0] = 0
    sizes[:, 0] = total_of(sizes) == 0
    return parts + sizes / total_of(sizes)[:, None] * (prediction - total_of(parts))[:, None]
