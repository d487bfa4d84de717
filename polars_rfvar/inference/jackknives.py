"""The estimators that relate trees to their inbag counts.

Each is eᵀQe + c·v, where Q = LᵀL and L has a row a unit. Q is built once and is trees by trees,
so a point costs the same whatever the number of training rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from dataclasses import replace as replace_fields

import numpy as np

from polars_rfvar.arrays import Counts, Floats
from polars_rfvar.inference.published import Estimate, Spread

CountBlocks = Callable[[], Iterable[Counts]]  # each block is (trees, some units)


@dataclass(frozen=True)
class QuadraticForm:
    """Q, held as itself or, with fewer units than trees, as L."""

    matrix: Floats
    is_factor: bool
    diagonal: Floats
    off_diagonal: float  # the sum of the squares of Q's other entries
    on_spread: float  # c

    def __call__(self, columns: Floats) -> Floats:
        product = self.matrix @ columns
        return np.einsum("ij,ij->j", product, product if self.is_factor else columns)

    def estimate(self, spread: Spread) -> Estimate:
        n_trees, v = len(self.diagonal), spread.among_trees
        share = spread.n_trees / n_trees
        raw = self(spread.deviations) / share**2
        # What the form gives for trees that have nothing to do with their samples.
        mask = np.ones((n_trees, 1)) if spread.usable is None else spread.usable.astype(np.float64)
        trace = self.diagonal @ mask - self(mask) / spread.n_trees
        chance = v * trace * spread.n_trees / np.subtract(spread.n_trees, 1) / share**2
        scatter = v * np.sqrt(2 * self.off_diagonal) / share
        return Estimate(raw + self.on_spread * v / share, raw - chance, scatter)


def _form(
    loadings: Iterable[Floats], shape: tuple[int, int], scale: float, c: float
) -> QuadraticForm:
    """Build `scale` times Q from blocks of Lᵀ, which has the given shape."""
    n_trees, n_units = shape
    is_factor = n_units < n_trees
    if is_factor:
        matrix = np.concatenate(list(loadings), axis=1).T * np.sqrt(scale)
        matrix -= matrix.mean(axis=1, keepdims=True)
        diagonal, squares = (matrix**2).sum(axis=0), ((matrix @ matrix.T) ** 2).sum()
    else:
        matrix = np.zeros((n_trees, n_trees))
        for block in loadings:
            block -= block.mean(axis=0)  # deviations sum to 0, so this changes only the rounding
            matrix += block @ block.T
        matrix *= scale
        diagonal, squares = matrix.diagonal().copy(), np.vdot(matrix, matrix)
    return QuadraticForm(matrix, is_factor, diagonal, max(squares - diagonal @ diagonal, 0.0), c)


def _tally(blocks: CountBlocks, measure: Callable[[Counts], Floats]) -> tuple[Floats, int]:
    parts = [(measure(block), len(block)) for block in blocks()]
    return np.concatenate([values for values, _ in parts]), parts[0][1]


def _times_drawn(block: Counts) -> Floats:
    return block.sum(axis=0, dtype=np.float64)


def jackknife(blocks: CountBlocks, replace: bool) -> QuadraticForm:
    """Wager, Hastie and Efron's jackknife-after-bootstrap.

    The Monte Carlo correction uses each unit's own number of trees, so it holds with and without
    replacement.
    """
    left_out, n_trees = _tally(blocks, lambda block: _times_drawn(block == 0))
    used = left_out[left_out > 0]
    scale = max(len(used) - 1, 0) / max(len(used), 1)
    loadings = ((block == 0) / np.maximum(_times_drawn(block == 0), 1) for block in blocks())
    correction = -scale * float((1 / used - 1 / n_trees).sum())
    return _form(loadings, (n_trees, len(left_out)), scale, correction)


def infinitesimal_jackknife(blocks: CountBlocks, replace: bool) -> QuadraticForm:
    """Wager, Hastie and Efron: the squared covariances of counts and predictions."""
    drawn, n_trees = _tally(blocks, _times_drawn)
    factor = 1 if replace else (1 - drawn.mean() / n_trees) ** -2
    loadings = (block.astype(np.float64) for block in blocks())
    form = _form(loadings, (n_trees, len(drawn)), factor / n_trees**2, 0.0)
    # The trace of Q is the sum of the counts' variances, over B: the Monte Carlo correction.
    return replace_fields(form, on_spread=-form.diagonal.sum())


def balanced(blocks: CountBlocks, replace: bool) -> QuadraticForm:
    """Zhou, Mentch and Hooker, bias-corrected: the variance of each unit's own trees' mean."""
    drawn, n_trees = _tally(blocks, _times_drawn)
    total, shape, n = float(drawn.sum()), (n_trees, len(drawn)), max(int((drawn > 0).sum()), 2)
    k, one_tree = total / n_trees, n_trees / (n_trees - 1)
    if replace:
        spare = max(total - n, 1)
        factor = k**2 / n / max(total - float(drawn @ drawn) / total, 1)
        loadings = (block / np.sqrt(np.maximum(_times_drawn(block), 1)) for block in blocks())
        c = one_tree / n_trees - factor * (n - 1) * total / spare
        return _form(loadings, shape, factor * (1 + (n - 1) / spare), c)

    def shares(block: Counts) -> Floats:
        return block / np.maximum(_times_drawn(block), 1)

    mean = np.sum([shares(block).sum(axis=1) for block in blocks()], axis=0)[:, None] / n
    centred = (shares(block) - mean * block.any(axis=0) for block in blocks())
    factor = k**2 * (n - 1) / max(n - k, 1) ** 2
    c = one_tree / n_trees * (1 - factor * (n - k) / k)
    return _form(centred, shape, factor / (n - 1), c)


FORMS = {form.__name__: form for form in (jackknife, infinitesimal_jackknife, balanced)}
