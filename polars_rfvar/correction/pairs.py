"""Find pairs of features that act together. Trees pay dearly for such a smooth, weak effect."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product

import numpy as np

from polars_rfvar.arrays import NOTHING, Floats, by_blocks, offsets_of
from polars_rfvar.correction.terms import PAIR, Family, Term
from polars_rfvar.kernels.growing.draws import permutation

_MOST_SHAPES, _MOST_IN_A_FAMILY = 400, 64
_MOST_CELLS, _MOST_ROWS = 60_000, 20_000  # rows times outputs, and rows, that the search reads
_PAIRS_A_ROUND = 8


def _joined(first: Term, second: Term) -> Term:
    if first.axes[0].ordered > second.axes[0].ordered:  # sets of levels are stored once, on top
        first, second = second, first
    families, chosen, width = [], [], second.starts[-1]
    for (one, start), (two, other) in product(
        *(zip(t.families, t.starts, strict=False) for t in (first, second))
    ):
        if len(one.variances) * len(two.variances) <= _MOST_IN_A_FAMILY:
            families.append(Family(PAIR, NOTHING, np.outer(one.variances, two.variances).ravel()))
            own = np.indices((len(one.variances), len(two.variances))).reshape(2, -1)
            chosen.append((start + own[0]) * width + other + own[1])
    one_shapes, two_shapes = (np.hstack([f.shapes for f in t.families]) for t in (first, second))
    places = first.places * second.size + second.places
    return Term(
        first.axes + second.axes, places, families, (one_shapes, two_shapes, np.concatenate(chosen))
    )


class PairSearch:
    """Score tests of every product of two features' shapes."""

    def __init__(self, candidates: Iterable[Term], n_outputs: int) -> None:
        """Take coarse terms, the likeliest first, for as long as there is room."""
        self.terms, room = list[Term](), _MOST_SHAPES
        for term in candidates:
            if (room := room - term.starts[-1]) < 0:
                break
            self.terms.append(term)
        self.n_rows = min(_MOST_CELLS // n_outputs, _MOST_ROWS)
        self.open = np.triu(np.ones((len(self.terms),) * 2, bool), 1)

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows, and every shape there. Single precision is twice as fast, and enough."""
        rows = np.sort(permutation(len(self.terms[0].places), 0)[: self.n_rows])
        shapes = (
            np.hstack([f.shapes for f in term.families], dtype=np.float32)[term.places[rows]]
            for term in self.terms
        )
        return rows, np.hstack(list(shapes))

    def _evidence(self, slopes: Floats) -> Floats:
        """Return each pair's highest log likelihood ratio, over its families and the outputs."""
        rows, shapes = self._sample
        squares = np.square(shapes)
        variances = [f.variances for t in self.terms for f in t.families]
        sizes, priors = np.array(list(map(len, variances))), np.concatenate(variances)
        starts = offsets_of(sizes)[:-1]
        totals = np.add.reduceat(priors, starts)
        freedom, best = totals**2 / np.add.reduceat(priors**2, starts), np.ones((len(sizes),) * 2)
        for own in (slopes[rows] / (np.abs(slopes).max(axis=0) + 1e-300)).T.astype(np.float32):
            sized = squares * np.abs(own)[:, None]
            scores = np.square((shapes.T * own) @ shapes, dtype=float) / (
                sized.T @ sized + np.float64(1e-300)
            )
            pooled = by_blocks(np.add, scores * np.outer(priors, priors), starts)
            best = np.maximum(best, pooled / np.outer(totals, totals))
        evidence = np.outer(freedom, freedom) * (best - 1 - np.log(best)) / 2
        evidence[np.outer(sizes, sizes) > _MOST_IN_A_FAMILY] = 0
        firsts = offsets_of([len(term.families) for term in self.terms])[:-1]
        return by_blocks(np.maximum, evidence, firsts)

    def find(self, slopes: Floats) -> list[Term]:
        """Return the new pairs that chance could not explain, given each row's slopes."""
        if not self.open.any():
            return []
        evidence = self._evidence(slopes) * self.open
        best = np.argsort(-evidence, axis=None, kind="stable")[:_PAIRS_A_ROUND]
        best = best[evidence.flat[best] > 1 + np.log(self.open.sum() * slopes.shape[1])]
        self.open.flat[best] = False
        pairs = zip(*np.divmod(best, len(self.terms)), strict=True)
        return [_joined(self.terms[first], self.terms[second]) for first, second in pairs]
