"""Survival: the time to an event, which may be censored. The outcome is the time and the event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from msgspec import Meta
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Codes, Floats, NamedArrays
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.features import as_numbers, kind_of, values_of
from polars_rfvar.data.frames import as_lists
from polars_rfvar.data.outcomes import centre_and_unit, read_numbers
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.growing.criteria import LOGRANK
from polars_rfvar.kernels.leaves.fill import survival_steps
from polars_rfvar.kernels.leaves.losses import concordance
from polars_rfvar.kernels.leaves.readout import Sums, read_steps
from polars_rfvar.tasks.estimand import Estimand, Shown
from polars_rfvar.tasks.leaves import (
    N_STEPS,
    STEP_KEY,
    STEP_VALUE,
    VALUE,
    Draws,
    Leaves,
    Statistic,
)
from polars_rfvar.tasks.task import (
    Asked,
    Predict,
    Task,
    TreeRises,
    weighted_mean,
)

_BRIER_TIMES = 16


@dataclass(frozen=True)
class Curve(Estimand):
    """The chance of surviving past each of some times."""

    times: tuple[float, ...] = ()  # ascending

    @classmethod
    def at(cls, times: Any, shown: Iterable[Shown] = ()) -> Self:
        n = len(times)
        return cls((0.0,) * n, (1.0,) * n, (1,) * n, tuple(shown), (0, 1), True, times=tuple(times))

    def read(
        self,
        leaves: Leaves,
        reached: Codes,
        weights: Floats,
        uneven: bool,
        noise: np.ndarray,
        sums: Sums,
    ) -> None:
        read_steps(reached, leaves.steps, np.array(self.times), weights, sums)


@dataclass(frozen=True)
class Survival(Task):
    """A leaf holds its curve and, as its value, the area under that up to `horizon`."""

    name, title, headline = "survival", "a survival forest", "c_index"
    offers, sorts_rows, least_leaf = ("time", "times"), True, 10
    n_pools = 2  # the restricted mean's, and the curve's

    target: str
    event: str
    centre: float = 0.0
    unit: Annotated[float, Meta(gt=0)] = 1.0
    horizon: float = 0.0  # the last event time

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self | None:
        event = asked.roles.get("event")
        if asked.task is not None and (asked.task == cls.name) != (event is not None):
            raise InputError("task='survival' and event= go together: event names the 0/1 column.")
        return None if event is None else cls(asked.target, event)

    @property
    def columns(self) -> list[str]:
        return [self.target, self.event]

    def read(self, rows: pl.DataFrame) -> Floats:
        times = read_numbers(rows, self.target, self.name)
        if times.min() < 0:
            raise InputError(
                f"The time {self.target!r} has a negative value, {times.min():g}. "
                "Times run from 0; correct or drop those rows."
            )
        return np.stack([times, _read_events(self.event, values_of(rows, self.event))])

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        times, events = data.outcome
        if not events.any():
            raise InputError(
                f"The event column {self.event!r} has no event: every time is censored. "
                "It must be true or 1 where the event happened."
            )
        (centre, unit), horizon = centre_and_unit(times), float(times[events == 1].max())
        return replace(self, centre=centre, unit=unit, horizon=horizon), data.outcome

    @property
    def criteria(self) -> dict[str, int]:
        return {"logrank": LOGRANK}

    def response(self, data: Dataset) -> Floats:
        """Twice the time's rank, plus 1 if it is censored."""
        times, events = data.outcome
        return (2.0 * np.unique(times, return_inverse=True)[1] + 1 - events)[:, None]

    @property
    def statistics(self) -> list[Statistic]:
        return [VALUE, N_STEPS, STEP_KEY, STEP_VALUE]

    def fill(self, draws: Draws, data: Dataset) -> NamedArrays:
        filled = super().fill(draws, data)
        arrays = *data.outcome, data.weight, self.horizon, filled["value"]
        return filled | draws.in_steps(survival_steps, *arrays)

    @cached_property
    def estimand(self) -> Estimand:
        return Estimand((self.centre,), (self.unit,), bounds=(0.0, self.horizon))

    def choose(self, chosen: dict[str, Any]) -> Estimand:
        if len(chosen) > 1:
            raise InputError("Give either time= or times=, and not both.")
        if "time" in chosen:
            return Curve.at(_read_times([chosen["time"]]), [Shown()])
        asked = _read_times(chosen["times"])
        times = sorted(asked)
        return Curve.at(times, [Shown(f"_{checks.number_text(t)}", times.index(t)) for t in asked])

    def to_calibrate(self, data: Dataset) -> Iterator[Estimand]:
        times, events = data.outcome
        yield self.estimand
        yield Curve.at(
            np.unique(np.quantile(times[events == 1], [0.25, 0.5, 0.75], method="lower"))
        )

    def residuals(self, data: Dataset, estimate: Floats) -> None:
        return None

    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        steps = pl.DataFrame({"time": leaves["step_key"], "survival": leaves["step_value"]})
        curve = as_lists(leaves["n_steps"], steps.to_struct())
        return {"value": pl.Series(leaves["value"]), "curve": curve}

    @property
    def facts(self) -> dict[str, Any]:
        return {"horizon": self.horizon}

    def measure_names(self, complete: bool = True) -> list[str]:
        return ["c_index", "integrated_brier_score"][: 1 + complete]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        c_index, known = self._c_index(data, estimate), ~np.isnan(estimate[:, 0])
        if predict is None:
            return [c_index]
        # Even steps up to the horizon or, if sooner, the time that nine rows in ten have reached.
        end = min(self.horizon, float(np.quantile(data.outcome[0], 0.9)))
        times = end * (np.arange(_BRIER_TIMES) + 0.5) / _BRIER_TIMES
        curves = predict(Curve.at(times))
        return [c_index, _integrated_brier(data.take(known), times, curves[known])]

    def _c_index(self, data: Dataset, estimate: Floats) -> float:
        ranks = np.where(np.isnan(estimate[:, 0]), np.int32(-1), _ranks(estimate[:, 0]))
        return _c_indices(ranks[None], self.response(data)[:, 0], data.row_weights)[0]

    def loss(self, data: Dataset, estimate: Floats) -> float:
        return 1 - self._c_index(data, estimate)

    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        order = self.response(data)[:, 0]

        def fall(versions: Codes, first: int, stop: int) -> Floats:
            ranks = np.take(_ranks(leaves["value"][first:stop]), versions - first, mode="clip")
            c_index = _c_indices(np.where(versions[0] < 0, -1, ranks), order, data.row_weights)
            return c_index[0] - c_index[1:]

        return lambda reached, starts: np.array(list(map(fall, reached, starts, starts[1:])))


