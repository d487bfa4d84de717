"""What the missed folds show of a committee."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction import constants
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.model.correction import PointErrors


@dataclass(frozen=True)
class Judged:
    """Arrays are (rows, outputs) in the estimand's units, by the member that missed each row."""

    lesson: Lesson
    residuals: Floats
    noise: Floats  # what errors are in proportion to: a mean absolute residual, or p (1 - p)
    sample: np.ndarray  # some of the rows
    deviations: Floats  # (members, sample, outputs), from the members' mean
    rounding: Floats  # see `Committee`

    @cached_property
    def variances(self) -> Floats:
        """Each outcome's expected squared residual."""
        if self.lesson.link.is_probability:
            return self.noise
        return self.noise**2 * self.lesson.mean((self.residuals / self.noise) ** 2)

    def point_errors(self) -> list[PointErrors]:
        lesson, sample, n_members = self.lesson, self.sample, self.lesson.n_members
        # How the member that missed a row differs from those that saw it.
        own = self.deviations[lesson.folds[sample], np.arange(len(sample))]
        own = own * n_members / (n_members - 1)
        leverage = np.maximum(lesson.mean(-own * self.residuals[sample], sample), 0)
        of_mean = np.array([lesson.data.variance_of_mean(column) for column in self.residuals.T])
        to_spread = constants.FROM_SPREAD * constants.jackknife(n_members)
        noise = lesson.mean(self.noise**2)
        pooled = constants.FROM_LEVERAGE * leverage + constants.FROM_UNSEEN * of_mean
        pooled += self.rounding * (noise if lesson.link.is_probability else 1)
        out_of_bag = pooled + to_spread * lesson.mean(own**2, sample) / n_members
        shared = of_mean / np.maximum(out_of_bag, 1e-300)
        parts = np.array([pooled / noise, out_of_bag / noise, shared])
        return [PointErrors(to_spread, *column) for column in parts.T.tolist()]
