"""Read a forest for a batch of rows, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import polars as pl

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.correction import doubts, means, reading
from polars_rfvar.data.features import values_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.fitting.training import Training, require_training_rows
from polars_rfvar.inference.out_of_bag import map_out_of_bag, require_out_of_bag
from polars_rfvar.jobs.shapes import COMPUTED
from polars_rfvar.model.correction import Correction, OutputErrors
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction, read_forest, row_blocks
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.tasks.estimand import Estimand

_LEAST_CHANCE = 1e-9
type Block[Result] = Callable[[slice, Workers], Result]


@dataclass(frozen=True)
class Scoring:
    model: Model
    estimand: Estimand
    reader: FeatureReader
    workers: Workers
    keep_trees: bool = False
    with_noise: bool = False
    reads_plain_trees = True

    def of(
        self, batch: pl.DataFrame, changes: dict[str, pl.Series] | None = None
    ) -> Block[Prediction]:
        """Return what predicts a block of the batch, with some features' values changed."""
        if changes:
            batch = pl.DataFrame(batch.to_dict() | changes)
        return partial(self._predict, self.reader.read(batch))

    def _predict(self, columns: FeatureValues, rows: slice, workers: Workers) -> Prediction:
        codes, kept = (
            self.model.grid.encode(columns, rows, workers),
            (self.keep_trees, self.with_noise),
        )
        return read_forest(self.model, codes, self.estimand, None, *kept, workers)

    def measure_rows(
        self, batch: pl.DataFrame, measure: Callable[[Prediction], Floats], out_of_bag: bool
    ) -> Floats:
        if out_of_bag:
            return self.measure_out_of_bag(batch, measure)
        return self.measure(batch.height, self.of(batch), measure)

    def measure_out_of_bag(
        self, train: pl.DataFrame, measure: Callable[[Prediction], Floats]
    ) -> Floats:
        """Score the training frame, each row by the trees that did not draw it."""
        require_out_of_bag(self.model, "oob=True")
        keep = self.keep_trees or self.with_noise

        def of_shard(own: Training, workers: Workers) -> tuple[Codes, Floats]:
            given = own.samples, own.coded, np.arange(own.data.n_rows), self.estimand
            parts = map_out_of_bag(self.model, *given, measure, workers, keep)
            return own.data.positions, np.concatenate(parts, axis=1)

        found = require_training_rows(self.model, train, of_shard, "oob=True", self.workers)
        measures = np.empty((len(found[0][1]), train.height, found[0][1].shape[2]))
        unused = np.ones(train.height, bool)
        for positions, part in found:
            measures[:, positions], unused[positions] = part, False
        if unused.any():  # rows that training left out are out of every bag
            measures[:, unused] = self.measure(unused.sum(), self.of(train.filter(unused)), measure)
        return measures

    @property
    def shared(self) -> float:
        """The correlation that every two rows' errors have, for the first output."""
        return self.model.pools_of(self.estimand)[0].shared

    @property
    def n_layers(self) -> int:
        """The length of a prediction's deviations."""
        return self.model.settings.n_estimators

    @property
    def _cells_a_row(self) -> int:
        return self.n_layers * (self.estimand.width if self.keep_trees else 1) + self.estimand.width

    @property
    def _rows_worth_a_pass(self) -> float:
        """The fewest rows for which a thread should read every tree."""
        return max(1024, len(self.model.stages[0].splits) / self.n_layers / 4)

    def of_differences(self, batch: pl.DataFrame) -> Block[Prediction]:
        """The same for `contrast`, whose two sides are in the column `COMPUTED`."""
        sides = values_of(batch, COMPUTED).struct.unnest()
        changes = {side.name: self._changes(side) for side in sides if side.dtype != pl.Null}
        if not changes or ("other" in changes and len(changes) > 1):
            raise InputError("contrast needs either other, or one or both of to and against.")
        first = self.of(batch, changes.pop("to", None))
        second = self.of(batch, changes.get("against") or changes.get("other"))

        def subtract(rows: slice, workers: Workers) -> Prediction:
            one, two = first(rows, workers), second(rows, workers)
            np.subtract(one.deviations, two.deviations, out=one.deviations)
            return Prediction(one.estimate - two.estimate, one.deviations)

        return subtract

    def _changes(self, side: pl.Series) -> dict[str, pl.Series]:
        if side.dtype != pl.Struct:
            raise InputTypeError(f"{side.name} must map features to values, as in {{'age': 40}}.")
        changes = side.struct.unnest().to_dict()
        for name in changes:
            self.model.roles.feature(name)
        return changes

    def map_blocks[Result](self, n_rows: int, task: Block[Result]) -> Iterator[Result]:
        """Share out the blocks of rows or, if there is only one, its trees."""
        split = n_rows >= self._rows_worth_a_pass * self.workers.n_free
        blocks = row_blocks(n_rows, self._cells_a_row, self.workers, split_small=split)
        if len(blocks) <= 1:
            return iter([task(slice(0, n_rows), self.workers)])
        return self.workers.map(lambda rows: task(rows, SERIAL), blocks, "Scoring")

    def measure(
        self, n_rows: int, predict: Block[Prediction], measure: Callable[[Prediction], Floats]
    ) -> Floats:
        """Join the blocks' measures, each (measures, rows, outputs)."""
        parts = self.map_blocks(n_rows, lambda *block: measure(predict(*block)))
        return np.concatenate(list(parts), axis=1)


