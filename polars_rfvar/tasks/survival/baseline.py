"""The whole table's hazards, in a few cells of time whatever its size."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.leaves.curves import ALL_FAIL, Segments
from polars_rfvar.tasks.survival.histories import History

_STEPS = 32  # of rank, and as many of value
_MOST_INTERVALS, _EVENTS_AN_INTERVAL = 8, 20
_CERTAIN = 1e30  # a hazard that nobody outlives

Table = tuple[tuple[float, ...], ...]


def _runs(labels: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """Return where each run of equal labels begins. An item that is `alone` is a run."""
    return np.flatnonzero(np.append(True, (np.diff(labels) != 0) | alone[1:] | alone[:-1]))


def event_cells(history: History, n_steps: int) -> tuple[Floats, np.ndarray, np.ndarray]:
    """Return the event times, where each cell of them begins, and which are heavily tied."""
    times = history.event_times
    counts = history.counts(times)
    shares = counts / counts.sum()
    heavy = (counts >= 8) & (shares > np.clip(5 * np.median(shares), 1 / 40, 1 / 16))
    if len(times) <= 2 * n_steps:
        return times, np.arange(len(times)), heavy
    # Steps of rank serve the crowd, and steps of value the tail. The offset avoids ties.
    places = np.cumsum(shares) - shares / 2 + (times - times[0]) / (times[-1] - times[0])
    return times, _runs(np.floor(places * n_steps + 1e-7), heavy), heavy


def _at_risk(history: History, times: Floats, failing: Floats) -> Floats:
    """The weight at risk at each event time, with half a row more where all of it fails."""
    at_risk = np.maximum(history.at_risk(times, history.weights), failing)
    n_failing = history.counts(times)
    return at_risk + (failing > ALL_FAIL * at_risk) * failing / n_failing / 2


def borrowed_hazards(history: History, n_causes: int) -> tuple[Floats, Floats]:
    """Return a few event times, and the chance (times, causes) of failing in the cell of each."""
    if not history.causes.any():  # as in a shard
        return np.empty(0), np.empty((0, n_causes))
    times, firsts, _ = event_cells(history, 8)
    events, firsts = (
        history.totals(times, history.weights, n_causes),
        np.union1d(firsts, len(times) - 1),
    )
    hazards = events / _at_risk(history, times, events.sum(axis=1))[:, None]
    if ends_at_zero(history):
        hazards[-1] /= hazards[-1].sum()
    chances = 1 - np.multiply.reduceat(np.maximum(1 - hazards.sum(axis=1), 0), firsts)
    parts, lasts = np.add.reduceat(hazards, firsts), np.append(firsts[1:], len(times)) - 1
    return times[(firsts + lasts) // 2], parts * (chances / parts.sum(axis=1))[:, None]


def ends_at_zero(history: History) -> bool:
    """Whether all who were followed longest had an event, and that is more than one row's luck."""
    last, times = history.causes[history.exits == history.exits.max()], history.event_times
    left = np.prod(
        1 - (history.counts(times) / history.at_risk(times, np.ones_like(history.exits)))[:-1]
    )
    return bool(last.all() and (len(last) >= 5 or left <= max(0.02, 3 / len(history.exits))))


