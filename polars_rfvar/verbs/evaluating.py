"""How well a forest predicts."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.attribution.measures import out_of_bag
from polars_rfvar.data.sources import Source
from polars_rfvar.fitting.rows import code_held_out_rows
from polars_rfvar.fitting.training import Training, require_training_rows
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference.out_of_bag import require_out_of_bag
from polars_rfvar.jobs.estimates import held_out_estimate
from polars_rfvar.jobs.shapes import TableJob, floats
from polars_rfvar.model.reading import mean_of, new_sums
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.tasks.estimand import has_estimate
from polars_rfvar.tasks.task import mean_measures
from polars_rfvar.verbs.arguments import Threaded
from polars_rfvar.verbs.declare import verb


@dataclass(frozen=True)
class OfForest(Threaded):
    forest: Forest


@verb(OfForest)
def evaluate(call: OfForest, workers: Workers) -> TableJob[pl.DataFrame]:
    """One row of measures on a test set, named as the out-of-bag ones in `summary()` are."""
    model = model_of(call.forest)
    schema = {"n_rows": pl.Int64} | floats(model.task.measure_names())

    def run(frame: Source) -> pl.DataFrame:
        data, seen = code_held_out_rows(model, frame, workers)
        if seen:
            checks.warn(
                "These are training rows, so the error is too low. summary() has an honest one."
            )

        predict = partial(held_out_estimate, model, data, workers=workers)
        estimate = predict(model.task.estimand)
        n_scored = int(has_estimate(estimate).sum())
        return pl.DataFrame(
            [{"n_rows": n_scored} | model.task.measures(data, estimate, predict)], schema
        )

    return TableJob(model.roles.names, schema, run)


@verb(OfForest)
def error_curve(call: OfForest, workers: Workers) -> TableJob[pl.DataFrame]:
    """The out-of-bag measures of the first `n_estimators` trees, at about 25 counts.

    Call it on the training frame. It describes the plain trees.
    """
    model = model_of(call.forest)
    require_out_of_bag(model, "error_curve")
    estimand, n_trees = model.task.estimand, model.settings.n_estimators
    schema = {"n_estimators": pl.Int64} | floats(model.task.measure_names(complete=False))

    counts = np.unique(np.geomspace(min(4, n_trees), n_trees, 25).round()).astype(int).tolist()

    def of_shard(rows: Training, workers: Workers) -> tuple[float, list[dict[str, float | None]]]:
        n_cells = rows.data.n_rows * estimand.width
        limits.require_memory(17 * n_cells, f"{n_cells:,} estimates", "Fit on a sample.")
        data, sums = rows.coded, [new_sums(rows.data.n_rows, estimand.width) for _ in model.stages]
        scored, found = out_of_bag(data, rows.samples), []
        for done, count in pairwise([0, *counts]):
            for run in ranges(count - done, 2**22 // data.n_rows):
                run = slice(done + run.start, done + run.stop)
                for stage, trees in enumerate(model.stages):
                    own, some = estimand.of_stage(stage), trees.only(run)
                    for _, reached in some.routes(data.by_feature, workers, scored(run)):
                        own.add(trees.leaves, reached, sums[stage], True, False)
            estimate = estimand.link(reduce(np.add, map(mean_of, sums)))[0]
            found.append(model.task.measures(data, estimand.for_measures(estimate)))
            del estimate  # before the next is made
        return rows.weight, found

    def run(table: Source) -> pl.DataFrame:
        shards = require_training_rows(model, table, of_shard, "error_curve", workers)
        weights, curves = zip(*shards, strict=True)
        shares = np.divide(weights, sum(weights))
        points = zip(counts, *curves, strict=True)
        return pl.DataFrame(
            [{"n_estimators": n} | mean_measures(own, shares) for n, *own in points], schema
        )

    return TableJob(model.roles.names, schema, run)
