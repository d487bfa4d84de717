"""A forest's estimates for rows that have their outcome, as its measures read them."""

from functools import partial

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.judging import fair_estimate
from polars_rfvar.correction.reading import own_sums, read_committee
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.fitting.rows import lesson_again
from polars_rfvar.inference.out_of_bag import out_of_bag_estimates, require_out_of_bag
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import read_forest, row_blocks
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.estimand import Estimand


def held_out_estimate(model: Model, data: Dataset, estimand: Estimand, workers: Workers) -> Floats:
    blocks = row_blocks(data.n_rows, model.settings.n_estimators, workers, split_small=False)
    read = partial(read_committee if model.correction else read_forest, model, estimand=estimand)
    estimate = np.concatenate(
        list(workers.map(lambda rows: read(codes=data.codes[rows]).estimate, blocks))
    )
    is_bounded = model.correction and estimand is model.task.estimand
    return model.within_bounds(estimate) if is_bounded else estimate


def out_of_bag_estimate(model: Model, data: Dataset, coded: Dataset, workers: Workers) -> Floats:
    """For what `find_training_rows` returns."""
    task, what = model.task, "Scoring the training rows"
    if model.correction is None:
        require_out_of_bag(model, what)
        return out_of_bag_estimates(model, coded, workers, task.estimand)
    model.require_no_copies(what)
    lesson = lesson_again(model, data, coded)
    sums = own_sums(
        model.committees[0], lesson.n_members, lesson.folds, coded.codes, task.sum_units
    )
    return fair_estimate(model, lesson, sums)
