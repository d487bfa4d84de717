"""The jobs that average a forest's estimates over rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled
from polars_rfvar.data.groups import key_names
from polars_rfvar.inference import averages
from polars_rfvar.inference.averages import Totals
from polars_rfvar.jobs.columns import Intervals, schema_of
from polars_rfvar.jobs.scoring import Block, Scoring
from polars_rfvar.jobs.shapes import COMPUTED, TotalJob
from polars_rfvar.kernels.numerics.exact import N_PARTS
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import Workers, ranges


class Means(TotalJob):
    """The mean estimate of each group, in each of some versions of its rows."""

    difference = False

    def __init__(
        self, scoring: Scoring, intervals: Intervals, by: Any, weights: str | None
    ) -> None:
        self.scoring, self.intervals = replace(scoring, keep_trees=True), intervals
        self.keys, self.weights = key_names(by), weights
        self.reads_plain_trees = scoring.reads_plain_trees
        self.inputs = [*scoring.model.roles.feature_names, *[COMPUTED] * self.difference]
        self.schema = schema_of(scoring.estimand, intervals.stems)

    @property
    def n_versions(self) -> int:
        return 1

    def versions(self, batch: pl.DataFrame) -> Iterator[Block[Prediction]]:
        yield self.scoring.of(batch)

    @property
    def totals_shape(self) -> tuple[int, ...]:
        layers = averages.FIRST_TREE + self.scoring.n_layers
        return self.n_versions, layers, len(self.scoring.estimand.kept), N_PARTS

    def add_up(
        self, batch: pl.DataFrame, groups: np.ndarray, largest: float, totals: Totals
    ) -> None:
        order, weights = np.argsort(groups, kind="stable"), np.ones(batch.height)
        batch, groups = batch[order], groups[order]
        if self.weights is not None:  # at most 1, by a power of two so that nothing is rounded
            weights = np.ldexp(labelled.read_weights(batch, self.weights), -np.frexp(largest)[1])
            labelled.require_some_weight(self.weights, largest)

        def total(predict: Block[Prediction], rows: slice, workers: Workers) -> tuple[Any, Totals]:
            present, firsts = np.unique(groups[rows], return_index=True)
            starts = np.append(firsts, rows.stop - rows.start)
            return present, averages.add_up(predict(rows, workers), weights[rows], starts)

        for version, predict in enumerate(self.versions(batch)):
            for present, part in self.scoring.map_blocks(batch.height, partial(total, predict)):
                totals[present, version] += part

    def finish(self, totals: Totals) -> list[pl.Series]:
        def measure(groups: slice, version: int) -> Floats:
            means = averages.means_of(totals[groups, version])
            estimate = (
                means.estimate
                if self.difference
                else self.scoring.estimand.in_order(means.estimate)
            )
            return np.stack([estimate, self.intervals.estimator.of_averages(means)])

        runs = ranges(len(totals), 2**21 // math.prod(self.totals_shape[1:])) or [slice(0)]
        parts = [np.stack([measure(r, v) for v in range(self.n_versions)], axis=2) for r in runs]
        measures = np.concatenate(parts, axis=1).reshape(2, -1, totals.shape[-2])
        return self.intervals.columns(measures, self.difference)


class MeanDifferences(Means):
    difference = True

    def rehearse(self, no_rows: pl.DataFrame) -> None:
        self.scoring.of_differences(no_rows)

    def versions(self, batch: pl.DataFrame) -> Iterator[Block[Prediction]]:
        yield self.scoring.of_differences(batch)
