"""The scorers that read a forest's trees."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import Floats
from polars_rfvar.data.grid import Columns
from polars_rfvar.data.table import FeatureReader
from polars_rfvar.errors import InputError
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.outputs import Outputs, evaluate
from polars_rfvar.inference.intervals import as_series
from polars_rfvar.inference.out_of_bag import map_out_of_bag, require_out_of_bag, training_set
from polars_rfvar.inference.variance import Estimator
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.verbs.rowwise import Scorer, floats
from polars_rfvar.verbs.selection import FOUR_COLUMNS, Selection

Result = TypeVar("Result")


class Predictor(Scorer):
    """Estimates alone. Subclasses say what else is measured, and how it is shown."""

    keep_trees = False
    with_noise = False

    def __init__(self, model: Model, selection: Selection, unseen: str, workers: Workers) -> None:
        self.model, self.selection, self.workers = model, selection, workers
        self.reader = FeatureReader(model.roles, unseen)
        self.inputs = model.roles.feature_names
        self.schema = floats(selection.names(self.stems()))
        if selection.every_class:
            self.schema = {"predicted_class": model.roles.target.labels.dtype} | self.schema

    def stems(self) -> tuple[str, ...]:
        return ("estimate",)

    def measure(self, outputs: Outputs) -> Floats:
        """Return (measures, rows, outputs), with the estimate first."""
        return outputs.estimate[None]

    def show(self, measures: Floats) -> list[pl.Series]:
        return self.selection.columns(measures[0])

    def outputs(self, columns: Columns, rows: slice, workers: Workers = SERIAL) -> Outputs:
        stages, codes = self.model.stages, self.model.grid.encode(columns, rows)
        quantity = self.selection.quantity
        found = evaluate(stages, codes, quantity, None, self.keep_trees, self.with_noise, workers)
        return self.selection.narrow(found)

    def map_blocks(self, n_rows: int, task: Callable[[slice, Workers], Result]) -> Iterator[Result]:
        """Share out the blocks of rows or, if there is only one, its trees."""
        n_trees = self.model.settings.n_estimators
        blocks = self.selection.quantity.blocks(n_rows, n_trees, self.workers, self.keep_trees)
        if len(blocks) <= 1:
            return iter([task(slice(0, n_rows), self.workers)])
        return self.workers.map(lambda rows: task(rows, SERIAL), blocks, "Scoring")

    def measure_rows(self, batch: pl.DataFrame) -> Floats:
        columns = self.reader.read(batch)
        parts = self.map_blocks(
            batch.height, lambda *block: self.measure(self.outputs(columns, *block))
        )
        return np.concatenate(list(parts), axis=1)

    def _finish(self, measures: Floats) -> list[pl.Series]:
        columns = self.show(measures)
        if "predicted_class" in self.schema:
            columns.insert(0, self.selection.predicted_class(measures[0]))
        return columns

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        return self._finish(self.measure_rows(batch))

    def out_of_bag(self, train: pl.DataFrame) -> list[pl.Series]:
        """Score the training frame, each row by the trees that did not draw it."""
        require_out_of_bag(self.model, "oob=True")
        _, data = training_set(self.model, train, "oob=True", self.workers)
        parts = map_out_of_bag(
            self.model,
            data,
            np.arange(data.n_rows),
            self.selection.quantity,
            lambda outputs: self.measure(self.selection.narrow(outputs)),
            self.workers,
            self.keep_trees or self.with_noise,
        )
        measures = np.empty((len(parts[0]), train.height, parts[0].shape[2]))
        measures[:, data.positions] = np.concatenate(parts, axis=1)
        unused = np.ones(train.height, bool)
        unused[data.positions] = False
        if unused.any():  # rows that training left out are out of every bag
            measures[:, unused] = self.measure_rows(train.filter(unused))
        return self._finish(measures)


class ErrorPredictor(Predictor):
    """Estimates with standard errors and confidence intervals."""

    keep_trees = True
    with_noise = True

    def __init__(
        self,
        model: Model,
        workers: Workers,
        method: str | None = None,
        conf_level: float = 0.95,
        calibrate: bool = True,
        unseen: str = "missing",
        **choice: Any,
    ) -> None:
        """`choice` goes to `Selection.of`."""
        selection = Selection.of(model.roles.target, **choice)
        self.estimator = Estimator.of(model, method, selection.quantity, calibrate)
        self.conf_level = checks.level(conf_level)
        super().__init__(model, selection, unseen, workers)

    def stems(self) -> tuple[str, ...]:
        return FOUR_COLUMNS if self.estimator.calibrate else (*FOUR_COLUMNS, "variance")

    def measure(self, outputs: Outputs) -> Floats:
        return np.stack([outputs.estimate, self.estimator.of_points(outputs)])

    def show(self, measures: Floats, difference: bool = False) -> list[pl.Series]:
        signed = not self.estimator.calibrate
        return self.selection.columns(measures[0], measures[1], self.conf_level, signed, difference)


class RangePredictor(Predictor):
    """Estimates with the range of a new outcome: residual quantiles times the local error."""

    with_noise = True

    def __init__(self, model: Model, conf_level: float, unseen: str, workers: Workers) -> None:
        target, found = model.roles.target, model.calibration
        if target.task != "regression":
            raise InputError(
                f"predict_interval is for regression, not {target.task}. Use predict_se."
            )
        require_out_of_bag(model, "predict_interval")
        residuals = found.residuals if found else ()
        # The conformal ranks: a new residual is equally likely to fall in each gap between these.
        outside = int((1 - checks.level(conf_level)) * (len(residuals) + 1) + 1e-9)
        if found is None or not outside:
            raise InputError(
                f"conf_level={conf_level} is more than {len(residuals):,} out-of-bag residuals can "
                "support. Lower it, or refit with more rows and trees."
            )
        low, high = residuals[max(outside // 2 - 1, 0)], residuals[-((outside + 1) // 2)]
        self.floor, self.factors = found.noise_floor, (min(low, 0), max(high, 0))
        super().__init__(model, Selection.of(target), unseen, workers)

    def stems(self) -> tuple[str, ...]:
        return "estimate", "pred_low", "pred_high"

    def measure(self, outputs: Outputs) -> Floats:
        assert outputs.noise is not None
        scale = outputs.noise[:, None] + self.floor
        return np.stack([outputs.estimate + factor * scale for factor in (0, *self.factors)])

    def show(self, measures: Floats) -> list[pl.Series]:
        values = measures[:, :, 0] * self.selection.quantity.unit + self.selection.quantity.centre
        return as_series(dict(zip(self.stems(), values, strict=True)))
