"""Regression on several targets. Each counts in splits and importance by its own variance."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import polars as pl
from msgspec import Meta
from numpy.typing import NDArray

from polars_rfvar import checks
from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, coarsen
from polars_rfvar.data.frames import as_lists
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.growing.workspace import SUMMED_ERROR
from polars_rfvar.tasks.estimand import Estimand, Shown
from polars_rfvar.tasks.leaves import Leaves, Statistic
from polars_rfvar.tasks.regression import Regression
from polars_rfvar.tasks.task import Asked, Predict, Task, TreeRises, squared_rises, weighted_mean


@dataclass(frozen=True)
class SeveralTargets(Task):
    name, title, headline = "regression", "several targets", "rmse"
    offers = "bias_correction", "predict_interval", "predict_quantiles", "label"
    node_schema: ClassVar[dict[str, Any]] = {"values": pl.List(pl.Float64)}

    parts: tuple[Regression, ...]
    spreads: tuple[Annotated[float, Meta(gt=0)], ...]  # standard deviations, each in its `unit`

    def __post_init__(self) -> None:
        if not 0 < len(set(self.target)) == len(self.parts) == len(self.spreads):
            raise InputError("The targets must be a list of different columns.")

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self | None:
        if isinstance(asked.target, str):
            return None
        if asked.task not in (None, cls.name) or asked.roles.keys() - {"task"}:
            raise InputError("Several targets are for regression. Fit a forest for each of these.")
        return cls(tuple(map(Regression, asked.target)), (1.0,) * len(asked.target))

    @property
    def target(self) -> list[str]:
        return [part.target for part in self.parts]

    @property
    def columns(self) -> list[str]:
        return self.target

    def read(self, rows: pl.DataFrame) -> Floats:
        return np.concatenate([part.read(rows) for part in self.parts])

    def _apart(self, data: Dataset) -> list[tuple[Regression, Dataset]]:
        pairs = zip(self.parts, data.outcome, strict=True)
        return [(part, replace(data, outcome=outcome[None])) for part, outcome in pairs]

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        task = replace(self, parts=tuple(p.settled(d, hashes)[0] for p, d in self._apart(data)))
        order = np.lexsort([*data.outcome, data.row_weights])  # not the frame's, for the last bits
        spreads = _spreads(task._scaled(data.outcome.T)[order], data.row_weights[order])
        return replace(task, spreads=tuple(spreads.tolist())), data.outcome

    def _scaled(self, values: Floats) -> Floats:
        centres, units = self.estimand.centres, self.estimand.units
        return np.ascontiguousarray((values.reshape(-1, len(units)) - centres) / units)

    @property
    def criteria(self) -> dict[str, int]:
        return {"squared_error": SUMMED_ERROR}

    def response(self, data: Dataset) -> Floats:
        columns = np.hstack([part.response(own) for part, own in self._apart(data)])
        return coarsen(columns / coarsen(_spreads(columns, data.row_weights)))

    @property
    def statistics(self) -> list[Statistic]:
        return [own._replace(width=len(self.parts)) for own in self.parts[0].statistics]

    @cached_property
    def estimand(self) -> Estimand:
        centres, units = zip(*((part.centre, part.unit) for part in self.parts), strict=True)
        shown = tuple(Shown(f"_{name}", index) for index, name in enumerate(self.target))
        return Estimand(centres, units, tuple(range(len(units))), shown)

    def choose(self, chosen: dict[str, Any]) -> Estimand:
        name = checks.one_of("label", chosen["label"], self.target)
        return replace(self.estimand, shown=(Shown("", self.target.index(name)),))

    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        sizes = np.full(len(leaves["size"]), len(self.parts))
        return {"values": as_lists(sizes, pl.Series(leaves["value"]))}

    def measure_names(self, complete: bool = True) -> list[str]:
        return [f"{name}_{part.target}" for part in self.parts for name in part.measure_names()]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        pairs = enumerate(self._apart(data))
        return [v for j, (part, own) in pairs for v in part.measure(own, estimate[:, [j]], None)]

    # The loss is the mean over targets of squared error over variance.

    @cached_property
    def _loss_scales(self) -> Floats:
        return 1 / (np.array(self.spreads) * len(self.parts) ** 0.5)

    def loss(self, data: Dataset, estimate: Floats) -> float:
        losses = [
            part.loss(own, estimate[:, [j]]) for j, (part, own) in enumerate(self._apart(data))
        ]
        return float((losses * self._loss_scales**2).sum())

    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        values, y = (self._scaled(v) * self._loss_scales for v in (leaves["value"], data.outcome.T))
        return squared_rises(values.ravel(), leaves, y, data)

    def impurity_totals(self, totals: Floats, weights: Floats) -> tuple[Floats, float]:
        return totals * self._loss_scales, 1.0


def _spreads(columns: Floats, weights: Floats) -> Floats:
    """Each column's standard deviation, or 1 for a constant."""
    variances = [weighted_mean((y - weighted_mean(y, weights)) ** 2, weights) for y in columns.T]
    return np.sqrt(np.where(np.ptp(columns, axis=0) > 0, variances, 1))
