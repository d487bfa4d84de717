"""The terms of the additive stage: tables over bins, and the shapes that their effects may take."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from polars_rfvar.arrays import NOTHING, Codes, Floats, offsets_of
from polars_rfvar.correction.axes import Axis
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.parallel import Workers

KINDS = LINE, CURVE, LEVELS, PAIR = range(4)
_MOST_LEVELS, _MOST_LEVELS_IN_A_PAIR = 2000, 63
_RAMPS = 0.3  # a curve's prior is mostly bends, which are smooth, with this much of steps


class Family(NamedTuple):
    """Shapes whose coefficients share one unknown scale."""

    kind: int
    shapes: (
        Floats  # (bins, shapes), orthonormal over the rows; empty for a pair, or if each bin is one
    )
    variances: Floats  # relative to that scale


@dataclass(frozen=True)
class Term:
    axes: tuple[Axis, ...]
    places: Codes  # each row's bin
    families: list[Family]
    # for a pair: its features' shapes, and which of their products it has
    factors: tuple[Floats, Floats, Codes] | None = None

    @property
    def size(self) -> int:
        return prod(axis.size for axis in self.axes)

    @property
    def starts(self) -> np.ndarray:
        """Each family's first shape, and then the number of shapes."""
        return offsets_of([len(family.variances) for family in self.families])

    def rounding(self, table: Floats) -> Floats:
        """The mean squared error of holding a smooth effect (bins, outputs) flat in each bin."""
        shape, total = [axis.size for axis in self.axes], np.zeros(table.shape[1])
        shares = np.bincount(self.places, minlength=self.size).reshape(shape) / len(self.places)
        for index, axis in enumerate(self.axes):
            if axis.blurs is not None and axis.blurs.any():
                effect, own = (
                    np.moveaxis(a, index, 0)[:-1] for a in (table.reshape(*shape, -1), shares)
                )
                by_bin = (np.gradient(effect, axis=0) ** 2 * own[..., None]).reshape(
                    len(own), -1, len(total)
                )
                total += axis.blurs @ by_bin.sum(axis=1)
        return total

    def gram(self, shapes: Floats, masses: Floats) -> Floats:
        """Each fit's weighted products of the shapes, given its `masses` (fits, bins)."""
        if self.factors is None:
            return shapes.T * masses[:, None] @ shapes
        *factors, chosen = self.factors  # a pair's bins are many, so take an axis at a time
        first, second = ((f[:, :, None] * f[:, None]).reshape(len(f), -1) for f in factors)
        products = first.T @ (masses.reshape(-1, len(first), len(second)) @ second)
        widths = [factor.shape[1] for factor in factors]
        one, two = np.divmod(chosen, widths[1])
        return products[:, one[:, None] * widths[0] + one, two[:, None] * widths[1] + two]

    def shapes(self) -> Floats | None:
        if self.factors is not None:
            first, second, chosen = self.factors
            return np.take(np.kron(first, second), chosen, axis=1)
        if not self.families[0].shapes.size:
            return None
        return np.hstack([family.shapes for family in self.families])


def without_rows(terms: list[Term]) -> list[Term]:
    """Make terms small. A feature keeps one code for each run that all its axes bin alike."""
    changes: dict[int, np.ndarray] = {}
    for axis in (axis for term in terms for axis in term.axes):
        is_new = np.diff(axis.of_code, prepend=-1) != 0
        changes[axis.feature] = changes.get(axis.feature, is_new) | is_new

    def bare(term: Term) -> Term:
        axes = tuple(replace(a, of_code=a.of_code[changes[a.feature]]) for a in term.axes)
        return replace(term, axes=axes, places=term.places[:0].copy())

    return list(map(bare, terms))


def _families(blocks: list[tuple[int, Floats, int]], shares: Floats) -> list[Family]:
    """Give each block the first few principal shapes of what the earlier ones leave of it."""
    earlier, families = np.ones((len(shares), 1)), []
    for kind, columns, most in blocks:
        whole = (np.square(columns).T @ shares).sum()
        columns = columns - earlier @ (earlier.T * shares @ columns)
        variances, directions = np.linalg.eigh(columns.T * shares @ columns)
        kept = np.flatnonzero(variances > 1e-9 * whole)[::-1][:most]
        if len(kept):
            shapes = columns @ directions[:, kept] / np.sqrt(variances[kept])
            families.append(Family(kind, shapes, variances[kept] / variances[kept[0]]))
            earlier = np.hstack([earlier, shapes])
    return families


