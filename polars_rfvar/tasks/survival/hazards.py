"""The scale of a survival forest's correction: log hazard ratios, by interval and cause."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.tasks.links import LogLink
from polars_rfvar.tasks.survival.baseline import Baseline
from polars_rfvar.tasks.survival.histories import History

_APART = 0.1  # the prior variance of a leaf's step in one interval, about its step in all
_MOST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Hazards(LogLink):
    """A row fails at a time with chance 1 - exp(-hazard), which is right under any ties.

    A row of `y` is the baseline hazards that it survived; then, at its event, each cause's baseline
    hazard, a flag for its cause, and the interval.
    """

    baseline: Baseline
    largest_step, damping = 2.0, 0.7

    def outcome(self, history: History) -> Floats:
        baseline, (exits, causes, entries, _) = self.baseline, history
        before, after, entered = (
            baseline.within(baseline.hazards, *end)
            for end in ((exits, False), (exits,), (entries,))
        )
        failed, intervals = causes > 0, baseline.interval_at(exits)
        survived = np.maximum(np.where(failed[:, None, None], before, after) - entered, 0)
        flags = (causes[:, None] == 1 + np.arange(baseline.shape[1])) * 1.0
        met = (after - before)[np.arange(len(exits)), intervals] * failed[:, None] + 1e-12 * flags
        return np.column_stack([survived.reshape(len(exits), -1), met, flags, intervals])

    def ratios(self, sums: Floats) -> Floats:
        """Return (..., intervals, causes)."""
        ratios = np.exp(np.clip(sums, -_MOST_LOG_RATIO, _MOST_LOG_RATIO))
        return ratios.reshape(*sums.shape[:-1], *self.baseline.shape)

    def start(self, y: Floats, weights: Floats) -> Floats:
        width = int(np.prod(self.baseline.shape))
        return self.recentred(y, np.zeros((len(weights), len(y), width)), weights)

    def _parts(
        self, y: Floats, sums: Floats
    ) -> tuple[Floats, Floats, Floats, tuple[np.ndarray, ...]]:
        """Return the hazards survived, those at the event, the cause's flags, and where they go."""
        ratios, n_causes, width = self.ratios(sums), self.baseline.shape[1], sums.shape[-1]
        where = *np.indices(sums.shape[:-1], sparse=True), y[..., -1].astype(np.int64)
        met, flags = y[..., width : width + n_causes] * ratios[where], y[..., -1 - n_causes : -1]
        ratios *= y[..., :width].reshape(*y.shape[:-1], *self.baseline.shape)
        return ratios, met, flags, where

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats]:
        curvatures, met, flags, where = self._parts(y, sums)
        total = met.sum(axis=-1, keepdims=True) + 1e-300
        shares, total, slopes = met / total, np.minimum(total, 50), -curvatures
        spent = 1 - total / np.expm1(total)  # of the event's hazard, about a half
        slopes[where] += flags - shares * spent
        curvatures[where] += shares * (
            shares * (1 - spent) * (total - spent) + (1 - shares) * spent
        )
        return slopes.reshape(sums.shape), curvatures.reshape(sums.shape)

    def losses(self, y: Floats, sums: Floats) -> Floats:
        """The same for every output, so that all of them stop and blend alike."""
        survived, met, flags, _ = self._parts(y, sums)
        total = met.sum(axis=-1) + 1e-300
        baselines = y[..., sums.shape[-1] :][..., : met.shape[-1]] + 1e-300
        chances = (flags * met / baselines).sum(axis=-1) * -np.expm1(-total) / total
        losses = survived.sum(axis=(-2, -1)) - np.log(np.where(flags.any(axis=-1), chances, 1))
        return np.broadcast_to(losses[..., None], sums.shape)

    @cached_property
    def trends(self) -> Floats:  # type: ignore[override]
        """A level, a slope and a bend over time, orthonormal over the events, for each cause.

        A time that holds very many events, as a contract's end may, has a trend of its own.
        """
        (n_intervals, n_causes), events = self.baseline.shape, self.baseline.events.sum(axis=1)
        heaviest = np.argsort(-events, kind="stable")[:2]
        spikes = np.eye(n_intervals)[heaviest[events[heaviest] > 2.5 * np.quantile(events, 0.3)]]
        places, roots = np.linspace(-1, 1, n_intervals), np.sqrt(events / events.sum())
        shapes = np.array([places**0, *spikes, places, places**2][:n_intervals]) * roots
        return np.kron(np.linalg.qr(shapes.T).Q.T / roots, np.eye(n_causes)).astype(float)

    def to_split_on(self, slopes: Floats, stage: int) -> Floats:
        """Half of the stages seek a change of level, and the others one over time."""
        trends = self.trends.reshape(-1, self.baseline.shape[1], slopes.shape[-1])
        return slopes @ trends[(0, 0, 1, 1, 0, 0, 2, 1)[stage % 8] % len(trends)].T

    def leaf_steps(self, slopes: Floats, curvatures: Floats) -> Floats:
        """A step that all intervals share, and a smaller one for each."""
        pulls, masses = (part.reshape(-1, *self.baseline.shape) for part in (slopes, curvatures))
        kept = 1 / (1 + _APART * masses)
        shared = (kept * pulls).sum(1, keepdims=True) / ((kept * masses).sum(1, keepdims=True) + 1)
        return (shared + _APART * kept * (pulls - masses * shared)).reshape(slopes.shape)

    def doubt(self, variances: Floats, noise: Floats) -> Floats:
        return variances.mean(axis=-1, keepdims=True) * noise**2

    def influences(self, y: Floats, sums: Floats, weights: Floats) -> Floats:
        """Return each row's own estimate of its error in `sums`: unbiased, and very noisy.

        It is the slope over the information that such a row is expected to give.
        """
        baseline, slopes = self.baseline, self.slopes(y, sums)[0]
        hazards = self.ratios(sums) * baseline.by_interval(baseline.hazards)
        totals = hazards.sum(axis=2, keepdims=True) + 1e-300
        shares, totals = hazards / totals, np.minimum(totals, 30)
        reached = np.exp(-np.minimum(np.cumsum(totals, axis=1) - totals, 30))
        chances = reached * -np.expm1(-totals) * shares + 1e-30
        # At a single time, a sure event says nothing more of its hazard.
        at_once = chances * (1 - shares) + reached * (shares * totals) ** 2 / np.expm1(totals)
        information = np.where(baseline.is_instant[:, None], at_once + 1e-30, chances)
        intervals = y[:, -1:] == np.arange(baseline.shape[0])
        events = intervals[:, :, None] * y[:, None, -1 - baseline.shape[1] : -1]
        expected = np.maximum(weights @ (events.reshape(sums.shape) - slopes), 1e-30)
        observed = expected / (weights @ chances.reshape(sums.shape))
        return slopes / (information.reshape(sums.shape) * observed)
