"""Regression: the mean of one number."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import polars as pl
from msgspec import Meta
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, coarsen
from polars_rfvar.data.outcomes import centre_and_unit, read_numbers
from polars_rfvar.kernels.growing.workspace import SQUARED_ERROR
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.leaves import NOISE, VALUE, Leaves, Statistic
from polars_rfvar.tasks.task import (
    Asked,
    Predict,
    Task,
    TreeRises,
    scored_rows,
    squared_rises,
    weighted_mean,
)


@dataclass(frozen=True)
class Regression(Task):
    name, title, headline = "regression", "regression", "rmse"
    offers = "bias_correction", "predict_interval", "predict_quantiles", "monotone"

    target: str
    centre: float = 0.0
    unit: Annotated[float, Meta(gt=0)] = 1.0

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self:
        return cls(asked.target)

    def read(self, rows: pl.DataFrame) -> Floats:
        return read_numbers(rows, self.target, self.name)[None]

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        return type(self)(self.target, *centre_and_unit(data.outcome[0])), data.outcome

    @property
    def criteria(self) -> dict[str, int]:
        return {"squared_error": SQUARED_ERROR}

    def response(self, data: Dataset) -> Floats:
        deviations = data.outcome.T - self.centre
        return coarsen(deviations / (np.abs(deviations).max() or 1))

    @property
    def statistics(self) -> list[Statistic]:
        return [VALUE, NOISE]

    @cached_property
    def estimand(self) -> Estimand:
        return Estimand((self.centre,), (self.unit,))

    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        return {"value": pl.Series(leaves["value"])}

    def measure_names(self, complete: bool = True) -> list[str]:
        return ["r_squared", "rmse", "mse", "mad", "mape"]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        ((y,), estimate, weights), unit = scored_rows(data, estimate), self.unit
        errors, offsets = (y - self.centre) / unit - estimate[:, 0], (y - y[0]) / unit
        total = weighted_mean((offsets - weighted_mean(offsets, weights)) ** 2, weights)
        mse, mad = weighted_mean(errors**2, weights), weighted_mean(np.abs(errors), weights)
        mape = weighted_mean(np.abs(errors * unit / y), weights)
        return [1 - mse / total, mse**0.5 * unit, mse * unit**2, mad * unit, mape]

    def loss(self, data: Dataset, estimate: Floats) -> float:
        (y,), estimate, weights = scored_rows(data, estimate)
        return weighted_mean(((y - self.centre) / self.unit - estimate[:, 0]) ** 2, weights)

    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        values, y = ((v - self.centre) / self.unit for v in (leaves["value"], data.outcome.T))
        return squared_rises(values, leaves, y, data)

    @property
    def loss_unit(self) -> float:
        return self.unit**2

    def blind_loss(self, data: Dataset) -> float:
        return data.outcome[0].var()
