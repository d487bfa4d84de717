"""Make the profile: counts and ranges from every training row, and the rest from a sample."""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Codes, Floats, by_blocks, offsets_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.model.profile import NUMBER_CELLS, Margin, Profile, Table
from polars_rfvar.profiles.surprise import (
    N_KNOTS,
    Column,
    bins_of,
    feature_scores,
    knot_ranks,
    normal_scores,
)

_MOST_ROWS, _LEAST_ROWS, _MOST_CELLS = 3000, 300, 300_000  # of the sample
_MOST_BINS, _MOST_LEVELS, _MOST_IN_TABLES = 8, 40, 800
_MOST_RELATED, _ROWS_A_RELATED, _LEAST_CORRELATION = 40, 15, 0.3
_THIN_CELLS, _SIGMAS = 1.2, 5  # what chance gives a table's deviance: its mean, and its spread
_COMPLETE = 0.95
_MOST_SCORES, _ROWS_A_CHOICE = 201, 40


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.7g}") for value in values.ravel())


def _margin(column: Column, n_codes: int, sample: np.ndarray) -> Margin:
    counts = np.bincount(column.cells, minlength=n_codes or len(NUMBER_CELLS))
    known = tuple(counts.tolist())
    if n_codes or not counts[1]:
        common = 1 + np.argsort(-counts[1:], kind="stable")[:_MOST_LEVELS]
        common = common[(counts[common] * len(sample) >= 8 * counts.sum()) & (n_codes > 0)]
        return Margin(known, (), tuple(map(float, np.sort(common))))
    values = column.halves[sample]
    if not counts[1] == len(sample) == len(column.cells):  # as many present values, with both ends
        present = np.sort(column.halves[column.cells == 1])
        values = present[
            np.linspace(0, len(present) - 1, min(len(present), len(sample))).round().astype(int)
        ]
    values = np.sort(values)
    knots = values[knot_ranks(len(values), min(N_KNOTS, len(values))) - 1]
    n_bins = int(np.clip((len(values) / 12) ** 0.5, 2, _MOST_BINS))
    cuts = np.unique(values[np.arange(1, n_bins) * len(values) // n_bins])
    if cuts[-1] == values[-1]:  # so that the greatest value has a bin, if it is common
        cuts = np.unique(np.append(cuts[:-1], values[values < values[-1]][-1:]))
    return Margin(known, tuple(knots.tolist()), tuple(cuts.tolist()))


def _tables(
    margins: tuple[Margin, ...], columns: list[Column], choosing: slice
) -> tuple[Table, ...]:
    """Pair each feature with the one that it depends on most, if chance cannot explain that."""
    starts = offsets_of([margin.n_bins for margin in margins])
    starts, n_rows = starts[starts <= _MOST_IN_TABLES], len(columns[0].cells)
    flags, firsts = np.zeros((n_rows, starts[-1]), np.float32), starts[:-1]
    for first, margin, column in zip(firsts, margins, columns, strict=False):
        flags[np.arange(n_rows), first + bins_of(margin, column)] = 1
    chosen = np.ascontiguousarray(flags[choosing])
    counts = (chosen.T @ chosen).astype(np.float64)
    sizes = counts.diagonal()
    expected = np.outer(sizes, sizes) / len(chosen)
    terms = 2 * counts * np.log(np.maximum(counts, 1) / np.maximum(expected, 1e-9))
    deviance = by_blocks(np.add, terms, firsts)
    n_filled = np.add.reduceat(sizes > 0, firsts)
    freedom = np.outer(n_filled - 1, n_filled - 1)
    excess = (deviance - _THIN_CELLS * freedom - _SIGMAS * (np.sqrt(2 * freedom) + 1)).round(6)
    np.fill_diagonal(excess, 0)
    partners = enumerate(excess.argmax(axis=1).tolist())
    pairs = sorted({(min(j, k), max(j, k)) for j, k in partners if excess[j, k] > 0})
    own = np.split(flags, starts[1:-1], axis=1)
    return tuple(Table((j, k), tuple(map(int, (own[j].T @ own[k]).flat))) for j, k in pairs)


def _relations(
    margins: tuple[Margin, ...], columns: list[Column], choosing: slice
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Return the nearly complete, many-valued numbers that are correlated, and their precision."""
    size = len(columns[0].cells)
    usable = [
        j
        for j, m in enumerate(margins)
        if m.counts[1] >= _COMPLETE * sum(m.counts) and len(set(m.knots)) > 10
    ]
    usable = usable[:_MOST_IN_TABLES]
    if len(usable) < 2 or size < 2 * _ROWS_A_RELATED:
        return (), ()
    scores = np.array([normal_scores(margins[j], size, columns[j].halves) for j in usable])
    scores = np.nan_to_num(scores)
    strengths = np.abs(np.corrcoef(scores[:, choosing]) - np.eye(len(usable))).max(axis=1).round(6)
    chosen = np.argsort(-strengths, kind="stable")[: min(_MOST_RELATED, size // _ROWS_A_RELATED)]
    chosen = np.sort(chosen[strengths[chosen] > min(_LEAST_CORRELATION, 5 / size**0.5)])
    products = scores[chosen] @ scores[chosen].T + 0.002 * size * np.eye(len(chosen))
    return tuple(usable[j] for j in chosen), _rounded(np.linalg.inv(products))


def _sample_of(rows: np.ndarray, n_features: int) -> np.ndarray:
    size = min(len(rows), int(np.clip(_MOST_CELLS // n_features, _LEAST_ROWS, _MOST_ROWS)))
    return rows[np.arange(size) * len(rows) // size]


def _learn(
    numbers: FeatureValues, n_codes: Codes, order: np.ndarray
) -> tuple[Profile, list[Column]]:
    """Return a profile, and those of its rows that may set its scale."""
    size = len(sample := _sample_of(order, len(numbers)))
    found, columns = [], []
    for values, count in zip(numbers, n_codes.tolist(), strict=True):
        whole = Column.of(values, count)
        found.append(_margin(whole, count, sample))
        columns.append(Column(whole.cells[sample], whole.halves[sample]))
    # Among many partners, the best fits by luck. So the rows that choose it are not scored.
    margins, is_wide = tuple(found), len(found) * _ROWS_A_CHOICE > size >= 2 * _ROWS_A_RELATED
    choosing, scored = (slice(0, None, 2), slice(1, None, 2)) if is_wide else (slice(None),) * 2
    parts = _tables(margins, columns, choosing), *_relations(margins, columns, choosing)
    return Profile(margins, *parts, size), [
        Column(c.cells[scored], c.halves[scored]) for c in columns
    ]


def _scores_by_cluster(
    numbers: FeatureValues, n_codes: Codes, order: np.ndarray, clusters: Codes
) -> Floats:
    """A row's fellows would vouch for it, so each fold of clusters is scored by the others."""
    n_folds = 10 if (n_units := int(clusters.max()) + 1) < 200 else 4
    folds, scores = permutation(n_units, 0)[clusters] % n_folds, []
    for fold in np.unique(folds):
        kept, rows = order[folds != fold], _sample_of(order[folds == fold], len(numbers))
        profile = _learn([values[kept] for values in numbers], n_codes, np.arange(len(kept)))[0]
        columns = [Column.of(values[rows], n) for values, n in zip(numbers, n_codes, strict=True)]
        scores.append(feature_scores(profile, columns).max(axis=0))
    return np.concatenate(scores)


def learn_profile(
    numbers: FeatureValues, n_codes: Codes, order: np.ndarray, clusters: Codes | None
) -> Profile:
    """`order` lists the rows in a way that does not depend on the frame's, as `clusters` does."""
    profile, columns = _learn(numbers, n_codes, order)
    if clusters is not None and clusters.any():
        scores = _scores_by_cluster(numbers, n_codes, order, clusters)
    else:
        scores = feature_scores(profile, columns, own=True).max(axis=0)
    quantiles = np.quantile(scores, np.linspace(0, 1, _MOST_SCORES), method="weibull")
    return replace(profile, scores=_rounded(quantiles))
