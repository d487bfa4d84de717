"""The additive stage: smooth effects of features and of pairs, shrunk as far as the data suggest.

It is backfitting, for all members at once. A family of shapes, such as one feature's curve, has a
normal prior whose variance is unknown and may be 0. The chance of each variance is learnt from all
the features, so noise features shrink to nothing and strong ones are left whole (empirical Bayes).
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.pairs import PairSearch
from polars_rfvar.correction.terms import KINDS, Term
from polars_rfvar.kernels.numerics.tables import take_step, total_by_place

_SWEEPS, _MOST_SWEEPS = 10, 60  # outcomes that a feature settles for certain need many
_SEARCHES = 2, 5  # pairs are looked for after these sweeps
_WHOLE_SWEEPS = 0, 1, 2, 6  # the others pass over the faint effects
_SETTLED, _EVERY = 0.005, 7  # the mean move of a logarithm in a sweep, on every few rows
_FAINT = 0.1  # a strength far within the noise of one estimate
_SIGNALS = np.append(0, 4.0 ** np.arange(14))  # a prior variance over a typical estimate's
_FIRST_CHANCES = np.append(0.5, 0.5 * 0.3 * 0.7 ** np.arange(14))
_PRIOR_COUNT = 4  # how many features those first chances count for

# The constants (members, outputs), and each term's effect (members, bins, outputs).
Additive = tuple[Floats, list[tuple[Term, Floats]]]


def _shrinkage(
    estimates: Floats, errors: Floats, variances: Floats, chances: Floats, boldness: int
) -> tuple[Floats, Floats]:
    """Return how much of each estimate (fits, shapes) to keep, and each signal's new chance."""
    precisions = 1 / errors
    ratios = variances * precisions / precisions.mean(axis=1, keepdims=True)
    ratios = _SIGNALS[:, None, None] * ratios
    kept = ratios / (1 + ratios)
    evidence = (estimates**2 * precisions * kept - np.log1p(ratios)).sum(axis=2) / 2
    posterior = chances * np.exp(evidence - evidence.max(axis=0))
    posterior /= posterior.sum(axis=0)
    if boldness > 1:  # the mean of the fits has less noise, and the same bias
        kept = ratios / (1 / boldness + ratios)
    return np.maximum((posterior[:, :, None] * kept).sum(axis=0), 1e-9), posterior


@dataclass
class _Effect:
    term: Term
    shapes: Floats | None
    coefficients: Floats  # (fits, shapes)
    chances: Floats  # (kinds, signals, fits): what its families add to each signal's count
    strength: float = np.inf  # its squared size over that of its noise, at the most

    def table(self) -> Floats:
        return self.coefficients if self.shapes is None else self.coefficients @ self.shapes.T

    def design_effect(self, lesson: Lesson, slopes: Floats) -> Floats:
        """How many times noisier the clusters make each output's estimate of a typical shape."""
        assert lesson.data.clusters is not None
        places = self.term.places
        along: Floats = (
            (places % 2).astype(float) if self.shapes is None else self.shapes[places, 0]
        )
        along = along - lesson.mean(along)
        scores = slopes.T * along * lesson.row_weights
        totals = np.array([np.bincount(lesson.data.clusters, own) for own in scores])
        return np.maximum((totals**2).sum(axis=1) / ((scores**2).sum(axis=1) + 1e-300), 1)


