"""Means and differences. Averaging removes the noise of an estimate and keeps its bias.

So the missed folds' residuals are regressed, with almost no penalty, on a coarse basis,
and that fit is added to the estimate. A row is then a column of layers: the members' deviations,
its basis and its doubt. A mean's error is a linear function of its mean layers, with the sandwich
for what the basis spans and the members' spread for what it does not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add

import numpy as np

from polars_rfvar.arrays import Codes, Floats, offsets_of, totals_of
from polars_rfvar.correction import constants
from polars_rfvar.correction.basis import basis, ramps_of
from polars_rfvar.correction.judging import Judged
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.model.correction import N_DOUBTS, MeanErrors, OutputErrors, Span, n_products
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import Workers, ranges


def layered(
    model: Model,
    outputs: list[OutputErrors],
    found: Prediction,
    doubts: Floats,
    columns: FeatureValues,
    rows: slice,
    crossed: bool,
) -> Prediction:
    """Return the adjusted estimate, with its layers in place of the deviations."""
    assert model.correction is not None
    spans, estimate = model.correction.spans, found.estimate.copy()
    terms = basis(spans, model.roles.n_codes, lambda j: columns[j][rows], len(estimate))[:, :, None]
    terms[len(terms) - n_products(spans) :] *= crossed
    adjustments = np.array([errors.means.adjustment for errors in outputs])
    for term, coefficients in zip(terms, adjustments.T, strict=True):
        estimate += term * coefficients
    terms = np.broadcast_to(terms, (len(terms), *estimate.shape))
    return Prediction(estimate, np.concatenate([found.deviations, terms, doubts]))


@dataclass(frozen=True)
class Moments:
    """Totals over the rows, which add up across shards."""

    gram: Floats  # (terms, terms)
    products: Floats  # (terms, outputs): with the residuals
    meat: Floats  # (outputs, terms, terms): the variance of those products
    squares: Floats  # (outputs,): of the residuals
    sample_gram: Floats
    sample_products: Floats  # (outputs, terms, members): with the members' deviations
    n_units: int

    def __add__(self, other: Moments) -> Moments:
        return Moments(*map(add, vars(self).values(), vars(other).values(), strict=True))


def moments_of(
    judged: Judged, terms_of: Callable[[np.ndarray], Floats], workers: Workers
) -> Moments:
    lesson, data = judged.lesson, judged.lesson.data
    units = np.arange(data.n_rows) if data.clusters is None else data.clusters
    order, firsts = np.argsort(units, kind="stable"), offsets_of(np.bincount(units))
    width = len(terms_of(order[:1]))

    def of_units(block: slice) -> list[Floats]:
        rows = order[firsts[block.start] : firsts[block.stop]]
        roots = np.sqrt(lesson.row_weights[rows])[:, None]
        terms, residuals = terms_of(rows) * roots.T, judged.residuals[rows]
        products, meat = terms @ (roots * residuals), []
        if data.clusters is None:  # so that a few rows which happen to agree do not seem exact
            residuals = np.sqrt((residuals**2 + judged.variances[rows]) / 2)
        for own in (roots * residuals).T:
            scores = terms * own
            if data.clusters is not None:
                scores = np.add.reduceat(scores, firsts[block] - firsts[block.start], axis=1)
            meat.append(scores @ scores.T)
        return [terms @ terms.T, products, np.array(meat)]

    blocks = ranges(data.n_units, 2**20 * data.n_units // (width * data.n_rows))
    gram, products, meat = totals_of(workers.map(of_units, blocks))
    sample, squares = terms_of(judged.sample), lesson.row_weights @ judged.residuals**2
    of_sample = sample @ sample.T, sample @ judged.deviations.T
    return Moments(gram, products, meat, squares, *of_sample, data.n_units)


def fit_means(
    moments: Moments, spans: tuple[Span, ...], n_codes: Codes, directions: tuple[int, ...]
) -> Iterator[MeanErrors]:
    """Yield each output's adjustment, and the factor of its errors."""
    gram, (_, width, n_members) = moments.gram, moments.sample_products.shape
    # A ramp's prior is as wide as the noise. On a wide table, it is what the fit could have missed.
    n_own, masses = width - n_products(spans), gram.diagonal() - gram[0] ** 2 / gram[0, 0]
    crowding = np.clip(n_own / moments.n_units - 0.2, 0, 0.25)
    penalties = np.maximum(1, crowding * masses)
    penalties[0], penalties[n_own:] = 0, masses[n_own:] / constants.UNSEEN_PRODUCT + 0.1
    penalised = gram + np.diag(penalties)
    bread = np.linalg.inv(penalised)
    spanned = np.linalg.solve(moments.sample_gram + np.diag(penalties), moments.sample_products)
    spread = np.sqrt(constants.MEAN_SPREAD * constants.jackknife(n_members) / (n_members - 1))
    members, own = slice(n_members), slice(n_members, -N_DOUBTS)
    widening = constants.few_units(moments.n_units)
    # A monotone feature's terms count in the error, but adjusting by them could undo its direction.
    free = ~ramps_of(spans, n_codes, directions)
    adjustments = np.zeros_like(moments.products)
    adjustments[free] = np.linalg.solve(penalised[free][:, free], moments.products[free])
    for output, noise in enumerate(moments.squares / gram[0, 0]):
        covariance = bread @ (moments.meat[output] * widening + np.diag(penalties * noise)) @ bread
        variances, axes = np.linalg.eigh(covariance)
        factor = np.eye(n_members + width + N_DOUBTS)
        factor[members, members] *= spread
        factor[own, members] = -spread * spanned[output]
        factor[own, own] = axes * np.sqrt(np.maximum(variances, 0))
        yield MeanErrors.of(adjustments[:, output], factor)
