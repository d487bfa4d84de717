"""The verbs that read a forest as a kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled, table
from polars_rfvar.data.table import FeatureChoice, FeatureReader, Roles
from polars_rfvar.errors import InputError
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.out_of_bag import training_set
from polars_rfvar.kernels.leaves.pairs import Pairs
from polars_rfvar.neighbors.infinite import Smoother
from polars_rfvar.neighbors.shared import LeafIndex, index_rows, index_training
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.verbs.rowwise import AnyFrame, Frame, Scorer, attach, floats
from polars_rfvar.verbs.selection import Selection, number_text


def training_index(model: Model, train: AnyFrame, aggregate: str, workers: Workers) -> LeafIndex:
    kerf = Selection.of(model.roles.target, aggregate=aggregate).quantity.kerf
    return index_training(model, training_set(model, train, "train", workers)[1], kerf, workers)


def _long_frame(
    frame: AnyFrame,
    reader: FeatureReader,
    model: Model,
    index: LeafIndex,
    names: tuple[str, str],
    divisor: Callable[[Pairs, np.ndarray], Any],
    top_k: int | None,
    workers: Workers,
) -> pl.DataFrame:
    """Return each row's pairs, the largest first."""
    top_k = None if top_k is None else checks.integer("top_k", top_k, 1)
    rows = table.collect(frame, model.roles.feature_names)
    columns, schema = reader.read(rows), {"row": pl.Int64, names[0]: pl.Int64, names[1]: pl.Float64}

    def pairs_of(block: slice) -> pl.DataFrame:
        pairs = index.pairs(model.grid.encode(columns, block))
        owners = np.repeat(np.arange(block.stop - block.start), np.diff(pairs.starts))
        values = [
            owners + block.start,
            index.rows[pairs.members],
            pairs.totals / divisor(pairs, owners),
        ]
        found = pl.DataFrame(dict(zip(schema, values, strict=True)), schema)
        found = found.sort("row", names[1], names[0], descending=[False, True, False])
        return (
            found
            if top_k is None
            else found.filter(np.arange(len(owners)) - pairs.starts[owners] < top_k)
        )

    parts, n_pairs, fix = [pl.DataFrame(schema=schema)], 0, "Pass top_k=, or fewer rows."
    blocks = index.blocks(rows.height, workers)
    for block, part in zip(blocks, workers.map(pairs_of, blocks, "Pairing rows"), strict=True):
        parts.append(part)
        n_pairs += part.height
        # The rows so far predict the whole, so a hopeless job stops after one block.
        limits.check(
            max(n_pairs, n_pairs * rows.height / block.stop / 2), limits.PAIRS, "pairs", fix
        )
    return pl.concat(parts)