def _read_events(name: str, column: pl.Series) -> Floats:
    """Return 1 where the event happened and 0 where the time is censored."""
    if kind_of(column.dtype) == "number":
        events = as_numbers(column).astype(np.float64)
        column = column.filter(pl.Series((events != 0) & (events != 1)))
        if column.is_empty():
            return events
    raise InputError(
        f"The event column {name!r} must be Boolean or 0/1, but it holds "
        f"{column.head(1).to_list()[0]!r}. Write it as a comparison that is true for an event."
    )


def _read_times(values: Any) -> list[float]:
    times = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not times or not all(checks.is_number(time) and 0 <= time < np.inf for time in times):
        raise InputError(f"time= takes a number of 0 or more, and times= a list, not {values!r}.")
    limits.check(len(times), limits.OUTPUT_TIMES, "times", "Ask for fewer at once.")
    return list(dict.fromkeys(map(float, times)))


def _ranks(values: Floats) -> Codes:
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def _c_indices(ranks: Codes, order: Floats, weights: Floats) -> Floats:
    """Harrell's C for each row of `ranks`, which order the predicted survival; -1 skips a row."""
    results, tally = np.empty(len(ranks)), np.empty(ranks.max() + 2)
    concordance(ranks, order, weights, tally, results)
    return results


def _integrated_brier(data: Dataset, times: Floats, curves: Floats) -> float:
    """Graf's score: rows are weighted by the inverse chance of being still uncensored."""
    weights, exits, failed = data.row_weights, data.outcome[0], data.outcome[1] == 1
    at_risk = np.cumsum(weights[::-1])[::-1]  # at a tie, events come first
    uncensored = np.concatenate([[1.0], np.cumprod(1 - weights * ~failed / at_risk)])
    alive = exits[:, None] > times
    at_times = uncensored[np.searchsorted(exits, times, side="right")]
    losses = np.where(
        alive, (1 - curves) ** 2 / at_times, curves**2 * (failed / uncensored[:-1])[:, None]
    )
    return weighted_mean(losses.mean(axis=1), weights)