@dataclass(frozen=True)
class Baseline:
    """A cell's hazard is spread evenly from its start to its end, which may be the same time.

    Consecutive cells form intervals, and a row has its own ratio of hazards in each.
    """

    starts: tuple[float, ...]
    ends: tuple[float, ...]
    intervals: tuple[int, ...]
    hazards: Table  # (cells, causes): the fall in log survival
    variances: Table  # of those

    def __post_init__(self) -> None:
        tables, edges = np.array([self.hazards, self.variances]), np.array([self.starts, self.ends])
        steps = np.diff(self.intervals, prepend=0)
        valid = tables.ndim == 3 and tables.shape[1] == len(steps) == len(self.starts) > 0
        valid = valid and tables.min() >= 0 and tables.max() < 1e100 and not steps[0]
        if not (
            valid and set(steps) <= {0, 1} and (np.diff(edges.T.ravel(), prepend=0) >= 0).all()
        ):
            raise InputError("the baseline's cells are not valid")

    @classmethod
    def of(cls, history: History, n_causes: int) -> Self:
        (times, firsts, heavy), weights = event_cells(history, _STEPS), history.weights
        events, squares = (history.totals(times, w, n_causes) for w in (weights, weights**2))
        total = events.sum(axis=1)
        scales = (-np.log1p(-total / _at_risk(history, times, total)) / total)[:, None]
        hazards, variances = (
            np.add.reduceat(p, firsts) for p in (events * scales, squares * scales**2)
        )
        counts = np.add.reduceat(history.counts(times), firsts)
        n_intervals = np.clip(counts.sum() // _EVENTS_AN_INTERVAL, 1, _MOST_INTERVALS)
        ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
        runs = _runs(np.floor(ranks * n_intervals), heavy[firsts])
        intervals = np.searchsorted(runs, np.arange(len(firsts)), "right") - 1
        lasts = np.append(firsts[1:], len(times)) - 1
        starts, ends, owners = (tuple(a.tolist()) for a in (times[firsts], times[lasts], intervals))
        return cls(starts, ends, owners, _frozen(hazards), _frozen(variances))

    @property
    def shape(self) -> tuple[int, int]:
        """The intervals and the causes."""
        return self.intervals[-1] + 1, len(self.hazards[0])

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.searchsorted(self.intervals, np.arange(self.shape[0]))

    @cached_property
    def knots(self) -> Floats:
        """The end of each interval."""
        return np.maximum.reduceat(np.array(self.ends), self._firsts)

    @cached_property
    def is_instant(self) -> np.ndarray:
        """Whether each interval has a single event time."""
        return np.array(self.starts)[self._firsts] == self.knots

    def by_interval(self, table: Floats | Table) -> Floats:
        return np.add.reduceat(np.array(table), self._firsts)

    @cached_property
    def events(self) -> Floats:
        """The events in each interval, of each cause, counted by their weights' worth."""
        return self.by_interval(np.square(self.hazards) / np.maximum(self.variances, 1e-300))

    def interval_at(self, times: Floats) -> np.ndarray:
        return np.minimum(np.searchsorted(self.knots, times), self.shape[0] - 1)

    def until(self, table: Table, times: Floats, inclusive: bool = True) -> Floats:
        """Accumulate a table over the cells up to each time, as (times, causes)."""
        starts, ends, values = np.array(self.starts), np.array(self.ends), np.array(table)
        cells = np.maximum(np.searchsorted(starts, times, "right") - 1, 0)
        start, end = starts[cells], ends[cells]
        spread = np.clip(times - start, 0, end - start) / np.where(end > start, end - start, 1)
        shares = np.where(end > start, spread, times >= end if inclusive else times > end)
        before = np.cumsum(np.vstack([0 * values[0], values[:-1]]), axis=0)
        return before[cells] + shares[:, None] * values[cells]

    def within(self, table: Table, times: Floats, inclusive: bool = True) -> Floats:
        """The same for each interval apart, as (times, intervals, causes)."""
        before = self.until(table, np.array(self.starts)[self._firsts], inclusive=False)
        reached = self.until(table, times, inclusive)[:, None]
        return np.clip(reached - before, 0, self.by_interval(table))

    def unexplained(self, times: Floats) -> Floats:
        """The squared relative error (times, causes) of the cumulative hazard, beyond that of the
        intervals' levels. It is large before the first few events, and in small risk sets."""
        hazards = self.within(self.hazards, times)
        explained = (hazards**2 / np.maximum(self.events, 1e-300)).sum(axis=1)
        excess = np.maximum(self.until(self.variances, times) - explained, 0)
        return excess / np.maximum(hazards.sum(axis=1) ** 2, 1e-300)

    def reshaped(self, history: History, ratios: Floats) -> Self:
        """Breslow's baseline, given each row's ratios: the frail leave first within an interval."""
        middles, hazards = np.add(self.starts, self.ends) / 2, np.array(self.hazards)
        risks, weights = np.ones_like(hazards), history.at_risk(middles, history.weights)[:, None]
        for interval, cause in np.ndindex(self.shape):
            own, values = np.equal(self.intervals, interval), ratios[:, interval, cause]
            risks[own, cause] = history.at_risk(middles[own], history.weights * values)
        risks, weights = np.maximum(risks, 1e-9), np.maximum(weights, 1e-9)
        # Each interval keeps its expected events, which the ratios were fitted to.
        expected, seen = (self.by_interval(hazards * part) + 1e-300 for part in (risks, weights))
        factors = (expected / seen)[list(self.intervals)] * weights / risks
        variances = np.array(self.variances) * factors**2
        return replace(self, hazards=_frozen(hazards * factors), variances=_frozen(variances))

    def segments(self, times: Floats, horizon: float, closed: bool) -> Segments:
        """Cut time at each cell and at the ascending `times`. Nobody outlives a `closed` end."""
        points = np.unique([0, horizon, *self.starts, *self.ends, *times])
        before, after = (self.until(self.hazards, points, inclusive) for inclusive in (False, True))
        totals = np.stack([before, after], axis=1).reshape(2 * len(points), -1)
        hazards = np.maximum(np.diff(totals, axis=0, prepend=0), 0)
        if closed:
            last = 2 * np.searchsorted(points, self.ends[-1]) + 1
            hazards[last] = np.multiply(self.hazards[-1], _CERTAIN)
        widths, slots = np.zeros(len(hazards)), np.full(len(hazards), -1)
        widths[::2] = np.diff(np.minimum(points, horizon), prepend=0)
        slots[2 * np.searchsorted(points, times) + 1] = np.arange(len(times))
        used = hazards.any(axis=1) | (widths > 0) | (slots >= 0)
        intervals = np.repeat(self.interval_at(points), 2)
        return Segments(hazards[used], intervals[used], widths[used], slots[used])


def _frozen(table: Floats) -> Table:
    return tuple(map(tuple, table.tolist()))
