"""Stages of shallow trees. Members fit their own residuals, and missed folds say when to stop."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.correction.axes import in_whole_rows
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.kernels.growing.draws import thin
from polars_rfvar.kernels.growing.workspace import SQUARED_ERROR, SUMMED_ERROR, Problem, allocate
from polars_rfvar.kernels.numerics.tables import total_by_leaf
from polars_rfvar.model.growing import grow_splits, made_monotone, problem_of
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers, ranges

_DEPTH = 6
_FIRST_STEP, _LARGEST_STEP, _DOUBLING = 0.15, 0.5, 50  # a long run has much left to learn
_SHARE = 0.75  # of a member's rows choose a tree's splits. All fill its leaves
_ROUND = 4  # stages between two measures of the loss

Stages = list[list[Trees]]  # in each stage, runs of trees that give each member one


@dataclass(frozen=True)
class Effort:
    """How hard to try."""

    least_leaf: int
    most_stages: int
    patience: int  # stages without a gain, beyond a fifth of those so far
    least_gain: float  # a smaller share of the loss is no gain
    most_rows: int = 12_000  # in a long table, about so many choose a tree's splits


THOROUGH = Effort(1, 240, 12, 2e-4, most_rows=30_000)
BRISK, ROUGH = Effort(5, 160, 8, 1e-3), Effort(10, 60, 8, 2e-3)


class _Team:
    """Some members, which one thread boosts together."""

    def __init__(self, lesson: Lesson, members: slice, sums: Floats) -> None:
        self.lesson, self.members, self.sums = lesson, members, sums[members]
        self.weights = lesson.weights[members]

    def trees_of(self, stage: int) -> slice:
        """Their trees' numbers in a stage."""
        first = stage * self.lesson.n_members
        return slice(first + self.members.start, first + self.members.stop)

    def leaf_steps(
        self, trees: Trees, reached: Codes, derivatives: tuple[Floats, Floats], stage: int
    ) -> tuple[Floats, Floats]:
        """Return a part of Newton's step in each leaf, and the leaf's weight."""
        lesson, link, width = self.lesson, self.lesson.link, self.sums.shape[2]
        totals = np.zeros((trees.leaf_starts[-1], 2 * width + 1))
        slopes, curvatures = (np.ascontiguousarray(own).reshape(-1, width) for own in derivatives)
        total_by_leaf(reached.ravel(), self.weights.ravel(), slopes, curvatures, totals)
        values = link.leaf_steps(totals[:, :width], totals[:, width:-1])
        values = values.clip(-link.largest_step, link.largest_step)
        if lesson.data.directions:
            values = made_monotone(trees, values[:, 0], totals[:, 1], lesson.data)[:, None]
        step = min(_FIRST_STEP * (1 + stage / _DOUBLING), _LARGEST_STEP)
        step = min(step * lesson.boldness**0.5, 1)  # an average has less noise to fear
        return step * values, totals[:, -1]

    def refill(self, committee: Trees, stages: range) -> list[Floats]:
        """Step through stages of a committee. An output that had stopped there stays so."""
        lesson, found = self.lesson, []
        before = committee.leaves["value"].reshape(-1, self.sums.shape[2])
        for count, stage in enumerate(stages):
            trees = committee.part(self.trees_of(stage))
            reached, derivatives = (
                trees.route(lesson.data.routed),
                lesson.link.slopes(lesson.y, self.sums),
            )
            first, stop = committee.leaf_starts[np.multiply([stage, stage + 1], lesson.n_members)]
            values = self.leaf_steps(trees, reached, derivatives, count)[0]
            found.append(values * before[first:stop].any(axis=0))
            self.sums += found[-1].take(reached, axis=0)
        return found


