"""Whether rows that are alike were treated differently, and what that means for an average."""

from dataclasses import dataclass

import numpy as np

from polars_rfvar import checks
from polars_rfvar.arrays import Floats
from polars_rfvar.errors import TooFewRowsError
from polars_rfvar.tasks.effects.scores import Among, Scored

LEAST_IN_AN_ARM = 5
_THIN = 0.04  # of the treatment's usual variance
_SOME_THIN, _MOST_THIN = 0.05, 0.1  # shares of such rows: to warn of, and to refuse
_LONG_RUN = 35  # rows or clusters of the absent arm that a run would hold by chance


def in_smaller_arm(treatment: Floats, units: np.ndarray) -> int:
    """The rows or clusters that lack the most common treatment or, if fewer, the other of two."""
    doses, counts = np.unique(treatment, return_counts=True)
    arms = [treatment != doses[counts.argmax()]]
    if len(doses) == 2:
        arms.append(~arms[0])
    return min(len(np.unique(units[arm])) for arm in arms)


def _unmatched(rows: Scored) -> list[np.ndarray]:
    """The rows below the first treated one by propensity, and those above the last control.

    A fitted propensity is smooth, and so stays clear of 0 and 1 where the true one does not.
    """
    order, treated = np.argsort(rows.propensity, kind="stable"), rows.v > 0
    ends = (order, treated), (order[::-1], ~treated)
    return [own[: np.append(is_absent[own], True).argmax()] for own, is_absent in ends]


@dataclass(frozen=True)
class Overlap:
    name: str  # of the treatment
    usual_variance: float
    is_binary: bool
    is_known: bool  # whether its propensity was given

    def _run_lengths(self, rows: Scored) -> Floats:
        """For each row in an unmatched run that chance cannot explain, its length; else 0."""
        lengths, share = np.zeros(len(rows.v)), np.mean(rows.v > 0)
        for run, absent in zip(_unmatched(rows), (share, 1 - share), strict=True):
            if self.is_binary and len(np.unique(rows.units[run])) * absent >= _LONG_RUN:
                lengths[run] = len(run)
        return lengths

    def variance_seen(self, rows: Scored) -> Floats:
        """The treatment's variance, but as if half a row of the absent arm were in a long run."""
        lengths, variance = self._run_lengths(rows), rows.variance
        return np.where(lengths > 0, np.minimum(variance, 0.5 / np.maximum(lengths, 1)), variance)

    def share_thin(self, rows: Scored, among: Among = "all") -> float:
        """The share of the rows whose treatment was all but certain."""
        is_thin = self.variance_seen(rows) < _THIN * self.usual_variance
        if self.is_known:  # then a few rows of the rare arm are enough
            is_thin &= self._run_lengths(rows) > 0
        return float(np.average(is_thin, weights=rows.weight * rows.members(among)))

    def require(self, rows: Scored, among: Among) -> float:
        """Return the degrees of freedom that the smaller arm gives."""
        if (count := in_smaller_arm(rows.treatment, rows.units)) < LEAST_IN_AN_ARM:
            raise TooFewRowsError(
                f"An effect needs {LEAST_IN_AN_ARM} rows or clusters in each arm of "
                f"{self.name!r}, and one arm has {count}."
            )
        share = self.share_thin(rows, among)
        cause = f"The features all but determine {self.name!r} in {share:.1%} of the rows"
        if share > (1 - _MOST_THIN if among == "overlap" else _MOST_THIN):
            raise TooFewRowsError(
                f"{cause}, so their effect is unknown. Fit again without them or, in a verb that "
                "has it, use among='overlap'."
            )
        if share > _SOME_THIN and among != "overlap":
            checks.warn(f"{cause}. Their effect is taken from the others'.")
        return count - 1

    def average(self, rows: Scored, among: Among) -> tuple[float, float, float]:
        """Return the mean effect, its standard error and their degrees of freedom.

        An unmatched run of rows is worth half a row of the arm that it lacks.
        """
        freedom, usual = self.require(rows, among), rows.with_usual_noise()
        (estimate,), (error,) = rows.average(among)
        variance = max(error, usual.average(among).std_error[0]) ** 2
        if self.is_binary and among != "overlap":
            masses = rows.weight * rows.members(among)
            for run in _unmatched(rows):
                variance += 2 * (masses[run] @ np.abs(usual.u[run]) / masses.sum()) ** 2
        return estimate, variance**0.5, freedom
