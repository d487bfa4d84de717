"""The job that splits each row's prediction among its features."""

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.attribution.contributions import Contributions, of_committee, of_plain_trees
from polars_rfvar.attribution.shapley import adding_up_to, total_of
from polars_rfvar.correction.errors import TruthEstimator
from polars_rfvar.data.features import values_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.errors import InputError
from polars_rfvar.inference.intervals import FOUR_COLUMNS, as_series, normal_interval
from polars_rfvar.inference.variance import Estimator
from polars_rfvar.jobs.columns import Intervals, bounds_of, in_units, schema_of
from polars_rfvar.jobs.scoring import CorrectedScoring, Scoring
from polars_rfvar.jobs.shapes import StreamedListJob
from polars_rfvar.kernels.compiler.lanes import LANES
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import ranges

BASELINE, OTHER = "(baseline)", "(other)"
_CELLS_A_BLOCK, _MOST_ROWS_A_BLOCK = 2**21, 256


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        return column.dt.to_string("polars")
    if getattr(column.dtype, "time_zone", None):  # as it is in SQL and Spark
        column = column.dt.convert_time_zone("UTC")
    return (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)


def _largest(found: Contributions, top_k: int) -> tuple[np.ndarray, Contributions]:
    """Keep the baseline and each row's largest terms, and then the total of the rest."""
    sizes = np.cumsum(np.abs(found.estimate), axis=2)[..., -1]
    sizes[:, 0] = np.inf
    order = np.argsort(-sizes, axis=1, kind="stable")
    terms = np.pad(order[:, : 1 + top_k], [(0, 0), (0, 1)], constant_values=sizes.shape[1])
    rows, rest = np.arange(len(order))[:, None], np.ones(sizes.shape, bool)
    rest[rows, terms[:, :-1]] = False

    def kept(parts: Floats) -> Floats:
        other = total_of(parts * rest[:, :, None])[..., None, :]
        return np.concatenate([parts[..., rows, terms[:, :-1], :], other], axis=-2)

    parts = map(kept, (found.estimate, found.deviations, found.doubt))
    return terms, Contributions(found.prediction, *parts)


class Explainer(StreamedListJob):
    """Without `intervals`, the errors are null."""

    def __init__(
        self, scoring: Scoring, intervals: Intervals | None, top_k: int | None, id: str | None
    ) -> None:
        self.scoring, self.intervals, self.top_k, self.id = scoring, intervals, top_k, id
        self.inputs = scoring.model.roles.feature_names
        self.reads_plain_trees = scoring.reads_plain_trees
        if clashes := {BASELINE, OTHER}.intersection(self.inputs):
            raise InputError(
                f"explain needs the name {checks.listed(clashes)}. Rename the feature."
            )
        self.stems = intervals.stems if intervals else FOUR_COLUMNS
        self.schema = {"term": pl.String, "value": pl.String}
        self.schema |= schema_of(scoring.estimand, self.stems)
        model, n_layers = scoring.model, scoring.model.settings.n_estimators
        if isinstance(scoring, CorrectedScoring):
            n_layers = 4 * scoring.correction.n_members
        width = max(scoring.estimand.width, len(model.task.sum_units))
        self._cells_a_row = n_layers * (1 + len(self.inputs)) * width
        what, fix = "trees times features times outputs", "Explain a smaller forest."
        limits.check(self._cells_a_row, limits.EXPLAINED_CELLS, what, fix)

    def _variances(self, found: Contributions) -> Floats:
        estimator = self.intervals.estimator if self.intervals else None
        if isinstance(estimator, TruthEstimator):
            return estimator.of_members(found.deviations) + found.doubt
        variances = np.full_like(found.estimate, np.nan)
        if isinstance(estimator, Estimator):
            for terms, of in (
                (slice(1), estimator.of_averages),
                (slice(1, None), estimator.of_contrasts),
            ):
                own = found.deviations[:, :, terms]
                flat = np.ascontiguousarray(own).reshape(len(own), -1, own.shape[-1])
                variances[:, terms] = of(Prediction(flat[0], flat)).reshape(own.shape[1:])
        return variances

    def _block(self, columns: FeatureValues, rows: slice) -> tuple[np.ndarray, Floats]:
        """Return the terms (rows, terms), and the numbers (columns, rows, terms)."""
        scoring, model, estimand = self.scoring, self.scoring.model, self.scoring.estimand
        codes = model.grid.encode(columns, rows)
        if isinstance(scoring, CorrectedScoring):
            found = of_committee(model, estimand, codes, columns, rows)
        else:
            found = of_plain_trees(model, estimand, codes)
        terms = np.tile(np.arange(1 + len(self.inputs)), (len(codes), 1))
        if self.top_k is not None:
            terms, found = _largest(found, self.top_k)
        variances, numbers = self._variances(found), []
        ends = np.stack([found.estimate[:, 0], found.prediction])
        for shown, place, (baseline, prediction) in in_units(estimand, ends):
            unit, variance = estimand.units[shown.output], variances[..., place]
            estimate = found.estimate[..., place] * (-unit if shown.complement else unit)
            estimate[:, 0] = baseline
            estimate = adding_up_to(prediction[:, None], estimate[..., None])[..., 0]
            std_error = np.sqrt(np.where(variance < 0, np.nan, variance)) * unit + 0 * estimate
            if estimand.is_probability and isinstance(scoring, CorrectedScoring):
                std_error = np.minimum(std_error, np.maximum(np.abs(estimate), 1) / 2)
            level = self.intervals.conf_level if self.intervals else 0.5
            own = normal_interval(estimate, std_error, level)
            for end in "conf_low", "conf_high":
                own[end][:, 0] = own[end][:, 0].clip(*bounds_of(estimand, shown))
            numbers += [own[s] if s in own else variance * unit**2 for s in self.stems]
        return terms, np.array(numbers)

    def __call__(self, batch: pl.DataFrame) -> tuple[np.ndarray, list[pl.Series]]:
        n_terms = (
            1 + len(self.inputs) if self.top_k is None else 2 + min(self.top_k, len(self.inputs))
        )
        fix, each = "Pass top_k=, or sink a lazy frame.", 24 * len(self.schema)
        limits.check(batch.height * n_terms, limits.PAIRS, "rows times terms", fix, bytes_each=each)
        if batch.is_empty():
            return np.empty(0, np.int64), pl.DataFrame(schema=self.schema).get_columns()
        workers, columns = self.scoring.workers, self.scoring.reader.read(batch)
        most = int(np.clip(_CELLS_A_BLOCK // self._cells_a_row, 1, _MOST_ROWS_A_BLOCK))
        blocks = ranges(batch.height, most, workers.n_threads, LANES if most >= LANES else 1)
        parts = workers.map(lambda rows: self._block(columns, rows), blocks, "Explaining")
        found, numbers = zip(*parts, strict=True)
        terms, values = np.concatenate(found), np.concatenate(numbers, axis=1)
        none = pl.Series([None], dtype=pl.String).clear(batch.height)
        texts = pl.concat([none, *(_as_text(values_of(batch, name)) for name in self.inputs), none])
        cells = terms * batch.height + np.arange(batch.height)[:, None]
        return np.full(batch.height, n_terms), [
            pl.Series("term", [BASELINE, *self.inputs, OTHER]).gather(terms.ravel()),
            texts.gather(cells.ravel()).alias("value"),
            *as_series(
                dict(zip(list(self.schema)[2:], values.reshape(len(values), -1), strict=True))
            ),
        ]
