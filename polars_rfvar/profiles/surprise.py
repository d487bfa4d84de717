"""Score rows against a profile. A surprise is about minus the logarithm of a chance.

With `own`, the rows are those that made the profile, and each is taken out of it first. So their
scores are like those of new rows.
"""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats, Mask
from polars_rfvar.model.profile import NUMBER_CELLS, Margin, Profile, Table

N_KNOTS = 25
_NEVER = 1e-30  # the chance of what training says does not happen
_A_RANGE = 18.0  # the surprise of passing an end by twice its distance from the median
_MILD = 4.0  # surprises count up to this in a row's mean, which breaks ties and adds up drift
_LARGEST = 1e300


class Column(NamedTuple):
    """A feature's values, as the profile reads them."""

    cells: NDArray[np.int64]  # among `Margin.counts`; one past the end for what was never seen
    halves: Floats  # NaN unless it is a finite number

    @classmethod
    def of(cls, numbers: NDArray[Any], n_codes: int, present: Mask | None = None) -> Column:
        """`present` marks values that the feature could not read, if there may be any."""
        missing, values = np.isnan(numbers), numbers.astype(np.float64)
        finite = np.isfinite(values)
        cells = np.where(missing, 0, values if n_codes else np.where(finite, 1, 2 + (values > 0)))
        if present is not None:
            cells[present & missing] = n_codes or len(NUMBER_CELLS)
        halves = np.where(finite & (not n_codes), (values / 2).clip(-_LARGEST, _LARGEST), np.nan)
        return cls(cells.astype(np.int64), halves)


@cache
def knot_ranks(n_values: int, n_knots: int) -> NDArray[np.int64]:
    """From 1 to `n_values`, alike from either end, and closer together there."""
    if n_values <= n_knots:
        return np.arange(1, n_knots + 1)
    half = n_knots // 2
    low = np.maximum(np.geomspace(1, (n_values + 1) / 2, half + 1), np.arange(1, half + 2))
    low[1] = 2  # for the range without its end
    low = low.astype(np.int64)
    return np.concatenate([low, n_values + 1 - low[: n_knots - half - 1][::-1]])


@cache
def _normal_scores(n_values: int, n_knots: int) -> Floats:
    shares = knot_ranks(n_values, n_knots) / (max(n_values, n_knots) + 1)
    return np.array(list(map(NormalDist().inv_cdf, shares)))


def n_values(margin: Margin, n_sampled: int) -> int:
    """The values that its knots are spread over."""
    return min(margin.counts[1], n_sampled)


def _at_most(knots: Floats, heights: Floats, values: Floats) -> Floats:
    """Interpolate, and give a value that equals several knots the last one's height."""
    below = (np.searchsorted(knots, values, "right") - 1).clip(0)
    gaps, rises = (np.diff(part, append=part[-1])[below] for part in (knots, heights))
    shares = (values - knots[below]).clip(0, gaps) / np.where(gaps > 0, gaps, 1)
    return heights[below] + shares * rises


def normal_scores(margin: Margin, n_sampled: int, halves: Floats) -> Floats:
    knots = np.array(margin.knots)
    heights = _normal_scores(n_values(margin, n_sampled), len(knots))
    return (_at_most(knots, heights, halves) - _at_most(-knots[::-1], heights, -halves)) / 2


def _rarity(counts: NDArray[Any], cells: NDArray[Any], own: bool, spare: float = 0) -> Floats:
    """The chance that a new row falls in a cell which is as thinly filled (Good and Turing)."""
    ascending, found = np.sort(counts), np.append(counts, 0)[cells] - own
    masses = np.append(0, np.cumsum(ascending))[np.searchsorted(ascending, found + 1, "right")]
    return (np.maximum(masses - own, 0) + spare) / (counts.sum() + spare + _NEVER) + _NEVER


