"""The refitting driver: draw resamples, apply a statistic to each, and measure their spread."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from polars_rfvar.arrays import Codes, Floats, Offsets, offsets_of
from polars_rfvar.data.dataset import count_units
from polars_rfvar.inference.intervals import normal_interval
from polars_rfvar.kernels.growing import draws
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.parallel import Workers

BOOTSTRAPS = ("bootstrap", "double_bootstrap")
WITH_COPIES = ContextVar("with_copies", default=False)  # while a user's statistic sees a bootstrap


class Resample(NamedTuple):
    rows: np.ndarray  # ascending, with repeats
    units: Codes  # for each of them, which draw brought it: copies of a cluster differ
    seed: int


@dataclass(frozen=True)
class Plan:
    """How to resample units, which are clusters or, without them, rows."""

    method: str
    n_rows: int
    clusters: Codes | None
    n_resamples: int
    size: int  # the units that a subsample keeps
    seed: int

    @cached_property
    def n_units(self) -> int:
        return count_units(self.n_rows, self.clusters)

    @property
    def scale(self) -> float:
        return scale_to_full_size(self.method, self.size / self.n_units, self.n_units)

    @cached_property
    def _members(self) -> tuple[Offsets, np.ndarray]:
        assert self.clusters is not None
        return offsets_of(np.bincount(self.clusters)), np.argsort(self.clusters, kind="stable")

    def _units(self, index: int, seed: int) -> np.ndarray:
        if self.method == "jackknife":
            return np.delete(np.arange(self.n_units), index)
        replace = self.method in BOOTSTRAPS
        scheme, size = (
            (draws.WITH_REPLACEMENT, self.n_units) if replace else (draws.DISJOINT, self.size)
        )
        counts = draws.counts_of(scheme, size, 1, seed, slice(0, 1), self.n_units)[0]
        return np.repeat(np.arange(self.n_units), counts)

    def draw(self, index: int) -> Resample:
        seed = derive(self.seed, "resample", index)
        units = self._units(index, seed)
        draw = np.arange(len(units), dtype=np.int32)
        if self.clusters is None:
            return Resample(units, draw, seed)
        starts, members = self._members
        sizes = np.diff(starts)[units]
        rows = members[
            np.arange(sizes.sum()) + np.repeat(starts[units] - offsets_of(sizes)[:-1], sizes)
        ]
        order = np.argsort(rows, kind="stable")
        return Resample(rows[order], np.repeat(draw, sizes)[order], seed)


def _apply[Result](statistic: Callable[[Resample], Result], plan: Plan, index: int) -> Result:
    return statistic(plan.draw(index))


def replicate[Result](
    statistic: Callable[[Resample], Result], plan: Plan, workers: Workers
) -> list[Result]:
    """Apply a statistic to every resample of the plan."""
    indices = range(plan.n_units if plan.method == "jackknife" else plan.n_resamples)
    return list(workers.spread(partial(_apply, statistic, plan), indices, "Resampling"))


def spread_about(replicates: Floats, centre: Floats | None) -> Floats:
    """The root mean square about `centre`, or else the standard deviation. NaN is skipped."""
    known = ~np.isnan(replicates)
    count = known.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(replicates, axis=0) / count
        offsets = np.where(known, replicates - (mean if centre is None else centre), 0)
        size = np.maximum(np.abs(offsets).max(axis=0), 1e-300)  # squares could overflow
        squares = ((offsets / size) ** 2).sum(axis=0) / (count - (centre is None))
    return np.where(count > 1, size * np.sqrt(squares), np.nan)


def scale_to_full_size(method: str, share: float, n_units: int) -> float:
    """What turns the replicates' spread into the statistic's. A subsample keeps `share`."""
    if method in BOOTSTRAPS:
        return 1.0
    if method == "jackknife":
        return (n_units - 1) / n_units**0.5
    return (share if method == "subsample" else share / (1 - share)) ** 0.5


def summarise(
    estimate: Floats,
    replicates: Floats,
    scale: float,
    *,
    about_estimate: bool,
    percentile: bool,
    interval: str,
    conf_level: float,
) -> dict[str, Floats]:
    """Return the four columns from replicates (resamples, terms)."""
    std_error = scale * spread_about(replicates, estimate if about_estimate else None)
    columns = normal_interval(estimate, std_error, conf_level)
    if interval == "quantile":
        tails = [(1 - conf_level) / 2, (1 + conf_level) / 2]
        defined = np.where(np.isnan(std_error), 0, replicates)
        low, high = np.nanquantile(defined, tails, axis=0) + 0 * std_error
        if not percentile:
            low, high = estimate - scale * (high - estimate), estimate - scale * (low - estimate)
        columns |= {"conf_low": low, "conf_high": high}
    return columns
