"""Add a correction to a plain model: its committee, one for the noise, and their errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.basis import training_basis
from polars_rfvar.correction.committee import Committee, Recipe, fit_estimate, fit_noise
from polars_rfvar.correction.folds import Lesson, lesson_of
from polars_rfvar.correction.judging import Judged, fair_estimate, sample_of
from polars_rfvar.correction.means import fit_means, moments_of
from polars_rfvar.correction.reading import mean_over, member_sums, own_sums
from polars_rfvar.correction.spans import learn_spans
from polars_rfvar.correction.terms import term_of, terms_of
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


def residual_tables(task: Task, judged: Judged, most: int) -> list[tuple[float, ...]]:
    scores = task.conformity(
        judged.lesson.data, judged.estimate, judged.residuals / (judged.noise + 1e-300)
    )
    tables = [residual_table(own, judged.lesson.row_weights, most) for own in scores.T]
    return tables + [()] * (task.reference.width - len(tables))


def most_residuals(n_rows: int, effective_rows: float) -> int:
    """Where a few rows hold most of the weight, a table supports no more than they do."""
    return n_rows if 4 * effective_rows > n_rows else int(effective_rows // 5)


def _outputs(
    task: Task,
    judged: Judged,
    fitted: Committee,
    spans: tuple[Span, ...],
    halves: list[Floats],
    workers: Workers,
) -> tuple[OutputErrors, ...]:
    data, outputs = judged.lesson.data, []
    moments = moments_of(judged, partial(training_basis, spans, data, halves), workers)
    means = fit_means(moments, spans, data.grid.n_codes, data.directions)
    tables = residual_tables(
        task, judged, most_residuals(data.n_rows, judged.lesson.effective_rows)
    )
    each = zip(judged.point_errors(fitted), means, tables, strict=True)
    for j, (of_points, of_means, table) in enumerate(each):
        bounds = plain_bounds(data.outcome[j]) if task.link.has_noise else (None, None)
        outputs.append(OutputErrors(of_points, of_means, *bounds, table))
    return tuple(outputs)


def judge(
    task: Task,
    lesson: Lesson,
    trees: Trees,
    sums: Floats,
    noise_of: Callable[[Lesson, Floats], Floats],
    workers: Workers,
) -> Judged:
    """Measure a committee on the missed folds. `noise_of` estimates the size of residuals."""
    link, reference, data = task.link, task.reference, lesson.data
    estimate = reference.from_sums(link, sums)
    if link.has_noise:
        residuals = lesson.y * lesson.scales - estimate
        precisions = np.divide(*lesson.precisions)[:, None] if len(lesson.precisions) else 1.0
        even, rows = residuals * precisions**0.5, lesson.evened()
        noise = noise_of(rows, even)
        variances = noise**2 * rows.mean((even / noise) ** 2) / precisions
    else:
        residuals = task.judged_residuals(data, sums, estimate)
        noise = reference.sensitivity(link, sums, estimate)[0]
        variances = noise * lesson.mean(residuals**2) / (lesson.mean(noise) + 1e-300)
    sample = sample_of(data.n_rows)
    each = member_sums(trees, lesson.n_members, data.codes[sample], task.sum_units, workers)
    members = reference.from_sums(link, each)
    apart = members - mean_over(members)
    return Judged(lesson, sums, estimate, residuals, noise, variances, sample, apart)


def judged_measures(model: Model, judged: Judged) -> dict[str, float | None]:
    task, sums, lesson = model.task, judged.sums, judged.lesson
    estimate = fair_estimate(model, lesson, sums)
    measures = task.measures(lesson.data, estimate, lambda own: own.from_sums(task.link, sums))
    return measures | task.findings(lesson.data, estimate)


def fit_correction(
    task: Task, data: Dataset, halves: list[Floats], settings: Settings, workers: Workers
) -> tuple[Callable[[Model], Model], Recipe]:
    """Return what corrects a plain model, and measures each row by the member that missed it."""
    task = task.for_correction(data)
    lesson, units = lesson_of(task, data, settings.seed), task.sum_units
    data = lesson.data
    terms = terms_of(data, halves, workers)
    coarse = None if settings.max_depth in (0, 1) else partial(term_of, data, halves, coarse=True)
    fitted = fit_estimate(lesson, fit_smooth(lesson, terms, coarse), units, settings, workers)
    # Read from the trees, as every later verb will, so that they agree to the last bit.
    sums = own_sums(fitted.trees, lesson.n_members, lesson.folds, data.codes, units)
    task = task.corrected(data, sums)
    of_noise: list[Trees] = []

    def learn_noise(rows: Lesson, residuals: Floats) -> Floats:
        trees, noise = fit_noise(rows, residuals, terms, settings, workers)
        of_noise.append(trees)
        return noise

    judged = judge(task, lesson, fitted.trees, sums, learn_noise, workers)
    noise = np.sqrt(lesson.mean(judged.residuals**2)) if of_noise else np.ones(1)
    spans = learn_spans(lesson, halves, fitted.trees, units, noise, task.reference.width)
    committees = fitted.trees, *of_noise
    correction = Correction(
        n_members=lesson.n_members,
        n_stages=tuple(trees.n_trees // lesson.n_members for trees in committees),
        effective_rows=lesson.effective_rows,
        description=fitted.description,
        spans=spans,
        outputs=_outputs(task, judged, fitted, spans, halves, workers),
    )

    def corrected(plain: Model) -> Model:
        roles = replace(plain.roles, task=task)
        model = replace(plain, roles=roles, correction=correction, committees=committees)
        return replace(
            model, report=model.report | {"n_never_oob": 0} | judged_measures(model, judged)
        )

    return corrected, fitted.recipe
