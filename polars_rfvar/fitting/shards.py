"""The work on one shard, which may be done on another machine."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_rfvar.arrays import NOTHING, Floats
from polars_rfvar.correction.basis import basis
from polars_rfvar.correction.centring import lessons_of_means
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.means import Moments, moments_of
from polars_rfvar.correction.reading import own_sums
from polars_rfvar.correction.refitting import misfit, refit
from polars_rfvar.data import overlap
from polars_rfvar.data.grid import Grid
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.fitting.correcting import judge, judged_measures, residual_tables
from polars_rfvar.fitting.pipeline import Recipes, grow_plain
from polars_rfvar.fitting.suspects import warn_of_a_wild_value
from polars_rfvar.fitting.training import Training
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.model.bags import Bag, Shard
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees, drop_unused_thresholds
from polars_rfvar.parallel import Workers, one_blas_thread
from polars_rfvar.tasks.links import Log

Positions = np.ndarray | None


def _tree_runs(settings: Settings, n_shards: int) -> list[slice]:
    """Each shard's plain trees. A variance needs two groups, so late shards may get none."""
    size = settings.trees_a_group
    n_groups = settings.n_estimators // size
    count = min(max(n_groups // max(2, 4 // size), 1), n_shards)
    starts = [shard * n_groups // count * size for shard in range(count)]
    return list(map(slice, starts, [*starts[1:], settings.n_estimators], strict=True))


def mean_noise(trees: Trees) -> Floats:
    sizes, noise = trees.leaves["size"], trees.leaves["noise"]
    return sizes @ noise.reshape(len(sizes), -1).astype(np.float64) / sizes.sum()


class Grown(NamedTuple):
    trees: Trees
    grid: Grid
    bag: Bag


class Fitted(NamedTuple):
    shard: Shard
    weight: float
    effective_rows: float
    sketches: overlap.Sketches
    grown: Grown | None
    ends: Floats  # the least and the greatest of each column of the outcome
    totals: Floats  # see `refit`


class Measured(NamedTuple):
    moments: Moments
    measures: dict[str, float | None]
    tables: list[Floats]  # of residuals


@dataclass(frozen=True)
class Pattern:
    """What the first shard's forest tells the others."""

    model: Model  # without its plain trees
    recipes: Recipes
    noise: Floats  # the mean in its plain trees' leaves
    n_shards: int

    def _grow(self, rows: Training, run: slice, positions: Positions, workers: Workers) -> Grown:
        seed = derive(self.model.settings.seed, "shard", rows.shard)
        settings = replace(self.model.settings, n_estimators=run.stop - run.start, seed=seed)
        own = grow_plain(self.model.roles, rows.data, settings, workers)[0]
        (trees,), (bag,) = own.stages, own.bags
        if len(noise := trees.leaves["noise"]):  # a few trees err more than the whole forest does
            factors = self.noise / np.maximum(mean_noise(trees), 1e-30)
            trees.leaves["noise"] = (noise.reshape(-1, len(factors)) * factors).astype("f4").ravel()
        places = bag.positions[:0] if positions is None else positions[bag.positions]
        grid = drop_unused_thresholds([trees], own.grid)
        return Grown(trees, grid, replace(bag, trees=run, positions=places))

    def _centring_lessons(
        self, shard: int, frame: pl.DataFrame, workers: Workers
    ) -> tuple[float, list[Lesson]]:
        rows = Training.of(replace(self.model, centring=()), shard, frame, workers)
        lessons = lessons_of_means(self.model.task, rows.data, self.model.settings.seed)
        # A propensity is divided by, so it gets no boldness.
        counts = (self.n_shards if own.link.has_noise else 1 for own in lessons)
        each = zip(map(rows.on_grid, lessons), counts, strict=True)
        return rows.weight, [replace(own, n_averaged=count) for own, count in each]

    @one_blas_thread()
    def centre(
        self, shard: int, frame: pl.DataFrame, _: Positions, workers: Workers
    ) -> list[Floats]:
        weight, lessons = self._centring_lessons(shard, frame, workers)
        each = zip(lessons, self.recipes.centring, self.model.centring, strict=False)
        return [weight * refit(*own, (1.0,), workers) for own in each]

    def centring_misfits(
        self, shard: int, frame: pl.DataFrame, at: Positions, workers: Workers
    ) -> list[Floats]:
        _, lessons = self._centring_lessons(shard, frame, workers)
        return [misfit(*own, (1.0,)) for own in zip(lessons, self.model.centring, strict=False)]

    def follow(self, shard: int, frame: pl.DataFrame, at: Positions, workers: Workers) -> Fitted:
        model, runs = self.model, _tree_runs(self.model.settings, self.n_shards)
        rows, totals, effective_rows = Training.of(model, shard, frame, workers), NOTHING, 0.0
        data, run = rows.data, runs[shard] if shard < len(runs) else slice(0, 0)
        if shard and model.correction and model.task.link.has_noise and not model.centring:
            warn_of_a_wild_value(model.roles, data)
        with one_blas_thread():
            # Not `meanwhile`: a new thread for each shard would each keep a heap of its own.
            grown = self._grow(rows, run, at, workers) if run.stop else None
            if recipe := self.recipes.correction:
                lesson = replace(rows.lesson, n_averaged=self.n_shards)
                totals = refit(lesson, recipe, model.committees[0], model.task.sum_units, workers)
                effective_rows = lesson.effective_rows
        own = Shard(data.n_rows, data.n_units, run.stop - run.start, rows.fingerprint)
        ends = np.array([data.outcome.min(axis=1), data.outcome.max(axis=1)])
        return Fitted(own, rows.weight, effective_rows, data.sketches, grown, ends, totals)


@one_blas_thread()
def measure(
    model: Model, shard: int, frame: pl.DataFrame, _: Positions, workers: Workers
) -> Measured:
    """Judge the finished committee on the folds that each member missed, in every shard."""
    assert model.correction is not None
    task, spans = model.task, model.correction.spans
    lesson = Training.of(model, shard, frame, workers).lesson
    columns, positions = FeatureReader(model.roles.features).read(frame), lesson.data.positions

    def missed(trees: Trees, units: tuple[float, ...]) -> Floats:
        return own_sums(trees, lesson.n_members, lesson.folds, lesson.data.codes, units)

    def noise(_: Any, residuals: Floats) -> Floats:
        return Log().mean(missed(model.committees[1], (1.0,) * residuals.shape[1]))

    def terms(rows: np.ndarray) -> Floats:
        return basis(spans, model.roles.n_codes, lambda j: columns[j][positions[rows]], len(rows))

    trees = model.committees[0]
    judged = judge(task, lesson, trees, missed(trees, task.sum_units), noise, workers)
    tables = list(map(np.array, residual_tables(task, judged, lesson.data.n_rows)))
    return Measured(moments_of(judged, terms, workers), judged_measures(model, judged), tables)


def misfit_of(
    model: Model, shard: int, frame: pl.DataFrame, _: Positions, workers: Workers
) -> Floats:
    lesson = Training.of(model, shard, frame, workers).lesson
    return misfit(lesson, model.committees[0], model.task.sum_units)
