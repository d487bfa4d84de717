"""The rise in a corrected forest's loss when a term is shuffled, and how it varies by sample.

A refit keeps the trees and shapes that the fit chose, and estimates again how large each term's
effect is. To first order, that size is the only part of the fit's error that moves its importance.
The rest is noise in the effect's shape. Features that are alike cancel each other's noise until
one is shuffled, which would pass for importance. The members' disagreement says how much that can
be, and the refits are moved up and down by it.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.attribution.terms import Terms
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.reading import mean_over, member_sums, own_sums, read_committee
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.inference import resampling
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.kernels.routing.splits import FEATURE_SHIFT, RULE
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import Workers, ranges

_SHUFFLED_ROWS, _MOST_SHUFFLES = 4000, 8  # a small table is shuffled more often
_CELLS_A_BLOCK, _CODES_A_PASS = 2**24, 2**20
_RIDGE = 0.05  # on the correlations of the terms' effects


def _donors(model: Model, n_rows: int, least: int) -> np.ndarray:
    """Return (rows, shuffles): other rows, each of which gives its values once in a shuffle."""
    order = permutation(n_rows, derive(model.settings.seed, "shuffles"))
    turns = np.arange(np.clip(_SHUFFLED_ROWS // n_rows, least, _MOST_SHUFFLES)) % (n_rows - 1) + 1
    return order[(np.argsort(order)[:, None] + turns) % n_rows]


def _shuffled(codes: Codes, rows: np.ndarray, donors: np.ndarray, features: list[int]) -> Codes:
    """Return each row once for each of its donors, with some features from them."""
    versions = np.repeat(codes[rows], donors.shape[1], axis=0)
    versions[:, features] = codes[donors.reshape(-1, 1), features]
    return versions


def _users(model: Model, features: list[int]) -> np.ndarray:
    """The committee's trees that split on any of some features."""
    trees = model.committees[0]
    splits = np.flatnonzero(np.isin(trees.splits[:, RULE] >> FEATURE_SHIFT, features))
    firsts = trees.leaf_starts - np.arange(trees.n_trees + 1)
    return np.unique(np.searchsorted(firsts, splits, "right") - 1)


def _loss(model: Model, data: Dataset, estimate: Floats) -> float:
    with np.errstate(invalid="ignore"):
        return model.task.loss(data, model.within_bounds(estimate)) * model.task.loss_unit


def _repeated(data: Dataset, rows: np.ndarray, count: int) -> Dataset:
    return data.without_features().take(np.repeat(rows, count))