def _alone(margin: Margin, column: Column, n_sampled: int, own: bool) -> tuple[Floats, Mask]:
    """Return the surprise of each value, and whether it is within what training saw."""
    counts = np.array(margin.counts)
    is_present, by_presence = np.minimum(column.cells, 1), np.array([counts[0], counts[1:].sum()])
    among_present = np.where(is_present, _rarity(counts[1:], column.cells - 1, own), 1)
    surprise = -np.log(_rarity(by_presence, is_present, own) * among_present)
    familiar = np.append(counts, 0)[column.cells] > own
    if not margin.knots:
        return surprise, familiar
    knots, size = np.array(margin.knots), n_values(margin, n_sampled)
    ranks, inner = knot_ranks(size, len(knots)).astype(np.float64), own and len(knots) > 1
    halves = np.where(np.isnan(column.halves), knots[len(knots) // 2], column.halves)
    tail, further = np.full(len(halves), np.inf), np.zeros(len(halves))
    for ends, values in (knots, halves), (-knots[::-1], -halves):
        end = ends[int(inner)]
        outside, length = np.maximum(end - values, 0), 2 * (ends[len(ends) // 2] - end)
        rank = _at_most(ends, ranks, values) + (0 if own else 0.5)
        tail = np.minimum(tail, np.where(outside > 0, 1, rank))
        further += np.minimum(outside, 100 * length) / length if length > 0 else 100 * (outside > 0)
    surprise += _A_RANGE * further - np.log(np.minimum(2 * tail / (size + 1), 1))
    return surprise, familiar & (further == 0)


def bins_of(margin: Margin, column: Column) -> NDArray[np.int64]:
    if margin.knots:
        return np.where(column.cells == 1, 1 + np.searchsorted(margin.cuts, column.halves), 0)
    cuts = np.array([0, *margin.cuts])
    return np.where(np.isin(column.cells, cuts), np.searchsorted(cuts, column.cells), len(cuts))


def _together(profile: Profile, table: Table, columns: Sequence[Column], own: bool) -> Floats:
    """The surprise of a pair of bins that is far emptier than their sizes suggest."""
    first, second = (bins_of(profile.margins[j], columns[j]) for j in table.features)
    counts = np.array(table.counts).reshape(profile.margins[table.features[0]].n_bins, -1)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    shortfall = np.log((expected + 0.5) / (np.maximum(counts - own, 0) + 0.5)).ravel()
    rarity = _rarity(counts.ravel(), np.arange(counts.size), own, spare=0.5)
    surprise = (shortfall - np.log(rarity)) * np.clip(shortfall, 0, 1)
    return surprise[first * counts.shape[1] + second]


def _unpredicted(profile: Profile, columns: Sequence[Column], own: bool) -> Floats:
    """The surprise (related, rows) of each normal score given the others, with heavy tails."""
    size, related = profile.n_sampled, profile.related
    scores = [normal_scores(profile.margins[j], size, columns[j].halves) for j in related]
    precision = np.reshape(profile.precision, (len(related), -1))
    pulls = sum(line[:, None] * score for line, score in zip(precision, scores, strict=True))
    assert isinstance(pulls, np.ndarray)
    diagonal = np.abs(precision.diagonal())[:, None] + _NEVER
    if own:  # Sherman and Morrison
        kept = np.maximum(1 - (pulls * scores).sum(axis=0), 1e-3)
        pulls, diagonal = pulls / kept, diagonal + pulls**2 / kept
    return 6 * np.log1p(size * pulls**2 / diagonal / 10)


def feature_scores(profile: Profile, columns: Sequence[Column], own: bool = False) -> Floats:
    """Return (features, rows). A row's score is the largest of its features'.

    A value that is itself new explains any odd combination, so its partners are not blamed.
    """
    pairs = zip(profile.margins, columns, strict=True)
    alone = [_alone(margin, column, profile.n_sampled, own) for margin, column in pairs]
    surprises, familiar = map(np.array, zip(*alone, strict=True))
    mean = np.cumsum(np.minimum(surprises, _MILD), axis=0)[-1] / len(surprises)
    for table in profile.tables:
        both = list(table.features)
        odd = _together(profile, table, columns, own) * familiar[both].all(axis=0)
        surprises[both] = np.maximum(surprises[both], odd)
    if related := list(profile.related):
        odd = np.where(familiar[related].all(axis=0), _unpredicted(profile, columns, own), 0)
        surprises[related] = np.fmax(surprises[related], odd)
    return surprises + mean


def share_below(profile: Profile, scores: Floats) -> Floats:
    """The share of training rows with a lower score."""
    knots = -np.array(profile.scores)[::-1]
    return np.where(
        -scores < knots[0], 1, 1 - _at_most(knots, np.linspace(0, 1, len(knots)), -scores)
    )
