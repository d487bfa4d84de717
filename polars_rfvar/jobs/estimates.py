"""A forest's estimates for rows that have their outcome, as its measures read them."""

from dataclasses import replace
from functools import partial

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.judging import fair_estimate
from polars_rfvar.correction.reading import own_sums, read_committee
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.fitting.training import Training
from polars_rfvar.inference.out_of_bag import out_of_bag_estimates, require_out_of_bag
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import read_forest, row_blocks
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.estimand import Estimand, stacked


def held_out_estimate(model: Model, data: Dataset, estimand: Estimand, workers: Workers) -> Floats:
    cells = model.settings.n_estimators + estimand.width
    read = partial(read_committee if model.correction else read_forest, model, estimand=estimand)

    def of_block(rows: slice) -> Floats:
        return estimand.for_measures(read(codes=data.codes[rows]).estimate)

    blocks = row_blocks(data.n_rows, cells, workers, split_small=False)
    estimate = stacked(list(workers.map(of_block, blocks)))
    is_bounded = model.correction and estimand is model.task.estimand
    return model.within_bounds(estimate) if is_bounded else estimate


def out_of_bag_estimate(rows: Training, workers: Workers) -> tuple[Dataset, Floats]:
    """Return the rows, without their features, and the estimate of each."""
    model, task, what = rows.model, rows.model.task, "Scoring the training rows"
    data = replace(rows.data.without_features(), clusters=rows.data.clusters)
    if model.correction is None:
        require_out_of_bag(model, what)
        return data, out_of_bag_estimates(model, rows.samples, rows.coded, workers, task.estimand)
    model.require_no_copies(what)
    lesson, trees = rows.lesson, model.committees[0]
    sums = own_sums(trees, lesson.n_members, lesson.folds, rows.coded.codes, task.sum_units)
    return data, fair_estimate(model, lesson, sums)


def joined(shards: list[tuple[Dataset, Floats]]) -> tuple[Dataset, Floats]:
    parts, estimates = zip(*shards, strict=True)
    return Dataset.concatenate(parts), stacked(estimates)