def held_out_rises(model: Model, data: Dataset, terms: Terms, workers: Workers) -> Floats:
    rows, donors = np.arange(data.n_rows), _donors(model, data.n_rows, 1)
    blocks = ranges(data.n_rows, min(_CODES_A_PASS // data.codes.shape[1], 8192) // donors.shape[1])
    repeated = _repeated(data, rows, donors.shape[1])

    def loss(features: list[int]) -> float:
        versions = (_shuffled(data.codes, rows[own], donors[own], features) for own in blocks)
        parts = [read_committee(model, model.task.estimand, codes).estimate for codes in versions]
        return _loss(model, repeated, np.concatenate(parts))

    used = np.array([len(_users(model, features)) > 0 for features in terms.members])
    chosen = [
        [],
        *(features for features, is_used in zip(terms.members, used, strict=True) if is_used),
    ]
    losses, rises = np.array(list(workers.map(loss, chosen, "Permuting"))), np.zeros(len(used))
    rises[used] = losses[1:] - losses[0]
    return rises


@dataclass(frozen=True)
class _Block:
    """The sums of each training row, and what each shuffle of some terms adds to them."""

    model: Model
    lesson: Lesson
    sums: Floats  # (rows, outputs)
    changes: Floats  # (terms, rows, shuffles, outputs)

    def _rises(self, rows: np.ndarray, sums: Floats, factors: Floats) -> Floats:
        model, count = self.model, self.changes.shape[2]
        data, read = _repeated(self.lesson.data, rows, count), model.task.estimand.from_sums
        before = _loss(model, data, np.repeat(read(model.task.link, sums), count, axis=0))

        def rise(changes: Floats, factor: float) -> float:
            shuffled = (sums[:, None] + factor * changes[rows]).reshape(data.n_rows, -1)
            return _loss(model, data, read(model.task.link, shuffled)) - before

        return np.array(list(map(rise, self.changes, factors, strict=True)))

    def of_fit(self, factor: float = 1.0) -> Floats:
        return self._rises(np.arange(len(self.sums)), self.sums, np.full(len(self.changes), factor))

    @cached_property
    def _effects(self) -> Floats:
        """Each row's sums, less their mean over the shuffles and the row as it is."""
        return -self.changes.sum(axis=2) / (self.changes.shape[2] + 1)

    @cached_property
    def _influences(self) -> Floats:
        """What each row adds to each term's factor, by Newton's step: (terms, rows)."""
        lesson, effects = self.lesson, self._effects / self.lesson.scales
        slopes, curvatures = lesson.link.slopes(lesson.y, self.sums / lesson.scales)
        weighted = effects * lesson.row_weights[:, None]
        scores = (weighted * slopes).sum(axis=2)
        gram = np.tensordot(weighted * curvatures, effects, ([1, 2], [1, 2])) / len(slopes)
        sizes = np.sqrt(gram.diagonal())[:, None] + 1e-100
        ridge = _RIDGE + len(gram) / len(slopes)
        correlations = (gram / sizes / sizes.T + ridge * np.eye(len(gram))) / (1 + ridge)
        return (
            np.linalg.solve(correlations, (scores - scores.mean(axis=1, keepdims=True)) / sizes)
            / sizes
        )

    def of_refit(self, resample: resampling.Resample) -> Floats:
        rows = resample.rows
        steps = self._influences[:, rows].sum(axis=1) / self.lesson.row_weights[rows].sum()
        moved = mean_over(self._effects[:, rows] * steps[:, None, None]) * len(steps)
        return self._rises(rows, self.sums[rows] + moved, 1 + steps)


def _by_member(
    model: Model, lesson: Lesson, turn: int, donors: np.ndarray, features: list[int]
) -> Floats:
    """Return (rows, donors, outputs): the total of the trees that use some features, in the
    member that comes `turn` after the one that missed each row."""
    trees, codes, units = model.committees[0], lesson.data.codes, model.task.sum_units
    users = _users(model, features)
    found = np.zeros((*donors.shape, len(units)))
    for member in np.unique(users % lesson.n_members):
        own = trees.only(users[users % lesson.n_members == member])
        missed = np.flatnonzero((lesson.folds + turn) % lesson.n_members == member)
        for block in ranges(len(missed), _CODES_A_PASS // (donors.shape[1] * codes.shape[1])):
            rows = missed[block]
            versions = _shuffled(codes, rows, donors[rows], features)
            found[rows] = member_sums(own, 1, versions, units).reshape(len(rows), -1, len(units))
    return found


def out_of_bag_rises(
    model: Model, lesson: Lesson, terms: Terms, plan: resampling.Plan | None, workers: Workers
) -> tuple[Floats, Floats]:
    """Return each term's rise, and those (resamples, terms) of the plan's refits, if any."""
    own = np.arange(lesson.data.n_rows)[:, None]
    donors = np.hstack([own, _donors(model, len(own), 2)])
    trees, units, found = model.committees[0], model.task.sum_units, []
    sums = own_sums(trees, lesson.n_members, lesson.folds, lesson.data.codes, units)

    def changes(turn: int, run: slice, n_shuffles: int = _MOST_SHUFFLES) -> Floats:
        read = partial(_by_member, model, lesson, turn, donors[:, : 1 + n_shuffles])
        versions = np.array(list(workers.map(read, terms.members[run], "Permuting")))
        return versions[:, :, 1:] - versions[:, :, :1]

    for run in ranges(len(terms.members), _CELLS_A_BLOCK // (sums.size * donors.shape[1])):
        block = _Block(model, lesson, sums, changes(0, run))
        found.append(block.of_fit()[None])
        if plan:
            refits = np.array(resampling.replicate(block.of_refit, plan, workers.here()))
            apart = changes(1, run, 2) - block.changes[:, :, :2]
            noise = replace(block, changes=apart / 2**0.5)
            allowance = (noise.of_fit(1) + noise.of_fit(-1)) / 2 / plan.scale
            signs = (-1.0) ** np.arange(len(refits))[:, None]
            found[-1] = np.vstack([found[-1], refits + signs * allowance])
    whole = np.hstack(found)
    return whole[0], whole[1:]
