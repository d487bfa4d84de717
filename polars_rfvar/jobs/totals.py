"""The jobs that average a forest's estimates over rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled
from polars_rfvar.data.features import values_of
from polars_rfvar.data.groups import key_names
from polars_rfvar.errors import InputError
from polars_rfvar.inference import averages
from polars_rfvar.inference.averages import Totals
from polars_rfvar.jobs.columns import Intervals, schema_of
from polars_rfvar.jobs.scoring import Block, Scoring
from polars_rfvar.jobs.shapes import CELLS, COMPUTED, QUOTED, Reference, TotalJob, refuse_clashes
from polars_rfvar.kernels.numerics.exact import N_PARTS
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import Workers, ranges

_MOST_LEVELS_SHOWN = 200


class Means(TotalJob):
    """The mean estimate of each group, in each of some versions of its rows."""

    difference = False

    def __init__(
        self, scoring: Scoring, intervals: Intervals, by: Any, weights: str | None
    ) -> None:
        self.scoring, self.intervals = replace(scoring, keep_trees=True), intervals
        self.keys, self.weights = key_names(by), weights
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


class Dependence(Means):
    """A version for each value of a grid. `n_points` is None if the caller lists the values."""

    def __init__(
        self,
        scoring: Scoring,
        intervals: Intervals,
        weights: str | None,
        name: str,
        n_points: int | None,
    ) -> None:
        super().__init__(scoring, intervals, None, weights)
        self.feature, self.n_points = scoring.model.roles.feature(name), n_points
        refuse_clashes([name], self.schema)
        self.inputs = [other for other in self.inputs if other != name] or [name]
        self.schema = {name: QUOTED} | self.schema
        listed = Reference("grid", [CELLS], CELLS)
        self.reference = listed if n_points is None else Reference(None, [name], name)

    def learn(self, reference: pl.DataFrame) -> pl.Series:
        values = values_of(reference, reference.columns[0])
        if self.n_points is not None:
            values = self._default_grid(values, self.n_points)
        if values.is_empty():
            raise InputError(
                f"There is no value of {self.feature.name!r} for the grid. Pass some with grid=."
            )
        return values.alias(self.feature.name)

    def _default_grid(self, column: pl.Series, n_points: int) -> pl.Series:
        values = (column.drop_nans() if column.dtype.is_float() else column).drop_nulls()
        distinct = values.unique().sort()
        if self.feature.levels:
            limits.check(
                len(distinct), _MOST_LEVELS_SHOWN, "levels for a default grid", "Pass grid=."
            )
        if self.feature.levels or len(distinct) <= n_points:
            return distinct
        # The outer 2% is left out: the forest has few rows there.
        places = np.linspace(0.02, 0.98, n_points) * (len(values) - 1)
        return values.sort().gather(np.rint(places).astype(np.int64)).unique(maintain_order=True)

    @property
    def n_versions(self) -> int:
        return len(self.learnt)

    def versions(self, batch: pl.DataFrame) -> Iterator[Block[Prediction]]:
        for index in range(self.n_versions):
            values = self.learnt.gather(np.full(batch.height, index))
            yield self.scoring.of(batch, {self.feature.name: values})

    def finish(self, totals: Totals) -> list[pl.Series]:
        grid = self.learnt.gather(np.tile(np.arange(self.n_versions), len(totals)))
        return [grid, *super().finish(totals)]
