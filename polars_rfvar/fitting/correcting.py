"""Add a correction to a plain model: its committee, one for the noise, and their errors."""

from dataclasses import replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.additive import fit_additive
from polars_rfvar.correction.committee import fit_estimate, fit_noise
from polars_rfvar.correction.folds import Lesson, deal
from polars_rfvar.correction.judging import Judged
from polars_rfvar.correction.means import fit_means, training_basis
from polars_rfvar.correction.reading import mean_over, member_sums
from polars_rfvar.correction.spans import learn_spans
from polars_rfvar.correction.terms import term_of
from polars_rfvar.data.dataset import Dataset, coarsen
from polars_rfvar.data.grid import FeatureValues, finite_range
from polars_rfvar.data.outcomes import plain_bounds
from polars_rfvar.inference.calibration import residual_table
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.model.correction import Correction, OutputErrors, Span
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import Settings
from polars_rfvar.parallel import Workers

_MANY_ROWS = 20_000  # from here on there are five members, and not ten
_SAMPLE = 4000  # rows on which the members are compared


def distinct_halves(columns: FeatureValues, n_codes: np.ndarray) -> list[Floats]:
    """Half of each ordered feature's value at each code. Infinity is the nearest finite value."""
    distinct = (
        np.empty(0) if n else np.unique(column[~np.isnan(column)]).astype(np.float64)
        for column, n in zip(columns, n_codes, strict=True)
    )
    return [np.clip(values, *finite_range(values)) / 2 for values in distinct]


def _lesson(model: Model, data: Dataset) -> Lesson:
    link, y = model.task.link, model.task.expected(data)
    n_members = min(10 if data.n_rows < _MANY_ROWS else 5, data.n_units)
    folds = deal(data, n_members, model.settings.seed, link.is_probability)
    scales = np.ones(y.shape[1])
    if not link.is_probability:  # the same numbers, whatever the outcome's units
        largest = np.where(y.any(axis=0), np.abs(y).max(axis=0), 1)
        y = coarsen(y / largest)
        spreads = np.where(y.any(axis=0), y.std(axis=0), 1)
        y, scales = y / spreads, largest * spreads
    return Lesson(data, np.ascontiguousarray(y), scales, link, folds, n_members)


def _outputs(
    model: Model, judged: Judged, estimate: Floats, spans: tuple[Span, ...], halves: list[Floats]
) -> tuple[OutputErrors, ...]:
    lesson, data, outputs = judged.lesson, judged.lesson.data, []
    scores = model.task.conformity(data, estimate, judged.residuals / judged.noise)
    # Where a few rows hold most of the weight, the table supports no more than they do.
    most = data.n_rows if 4 * lesson.effective_rows > data.n_rows else lesson.effective_rows // 5
    means = fit_means(judged, partial(training_basis, spans, data, halves))
    for j, (of_points, of_means) in enumerate(zip(judged.point_errors(), means, strict=True)):
        bounds = (None, None) if lesson.link.is_probability else plain_bounds(data.outcome[j])
        has_scores = j < scores.shape[1]
        table = residual_table(scores[:, j], lesson.row_weights, int(most)) if has_scores else ()
        outputs.append(OutputErrors(of_points, of_means, *bounds, table))
    return tuple(outputs)


def correct(
    model: Model, data: Dataset, halves: list[Floats], settings: Settings, workers: Workers
) -> tuple[Model, Floats]:
    """Return the corrected model, and each row's estimate by the member that missed it."""
    lesson, units = _lesson(model, data), model.task.estimand.units
    terms = list(filter(None, (term_of(data, halves, j) for j in range(len(halves)))))
    coarse = None if settings.max_depth in (0, 1) else partial(term_of, data, halves, coarse=True)
    additive = fit_additive(lesson, terms, coarse)
    fitted = fit_estimate(lesson, additive, units, settings, workers)
    committee, estimate = fitted.trees, fitted.estimate
    committees, residuals = [committee], lesson.y * lesson.scales - estimate
    if lesson.link.is_probability:
        noise, typical = estimate * (1 - estimate), np.ones(len(units))
    else:
        of_noise, noise = fit_noise(lesson, residuals, terms, settings, workers)
        committees, typical = [committee, of_noise], np.sqrt(lesson.mean(residuals**2))
    sample = np.sort(permutation(data.n_rows, 0)[:_SAMPLE])
    sums = member_sums(committee, lesson.n_members, data.codes[sample], units, workers)
    members = lesson.link.mean(sums)
    judged = Judged(lesson, residuals, noise, sample, members - mean_over(members), fitted.rounding)
    spans = learn_spans(lesson, halves, committee, units, typical)
    correction = Correction(
        n_members=lesson.n_members,
        n_stages=tuple(trees.n_trees // lesson.n_members for trees in committees),
        effective_rows=lesson.effective_rows,
        description=fitted.description,
        spans=spans,
        outputs=_outputs(model, judged, estimate, spans, halves),
    )
    return replace(model, correction=correction, committees=tuple(committees)), estimate
