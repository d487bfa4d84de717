"""The jobs that add a forest's estimates to each row."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.jobs.columns import Intervals, in_units, schema_of
from polars_rfvar.jobs.scoring import Scoring
from polars_rfvar.jobs.shapes import COMPUTED, RowJob
from polars_rfvar.model.reading import Prediction


class Predictor(RowJob):
    """Estimates alone. Subclasses say what else is measured, and how it is shown."""

    stems: tuple[str, ...] = ("estimate",)

    def __init__(self, scoring: Scoring) -> None:
        self.scoring, self.inputs = scoring, scoring.model.roles.feature_names
        self.reads_plain_trees = scoring.reads_plain_trees
        self.schema = scoring.estimand.verdict_schema | schema_of(scoring.estimand, self.stems)

    def measure(self, found: Prediction) -> Floats:
        """Return (measures, rows, outputs), with the estimate first."""
        return found.estimate[None]

    def show(self, measures: Floats) -> list[pl.Series]:
        columns: dict[str, Floats] = {}
        for shown, _, values in in_units(self.scoring.estimand, measures):
            columns |= {stem + shown.suffix: v for stem, v in zip(self.stems, values, strict=True)}
        return as_series(columns)

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        measures = self.scoring.measure_rows(batch, self.measure, self.needs_all_rows)
        return [*self.scoring.estimand.verdicts(measures[0]), *self.show(measures)]


class ErrorPredictor(Predictor):
    """Estimates with standard errors and confidence intervals."""

    def __init__(self, scoring: Scoring, intervals: Intervals) -> None:
        self.intervals, self.stems = intervals, intervals.stems
        super().__init__(replace(scoring, keep_trees=True, with_noise=True))

    def measure(self, found: Prediction) -> Floats:
        return np.stack([found.estimate, self.intervals.estimator.of_points(found)])

    def show(self, measures: Floats) -> list[pl.Series]:
        return self.intervals.columns(measures)


class Contraster(RowJob):
    """The four columns for the difference between two versions of each row."""

    def __init__(self, scoring: Scoring, intervals: Intervals) -> None:
        self.scoring, self.intervals = replace(scoring, keep_trees=True), intervals
        self.inputs = [*scoring.model.roles.feature_names, COMPUTED]
        self.reads_plain_trees = scoring.reads_plain_trees
        self.schema = schema_of(scoring.estimand, intervals.stems)

    def rehearse(self, no_rows: pl.DataFrame) -> None:
        self.scoring.of_differences(no_rows)

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        def measure(found: Prediction) -> Floats:
            return np.stack([found.estimate, self.intervals.estimator.of_contrasts(found)])

        measures = self.scoring.measure(batch.height, self.scoring.of_differences(batch), measure)
        return self.intervals.columns(measures, difference=True)
