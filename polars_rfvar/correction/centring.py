"""Committees for what a task takes out of its outcome before the forest is grown."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.correction.committee import Recipe, fit_noise, fit_nuisance
from polars_rfvar.correction.folds import Lesson, deal, with_copies_as_clusters
from polars_rfvar.correction.reading import mean_over, member_sums, own_sums
from polars_rfvar.correction.terms import term_of, terms_of
from polars_rfvar.correction.trends import fit_smooth
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.model.correction import N_CENTRING_MEMBERS
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.links import Link
from polars_rfvar.tasks.task import Task

_ROWS_A_BLOCK = 8192


def _folds(data: Dataset, seed: int) -> Codes:
    return deal(data, N_CENTRING_MEMBERS, derive(seed, "centring"), by_class=False)


def _lesson(data: Dataset, folds: Codes, y: Floats, link: Link) -> Lesson:
    rows = replace(data, outcome=y[None])
    return Lesson(rows, y[:, None], np.ones(1), link, folds, N_CENTRING_MEMBERS)


def lessons_of_means(task: Task, data: Dataset, seed: int) -> list[Lesson]:
    data = with_copies_as_clusters(data)
    return list(
        map(
            partial(_lesson, data, _folds(data, seed)),
            task.to_centre(data),
            task.nuisances,
            strict=False,
        )
    )


def fit_centring(
    task: Task, data: Dataset, halves: list[Floats], settings: Settings, workers: Workers
) -> tuple[tuple[Trees, ...], tuple[Recipe, ...], list[Floats]]:
    """Return a committee for each of the task's nuisances, and its out-of-bag estimates."""
    means, committees, found = lessons_of_means(task, data, settings.seed), [], list[Floats]()
    data, folds, recipes = replace(data, clusters=means[0].data.clusters), means[0].folds, []
    terms, coarse = (
        terms_of(data, halves, workers),
        cache(partial(term_of, data, halves, coarse=True)),
    )

    def keep(trees: Trees, link: Link) -> None:
        committees.append(trees)
        found.append(
            link.mean(own_sums(trees, N_CENTRING_MEMBERS, folds, data.codes, (1.0,)))[:, 0]
        )

    starts = list(workers.map(lambda own: fit_smooth(own, terms, coarse), means))
    for own, start in zip(means, starts, strict=True):
        trees, recipe = fit_nuisance(own, start, settings, workers)
        keep(trees, own.link)
        recipes.append(recipe)
    for link in task.nuisances[len(found) :]:
        own = _lesson(data, folds, task.scatter(data, found), link)
        keep(fit_noise(own, own.y, terms, settings, workers)[0], link)
    return tuple(committees), tuple(recipes), found


def read_nuisances(
    model: Model, codes: Codes, training: Dataset | None, workers: Workers
) -> list[Floats]:
    """Estimate them for some rows: out of bag, if those are the `training` rows."""
    folds = (
        None if training is None else _folds(with_copies_as_clusters(training), model.settings.seed)
    )

    def read(trees: Trees, rows: slice) -> Floats:
        if folds is None:
            return mean_over(member_sums(trees, N_CENTRING_MEMBERS, codes[rows], (1.0,)))
        return own_sums(trees, N_CENTRING_MEMBERS, folds[rows], codes[rows], (1.0,))

    blocks = ranges(len(codes), _ROWS_A_BLOCK)
    return [
        link.mean(np.concatenate(list(workers.map(partial(read, trees), blocks))))[:, 0]
        for link, trees in zip(model.task.nuisances, model.centring, strict=True)
    ]
