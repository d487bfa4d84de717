"""Doubly robust scores, and their averages, projection and ranking. The formulas are grf's."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.kernels.growing.draws import permutation

Among = Literal["all", "treated", "control", "overlap"]


class Estimates(NamedTuple):
    estimate: Floats
    std_error: Floats


@dataclass(frozen=True)
class Scored:
    """Rows, each with estimates of its own that it did not help to make."""

    u: Floats  # the outcome less its expected value
    v: Floats  # the treatment less its expected value
    propensity: Floats  # that expected value
    variance: Floats  # of the treatment
    weight: Floats
    effect: Floats
    clusters: Codes | None
    noise: Floats | None = None  # the outcome's variance, where that follows from its mean

    def take(self, rows: np.ndarray) -> Self:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: own[rows] for name, own in parts.items() if own is not None})

    @cached_property
    def units(self) -> np.ndarray:
        """Each row's cluster, numbered from 0."""
        if self.clusters is None:
            return np.arange(len(self.u))
        return np.unique(self.clusters, return_inverse=True)[1]

    @property
    def n_units(self) -> int:
        return int(self.units.max()) + 1

    @property
    def treatment(self) -> Floats:
        return (self.v + self.propensity).round(9)

    @property
    def residuals(self) -> Floats:
        return self.u - self.effect * self.v

    @property
    def scores(self) -> Floats:
        return self.effect + self.residuals * self.v / self.variance

    def members(self, among: Among) -> np.ndarray:
        """Mark the rows that an average is for."""
        return {"treated": self.v > 0, "control": self.v < 0}.get(among, np.ones(len(self.v), bool))

    def with_usual_noise(self) -> Self:
        """The rows, with residuals of the size that both arms together lead one to expect.

        A small arm in which nothing happened has none of its own. The errors of these rows are a
        floor under the real ones.
        """
        pooled = np.average(self.residuals**2, weights=self.weight)
        signs = permutation(len(self.u), 0) % 2 * 2 - 1.0
        u: Any = signs * np.sqrt(pooled if self.noise is None else self.noise)
        return replace(self, u=u, effect=0 * u)

    def _variance_of_sum(self, terms: Floats) -> float:
        return (np.bincount(self.units, terms) ** 2).sum() * self.n_units / (self.n_units - 1)

    def _by_cluster(self, first: Floats, second: Floats) -> Floats:
        """Each cluster's sum of its rows' outer products."""
        order = np.argsort(self.units, kind="stable")
        runs = np.split(order, np.cumsum(np.bincount(self.units))[:-1])
        return np.array([first[rows].T @ second[rows] for rows in runs])

    def _in_an_arm(self, treated: bool) -> tuple[float, float]:
        own, weight, chance = (self.v > 0) == treated, self.weight, self.propensity
        masses = weight * np.where(own, 1, (chance / (1 - chance)) ** (1 if treated else -1))
        masses /= np.where(own, masses[own].sum(), masses[~own].sum())
        terms, mean = np.sign(self.v) * masses * self.residuals, masses[own] @ self.effect[own]
        spread = ((masses * (self.effect - mean))[own] ** 2).sum()
        return mean + terms.sum(), spread + self._variance_of_sum(terms)

    def average(self, among: Among) -> Estimates:
        if among == "overlap":
            found = self.regress(
                self.u, np.column_stack([np.ones_like(self.v), self.v]), self.clusters is None
            )
            return Estimates(found.estimate[1:], found.std_error[1:])
        if among == "all":
            mean = float(np.average(self.scores, weights=self.weight))
            variance = self._variance_of_sum(self.weight * (self.scores - mean) / self.weight.sum())
        else:
            mean, variance = self._in_an_arm(among == "treated")
        return Estimates(np.array([mean]), np.sqrt([variance]))

    def regress(
        self, y: Floats, columns: Floats, leave_out: bool = True, back: Floats | None = None
    ) -> Estimates:
        """Weighted least squares with the sandwich: HC3 or, without `leave_out`, HC1.

        `back` turns the coefficients into those that are wanted.
        """
        (n_rows, width), weighted = columns.shape, columns * self.weight[:, None]
        bread = np.linalg.inv(gram := weighted.T @ columns)
        estimate = bread @ (weighted.T @ y)
        pulls = weighted * (y - columns @ estimate)[:, None]

        if self.clusters is None:
            leverages = ((columns @ bread) * weighted).sum(axis=1, keepdims=True)
            terms = pulls / (1 - leverages * leave_out)
        else:
            terms = self._by_cluster(pulls, np.ones(n_rows))
            if leave_out:  # by Woodbury's identity, so that no matrix is as large as a cluster
                rest = gram - self._by_cluster(weighted, columns)
                moves = np.linalg.solve(rest, self._by_cluster(pulls, self.weight)[:, :, None])
                terms += (self._by_cluster(columns, columns) @ moves)[:, :, 0]
        factor = (
            1 if leave_out else self.n_units / (self.n_units - 1) * (n_rows - 1) / (n_rows - width)
        )
        back = np.eye(width) if back is None else back
        errors = np.hypot.reduce(terms @ bread @ back.T, axis=0)  # squares could overflow
        return Estimates(back @ estimate, factor**0.5 * errors)

    def projection(
        self, columns: Floats, among: Among = "all", back: Floats | None = None
    ) -> Estimates:
        rows = replace(self, weight=self.weight * self.variance) if among == "overlap" else self
        return rows.regress(self.scores, columns, back=back)

    def calibration(self) -> Estimates:
        """The slopes of the outcome on the mean effect, and on the differences from it."""
        mean = np.average(self.effect, weights=self.weight)
        return self.regress(self.u, np.column_stack([self.v * mean, self.v * (self.effect - mean)]))

    def ranking(self, priorities: Floats, shares: Floats) -> Floats:
        """Return AUTOC, Qini, and the gain over the average in each top share of the rows."""
        ranks = np.unique(-priorities, return_inverse=True)[1]
        weight = self.weight / self.weight.sum()
        masses, order = np.bincount(ranks, weight), np.argsort(ranks, kind="stable")
        means = np.bincount(ranks, weight * self.scores) / masses
        gains = (means - means[0]) - (means - means[0]) @ masses  # exactly 0, if all rows tie
        weight, gains = weight[order], gains[ranks[order]]
        reached, totals = np.cumsum(weight), np.cumsum(weight * gains)
        curve = (
            np.interp(shares, np.append(0, reached), np.append(0, totals)) / shares * (shares < 1)
        )
        return np.array([weight @ (totals / reached), weight @ totals, *curve])


def student() -> Any:
    """The module of Student's distribution, which is slow to import."""
    import scipy.special

    return scipy.special
