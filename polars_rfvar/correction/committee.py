"""Fit a committee: boost from an additive fit and from a constant, and blend the two."""

from dataclasses import dataclass, replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.additive import Additive, fit_additive, sums_of
from polars_rfvar.correction.axes import as_tree
from polars_rfvar.correction.boosting import BRISK, ROUGH, THOROUGH, Effort, Stages, boost
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.terms import Term, without_rows
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.leaves import Leaves
from polars_rfvar.tasks.links import Log

_BLENDS = np.linspace(0, 1, 11)
_NOISE_FLOOR = 0.01  # of its mean. It keeps the logarithm finite where rows are fitted exactly


@dataclass(frozen=True)
class Recipe:
    """What it takes to fit a committee's values again. Pairs are for its two runs."""

    constants: tuple[Floats, Floats]
    terms: list[Term]  # of the first run
    n_boosted: tuple[int, int]
    shares: Floats  # of the first run, in each output


@dataclass(frozen=True)
class Committee:
    trees: Trees
    rounding: (
        Floats  # each output's squared error from the additive stage's bins, on the link's scale
    )
    n_pairs: int
    description: str
    recipe: Recipe


@dataclass(frozen=True)
class _Run:
    """One way to the estimate: constants, then a stage for each additive effect, then trees."""

    constants: Floats  # (members, outputs)
    effects: Stages
    boosted: Stages
    judged: Floats


def _with_values(tree: Trees, values: Floats) -> Trees:
    return replace(tree, leaves=Leaves(tree.leaves, value=values))


def _run(
    lesson: Lesson, start: Additive, settings: Settings, effort: Effort, workers: Workers
) -> _Run:
    """Boost from an additive fit."""
    constants, tables = start
    sums, effects = sums_of(start, lesson.data.n_rows), Stages()
    for term, table in tables:
        tree = as_tree(term.axes, term.places, lesson.row_weights)
        effects.append([_with_values(tree.times(lesson.n_members), table)])
    seed = derive(settings.seed, "boosting", type(lesson.link).__name__, bool(tables))
    return _Run(constants, effects, *boost(lesson, sums, settings, seed, effort, workers))


def _as_trees(runs: list[tuple[_Run, Floats]], offset: Floats | float = 0.0) -> Trees:
    """Join runs, each times its factors. Tree `t` belongs to member `t % n_members`."""
    none, ends = np.empty(0, np.int32), np.arange(2, dtype=np.int32)
    stump = Trees(none.reshape(0, 4), none, np.full(1, ~0, np.int32), ends, Leaves(size=ends[1:]))
    constants = offset + np.sum([run.constants * factors for run, factors in runs], axis=0)
    parts = [_with_values(stump.times(len(constants)), constants.ravel())]
    for run, factors in runs:
        for stage in (run.effects + run.boosted) * bool(factors.any()):
            parts += [_with_values(t, (t.leaves["value"] * factors).ravel()) for t in stage]
    return Trees.concatenate(parts)


def _describe(n_members: int, additive: _Run, alone: _Run, share: float) -> str:
    first = f"{len(additive.effects)} smooth effects and {len(additive.boosted)} stages of trees"
    parts = (share, first), (1 - share, f"{len(alone.boosted)} stages of trees alone")
    return f"{n_members} members: " + ", ".join(f"{s:.0%} from {text}" for s, text in parts if s)


def fit_estimate(
    lesson: Lesson,
    additive: Additive,
    units: tuple[float, ...],
    settings: Settings,
    workers: Workers,
) -> Committee:
    first = _run(lesson, additive, settings, THOROUGH, workers)
    # Where trees add little to the additive fit, they will not catch up with it alone.
    brief = replace(THOROUGH, most_stages=min(40 + 2 * len(first.boosted), THOROUGH.most_stages))
    alone = _run(lesson, (lesson.start(), []), settings, brief, workers)

    def blended(share: Floats | float) -> Floats:
        return share * first.judged + (1 - share) * alone.judged

    losses = np.array([lesson.loss(blended(share)) for share in _BLENDS])
    if not alone.boosted:  # then it is a constant, which must be beaten by more than luck
        losses[0] -= lesson.luck(losses[0])
    shares = _BLENDS[losses.argmin(axis=0)]
    factors = lesson.scales * units
    trees = _as_trees([(first, shares * factors), (alone, (1 - shares) * factors)])
    description = _describe(lesson.n_members, first, alone, float(shares.mean()))
    rounding = sum(term.rounding(table.mean(axis=0)) for term, table in additive[1])
    rounding = rounding * (shares * lesson.scales) ** 2
    n_pairs = sum(len(term.axes) > 1 for term, _ in additive[1])
    terms = without_rows([term for term, _ in additive[1]] * bool(shares.any()))
    n_boosted = len(first.boosted), len(alone.boosted)
    recipe = Recipe((first.constants, alone.constants), terms, n_boosted, shares)
    return Committee(trees, rounding, n_pairs, description, recipe)


def fit_nuisance(
    lesson: Lesson, additive: Additive, settings: Settings, workers: Workers
) -> tuple[Trees, Recipe]:
    """With no blend. Its errors reach what is wanted only in products with another's."""
    run, terms = _run(lesson, additive, settings, BRISK, workers), [term for term, _ in additive[1]]
    recipe = Recipe((run.constants,) * 2, without_rows(terms), (len(run.boosted), 0), np.ones(1))
    return _as_trees([(run, lesson.scales)]), recipe


def fit_noise(
    lesson: Lesson, residuals: Floats, terms: list[Term], settings: Settings, workers: Workers
) -> tuple[Trees, Floats]:
    """Fit the residuals' size. Returns that committee, and each row's judged noise."""
    sizes = lesson.mean(np.abs(residuals)) + 1e-12 * lesson.scales
    free = replace(lesson.data, directions=())
    lesson = replace(lesson, data=free, y=np.abs(residuals) / sizes + _NOISE_FLOOR, link=Log())
    run = _run(lesson, fit_additive(lesson, terms), settings, ROUGH, workers)
    return _as_trees([(run, np.ones_like(sizes))], np.log(sizes)), Log().mean(run.judged) * sizes