class _GrowingTeam(_Team):
    def __init__(
        self,
        lesson: Lesson,
        members: slice,
        sums: Floats,
        problems: list[Problem],
        seed: int,
        most_rows: int,
    ) -> None:
        super().__init__(lesson, members, sums)
        self.allowed, self.seed = (lesson.weights[members] > 0).view(np.uint8), seed
        self.share = min(_SHARE, most_rows / lesson.data.n_rows)
        self.problems, self.scratch = problems, allocate(problems[0], lesson.data.n_rows)

    def grow_round(self, first_stage: int) -> list[Trees]:
        return [self._grow(first_stage + stage) for stage in range(_ROUND)]

    def _grow(self, stage: int) -> Trees:
        """Split on the loss's slopes, and take a Newton step in each leaf."""
        lesson, link = self.lesson, self.lesson.link
        derivatives = link.slopes(lesson.y, self.sums)
        first, counts = self.trees_of(stage).start, self.allowed.copy()
        thin(counts, self.share, self.seed + 1, first, np.empty(1, np.uint64))
        target = link.to_split_on(derivatives[0], stage)
        problem = self.problems[stage % 2]._replace(target=target.reshape(-1, target.shape[2]))
        trees, _ = grow_splits(problem, counts, self.seed, first, self.scratch)
        reached = trees.route(lesson.data.routed)
        values, weights = self.leaf_steps(trees, reached, derivatives, stage)
        self.sums += values.take(reached, axis=0)
        sizes = np.concatenate(list(map(in_whole_rows, np.split(weights, trees.leaf_starts[1:-1]))))
        trees.leaves.update(size=sizes, value=values)
        return trees


def _teams(lesson: Lesson, workers: Workers) -> list[slice]:
    return ranges(lesson.n_members, lesson.n_members, workers.n_threads)


def _problems(lesson: Lesson, target: Floats, settings: Settings, effort: Effort) -> list[Problem]:
    """Stages take turns: random cuts follow smooth effects, and the best cuts sharp ones."""
    width = lesson.data.codes.shape[1]
    shallow = replace(
        settings,
        n_splits=None,
        max_depth=_DEPTH if settings.max_depth is None else min(_DEPTH, settings.max_depth),
        min_samples_leaf=max(settings.min_samples_leaf, effort.least_leaf),
    )
    turns = (
        replace(shallow, splitter="random", max_features=width),
        replace(shallow, splitter="best", max_features=max(width // 2, min(width, 2))),
    )
    criterion = SQUARED_ERROR if target.shape[1] == 1 else SUMMED_ERROR
    problems = (problem_of(lesson.data, target, criterion, turn) for turn in turns)
    return [problem._replace(target_stride=target.size) for problem in problems]


def boost(
    lesson: Lesson, sums: Floats, settings: Settings, seed: int, effort: Effort, workers: Workers
) -> tuple[Stages, Floats]:
    """Add stages to `sums` (members, rows, outputs). Returns them, and the rows' judged sums."""
    problems = _problems(lesson, lesson.link.to_split_on(sums[0], 0), settings, effort)
    teams = [
        _GrowingTeam(lesson, own, sums, problems, seed, effort.most_rows)
        for own in _teams(lesson, workers)
    ]
    best = lesson.judged(sums)
    least, counts, stages = lesson.loss(best), np.zeros(best.shape[1], int), Stages()
    least -= lesson.luck(least)
    while len(stages) < min(effort.most_stages, 1.2 * counts.max() + effort.patience):
        rounds = workers.map(partial(_GrowingTeam.grow_round, first_stage=len(stages)), teams)
        stages += map(list, zip(*rounds, strict=True))
        judged = lesson.judged(sums)
        loss = lesson.loss(judged)
        better = loss < least - effort.least_gain * np.abs(least)
        least[better], counts[better] = loss[better], len(stages)
        best[:, better] = judged[:, better]
    for stage, runs in enumerate(stages):  # each output stops where it was best
        for trees in runs:
            trees.leaves["value"] *= stage < counts
    return stages[: counts.max()], best


def boost_again(
    lesson: Lesson, sums: Floats, committee: Trees, stages: range, workers: Workers
) -> list[Floats]:
    """Add stages that are already grown to `sums`. Returns their leaves' new values, in order."""
    teams = [_Team(lesson, members, sums) for members in _teams(lesson, workers)]
    found = workers.map(lambda team: team.refill(committee, stages), teams)
    return [values for stage in zip(*found, strict=True) for values in stage]
