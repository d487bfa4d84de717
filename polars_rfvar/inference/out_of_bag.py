"""Predict training rows with the trees that did not see them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from polars_rfvar import checks
from polars_rfvar.data import labelled, table
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.outputs import Outputs, Quantity, evaluate
from polars_rfvar.parallel import Workers

Result = TypeVar("Result")


def map_out_of_bag(
    model: Model,
    data: Dataset,
    rows: np.ndarray,
    quantity: Quantity,
    function: Callable[[Outputs], Result],
    workers: Workers,
    keep_trees: bool = False,
) -> list[Result]:
    """Apply `function` to the outputs of each block of `rows`. `data` is on the model's grid."""

    def run(block: slice) -> Result:
        chosen = rows[block]
        usable = model.samples.left_out(chosen if data.clusters is None else data.clusters[chosen])
        codes = np.take(data.codes, chosen, axis=0)
        return function(evaluate(model.stages, codes, quantity, usable, keep_trees, keep_trees))

    n_trees = model.settings.n_estimators
    blocks = quantity.blocks(len(rows), n_trees, workers, keep_trees, split_small=True)
    return list(workers.map(run, blocks, "Out-of-bag rows"))


def require_out_of_bag(model: Model, what: str) -> None:
    if not model.settings.leaves_rows_out:
        raise InputError(
            f"{what} needs out-of-bag rows, but every tree saw every row. "
            "Refit with sampling='matched'."
        )


def find_training_set(model: Model, frame: Any, workers: Workers) -> tuple[Dataset, Dataset] | None:
    """Return the training rows coded for refits and coded for the model, or None for other rows."""
    roles, target = model.roles, model.roles.target
    if not set(roles.names) <= set(table.schema_of(frame)):
        return None
    rows = labelled.LabelledRows(
        table.collect(frame, roles.names), target.name, target.event, roles.weights
    )
    if rows.frame.height != len(model.positions):
        return None
    data = labelled.training_set(roles, rows, model.settings.n_steps, workers)
    if data.fingerprint != model.fingerprint or data.n_units != model.samples.n_units:
        return None
    data = replace(data, target=target)
    # The forest keeps only the thresholds that it uses.
    codes = model.grid.encode_all(table.FeatureReader(roles).read(rows.frame), workers)
    in_order = codes[np.searchsorted(rows.positions, data.positions)]
    return data, replace(data, grid=model.grid, codes=in_order)


def training_set(model: Model, frame: Any, what: str, workers: Workers) -> tuple[Dataset, Dataset]:
    """Like `find_training_set`, but refuse other rows."""
    checks.require_columns(model.roles.names, table.schema_of(frame).names(), "training")
    found = find_training_set(model, frame, workers)
    if found is None:
        raise InputError(
            f"{what} needs the {len(model.positions):,} rows that the forest was trained on, in "
            "any order, and this frame's fingerprint differs. Pass the training frame unchanged."
        )
    return found