def _of_category(data: Dataset, feature: int, codes: Codes, coarse: bool) -> Term | None:
    counts = np.bincount(codes, minlength=data.grid.n_codes[feature])
    if data.level_counts and not coarse:  # other shards will fill in the levels that this lacks
        counts = np.maximum(counts, data.level_counts[feature])
    common = np.argsort(-counts, kind="stable")[
        : _MOST_LEVELS_IN_A_PAIR if coarse else _MOST_LEVELS
    ]
    common = common[counts[common] > 1]  # so an ID column has no level to learn
    if not len(common) or np.count_nonzero(counts) == 1:
        return None
    # Levels are ordered by their first rows, and not by their names.
    firsts = np.full(len(counts), len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    of_code, size = np.zeros(len(counts), np.int32), len(common) + 1
    of_code[common[np.argsort(firsts[common])]] = np.arange(1, size)
    places, families = of_code[codes], [Family(LEVELS, NOTHING, np.ones(size))]
    if coarse:
        shares = np.bincount(places, data.row_weights) / data.row_weights.sum()
        families = _families([(LEVELS, np.eye(size), size)], shares)
    return Term((Axis(feature, of_code, None),), places, families) if families else None


def _of_number(
    data: Dataset, feature: int, codes: Codes, halves: Floats, coarse: bool
) -> Term | None:
    """`halves` are half of the distinct values, ascending."""
    root = len(codes) ** (1 / 3)
    n_steps = min(1.6 * root, 40) if coarse else min(2 * root**1.5, 256)
    n_steps *= 2 if data.level_counts else 1  # more shards lower the noise, but not the rounding
    n_knots = int(np.clip(1.2 * root, 6, 32))
    values = (halves - halves[0]) / ((halves[-1] - halves[0]) or 1)
    counts = np.bincount(codes, minlength=len(values) + 1)[1:]
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    # Steps of rank serve the crowd, and steps of value the tails.
    bins = np.cumsum(np.diff(steps := np.floor((ranks + values) * n_steps), prepend=steps[0]) > 0)
    of_code = np.append(bins[-1] + 1, bins).astype(np.int32)
    places, sizes = of_code[codes], np.bincount(bins, counts)
    shares = np.bincount(places, data.row_weights, len(sizes) + 1) / data.row_weights.sum()
    x, ranks = (np.bincount(bins, counts * part) / sizes for part in (values, ranks))
    blurs = np.zeros(len(x))
    if len(x) > 1:
        blurs = np.bincount(bins, counts * (values - x[bins]) ** 2) / sizes
        blurs /= np.maximum(np.gradient(x) ** 2, 1e-300)
    x = np.append(x, sizes @ x / sizes.sum())[:, None]  # a missing value starts from the mean
    knots = np.unique(x[np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], n_knots + 1))])
    spread = np.sqrt(shares @ (x - shares @ x) ** 2)
    bends = np.abs(x - knots[1:-1]) / np.maximum(spread, 1e-300)
    ramps = np.clip(x - knots[:-1], 0, np.diff(knots)) / np.diff(knots)
    missing, curves = np.eye(len(x))[:, -1:], np.hstack([bends, _RAMPS * ramps])
    n_curves = min(n_knots // 3 + 1, 7) if coarse else n_knots
    families = _families([(LINE, x, 1), (LINE, missing, 1), (CURVE, curves, n_curves)], shares)
    return Term((Axis(feature, of_code, blurs),), places, families) if families else None


def term_of(data: Dataset, halves: list[Floats], feature: int, coarse: bool = False) -> Term | None:
    """Return None for a feature that has no effect to learn. A coarse term is for a pair."""
    codes = data.by_feature[:, feature]
    if data.grid.n_codes[feature]:
        return _of_category(data, feature, codes, coarse)
    return _of_number(data, feature, codes, halves[feature], coarse) if codes.any() else None


def terms_of(data: Dataset, halves: list[Floats], workers: Workers) -> list[Term]:
    return list(filter(None, workers.map(partial(term_of, data, halves), range(len(halves)))))
