"""The coarse basis on which residuals are regressed, for means and differences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Codes, Floats, Mask
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.model.correction import Span

_LEAST_ROWS = 5  # for a level of its own
_MOST_CELLS = 10**6  # of the stored factors
_MOST_CROSSED, _LEVELS_CROSSED = 12, 3


def _room(n_outputs: int) -> int:
    return int((_MOST_CELLS / n_outputs) ** 0.5)


def _terms(span: Span, is_category: bool, column: Floats) -> tuple[Floats, Floats]:
    """Return a feature's own terms, and the columns that it can give to products."""
    missing, knots = np.isnan(column), np.array(span.knots)[:, None]
    if is_category:
        levels = (np.where(missing, 0, column) == knots) * 1.0
        return levels, levels[: min(len(levels) - 1, _LEVELS_CROSSED)]
    halves = np.where(missing, np.median(knots), column / 2)
    ramps = (np.clip(halves, knots[:-1], knots[1:]) - knots[:-1]) / np.diff(knots, axis=0)
    rank = sum(ramps[1:], ramps[0])[None] / len(ramps)
    return np.vstack([ramps, missing]) if span.n_missing else ramps, rank


def basis(
    spans: tuple[Span, ...], n_codes: Codes, column: Callable[[int], Floats], n_rows: int
) -> Floats:
    """Return (terms, rows): a constant; ramps, flags for missing and levels; then products."""
    parts, centred = [np.ones((1, n_rows))], [np.empty((0, n_rows))]
    for feature, span in enumerate(spans):
        if span.knots:
            own, shared = _terms(span, n_codes[feature] > 0, column(feature).astype(np.float64))
            parts.append(own)
            centred.append(shared[: len(span.centres)] - np.array(span.centres)[:, None])
    crossed = np.concatenate(centred)
    first, second = np.triu_indices(len(crossed), 1)
    return np.concatenate([*parts, crossed[first] * crossed[second]])


def ramps_of(spans: tuple[Span, ...], n_codes: Codes, directions: tuple[int, ...]) -> Mask:
    """Mark the terms that move with a feature that has a direction."""
    directed = np.array(directions or [0] * len(spans)) != 0

    def ends(feature: int) -> Floats:
        knots = spans[feature].knots
        return 2 * np.array([knots[0], knots[-1] if directed[feature] else knots[0]])

    terms = basis(spans, n_codes, ends, 2)
    return terms[:, 0] != terms[:, 1]


def _training_column(
    data: Dataset, halves: list[Floats], rows: np.ndarray | slice, feature: int
) -> Floats:
    codes, values = data.by_feature[rows, feature], halves[feature]
    return np.where(codes, 2 * values[codes - 1], np.nan) if len(values) else codes.astype(float)


def training_basis(
    spans: tuple[Span, ...], data: Dataset, halves: list[Floats], rows: np.ndarray
) -> Floats:
    return basis(spans, data.grid.n_codes, partial(_training_column, data, halves, rows), len(rows))


def choose_knots(
    lesson: Lesson, halves: list[Floats], order: np.ndarray, n_outputs: int
) -> dict[int, tuple[float, ...]]:
    """Give knots to the features in `order`, for as long as there is room."""
    data, knots = lesson.data, {}
    room = _room(n_outputs)
    n_ramps = int(np.clip(min(data.n_units / 5, room / 2) / len(order), 1, 4))
    for feature in order:
        counts = np.bincount(data.by_feature[:, feature])
        if data.grid.n_codes[feature]:
            common = np.argsort(-counts, kind="stable")[: min(max(10, data.n_units // 10), 250)]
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


def with_centres(
    spans: tuple[Span, ...], lesson: Lesson, halves: list[Floats], order: np.ndarray, n_outputs: int
) -> tuple[Span, ...]:
    """Choose the features to multiply. Those of few values make groups, and so come first."""
    data, chosen = lesson.data, list(spans)
    room = min(int(min(data.n_units / 6, _room(n_outputs)) ** 0.5), _MOST_CROSSED)
    for feature in sorted(order, key=lambda j: len(halves[j]) + int(data.grid.n_codes[j]) > 12):
        if room and spans[feature].knots:
            column = _training_column(data, halves, slice(None), feature)
            shared = _terms(spans[feature], data.grid.n_codes[feature] > 0, column)[1][:room]
            chosen[feature] = replace(spans[feature], centres=tuple(lesson.mean(shared.T).tolist()))
            room -= len(shared)
    return tuple(chosen)
