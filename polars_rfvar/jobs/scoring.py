"""Read a forest for a batch of rows, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import polars as pl

from polars_rfvar.arrays import Floats
from polars_rfvar.data.features import values_of
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.jobs.shapes import COMPUTED
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction, read_forest, row_blocks
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.tasks.estimand import Estimand

Result = TypeVar("Result")
Block = Callable[[slice, Workers], Result]


@dataclass(frozen=True)
class Scoring:
    model: Model
    estimand: Estimand
    reader: FeatureReader
    workers: Workers
    keep_trees: bool = False
    with_noise: bool = False

    def of(
        self, batch: pl.DataFrame, changes: dict[str, pl.Series] | None = None
    ) -> Block[Prediction]:
        """Return what predicts a block of the batch, with some features' values changed."""
        if changes:
            batch = pl.DataFrame(batch.to_dict() | changes)
        model, columns = self.model, self.reader.read(batch)

        def predict(rows: slice, workers: Workers) -> Prediction:
            codes, kept = model.grid.encode(columns, rows), (self.keep_trees, self.with_noise)
            return read_forest(model, codes, self.estimand, None, *kept, workers)

        return predict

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

    def map_blocks(self, n_rows: int, task: Block[Result]) -> Iterator[Result]:
        """Share out the blocks of rows or, if there is only one, its trees."""
        cells = self.model.settings.n_estimators * (self.estimand.width if self.keep_trees else 1)
        blocks = row_blocks(n_rows, cells, self.workers, split_small=False)
        if len(blocks) <= 1:
            return iter([task(slice(0, n_rows), self.workers)])
        return self.workers.map(lambda rows: task(rows, SERIAL), blocks, "Scoring")

    def measure(
        self, n_rows: int, predict: Block[Prediction], measure: Callable[[Prediction], Floats]
    ) -> Floats:
        """Join the blocks' measures, each (measures, rows, outputs)."""
        parts = self.map_blocks(n_rows, lambda *block: measure(predict(*block)))
        return np.concatenate(list(parts), axis=1)
