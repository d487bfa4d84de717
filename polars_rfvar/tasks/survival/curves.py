"""What a survival forest estimates: survival and each cause's incidence, and their areas.

A state is 0 for survival, or a cause's number.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.kernels.leaves.curves import Segments, follow_hazards
from polars_rfvar.kernels.leaves.readout import Sums, read_steps
from polars_rfvar.tasks.estimand import Between, Estimand
from polars_rfvar.tasks.leaves import Leaves
from polars_rfvar.tasks.links import Link
from polars_rfvar.tasks.survival.hazards import Hazards

_NUDGE = 1e-3  # of a log hazard, for a derivative


@dataclass(frozen=True, kw_only=True)
class States(Estimand):
    """Each state at some times, then each one's area. The other estimands are parts of this.

    An incidence is held as 1 minus itself, so that every curve falls from 1.
    """

    times: tuple[float, ...] = ()  # ascending
    n_states: int
    horizon: float
    hazards: Hazards | None = field(repr=False)  # None for a plain forest
    closed: bool  # whether nobody outlived the last event

    @cached_property
    def _segments(self) -> Segments:
        assert self.hazards is not None
        return self.hazards.baseline.segments(np.array(self.times), self.horizon, self.closed)

    def _picked(self, table: Floats) -> Floats:
        """Take the outputs from (..., times + 1, states)."""
        return table[..., : self.n_states].reshape(*table.shape[:-2], self.width)

    def from_sums(self, link: Link, sums: Floats) -> Floats:
        assert self.hazards is not None
        n_intervals, n_causes = self.hazards.baseline.shape
        ratios = self.hazards.ratios(sums).reshape(-1, n_intervals, n_causes)
        table = np.zeros((len(ratios), len(self.times) + 1, 1 + n_causes))
        follow_hazards(self._segments, ratios, np.empty(1 + n_causes), table)
        table[:, :-1, 1:] = np.maximum(1 - table[:, :-1, 1:], 0)
        outputs = (self._picked(table) - self.centres) / self.units
        return outputs.reshape(*sums.shape[:-1], self.width)

    def sensitivity(self, link: Link, sums: Floats, estimate: Floats) -> tuple[Floats, Floats]:
        assert self.hazards is not None
        baseline, noise, doubt = self.hazards.baseline, 0 * estimate, 0 * estimate
        (n_intervals, n_causes), knots = baseline.shape, baseline.knots
        unexplained = baseline.unexplained(np.array([*self.times, knots[(n_intervals - 1) // 2]]))
        for nudge, variances in zip(_NUDGE * np.eye(n_causes), unexplained.T, strict=True):
            moved = self.from_sums(link, sums + np.tile(nudge, n_intervals))
            squares = ((moved - estimate) / _NUDGE) ** 2
            noise += squares
            doubt += squares * self._picked(np.repeat(variances[:, None], 1 + n_causes, axis=1))
        return np.sqrt(noise), doubt

    def change_along(self, link: Link, sums: Floats, directions: Floats) -> Floats:
        """The derivative of each row's outputs along its own direction."""
        steps = _NUDGE / np.maximum(np.abs(directions).max(axis=1, keepdims=True), 1e-30)
        up, down = (self.from_sums(link, sums + sign * steps * directions) for sign in (1, -1))
        return (up - down) / (2 * steps)


@dataclass(frozen=True, kw_only=True)
class Areas(States):
    """The restricted mean time with no event and, with several causes, the time lost to each."""

    @cached_property
    def among_references(self) -> list[Between]:
        assert self.hazards is not None
        first = self.hazards.baseline.shape[0] * self.n_states
        return [Between(None, first + state, 1.0) for state in range(self.n_states)]


@dataclass(frozen=True, kw_only=True)
class Curve(States):
    """One state at some times."""

    state: int = 0

    def read(
        self,
        leaves: Leaves,
        reached: Codes,
        weights: Floats,
        uneven: bool,
        noise: np.ndarray,
        sums: Sums,
    ) -> None:
        if self.state not in leaves.cache:
            values = leaves["step_value"][self.state :: self.n_states]
            values = 1 - values if self.state else np.ascontiguousarray(values)
            leaves.cache[self.state] = leaves.steps._replace(values=values)
        read_steps(reached, leaves.cache[self.state], np.array(self.times), weights, sums)

    def _picked(self, table: Floats) -> Floats:
        return table[..., :-1, self.state]

    def at(self, times: Floats) -> Estimand:
        n = len(times)
        return replace(
            self, centres=(0.0,) * n, units=(1.0,) * n, pools=(1,) * n, shown=(), times=tuple(times)
        )

    def in_order(self, means: Floats) -> Floats:
        return np.minimum.accumulate(means, axis=-1)

    @cached_property
    def among_references(self) -> list[Between]:
        assert self.hazards is not None
        baseline, times = self.hazards.baseline, np.array(self.times)
        intervals, whole = baseline.interval_at(times), baseline.by_interval(baseline.hazards)
        shares = baseline.within(baseline.hazards, times).sum(axis=2) / whole.sum(axis=1)
        places = intervals * self.n_states + self.state
        return [
            Between(place - self.n_states if interval else None, place, own[interval])
            for interval, place, own in zip(intervals, places.tolist(), shares, strict=True)
        ]
