"""Smooth effects for a link whose many outputs follow a few trends, as hazards do over time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.additive import Additive, fit_additive, sums_of
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.monotone import in_directions
from polars_rfvar.correction.terms import Term
from polars_rfvar.tasks.links import OfTrends

_MOST_NEWTON_STEPS = 15
_FACTOR_PRECISION = 10.0  # of a trend's factor, about 1


def _spread_over(trends: Floats, lesson: Lesson, fitted: Additive) -> Additive:
    """Turn a fit of the trends into one of the outputs.

    Each output gets its own constant, and each trend a factor, by Newton's method on the missed
    folds. Backfitting is slow to find them where an effect soon removes the rows that have it.
    """
    (n_trends, width), weights = trends.shape, lesson.row_weights[:, None]
    parts = lesson.judged(sums_of((0 * fitted[0], fitted[1]), lesson.data.n_rows))
    constants, factors = fitted[0].mean(axis=0) @ trends, np.ones(n_trends)
    prior = np.append(np.full(width, 0.01), np.full(n_trends, _FACTOR_PRECISION))
    for _ in range(_MOST_NEWTON_STEPS):
        sums = constants + parts * factors @ trends
        slopes, masses = (weights * part for part in lesson.link.slopes(lesson.y, sums))
        cross = masses.T @ parts * trends.T
        own = sum(
            np.outer(t, t) * (parts.T * m @ parts) for t, m in zip(trends.T, masses.T, strict=True)
        )
        curvature = np.block([[np.diag(masses.sum(axis=0)), cross], [cross.T, own]]) + np.diag(
            prior
        )
        pulls = (slopes @ trends.T * parts).sum(axis=0) - _FACTOR_PRECISION * (factors - 1)
        step = np.linalg.solve(curvature, np.append(slopes.sum(axis=0), pulls))
        largest = np.abs(step[:width] + parts * step[width:] @ trends).max()
        step /= max(largest, 1)
        constants, factors = constants + step[:width], factors + step[width:]
        if largest < 0.02:
            break
    effects = [(term, table * factors @ trends) for term, table in fitted[1]]
    sums = sums_of((np.tile(constants, (lesson.n_members, 1)), effects), lesson.data.n_rows)
    return constants + lesson.link.recentred(lesson.y, sums, lesson.weights), effects


def fit_smooth(
    lesson: Lesson, terms: list[Term], coarse: Callable[[int], Term | None] | None
) -> Additive:
    """`fit_additive`, in the features' directions, or through the link's trends if it has any."""
    if (trends := lesson.link.trends) is None:
        return in_directions(fit_additive(lesson, terms, coarse), lesson)
    fewer = replace(lesson, link=OfTrends(lesson.link, trends))
    return _spread_over(trends, lesson, fit_additive(fewer, terms, coarse))