def kernel(
    frame: AnyFrame,
    forest: Forest,
    other: AnyFrame | None = None,
    *,
    top_k: int | None = None,
    unseen: str = "missing",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pl.DataFrame:
    """The share of trees in which two rows reach the same leaf, for the pairs where it is not 0.

    Returns `row` and `other_row`, which are positions in the two frames, and `kernel`. `other`
    defaults to the frame itself. `top_k` keeps each row's nearest neighbours.
    """
    model, workers = model_of(forest), workers_for(n_jobs, progress)
    reader, others = (
        FeatureReader(model.roles, unseen),
        table.collect(frame if other is None else other, forest.features),
    )
    fix = "Pass fewer rows as other."
    limits.check(others.height * forest.n_estimators, limits.LEAVES, "other rows times trees", fix)
    index = index_rows(model, model.grid.encode_all(reader.read(others), workers), workers)
    names = "other_row", "kernel"
    return _long_frame(
        frame, reader, model, index, names, lambda *_: forest.n_estimators, top_k, workers
    )


def forest_weights(
    frame: AnyFrame,
    forest: Forest,
    train: AnyFrame,
    *,
    top_k: int | None = None,
    aggregate: str = "mean",
    unseen: str = "missing",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pl.DataFrame:
    """The training rows behind each prediction.

    Returns `row` and `train_row`, which are positions in the two frames, and `weight`. A row's
    weights sum to 1, and its prediction is their sum with the targets.
    """
    model, workers = model_of(forest), workers_for(n_jobs, progress)

    def row_totals(pairs: Pairs, owners: np.ndarray) -> Floats:
        return np.bincount(owners, pairs.totals)[owners]

    reader, index = (
        FeatureReader(model.roles, unseen),
        training_index(model, train, aggregate, workers),
    )
    return _long_frame(
        frame, reader, model, index, ("train_row", "weight"), row_totals, top_k, workers
    )


class QuantileScorer(Scorer):
    """`index` is called for the training rows once they are first needed."""

    def __init__(
        self,
        model: Model,
        index: Callable[[], LeafIndex],
        quantiles: Any,
        unseen: str,
        workers: Workers,
    ) -> None:
        if model.roles.target.task != "regression":
            raise InputError(f"Quantiles are for regression, not {model.roles.target.task}.")
        levels = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
        if not levels or not all(checks.is_number(level) and 0 <= level <= 1 for level in levels):
            raise InputError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}.")
        asked = list(dict.fromkeys(map(float, levels)))
        self.levels, self.places = np.unique(asked, return_inverse=True)
        self.model, self.index, self.workers = model, index, workers
        self.reader, self.inputs = FeatureReader(model.roles, unseen), model.roles.feature_names
        self.schema = floats([f"quantile_{number_text(level)}" for level in asked])

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        columns, index = self.reader.read(batch), self.index()
        parts = self.workers.map(
            lambda rows: index.quantiles(self.model.grid.encode(columns, rows), self.levels),
            index.blocks(batch.height, self.workers),
        )
        values = np.concatenate([np.empty((0, len(self.levels))), *parts]).T[self.places]
        return as_series(dict(zip(self.schema, values, strict=True)))


def predict_quantiles(
    frame: Frame,
    forest: Forest,
    train: AnyFrame,
    quantiles: float | Sequence[float],
    *,
    prefix: str = "",
    unseen: str = "missing",
    n_jobs: int | None = None,
) -> Frame:
    """Add `quantile_<q>`: quantiles of the training targets under the row's forest weights."""
    model, workers = model_of(forest), workers_for(n_jobs)
    scorer = QuantileScorer(model, lambda: index, quantiles, unseen, workers)
    index: LeafIndex = training_index(model, train, "mean", workers)
    return attach(frame, scorer, prefix)


def _smoother(
    train: AnyFrame, target: str, features: FeatureChoice, kernel: str
) -> tuple[Roles, Smoother]:
    roles, rows = labelled.learn_roles(train, target, features, "regression", None, None, None)
    roles.require_ordered("kerf")
    rows.warn_of_missing()
    outcome = roles.target.outcomes(rows.frame.get_column(target))
    return roles, Smoother.of(FeatureReader(roles).read(rows.frame), outcome, kernel)


class _KerfScorer(Scorer):
    def __init__(self, roles: Roles, smoother: Smoother, depth: int, workers: Workers) -> None:
        self.reader, self.smoother, self.depth, self.workers = (
            FeatureReader(roles),
            smoother,
            depth,
            workers,
        )
        self.inputs, self.schema = roles.feature_names, floats(["estimate"])

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        return as_series(
            {"estimate": self.smoother.predict(self.reader.read(batch), self.depth, self.workers)}
        )


def kerf(
    frame: Frame,
    train: AnyFrame,
    target: str,
    kernel: str = "centered",
    depth: int | None = None,
    *,
    features: FeatureChoice = None,
    prefix: str = "",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """Add `estimate` from the kernel of an infinite `"centered"` or `"uniform"` forest.

    `depth` defaults to the one with the least error in `kerf_errors`. A row outside the training
    range counts as being on its edge. One that shares a cell with no training row gets null.
    """
    (roles, smoother), workers = (
        _smoother(train, target, features, kernel),
        workers_for(n_jobs, progress),
    )
    if depth is None:
        depth = int(smoother.left_out_errors(workers).argmin())
    depth = checks.integer("depth", depth, 0, limits.KERF_DEPTH)
    return attach(frame, _KerfScorer(roles, smoother, depth, workers), prefix)


def kerf_errors(
    frame: AnyFrame,
    target: str,
    kernel: str = "centered",
    *,
    features: FeatureChoice = None,
    n_jobs: int | None = None,
) -> pl.DataFrame:
    """Return each `depth` and its leave-one-out `mse`, from up to 1,000 of the training rows."""
    errors = _smoother(frame, target, features, kernel)[1].left_out_errors(workers_for(n_jobs))
    return pl.DataFrame({"depth": range(len(errors)), "mse": errors})
