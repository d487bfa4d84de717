"""From leaves to the forest's estimate, and each tree's deviation from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats
from polars_rfvar.data.target import Target
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.kernels.leaves.readout import Sums, read_steps, read_values
from polars_rfvar.parallel import SERIAL, Workers, ranges

_CELLS_A_BLOCK = 3_000_000
_MOST_ROWS_A_BLOCK = 16_384
_NO_NOISE = np.empty(0, np.float32)


@dataclass(frozen=True)
class Quantity:
    """What is read from the leaves: one number, each class's share, or survival at some times."""

    target: Target
    times: Floats = field(default_factory=lambda: np.empty(0))  # ascending
    kerf: bool = False

    @property
    def from_steps(self) -> bool:
        return self.target.many_classes or len(self.times) > 0

    @property
    def width(self) -> int:
        return len(self.times) or (len(self.target.classes) if self.from_steps else 1)

    @property
    def centre(self) -> float:
        return 0.0 if self.from_steps else self.target.centre

    @property
    def unit(self) -> float:
        return 1.0 if self.from_steps else self.target.unit

    def of_residuals(self) -> "Quantity":
        """The same reading of the trees that correct a bias."""
        return replace(self, target=replace(self.target, centre=0.0))

    def blocks(
        self,
        n_rows: int,
        n_trees: int,
        workers: Workers,
        keep_trees: bool,
        split_small: bool = False,
    ) -> list[slice]:
        """Cut rows into blocks. Each block reads the whole forest, so they are large."""
        most = _CELLS_A_BLOCK // (n_trees * (self.width if keep_trees else 1))
        most = min(max(most, 1), _MOST_ROWS_A_BLOCK)
        return ranges(n_rows, most, workers.n_threads if split_small or n_rows > most else 1)


@dataclass(frozen=True)
class Outputs:
    """Predictions, as `(value - centre) / unit`."""

    estimate: Floats  # (rows, outputs); NaN where no tree has a say
    deviations: Floats  # (trees, rows, outputs), with mean 0 over trees; no trees unless kept
    usable: Counts | None = None  # (trees, rows); deviations are 0 where this is
    noise: Floats | None = None  # (rows,): the out-of-bag error of the training rows nearby


def new_sums(n_rows: int, width: int, n_kept: int = 0) -> Sums:
    totals = np.zeros((n_rows, width)), np.zeros(n_rows), np.zeros(n_rows)
    return Sums(*totals, n_kept > 0, np.empty((n_kept, n_rows, width)), np.empty((n_kept, n_rows)))


def add_leaves(
    trees: Ensemble,
    leaves: Codes,
    quantity: Quantity,
    sums: Sums,
    skips: bool,
    with_noise: bool = False,
) -> bool:
    """Add the leaves' predictions to `sums`. Returns whether the trees' weights may differ."""
    weights = trees.kerf_weight if quantity.kerf else trees.weight
    uneven = skips or len(weights) > 0
    if quantity.from_steps:
        read_steps(leaves, trees.step_starts, trees.steps, quantity.times, weights, sums)
        return uneven
    noise, scale = trees.noise if with_noise else _NO_NOISE, 1 / quantity.unit
    read_values(leaves, trees.value, quantity.centre, scale, noise, weights, uneven, sums)
    if not uneven:
        sums.weight[:] += len(leaves)
    return uneven


def mean_of(sums: Sums) -> Floats:
    return sums.total / np.where(sums.weight > 0, sums.weight, np.nan)[:, None]


def _read_leaves(
    trees: Ensemble,
    leaves: Codes,
    quantity: Quantity,
    usable: Counts | None,
    keep_trees: bool,
    with_noise: bool,
) -> Outputs:
    """Average the leaves by their weights, and linearise that ratio to get the deviations."""
    n_trees, n_rows = leaves.shape
    sums, with_noise = (
        new_sums(n_rows, quantity.width, n_trees * keep_trees),
        with_noise and len(trees.noise) > 0,
    )
    uneven = add_leaves(trees, leaves, quantity, sums, usable is not None, with_noise)
    estimate, deviations, weight = (
        mean_of(sums),
        sums.each,
        np.where(sums.weight > 0, sums.weight, np.nan),
    )
    if keep_trees and uneven:
        deviations -= sums.each_weight[:, :, None] * estimate
        deviations *= ((n_trees if usable is None else usable.sum(axis=0)) / weight)[:, None]
    elif keep_trees:
        deviations -= estimate
    return Outputs(estimate, deviations, usable, sums.noise / weight if with_noise else None)


def evaluate(
    stages: Sequence[Ensemble],
    codes: Codes,
    quantity: Quantity,
    usable: Counts | None = None,
    keep_trees: bool = False,
    with_noise: bool = False,
    workers: Workers = SERIAL,
) -> Outputs:
    """Predict one block of rows, from all the trees or only the usable ones."""
    parts = []
    for trees, read in zip(stages, (quantity, quantity.of_residuals()), strict=False):
        leaves = trees.route(codes, wanted=usable, workers=workers)
        parts.append(_read_leaves(trees, leaves, read, usable, keep_trees, with_noise))
    outputs, *corrections = parts
    for added in corrections:
        outputs.estimate[:] += added.estimate
        outputs.deviations[:] += added.deviations
    return outputs
