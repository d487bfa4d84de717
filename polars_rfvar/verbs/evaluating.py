"""How well a forest predicts."""

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled
from polars_rfvar.forest.outputs import Quantity, add_leaves, mean_of, new_sums
from polars_rfvar.forest.outputs import evaluate as evaluate_block
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.importance.measures import out_of_bag
from polars_rfvar.inference import metrics
from polars_rfvar.inference.out_of_bag import require_out_of_bag, training_set
from polars_rfvar.parallel import ranges, workers_for
from polars_rfvar.verbs.rowwise import AnyFrame


def _table(rows: list[metrics.Measures], task: str) -> pl.DataFrame:
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(metrics.NAMES[task], pl.Float64))


def evaluate(frame: AnyFrame, forest: Forest, *, n_jobs: int | None = None) -> pl.DataFrame:
    """One row of measures on a test set, named as the out-of-bag ones in `summary()` are."""
    model, workers = model_of(forest), workers_for(n_jobs)
    data, seen = labelled.held_out_set(frame, model.roles, model.grid, model.sketches, workers)
    if seen:
        checks.warn(
            "These are training rows, so the error is too low. summary() has an honest one."
        )

    def predict(quantity: Quantity) -> Floats:
        blocks = quantity.blocks(data.n_rows, forest.n_estimators, workers, keep_trees=False)
        parts = workers.map(
            lambda rows: evaluate_block(model.stages, data.codes[rows], quantity), blocks
        )
        return np.concatenate([part.estimate for part in parts])

    estimate = predict(Quantity(data.target))
    curves = (
        None if data.events is None else predict(Quantity(data.target, metrics.brier_times(data)))
    )
    n_scored = int((~np.isnan(estimate[:, 0])).sum())
    return _table([{"n_rows": n_scored, **metrics.measure(data, estimate, curves)}], forest.task)


def error_curve(frame: AnyFrame, forest: Forest, *, n_jobs: int | None = None) -> pl.DataFrame:
    """The out-of-bag measures of the first `n_estimators` trees, at about 25 counts.

    Call it on the training frame.
    """
    model, workers = model_of(forest), workers_for(n_jobs)
    require_out_of_bag(model, "error_curve")
    _, data = training_set(model, frame, "error_curve", workers)
    quantities = [Quantity(data.target), Quantity(data.target).of_residuals()]
    stages = [
        (t, q, new_sums(data.n_rows, q.width))
        for t, q in zip(model.stages, quantities, strict=False)
    ]
    scored, rows, done = out_of_bag(data, model.samples), [], 0
    for count in np.unique(
        np.geomspace(min(4, forest.n_estimators), forest.n_estimators, 25).round()
    ):
        for run in ranges(int(count) - done, 2**22 // data.n_rows):
            run = slice(done + run.start, done + run.stop)
            for trees, quantity, sums in stages:
                add_leaves(
                    trees,
                    trees.route(data.codes, run, scored(run), workers),
                    quantity,
                    sums,
                    skips=True,
                )
        done, estimate = int(count), np.sum([mean_of(sums) for _, _, sums in stages], axis=0)
        rows.append({"n_estimators": done, **metrics.measure(data, estimate)})
    return _table(rows, forest.task).drop("integrated_brier_score", strict=False)