@dataclass(frozen=True, kw_only=True)
class CorrectedScoring(Scoring):
    """Reads the committee in place of the plain trees."""

    correction: Correction
    for_means: bool = False
    crossed: bool = False  # whether means use their products of features, too noisy for one row
    reads_plain_trees = False
    _rows_worth_a_pass = 4096  # each block has much work in Python, which threads cannot share

    def of_means(self, crossed: bool) -> Self:
        """An adjusted chance may pass 0 or 1, so it gets a normal interval, cut short of them."""
        estimand = self.estimand
        if estimand.is_probability:
            least = _LEAST_CHANCE * self.model.task.link.is_probability
            bounds = ((least, 1 - least),) * estimand.width
            estimand = replace(estimand, is_probability=False, own_bounds=bounds)
        estimand = estimand.whole()
        return replace(self, estimand=estimand, for_means=True, crossed=crossed)

    def _predict(
        self, columns: FeatureValues, rows: slice, workers: Workers, own: Codes | None = None
    ) -> Prediction:
        model, codes = self.model, self.model.grid.encode(columns, rows, workers)
        own, with_errors = None if own is None else own[rows], self.keep_trees or self.with_noise
        found = reading.read_committee(model, self.estimand, codes, own, with_errors, workers)
        if self.for_means:
            novel = doubts.errors(model, found, columns, rows)
            found = means.layered(
                model, self._all_outputs, found, novel, columns, rows, self.crossed
            )
        elif with_errors:
            found = doubts.with_doubt(found, doubts.errors(model, found, columns, rows))
        return found.only(self.estimand.kept)

    def measure_out_of_bag(
        self, train: pl.DataFrame, measure: Callable[[Prediction], Floats]
    ) -> Floats:
        own = np.full(train.height, -1, np.int32)

        def note(rows: Training, _: Workers) -> None:
            own[rows.data.positions] = rows.lesson.folds

        require_training_rows(self.model, train, note, "oob=True", self.workers)
        predict = partial(self._predict, self.reader.read(train), own=own)
        return self.measure(train.height, predict, measure)

    @property
    def shared(self) -> float:
        return self.outputs[0].points.shared

    @cached_property
    def _all_outputs(self) -> list[OutputErrors]:
        return self.model.errors_of(self.estimand, self.for_means)

    @property
    def outputs(self) -> list[OutputErrors]:
        return [self._all_outputs[output] for output in self.estimand.kept]

    @property
    def n_layers(self) -> int:
        return len(self.correction.outputs[0].means.matrix)

    @property
    def _cells_a_row(self) -> int:
        layers = self.n_layers if self.for_means else self.correction.n_members
        return max(reading.CELLS_A_ROW, 2 * layers * self.estimand.width)


def scoring_of(
    model: Model, estimand: Estimand, workers: Workers, unseen: str = "missing", plain: bool = False
) -> Scoring:
    """Read the committee if there is one, unless the plain trees are asked for."""
    reader = FeatureReader(model.roles.features, unseen)
    if estimand.kerf and model.roles.monotone:
        raise InputError("aggregate='kerf' would undo this forest's monotone=. Drop it.")
    if model.correction is None or estimand.kerf or plain:
        return Scoring(model, estimand, reader, workers)
    bounded = model.bounded(estimand)
    return CorrectedScoring(model, bounded, reader, workers, correction=model.correction)
