"""Add a correction to a plain model: its committee, one for the noise, and their errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.basis import training_basis
from polars_rfvar.correction.committee import Committee, fit_estimate, fit_noise
from polars_rfvar.correction.folds import Lesson, lesson_of
from polars_rfvar.correction.judging import Judged, fair_estimate, sample_of
from polars_rfvar.correction.means import fit_means
from polars_rfvar.correction.reading import mean_over, member_sums
from polars_rfvar.correction.spans import learn_spans
from polars_rfvar.correction.terms import Term, term_of, terms_of
from polars_rfvar.correction.trends import fit_smooth
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.grid import FeatureValues, finite_range
from polars_rfvar.data.outcomes import plain_bounds
from polars_rfvar.inference.calibration import residual_table
from polars_rfvar.model.correction import Correction, OutputErrors, Span
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.task import Task


def distinct_halves(columns: FeatureValues, n_codes: np.ndarray) -> list[Floats]:
    """Half of each ordered feature's value at each code. Infinity is the nearest finite value."""
    distinct = (
        np.empty(0) if n else np.unique(column[~np.isnan(column)]).astype(np.float64)
        for column, n in zip(columns, n_codes, strict=True)
    )
    return [np.clip(values, *finite_range(values)) / 2 for values in distinct]


def _outputs(
    task: Task, judged: Judged, spans: tuple[Span, ...], halves: list[Floats]
) -> tuple[OutputErrors, ...]:
    lesson, data, outputs = judged.lesson, judged.lesson.data, []
    scores = task.conformity(data, judged.estimate, judged.residuals / (judged.noise + 1e-300))
    # Where a few rows hold most of the weight, the table supports no more than they do.
    most = data.n_rows if 4 * lesson.effective_rows > data.n_rows else lesson.effective_rows // 5
    means = fit_means(judged, spans, partial(training_basis, spans, data, halves))
    for j, (of_points, of_means) in enumerate(zip(judged.point_errors(), means, strict=True)):
        bounds = plain_bounds(data.outcome[j]) if lesson.link.has_noise else (None, None)
        has_scores = j < scores.shape[1]
        table = residual_table(scores[:, j], lesson.row_weights, int(most)) if has_scores else ()
        outputs.append(OutputErrors(of_points, of_means, *bounds, table))
    return tuple(outputs)


def _judge(
    task: Task,
    lesson: Lesson,
    fitted: Committee,
    terms: list[Term],
    settings: Settings,
    workers: Workers,
) -> tuple[Judged, list[Trees]]:
    """Measure the committee on the missed folds. Also returns any committee for the noise."""
    link, reference, data, of_noise = task.link, task.reference, lesson.data, []
    estimate = reference.from_sums(link, fitted.sums)
    if link.has_noise:
        residuals = lesson.y * lesson.scales - estimate
        precisions = np.divide(*lesson.precisions)[:, None] if len(lesson.precisions) else 1.0
        even, rows = residuals * precisions**0.5, lesson.evened()
        trees, noise = fit_noise(rows, even, terms, settings, workers)
        of_noise, variances = [trees], noise**2 * rows.mean((even / noise) ** 2) / precisions
    else:
        residuals = task.judged_residuals(data, fitted.sums, estimate)
        noise = reference.sensitivity(link, fitted.sums, estimate)[0]
        variances = noise * lesson.mean(residuals**2) / (lesson.mean(noise) + 1e-300)
    sample = sample_of(data.n_rows)
    sums = member_sums(fitted.trees, lesson.n_members, data.codes[sample], task.sum_units, workers)
    members = reference.from_sums(link, sums)
    apart = members - mean_over(members)
    return Judged(lesson, fitted, estimate, residuals, noise, variances, sample, apart), of_noise


def _measures(model: Model, judged: Judged) -> dict[str, float | None]:
    task, sums, lesson = model.task, judged.committee.sums, judged.lesson
    estimate = fair_estimate(model, lesson, sums)
    measures = task.measures(lesson.data, estimate, lambda own: own.from_sums(task.link, sums))
    return measures | task.findings(lesson.data, estimate)


def fit_correction(
    task: Task, data: Dataset, halves: list[Floats], settings: Settings, workers: Workers
) -> Callable[[Model], Model]:
    """Return what corrects a plain model, and measures each row by the member that missed it."""
    task = task.for_correction(data)
    lesson, units = lesson_of(task, data, settings.seed), task.sum_units
    data = lesson.data
    terms = terms_of(data, halves)
    coarse = None if settings.max_depth in (0, 1) else partial(term_of, data, halves, coarse=True)
    fitted = fit_estimate(lesson, fit_smooth(lesson, terms, coarse), units, settings, workers)
    task = task.corrected(data, fitted.sums)
    judged, of_noise = _judge(task, lesson, fitted, terms, settings, workers)
    noise = np.sqrt(lesson.mean(judged.residuals**2)) if of_noise else np.ones(1)
    spans = learn_spans(lesson, halves, fitted.trees, units, noise, task.reference.width)
    committees = fitted.trees, *of_noise
    correction = Correction(
        n_members=lesson.n_members,
        n_stages=tuple(trees.n_trees // lesson.n_members for trees in committees),
        effective_rows=lesson.effective_rows,
        description=fitted.description,
        spans=spans,
        outputs=_outputs(task, judged, spans, halves),
    )

    def corrected(plain: Model) -> Model:
        roles = replace(plain.roles, task=task)
        model = replace(plain, roles=roles, correction=correction, committees=committees)
        return replace(model, report=model.report | {"n_never_oob": 0} | _measures(model, judged))

    return corrected
