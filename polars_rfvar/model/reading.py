"""From leaves to the forest's estimate, and each tree's deviation from it."""

from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Codes, Counts, Floats
from polars_rfvar.kernels.leaves.readout import Sums
from polars_rfvar.model.model import Model
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import SERIAL, Workers, ranges
from polars_rfvar.tasks.estimand import Estimand

_CELLS_A_BLOCK = 3_000_000
_MOST_ROWS_A_BLOCK = 16_384


@dataclass(frozen=True)
class Prediction:
    """An estimand's outputs for some rows, as `(value - centre) / unit`."""

    estimate: Floats  # (rows, outputs); NaN where no tree has a say
    deviations: Floats  # (trees, rows, outputs), with mean 0 over trees; no trees unless kept
    usable: Counts | None = None  # (trees, rows); deviations are 0 where this is
    noise: Floats | None = None  # (rows, outputs): the out-of-bag error of nearby training rows
    doubt: Floats | None = None  # (rows, outputs): the variance from unknown or novel values

    def only(self, outputs: list[int]) -> Prediction:
        if len(outputs) == self.estimate.shape[1]:
            return self
        noise, doubt = (
            None if part is None else part[:, outputs] for part in (self.noise, self.doubt)
        )
        deviations = self.deviations.take(outputs, axis=2)
        return Prediction(self.estimate[:, outputs], deviations, self.usable, noise, doubt)


def row_blocks(n_rows: int, cells_a_row: int, workers: Workers, split_small: bool) -> list[slice]:
    """Cut rows into blocks. Each block reads the whole forest, so they are large."""
    most = min(max(_CELLS_A_BLOCK // cells_a_row, 1), _MOST_ROWS_A_BLOCK)
    return ranges(n_rows, most, workers.n_free if split_small or n_rows > most else 1)


def new_sums(n_rows: int, width: int, n_kept: int = 0) -> Sums:
    totals = np.zeros((n_rows, width)), np.zeros(n_rows), np.zeros((n_rows, width))
    return Sums(*totals, n_kept > 0, np.empty((n_kept, n_rows, width)), np.empty((n_kept, n_rows)))


def mean_of(sums: Sums) -> Floats:
    return sums.total / np.where(sums.weight > 0, sums.weight, np.nan)[:, None]


def _read_stage(
    trees: Trees,
    codes: Codes,
    estimand: Estimand,
    usable: Counts | None,
    keep_trees: bool,
    with_noise: bool,
    workers: Workers,
) -> Prediction:
    """Average the leaves by their weights, and linearise that ratio to get the deviations."""
    n_trees, with_noise = trees.n_trees, with_noise and len(trees.leaves["noise"]) > 0
    sums = new_sums(len(codes), estimand.width, n_trees * keep_trees)
    for run, reached in trees.routes(codes, workers, usable):
        own = sums._replace(each=sums.each[run], each_weight=sums.each_weight[run])
        uneven = estimand.add(trees.leaves, reached, own, usable is not None, with_noise)
    weight = np.where(sums.weight > 0, sums.weight, np.nan)[:, None]
    means, deviations = sums.total / weight, sums.each
    if keep_trees and uneven:
        deviations -= sums.each_weight[:, :, None] * means
        deviations *= (n_trees if usable is None else usable.sum(axis=0)[:, None]) / weight
    elif keep_trees:
        deviations -= means
    return Prediction(means, deviations, usable, sums.noise / weight if with_noise else None)


def read_forest(
    model: Model,
    codes: Codes,
    estimand: Estimand,
    usable: Counts | None = None,
    keep_trees: bool = False,
    with_noise: bool = False,
    workers: Workers = SERIAL,
) -> Prediction:
    """Predict one block of rows, from all the trees or only the usable ones."""

    def read(stage: int) -> Prediction:
        trees, own = model.stages[stage], estimand.of_stage(stage)
        return _read_stage(trees, codes, own, usable, keep_trees, with_noise, workers)

    total = read(0)
    for added in map(read, range(1, len(model.stages))):
        total.estimate[:] += added.estimate
        total.deviations[:] += added.deviations
    (estimate, gradient) = estimand.link(total.estimate)
    deviations = total.deviations
    noise = total.noise
    if gradient is not None:  # a matrix product would make a row's last bits depend on its batch
        terms = (deviations[:, :, [s]] * gradient[:, s] for s in range(estimand.width))
        deviations = sum(terms, np.zeros(1))
    return Prediction(estimate, deviations, usable, noise).only(estimand.kept)
