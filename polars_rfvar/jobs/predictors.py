"""The jobs that add a forest's estimates to each row."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.errors import InputError
from polars_rfvar.fitting.rows import require_training_rows
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.out_of_bag import map_out_of_bag, require_out_of_bag
from polars_rfvar.jobs.columns import Intervals, in_units, schema_of
from polars_rfvar.jobs.scoring import Scoring
from polars_rfvar.jobs.shapes import COMPUTED, RowJob
from polars_rfvar.model.model import Pool
from polars_rfvar.model.reading import Prediction


class Predictor(RowJob):
    """Estimates alone. Subclasses say what else is measured, and how it is shown."""

    stems: tuple[str, ...] = ("estimate",)

    def __init__(self, scoring: Scoring) -> None:
        self.scoring, self.inputs = scoring, scoring.model.roles.feature_names
        self.schema = scoring.estimand.verdict_schema | schema_of(scoring.estimand, self.stems)

    def measure(self, found: Prediction) -> Floats:
        """Return (measures, rows, outputs), with the estimate first."""
        return found.estimate[None]

    def show(self, measures: Floats) -> list[pl.Series]:
        columns: dict[str, Floats] = {}
        for shown, _, values in in_units(self.scoring.estimand, measures):
            columns |= {stem + shown.suffix: v for stem, v in zip(self.stems, values, strict=True)}
        return as_series(columns)

    def _measure_rows(self, batch: pl.DataFrame) -> Floats:
        return self.scoring.measure(batch.height, self.scoring.of(batch), self.measure)

    def _measure_out_of_bag(self, train: pl.DataFrame) -> Floats:
        """Score the training frame, each row by the trees that did not draw it."""
        scoring, model = self.scoring, self.scoring.model
        require_out_of_bag(model, "oob=True")
        _, data = require_training_rows(model, train, "oob=True", scoring.workers)
        rows, keep = np.arange(data.n_rows), scoring.keep_trees or scoring.with_noise
        parts = map_out_of_bag(
            model, data, rows, scoring.estimand, self.measure, scoring.workers, keep
        )
        measures = np.empty((len(parts[0]), train.height, parts[0].shape[2]))
        measures[:, data.positions] = np.concatenate(parts, axis=1)
        unused = np.ones(train.height, bool)
        unused[data.positions] = False
        if unused.any():  # rows that training left out are out of every bag
            measures[:, unused] = self._measure_rows(train.filter(unused))
        return measures

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        measures = (self._measure_out_of_bag if self.needs_all_rows else self._measure_rows)(batch)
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


def _factors(residuals: tuple[float, ...], conf_level: float) -> tuple[float, float, float]:
    """Return 0, and the scaled residuals at the two ends of the range."""
    # The conformal ranks: a new residual is equally likely to fall in each gap between these.
    outside = int((1 - conf_level) * (len(residuals) + 1) + 1e-9)
    if not residuals or not outside:
        raise InputError(
            f"conf_level={conf_level} is more than {len(residuals):,} out-of-bag residuals can "
            "support. Lower it, or refit with more rows and trees."
        )
    low, high = residuals[max(outside // 2 - 1, 0)], residuals[-((outside + 1) // 2)]
    return 0, min(low, 0), max(high, 0)


class RangePredictor(Predictor):
    """Estimates with the range of a new outcome: residual quantiles times the local error."""

    stems = "estimate", "pred_low", "pred_high"

    def __init__(self, scoring: Scoring, conf_level: float) -> None:
        model = scoring.model
        model.task.require("predict_interval", "Use predict_se.")
        require_out_of_bag(model, "predict_interval")
        pools = model.pools_of(scoring.estimand) if model.calibration else [Pool(1, 1, 0)]
        self.factors = np.array([_factors(pool.residuals, conf_level) for pool in pools]).T[:, None]
        self.floors = np.array([pool.noise_floor for pool in pools])
        super().__init__(replace(scoring, with_noise=True))

    def measure(self, found: Prediction) -> Floats:
        assert found.noise is not None
        return found.estimate + self.factors * (found.noise + self.floors)


class Contraster(RowJob):
    """The four columns for the difference between two versions of each row."""

    def __init__(self, scoring: Scoring, intervals: Intervals) -> None:
        self.scoring, self.intervals = replace(scoring, keep_trees=True), intervals
        self.inputs = [*scoring.model.roles.feature_names, COMPUTED]
        self.schema = schema_of(scoring.estimand, intervals.stems)

    def rehearse(self, no_rows: pl.DataFrame) -> None:
        self.scoring.of_differences(no_rows)

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        def measure(found: Prediction) -> Floats:
            return np.stack([found.estimate, self.intervals.estimator.of_contrasts(found)])

        measures = self.scoring.measure(batch.height, self.scoring.of_differences(batch), measure)
        return self.intervals.columns(measures, difference=True)
