"""The jobs that look up the rows which share a row's leaves."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data import frames
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.features import kind_of, values_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.errors import InputTypeError
from polars_rfvar.fitting.training import Training, require_training_rows
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.out_of_bag import require_out_of_bag
from polars_rfvar.jobs.columns import schema_of
from polars_rfvar.jobs.scoring import Scoring
from polars_rfvar.jobs.shapes import QUOTED, ListJob, Reference, RowJob
from polars_rfvar.kernels.leaves.pairs import Pairs
from polars_rfvar.kernels.routing.route import SKIPPED
from polars_rfvar.neighbors.leaf_index import (
    LeafIndex,
    Members,
    index_rows,
    index_training,
    members_of,
)
from polars_rfvar.parallel import Workers


def _leaves(scoring: Scoring, columns: FeatureValues, rows: slice) -> Codes:
    codes = scoring.model.grid.encode(columns, rows)
    return np.ascontiguousarray(scoring.model.stages[0].route(codes).T)


def _training_indexes(scoring: Scoring, train: pl.DataFrame) -> Iterable[LeafIndex]:
    model = scoring.model

    def listed(rows: Training, workers: Workers) -> list[tuple[Dataset, Members]]:
        bags, data = model.bags[rows.shard : rows.shard + 1], rows.coded
        return [(data.without_features(), members_of(model, bag, data, workers)) for bag in bags]

    shards = require_training_rows(model, train, listed, "train", scoring.workers)
    return index_training(model, [bag for own in shards for bag in own], scoring.estimand.kerf)


class Pairing(ListJob):
    """Each row's pairs with the rows of the reference, the largest first."""

    names: tuple[str, str]  # of the other row, and of the pair's value

    def __init__(
        self, scoring: Scoring, reference: Reference, id: str | None, top_k: int | None
    ) -> None:
        self.scoring, self.id, self.top_k = scoring, id, top_k
        self.inputs = scoring.model.roles.feature_names
        self.schema = dict(
            zip(self.names, (pl.Int64 if id is None else QUOTED, pl.Float64), strict=True)
        )
        self.reference = Reference(reference.option, reference.columns + checks.as_list(id), id)

    def index(self, rows: pl.DataFrame) -> LeafIndex:
        raise NotImplementedError

    def values(self, pairs: Pairs, owners: np.ndarray) -> Floats:
        raise NotImplementedError

    def learn(self, reference: pl.DataFrame) -> tuple[LeafIndex, pl.Series | None]:
        if self.id is None:
            return self.index(reference), None
        ids = values_of(frames.collect(reference, [self.id], "id"), self.id)
        if kind_of(ids.dtype) is None:
            raise InputTypeError(f"The id {self.id!r} has dtype {ids.dtype}. Use a plain column.")
        order = ids.arg_sort()  # so that ties do not follow an order that rows may not have
        return self.index(reference[order]), ids.gather(order)

    def __call__(self, batch: pl.DataFrame) -> tuple[np.ndarray, list[pl.Series]]:
        (index, ids), (other, value), scoring = self.learnt, self.names, self.scoring
        columns = scoring.reader.read(batch)
        schema = {"row": pl.Int64, other: pl.Int64, value: pl.Float64}

        def pairs_of(block: slice) -> pl.DataFrame:
            pairs = index.pairs(_leaves(scoring, columns, block))
            owners = np.repeat(np.arange(block.stop - block.start), np.diff(pairs.starts))
            values = [owners + block.start, index.rows[pairs.members], self.values(pairs, owners)]
            found = pl.DataFrame(dict(zip(schema, values, strict=True)), schema)
            found = found.sort("row", value, other, descending=[False, True, False])
            if self.top_k is None:
                return found
            return found.filter(np.arange(len(owners)) - pairs.starts[owners] < self.top_k)

        parts, n_pairs = [pl.DataFrame(schema=schema)], 0
        blocks = index.blocks(batch.height, scoring.model.settings.n_estimators, scoring.workers)
        for block, part in zip(
            blocks, scoring.workers.map(pairs_of, blocks, "Pairing rows"), strict=True
        ):
            parts.append(part)
            n_pairs += part.height
            # The rows so far predict the whole, so a hopeless job stops after one block.
            expected = max(n_pairs, n_pairs * batch.height / block.stop / 2)
            limits.check(
                expected, limits.PAIRS, "pairs", "Pass top_k=, or fewer rows.", bytes_each=60
            )
        rows, others, values = pl.concat(parts)
        others = others if ids is None else ids.gather(others).alias(other)
        return np.diff(rows.search_sorted(np.arange(batch.height + 1))), [others, values]


