"""The jobs that say where a new outcome will fall."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.fitting.training import require_training_rows
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.out_of_bag import require_out_of_bag
from polars_rfvar.jobs.predictors import Predictor
from polars_rfvar.jobs.scoring import CorrectedScoring, Scoring
from polars_rfvar.jobs.shapes import RowJob, floats
from polars_rfvar.model.model import Model, Pool
from polars_rfvar.model.reading import Prediction

RANGE_COLUMNS = "estimate", "pred_low", "pred_high"
_BELOW_ROUNDING = 1 - 1e-6  # scores are stored in single precision


def _about_weights(model: Model) -> str | None:
    """Return advice, if the weights have cut the table of residuals short."""
    if model.correction and 4 * (effective := model.correction.effective_rows) <= model.n_rows:
        return f"even out the weights, which leave only {effective:,.0f} effective rows"
    return None


def _outside(scoring: Scoring, scores: tuple[float, ...], conf_level: float) -> int:
    """The conformal rank: a new score is equally likely to fall in each gap between these."""
    outside = int((1 - conf_level) * (len(scores) + 1) + 1e-9)
    if scores and outside:
        return outside
    fix = _about_weights(scoring.model) or "refit with more rows and trees"
    raise TooFewRowsError(
        f"conf_level={conf_level} is more than {len(scores):,} out-of-bag residuals can "
        f"support. Lower it, or {fix}."
    )


def _ends(scoring: Scoring, residuals: tuple[float, ...], conf_level: float) -> tuple[float, ...]:
    """Return 0, and the scaled residuals at the two ends of the range."""
    outside = _outside(scoring, residuals, conf_level)
    low, high = residuals[max(outside // 2 - 1, 0)], residuals[-((outside + 1) // 2)]
    return 0, min(low, 0), max(high, 0)


class PlainRange(Predictor):
    """Estimates with the range of a new outcome: residual quantiles times the local error."""

    stems = RANGE_COLUMNS

    def __init__(self, scoring: Scoring, conf_level: float) -> None:
        model = scoring.model
        require_out_of_bag(model, "predict_interval")
        pools = model.pools_of(scoring.estimand) if model.calibration else [Pool(1, 1, 0)]
        self.factors = np.array([_ends(scoring, p.residuals, conf_level) for p in pools]).T[:, None]
        self.floors = np.array([pool.noise_floor for pool in pools])
        super().__init__(replace(scoring, with_noise=True))

    def measure(self, found: Prediction) -> Floats:
        assert found.noise is not None
        return found.estimate + self.factors * (found.noise + self.floors)


class CorrectedQuantiles(Predictor):
    """The estimate plus residual quantiles times the noise, spread further by any doubt."""

    def __init__(
        self, scoring: CorrectedScoring, levels: dict[str, float], factors: Any = None
    ) -> None:
        tables, chances = [e.residuals or (0.0,) for e in scoring.outputs], list(levels.values())
        rarest, fix = min(min(chances), 1 - max(chances)), _about_weights(scoring.model)
        if fix and not factors and rarest * (len(tables[0]) + 1) < 1:
            raise InputError(f"These quantiles lie too far out. Ask for inner ones, or {fix}.")
        factors = factors or [np.quantile(table, chances, method="weibull") for table in tables]
        scores = list(map(NormalDist().inv_cdf, np.clip(chances, 1e-4, 1 - 1e-4)))
        self.stems, self.scores = tuple(levels), np.array(scores)[:, None, None]
        self.factors = np.array(factors).T[:, None]
        self.spreads = np.array(list(map(np.std, tables)))
        super().__init__(replace(scoring, with_noise=True))

    def learn(self, reference: pl.DataFrame) -> None:
        model, workers = self.scoring.model, self.scoring.workers
        require_training_rows(model, reference, lambda *_: None, "train", workers)

    def measure(self, found: Prediction) -> Floats:
        assert found.noise is not None and found.doubt is not None
        usual = found.noise * self.spreads
        further = np.where(found.doubt > 0, np.sqrt(usual**2 + found.doubt) - usual, 0)
        return found.estimate + self.factors * found.noise + self.scores * further


class CurveQuantiles(RowJob):
    """The first event time at which a row's curve has fallen by each level, or null."""

    def __init__(self, scoring: Scoring, levels: dict[str, float]) -> None:
        self.scoring, self.levels = scoring, np.array(list(levels.values()))
        self.inputs, self.schema = scoring.model.roles.feature_names, floats(levels)

    def learn(self, reference: pl.DataFrame) -> Floats:
        model, workers = self.scoring.model, self.scoring.workers
        shards = require_training_rows(
            model, reference, lambda rows, _: rows.data.without_features(), "train", workers
        )
        return model.task.quantile_grid(Dataset.concatenate(shards))

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        times = np.append(self.learnt, np.nan)
        scoring = replace(self.scoring, estimand=self.scoring.estimand.at(self.learnt))

        def measure(found: Prediction) -> Floats:
            above = ~(found.estimate <= 1 - self.levels[:, None, None] + 1e-12)
            return times[above.sum(axis=2, keepdims=True)]

        found = scoring.measure_rows(batch, measure, self.needs_all_rows)
        return as_series(dict(zip(self.schema, found[:, :, 0], strict=True)))


class LikelyClasses(Predictor):
    """The likeliest class, and a set of classes that holds the true one."""

    def __init__(self, scoring: CorrectedScoring, conf_level: float) -> None:
        if len(scoring.estimand.shown) == 1:
            raise InputError("pred_set is about every class. Drop label=.")
        scores = scoring.correction.outputs[0].residuals
        self.least = scores[_outside(scoring, scores, conf_level) - 1] * _BELOW_ROUNDING
        super().__init__(scoring)
        verdicts = scoring.estimand.verdict_schema
        self.schema = verdicts | {"pred_set": pl.List(*verdicts.values())}

    def show(self, measures: Floats) -> list[pl.Series]:
        return [self.scoring.estimand.likely(measures[0], self.least).cast(self.schema["pred_set"])]


def outcome_range(scoring: Scoring, conf_level: float) -> RowJob:
    task = scoring.model.task
    task.require("predict_interval", "Use predict_se.")
    if not isinstance(scoring, CorrectedScoring):
        if task.link.is_probability:
            raise InputError("pred_set needs calibrated chances. Refit with bias_correction=True.")
        return PlainRange(scoring, conf_level)
    if task.link.is_probability:
        return LikelyClasses(scoring, conf_level)
    levels = 0.5, (1 - conf_level) / 2, (1 + conf_level) / 2
    ends = [_ends(scoring, errors.residuals, conf_level) for errors in scoring.outputs]
    return CorrectedQuantiles(scoring, dict(zip(RANGE_COLUMNS, levels, strict=True)), ends)
