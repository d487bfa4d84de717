"""Read each row's history: when it left, why, and when it came under observation."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.features import as_numbers, distinct, kind_of, values_of
from polars_rfvar.data.outcomes import read_numbers
from polars_rfvar.errors import InputError, InputTypeError

Status = str | bool | int | float
_DAY = timedelta(days=1)


class History(NamedTuple):
    """A row is at risk at `t` when `entry < t <= exit`."""

    exits: Floats
    causes: Floats  # counted from 1; 0 for a censored row
    entries: Floats  # -1 for a row that was observed from the start
    weights: Floats

    @classmethod
    def of(cls, data: Dataset) -> History:
        entries = data.outcome[2] if len(data.outcome) > 2 else np.full(data.n_rows, -1.0)
        return cls(data.outcome[0], data.outcome[1], entries, data.row_weights)

    @property
    def event_times(self) -> Floats:
        return np.unique(self.exits[self.causes > 0])

    def counts(self, times: Floats) -> np.ndarray:
        """The rows that fail at each of the `event_times`."""
        return np.bincount(np.searchsorted(times, self.exits[self.causes > 0]))

    def at_risk(self, times: Floats, values: Floats) -> Floats:
        """Total `values` over the rows at risk at each of the ascending `times`."""
        stayed, absent = (
            np.bincount(np.searchsorted(times, ends, "right"), values, len(times) + 1)
            for ends in (self.exits, self.entries)
        )
        return np.cumsum((stayed - absent)[:0:-1])[::-1]

    def totals(self, times: Floats, values: Floats, n_causes: int) -> Floats:
        """Total `values` over the events at each time, as (times, causes). None is at another."""
        failed = self.causes > 0
        cells = np.searchsorted(times, self.exits[failed]) * n_causes + self.causes[failed] - 1
        totals = np.bincount(cells.astype(np.int64), values[failed], len(times) * n_causes)
        return totals.reshape(-1, n_causes).astype(np.float64)


def read_times(rows: pl.DataFrame, name: str, in_days: bool) -> Floats:
    column = values_of(rows, name)
    if in_days and column.dtype == pl.Duration:
        ticks = {"ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}[column.dtype.time_unit]  # type: ignore[attr-defined]
        times = column.to_physical().to_numpy() / ticks
    elif column.dtype.is_temporal():
        raise InputTypeError(
            f"The time {name!r} has dtype {column.dtype}. Times and entries must all be numbers, "
            "or all be Durations; subtract the start from a date."
        )
    else:
        times = read_numbers(rows, name, "survival")
    if times.min() < 0:
        raise InputError(
            f"The time {name!r} has a negative value, {times.min():g}. "
            "Times run from 0; correct or drop those rows."
        )
    return times


def require_time_at_risk(name: str, entries: Floats, exits: Floats) -> None:
    if len(late := np.flatnonzero(entries >= exits)):
        raise InputError(
            f"The entry {name!r} must come before the exit, but in {len(late):,} of the rows it "
            f"does not: one enters at {entries[late[0]]:g} and leaves at {exits[late[0]]:g}. "
            "Measure both from the same origin, or drop those rows."
        )


def warn_of_an_early_collapse(name: str, history: History) -> None:
    """Curves are products, so one event among a few early entrants drags all that follows."""
    times = history.event_times
    at_risk = history.at_risk(times, np.ones_like(history.exits))
    later = np.maximum.accumulate(at_risk[::-1])[::-1]
    if len(thin := np.flatnonzero((at_risk <= 3) & (later >= 30))):
        time, count = times[thin[-1]], at_risk[thin[-1]]
        checks.warn(
            f"An event at {time:g} had only {count:.0f} at risk, so it pulls every curve far down. "
            f"Start later: raise {name!r} to at least {time:g}, and drop the rows that had left."
        )


def _statuses(name: str, column: pl.Series) -> pl.Series:
    if kind_of(column.dtype) not in ("number", "category"):
        raise InputTypeError(
            f"The event column {name!r} has dtype {column.dtype}. It must say how each row left: "
            "with a Boolean, a number or a label."
        )
    return pl.Series(as_numbers(column)) if kind_of(column.dtype) == "number" else column.cast(str)


def learn_causes(name: str, column: pl.Series, censored: Status) -> tuple[Status, ...]:
    """Return the statuses other than `censored`, sorted."""
    found = distinct(_statuses(name, column))
    if not isinstance(censored, str if isinstance(found[0], str) else bool | int | float):
        raise InputError(
            f"censored={censored!r} cannot be a value of the event column {name!r}, which holds "
            f"{checks.listed(found)}."
        )
    if isinstance(censored, str) and censored not in found:
        hint = checks.suggestion(censored, found)
        checks.warn(f"No row of {name!r} is {censored!r}, so no time is censored.{hint}")
    causes = [
        int(s) if not isinstance(s, str) and s % 1 == 0 else s for s in found if s != censored
    ]
    limits.check(len(causes), limits.CAUSES, f"causes in {name!r}", "Merge the rare ones.")
    return tuple(causes) or (1,)  # a table with no event is refused later


def read_causes(
    name: str, column: pl.Series, censored: Status | None, causes: tuple[Status, ...]
) -> Floats:
    """Return each row's cause, counted from 1, or 0 where its time is censored."""
    statuses, known = _statuses(name, column).to_numpy(), [0 if censored is None else censored]
    codes = np.full(len(statuses), -1.0)
    for code, status in enumerate([*known, *causes]):
        codes[statuses == status] = code
    if codes.min() >= 0:
        return codes
    strange = column.gather([int(codes.argmin())]).to_list()[0]
    if censored is None:
        raise InputError(
            f"The event column {name!r} must be Boolean or 0/1, but it holds {strange!r}. "
            "Pass censored= with the value that means no event; every other one is then a cause."
        )
    raise InputError(
        f"The event column {name!r} holds the unknown cause {strange!r}. Training had "
        f"{checks.listed(causes)}, and {censored!r} for a censored time."
    )


def as_time(value: Any, in_days: bool) -> float | None:
    """Return an option's time as a number, or None if it is not one."""
    value = value.astype("m8[us]").item() if isinstance(value, np.timedelta64) else value
    if isinstance(value, timedelta) and not in_days:
        raise InputTypeError(f"{value!r} is a duration, but the times are numbers. Pass a number.")
    value = value / _DAY if isinstance(value, timedelta) else value
    return float(value) if checks.is_number(value) and 0 <= value < np.inf else None


def as_times(values: Any, in_days: bool) -> list[float]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    times = [time for value in listed if (time := as_time(value, in_days)) is not None]
    if not times or len(times) < len(listed):
        wrong = next((value for value in listed if as_time(value, in_days) is None), values)
        raise InputError(f"time= takes a number of 0 or more, and times= a list, not {wrong!r}.")
    limits.check(len(times), limits.OUTPUT_TIMES, "times", "Ask for fewer at once.")
    return list(dict.fromkeys(times))
