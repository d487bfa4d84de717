"""Means and differences. Averaging removes the noise of an estimate and keeps its bias.

So the missed folds' residuals are regressed, with almost no penalty, on a coarse additive basis,
and that fit is added to the estimate. A row is then a column of layers: the members' deviations,
its basis and its doubt. A mean's error is a linear function of its mean layers, with the sandwich
for what the basis spans and the members' spread for what it does not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Codes, Floats, offsets_of
from polars_rfvar.correction import constants
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.judging import Judged
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.model.correction import MeanErrors, Span
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import ranges

_LEAST_ROWS = 5  # for a level of its own
_MOST_CELLS = 10**6  # of the stored factors


def _terms(span: Span, is_category: bool, column: Floats) -> Iterator[Floats]:
    missing, knots = np.isnan(column), np.array(span.knots)[:, None]
    if is_category:
        yield (np.where(missing, 0, column) == knots) * 1.0
        return
    halves = np.where(missing, np.median(knots), column / 2)
    yield (np.clip(halves, knots[:-1], knots[1:]) - knots[:-1]) / np.diff(knots, axis=0)
    if not span.complete:
        yield missing[None] * 1.0


def _basis(
    spans: tuple[Span, ...], n_codes: Codes, column: Callable[[int], Floats], n_rows: int
) -> Floats:
    """Return (terms, rows): a constant, ramps between knots, flags for missing, and levels."""
    parts = [np.ones((1, n_rows))]
    for feature, span in enumerate(spans):
        if span.knots:
            parts += _terms(span, n_codes[feature] > 0, column(feature).astype(np.float64))
    return np.concatenate(parts)


def training_basis(
    spans: tuple[Span, ...], data: Dataset, halves: list[Floats], rows: np.ndarray
) -> Floats:
    def column(feature: int) -> Floats:
        codes = data.codes[rows, feature]
        return np.append(np.nan, 2 * halves[feature])[codes] if len(halves[feature]) else codes

    return _basis(spans, data.grid.n_codes, column, len(rows))


def layered(model: Model, found: Prediction, columns: FeatureValues, rows: slice) -> Prediction:
    """Return the adjusted estimate, with its layers in place of the deviations."""
    assert model.correction is not None and found.doubt is not None
    spans, outputs, n_rows = model.correction.spans, model.correction.outputs, len(found.estimate)
    terms = _basis(spans, model.roles.n_codes, lambda j: columns[j][rows], n_rows)[:, :, None]
    estimate, adjustments = found.estimate.copy(), np.array([e.means.adjustment for e in outputs])
    for term, coefficients in zip(terms, adjustments.T, strict=True):
        estimate += term * coefficients
    terms = np.broadcast_to(terms, (len(terms), *estimate.shape))
    layers = np.concatenate([found.deviations, terms, np.sqrt(found.doubt)[None]])
    return Prediction(estimate, layers)


def choose_knots(
    lesson: Lesson, halves: list[Floats], order: np.ndarray
) -> dict[int, tuple[float, ...]]:
    """Give knots to the features in `order`, for as long as there is room."""
    data, knots = lesson.data, {}
    room = int((_MOST_CELLS / lesson.y.shape[1]) ** 0.5)
    n_ramps = int(np.clip(min(data.n_units / 5, room / 2) / len(order), 1, 4))
    for feature in order:
        counts = np.bincount(data.codes[:, feature])
        if data.grid.n_codes[feature]:
            common = np.argsort(-counts, kind="stable")[: min(max(10, data.n_units // 10), 100)]
            chosen = common[counts[common] >= _LEAST_ROWS].astype(np.float64)
        else:
            ranks, values = np.cumsum(counts[1:]), halves[feature]
            if len(values) > n_ramps + 1:
                values = values[np.searchsorted(ranks, np.linspace(1, ranks[-1], n_ramps + 1))]
            chosen = np.unique(values)
            chosen = chosen if len(chosen) > 1 else chosen[:0]
        if (room := room - len(chosen)) < 0:
            break
        knots[int(feature)] = tuple(chosen.tolist())
    return knots


@dataclass
class _Moments:
    gram: Floats  # (terms, terms)
    products: Floats  # (terms, outputs): with the residuals
    meat: Floats  # (outputs, terms, terms): the variance of those products


def _moments(judged: Judged, terms_of: Callable[[np.ndarray], Floats]) -> _Moments:
    lesson, data, n_outputs = judged.lesson, judged.lesson.data, judged.residuals.shape[1]
    units = np.arange(data.n_rows) if data.clusters is None else data.clusters
    order, firsts = np.argsort(units, kind="stable"), offsets_of(np.bincount(units))
    width = len(terms_of(order[:1]))
    gram, products = np.zeros((width, width)), np.zeros((width, n_outputs))
    meat = np.zeros((n_outputs, width, width))
    for block in ranges(data.n_units, 2**21 * data.n_units // (width * data.n_rows)):
        rows = order[firsts[block.start] : firsts[block.stop]]
        terms, residuals = terms_of(rows), judged.residuals[rows]
        weighted = terms * lesson.row_weights[rows]
        gram += weighted @ terms.T
        products += weighted @ residuals
        if data.clusters is None:  # so that a few rows which happen to agree do not seem exact
            residuals = np.sqrt((residuals**2 + judged.variances[rows]) / 2)
        for output, own in enumerate(residuals.T):
            scores = weighted * own
            if data.clusters is not None:
                scores = np.add.reduceat(scores, firsts[block] - firsts[block.start], axis=1)
            meat[output] += scores @ scores.T
    return _Moments(gram, products, meat)


def fit_means(judged: Judged, terms_of: Callable[[np.ndarray], Floats]) -> Iterator[MeanErrors]:
    """Yield each output's adjustment, and the factor of its errors."""
    lesson, moments = judged.lesson, _moments(judged, terms_of)
    gram, width, n_members = moments.gram, len(moments.gram), lesson.n_members
    # A ramp's prior is as wide as the noise. On a wide table, it is what the fit could have missed.
    crowding = np.clip(width / lesson.data.n_units - 0.2, 0, 0.25)
    penalties = np.maximum(1, crowding * (gram.diagonal() - gram[0] ** 2 / gram[0, 0]))
    penalties[0] = 0
    bread, terms = np.linalg.inv(gram + np.diag(penalties)), terms_of(judged.sample)
    projection = np.linalg.solve(terms @ terms.T + np.diag(penalties), terms)
    spread = np.sqrt(constants.MEAN_SPREAD * constants.jackknife(n_members) / (n_members - 1))
    members, own = slice(n_members), slice(n_members, -1)
    for output, noise in enumerate(lesson.mean(judged.residuals**2)):
        covariance = bread @ (moments.meat[output] + np.diag(penalties * noise)) @ bread
        variances, directions = np.linalg.eigh(covariance)
        factor = np.eye(n_members + width + 1)
        factor[members, members] *= spread
        factor[own, members] = -spread * projection @ judged.deviations[:, :, output].T
        factor[own, own] = directions * np.sqrt(np.maximum(variances, 0))
        yield MeanErrors.of(bread @ moments.products[:, output], factor)