class _Backfit:
    """The state of every fit: a member's output. Arrays over rows are (rows, fits)."""

    def __init__(self, lesson: Lesson) -> None:
        start, self.lesson, self.effects = lesson.start(), lesson, list[_Effect]()
        self.constants = start.ravel()
        self.weights = np.ascontiguousarray(np.repeat(lesson.weights, start.shape[1], axis=0).T)
        self.sums = np.tile(self.constants, (lesson.data.n_rows, 1))
        self.chances = np.tile(_FIRST_CHANCES[:, None], (len(KINDS), 1, len(self.constants)))
        self.prior_counts = _PRIOR_COUNT * self.chances

    def add(self, terms: list[Term]) -> None:
        for term in terms:
            coefficients = np.zeros((len(self.constants), term.starts[-1]))
            self.effects.append(_Effect(term, term.shapes(), coefficients, 0 * self.chances))

    def sweep(self, whole: bool) -> Floats:
        """Step through the effects. Returns the members' mean slopes (rows, outputs)."""
        lesson, weights, link = self.lesson, self.weights, self.lesson.link
        by_member = self.sums.reshape(len(weights), lesson.n_members, -1)
        slopes, curvatures = link.slopes(lesson.y[:, None], by_member)
        slopes = slopes.reshape(weights.shape) * weights
        curvatures = curvatures.reshape(weights.shape) * weights
        information = curvatures.sum(axis=0)
        noise = np.maximum(np.square(slopes).sum(axis=0) / information, 1e-12)
        if not link.has_noise:  # outcomes that are told apart perfectly still have their noise
            noise = np.maximum(noise, (curvatures * weights).sum(axis=0) / information)
        step = link.damping * slopes.sum(axis=0) / information
        step = step.clip(-link.largest_step, link.largest_step)
        self.constants += step
        take_step(np.zeros(len(weights), np.int32), step[None], curvatures, self.sums, slopes)
        missed, own_noise = None, noise
        if lesson.data.clusters is not None:
            missed = link.slopes(lesson.y, lesson.judged(by_member.swapaxes(0, 1)))[0]
        for effect in (e for e in self.effects if whole or e.strength > _FAINT):
            if missed is not None:
                own_noise = noise * np.tile(effect.design_effect(lesson, missed), lesson.n_members)
            places, totals = effect.term.places, np.zeros((effect.term.size, 2, len(noise)))
            total_by_place(places, slopes, curvatures, totals)
            steps = self._update(effect, totals[:, 0].T, totals[:, 1].T, own_noise[:, None])
            take_step(places, np.ascontiguousarray(steps.T), curvatures, self.sums, slopes)
        counts = sum((effect.chances for effect in self.effects), self.prior_counts)
        self.chances = counts / counts.sum(axis=1, keepdims=True)
        return slopes.reshape(by_member.shape).mean(axis=1)

    def _update(self, effect: _Effect, slopes: Floats, masses: Floats, noise: Floats) -> Floats:
        """Take a penalised Newton step on one term. Returns the change in each bin."""
        old, shapes, link = effect.coefficients, effect.shapes, self.lesson.link
        diagonal = masses + 1e-9
        if shapes is not None:
            slopes, gram = slopes @ shapes, effect.term.gram(shapes, masses)
            diagonal = gram.diagonal(0, 1, 2) + 1e-9
        estimates, kept = old + slopes / diagonal, np.empty_like(old)
        effect.chances[:] = 0
        for family, ends in zip(effect.term.families, pairwise(effect.term.starts), strict=True):
            own, prior = (
                slice(*ends),
                (family.variances, self.chances[family.kind], self.lesson.boldness),
            )
            kept[:, own], chances = _shrinkage(estimates[:, own], noise / diagonal[:, own], *prior)
            effect.chances[family.kind] += chances
        if shapes is None:
            change = steps = kept * estimates - old
        else:
            penalties = diagonal * (1 / kept - 1) + 1e-9
            penalised = gram + penalties[:, None] * np.eye(old.shape[1])
            pulls = (slopes - penalties * old)[:, :, None]
            change = np.linalg.solve(penalised, pulls)[:, :, 0].astype(np.float64)
            steps = change @ shapes.T
        largest = np.abs(steps).max(axis=1, keepdims=True)
        share = link.damping / np.maximum(largest / link.largest_step, 1)
        old += share * change
        effect.strength = (old**2 * diagonal / noise).sum(axis=1).max()
        return share * steps


def sums_of(additive: Additive, n_rows: int) -> Floats:
    """Return (members, rows, outputs), for the training rows."""
    sums = np.repeat(additive[0][:, None], n_rows, axis=1)
    for term, table in additive[1]:
        sums += np.take(table, term.places, axis=1)
    return sums


def fit_additive(
    lesson: Lesson, terms: list[Term], coarse: Callable[[int], Term | None] | None = None
) -> Additive:
    """Fit the terms, and any pairs if `coarse` is given to make a feature's term for them."""
    fit, search = _Backfit(lesson), None
    fit.add(terms)
    for sweep in range(_SWEEPS if lesson.link.has_noise else _MOST_SWEEPS):
        before, slopes = fit.sums[::_EVERY].copy(), fit.sweep(sweep in _WHOLE_SWEEPS)
        if sweep >= _SWEEPS - 1 and np.abs(fit.sums[::_EVERY] - before).mean() < _SETTLED:
            break
        if coarse and sweep in _SEARCHES:
            strongest = sorted(fit.effects, key=lambda effect: -effect.strength)
            candidates = (coarse(effect.term.axes[0].feature) for effect in strongest)
            search = search or PairSearch(filter(None, candidates), slopes.shape[1])
            fit.add(search.find(slopes))
    kept = [e for e in fit.effects if e.strength > _FAINT]
    tables = [e.table().reshape(lesson.n_members, -1, e.term.size).swapaxes(1, 2) for e in kept]
    terms = [effect.term for effect in kept]
    return fit.constants.reshape(lesson.n_members, -1), list(zip(terms, tables, strict=True))
