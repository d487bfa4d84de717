"""Predict training rows with the trees that did not see them."""

from collections.abc import Callable

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction, read_forest, row_blocks
from polars_rfvar.model.samples import Samples
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.estimand import Estimand, stacked


def map_out_of_bag[Result](
    model: Model,
    samples: Samples,
    data: Dataset,
    rows: np.ndarray,
    estimand: Estimand,
    function: Callable[[Prediction], Result],
    workers: Workers,
    keep_trees: bool = False,
) -> list[Result]:
    """Apply `function` to each block of `rows`' predictions. `data` is on the model's grid."""

    def run(block: slice) -> Result:
        chosen = rows[block]
        usable = samples.left_out(chosen if data.clusters is None else data.clusters[chosen])
        codes = np.take(data.codes, chosen, axis=0)
        return function(read_forest(model, codes, estimand, usable, keep_trees, keep_trees))

    cells = model.settings.n_estimators * (estimand.width if keep_trees else 1) + estimand.width
    blocks = row_blocks(len(rows), cells, workers, split_small=True)
    return list(workers.map(run, blocks, "Out-of-bag rows"))


def out_of_bag_estimates(
    model: Model, samples: Samples, data: Dataset, workers: Workers, estimand: Estimand
) -> Floats:
    rows = np.arange(data.n_rows)

    def kept(found: Prediction) -> Floats:
        return estimand.for_measures(found.estimate)

    return stacked(map_out_of_bag(model, samples, data, rows, estimand, kept, workers))


def require_out_of_bag(model: Model, what: str) -> None:
    model.require_no_copies(what)
    if not model.settings.leaves_rows_out:
        raise InputError(
            f"{what} needs out-of-bag rows, but every tree saw every row. "
            "Refit with sampling='matched'."
        )
