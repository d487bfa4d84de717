"""Fit a committee's values again on other rows, keeping its tables' shapes and its trees' splits.

Committees that differ only in their values average into one, however many there are.
"""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.additive import Additive, sums_of
from polars_rfvar.correction.boosting import boost_again
from polars_rfvar.correction.committee import Recipe
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.reading import own_sums
from polars_rfvar.correction.terms import Term
from polars_rfvar.correction.trends import fit_smooth
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.leaves import Leaves

_MOST_FALL = 2.0  # of a logarithm. A shard that lacks a class must not sink it in the mean
_MOST_SHIFT = 8.0
_PRIOR_ROWS = 1.0


def _constants(lesson: Lesson, found: Floats, before: Floats) -> Floats:
    if lesson.link.has_noise:
        return found
    before = np.median(before, axis=0)  # a member may have missed the only row of a class
    return np.clip(found, before - _MOST_FALL, before + _MOST_FALL)


def _smooth(lesson: Lesson, recipe: Recipe, committee: Trees) -> Additive:
    """Return a table for each of the recipe's terms. A table's leaves are its cells."""
    terms = []
    for stage, term in enumerate(recipe.terms, 1):
        first = stage * lesson.n_members
        (leaves,) = committee.route(lesson.data.routed, slice(first, first + 1))
        terms.append(replace(term, places=leaves - committee.leaf_starts[first]))
    constants, effects = fit_smooth(lesson, terms, None)
    found, width = {id(term): table for term, table in effects}, constants.shape[1]
    tables = [found.get(id(t), np.zeros((lesson.n_members, t.size, width))) for t in terms]
    return _constants(lesson, constants, recipe.constants[0]), list(zip(terms, tables, strict=True))


def _masses(lesson: Lesson, term: Term, table: Floats) -> Floats:
    """A shard has a say in a level's effect by its rows of that level, and a little without any."""
    if term.axes[0].ordered or len(term.axes) > 1:
        return np.ones_like(table)
    rows = np.array([np.bincount(term.places, own, term.size) for own in lesson.weights])
    return np.broadcast_to(rows[:, :, None] + _PRIOR_ROWS / lesson.n_averaged, table.shape)


def refit(
    lesson: Lesson, recipe: Recipe, committee: Trees, units: tuple[float, ...], workers: Workers
) -> Floats:
    """Return totals (2, values) for `averaged`. The lesson is on the committee's grid."""
    constants, stage = np.zeros_like(recipe.constants[0]), 1 + len(recipe.terms)
    values, masses = list[Floats](), [np.ones_like(constants)]
    for run, share in enumerate((recipe.shares, 1 - recipe.shares)):
        if not share.any():
            continue
        alone: Additive = _constants(lesson, lesson.start(), recipe.constants[1]), []
        start = alone if run else _smooth(lesson, recipe, committee)
        stages = range(stage, stage := stage + recipe.n_boosted[run])
        boosted = boost_again(
            lesson, sums_of(start, lesson.data.n_rows), committee, stages, workers
        )
        factors = share * lesson.scales * units
        constants += start[0] * factors
        values += [own * factors for own in [table for _, table in start[1]] + boosted]
        masses += [_masses(lesson, *effect) for effect in start[1]] + list(
            map(np.ones_like, boosted)
        )
    flat, say = (np.concatenate(own, axis=None) for own in ([constants, *values], masses))
    return np.array([flat * say, say])


def averaged(committee: Trees, totals: Floats) -> Trees:
    """From the weighted sum of the shards' refits."""
    return replace(committee, leaves=Leaves(committee.leaves, value=totals[0] / totals[1]))


def misfit(lesson: Lesson, committee: Trees, units: tuple[float, ...]) -> Floats:
    """The total slope and curvature (2, outputs) of the loss on the missed folds."""
    sums = own_sums(committee, lesson.n_members, lesson.folds, lesson.data.codes, units)
    return np.array([lesson.data.row_weights @ part for part in lesson.link.slopes(lesson.y, sums)])


def levelled(committee: Trees, n_members: int, slopes: Floats, curvatures: Floats) -> Trees:
    """Move the constants so that as many events are expected as were seen.

    A mean of logarithms is below the logarithm of the mean, by much where events are rare.
    """
    values, steps = committee.leaves["value"].copy(), slopes / (curvatures + 1e-300)
    shifts = np.copysign(np.minimum(np.log1p(np.abs(steps)), _MOST_SHIFT), steps)
    values[: n_members * len(shifts)] += np.tile(shifts, n_members)
    return replace(committee, leaves=Leaves(committee.leaves, value=values))
