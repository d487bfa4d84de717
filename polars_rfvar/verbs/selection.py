"""Which outputs a caller wants, and how they become columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data.target import Target
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest.outputs import Outputs, Quantity
from polars_rfvar.inference.intervals import (
    UNBOUNDED,
    as_series,
    normal_interval,
    probability_interval,
)
from polars_rfvar.inference.metrics import class_shares

FOUR_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
_OPTIONS = ("method", "conf_level", "calibrate", "unseen", "label", "time", "times", "aggregate")


class Pick(NamedTuple):
    suffix: str
    output: int
    complement: bool = False  # the first of two classes: 1 minus what the trees hold


def _read_times(values: Any) -> list[float]:
    times = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not times or not all(checks.is_number(time) and 0 <= time < np.inf for time in times):
        raise InputError(f"time= takes a number of 0 or more, and times= a list, not {values!r}.")
    limits.check(len(times), limits.OUTPUT_TIMES, "times", "Ask for fewer at once.")
    return list(dict.fromkeys(map(float, times)))


def number_text(value: float) -> str:
    return repr(value + 0.0).removesuffix(".0")


@dataclass(frozen=True)
class Selection:
    quantity: Quantity
    picks: tuple[Pick, ...]

    @classmethod
    def of(
        cls,
        target: Target,
        label: Any = None,
        time: float | None = None,
        times: Sequence[float] | None = None,
        aggregate: str = "mean",
        **unknown: Any,
    ) -> "Selection":
        for name in unknown:
            raise InputTypeError(f"There is no option {name!r}.{checks.suggestion(name, _OPTIONS)}")
        checks.one_of("aggregate", aggregate, ("mean", "kerf"))
        quantity = Quantity(target, kerf=aggregate == "kerf")
        classes = (
            {f"_{name}": index for name, index in target.label_names.items()}
            if target.classes
            else {}
        )
        if label is not None:
            classes = {"": target.find_class(label)}
        if time is not None or times is not None:
            if target.task != "survival" or not (time is None or times is None):
                raise InputError("Give either time= or times=, and only for a survival forest.")
            asked = _read_times([time] if times is None else times)
            ascending = sorted(asked)
            picks = [
                Pick("" if times is None else f"_{number_text(t)}", ascending.index(t))
                for t in asked
            ]
            return cls(replace(quantity, times=np.array(ascending)), tuple(picks))
        if target.many_classes:
            return cls(quantity, tuple(Pick(*item) for item in classes.items()))
        picks = [Pick(suffix, 0, index == 0) for suffix, index in classes.items()]
        return cls(quantity, tuple(picks or [Pick("", 0)]))

    @property
    def every_class(self) -> bool:
        return bool(self.quantity.target.classes) and len(self.picks) > 1

    @property
    def is_probability(self) -> bool:
        return bool(self.quantity.target.classes) or len(self.quantity.times) > 0

    @property
    def bounds(self) -> tuple[float, float]:
        horizon = self.quantity.target.horizon
        return (
            (0.0, 1.0) if self.is_probability else UNBOUNDED if horizon is None else (0.0, horizon)
        )

    def names(self, stems: Iterable[str]) -> list[str]:
        return [stem + pick.suffix for pick in self.picks for stem in stems]

    def narrow(self, outputs: Outputs) -> Outputs:
        """Drop the classes that `label=` did not ask for, before variances are worked out."""
        if len(self.picks) > 1 or outputs.estimate.shape[1] == 1:
            return outputs
        kept = [self.picks[0].output]
        return Outputs(
            outputs.estimate[:, kept], outputs.deviations.take(kept, axis=2), outputs.usable
        )

    def predicted_class(self, estimate: Floats) -> pl.Series:
        best = np.where(np.isnan(estimate[:, 0]), np.nan, class_shares(estimate).argmax(axis=1))
        positions = pl.Series(best, nan_to_null=True).cast(pl.UInt32)
        return self.quantity.target.labels.gather(positions).alias("predicted_class")

    def columns(
        self,
        estimate: Floats,
        variance: Floats | None = None,
        conf_level: float = 0.95,
        signed: bool = False,
        difference: bool = False,
    ) -> list[pl.Series]:
        """Return `estimate`, or the four columns, for each pick in the target's units."""
        unit, (low, high) = self.quantity.unit, self.bounds
        columns: dict[str, Floats] = {}
        origin, bounds = (
            (0, (low - high, high - low)) if difference else (self.quantity.centre, (low, high))
        )
        for pick in self.picks:
            output = min(pick.output, estimate.shape[1] - 1)  # after `narrow`, there is one
            value = estimate[:, output] * unit + origin
            value = (not difference) - value if pick.complement else value
            found = {"estimate": value if bounds == UNBOUNDED else np.clip(value, *bounds)}
            if variance is not None:
                std_error = (
                    np.sqrt(np.where(variance[:, output] < 0, np.nan, variance[:, output])) * unit
                )
                if self.is_probability and not (difference or signed):
                    found = probability_interval(found["estimate"], std_error, conf_level)
                else:
                    found = normal_interval(found["estimate"], std_error, conf_level, bounds)
                found |= {"variance": variance[:, output] * unit**2} if signed else {}
            columns |= {stem + pick.suffix: values for stem, values in found.items()}
        return as_series(columns)