class Kernel(Pairing):
    names = "other_row", "kernel"

    def index(self, rows: pl.DataFrame) -> LeafIndex:
        model, workers = self.scoring.model, self.scoring.workers
        size, fix = rows.height * model.settings.n_estimators, "Pass fewer rows as other."
        limits.check(size, limits.LEAVES, "other rows times trees", fix, bytes_each=8)
        return index_rows(
            model, model.grid.encode_all(self.scoring.reader.read(rows), workers), workers
        )

    def values(self, pairs: Pairs, owners: np.ndarray) -> Floats:
        return pairs.totals / self.scoring.model.settings.n_estimators


class ForestWeights(Pairing):
    names = "train_row", "weight"

    def index(self, rows: pl.DataFrame) -> LeafIndex:
        return next(iter(_training_indexes(self.scoring, rows)))

    def values(self, pairs: Pairs, owners: np.ndarray) -> Floats:
        return pairs.totals / np.bincount(owners, pairs.totals)[owners]


class Quantiles(RowJob):
    """Quantiles of the training targets under each row's forest weights (Meinshausen)."""

    def __init__(self, scoring: Scoring, levels: dict[str, float]) -> None:
        self.levels, self.places = np.unique(list(levels.values()), return_inverse=True)
        self.scoring, self.inputs = scoring, scoring.model.roles.feature_names
        self.schema = schema_of(scoring.estimand, levels)

    def _places(self, train: pl.DataFrame) -> np.ndarray:
        """Return each row's shard and its unit there, or -1 if training left it out."""
        model, places = self.scoring.model, np.full((2, train.height), -1)
        require_out_of_bag(model, "oob=True")

        def note(rows: Training, _: Workers) -> None:
            data = rows.data
            places[0, data.positions] = rows.shard
            places[1, data.positions] = (
                np.arange(data.n_rows) if data.clusters is None else data.clusters
            )

        require_training_rows(model, train, note, "oob=True", self.scoring.workers)
        return places

    def learn(self, reference: pl.DataFrame) -> list[LeafIndex]:
        indexes = enumerate(_training_indexes(self.scoring, reference))
        return [index for output, index in indexes if output in self.scoring.estimand.kept]

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        scoring, columns = self.scoring, self.scoring.reader.read(batch)
        shards, units = self._places(batch) if self.needs_all_rows else np.empty((2, 0), int)

        def quantiles(rows: slice) -> Floats:
            leaves = _leaves(scoring, columns, rows)
            for shard, bag in enumerate(scoring.model.bags * self.needs_all_rows):
                own = np.flatnonzero(shards[rows] == shard)
                left_out = bag.samples.left_out(units[rows][own]).T
                leaves[own, bag.trees] = np.where(left_out, leaves[own, bag.trees], SKIPPED)
            return np.hstack(
                [i.quantiles(leaves, self.levels)[:, self.places] for i in self.learnt]
            )

        blocks = self.learnt[0].blocks(
            batch.height, scoring.model.settings.n_estimators, scoring.workers
        )
        values = np.concatenate(
            [np.empty((0, len(self.schema))), *scoring.workers.map(quantiles, blocks)]
        )
        return as_series(dict(zip(self.schema, values.T, strict=True)))
