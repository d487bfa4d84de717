"""What the missed folds show of a committee."""

from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction import constants
from polars_rfvar.correction.committee import Committee
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.reading import member_sums
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.model.correction import PointErrors
from polars_rfvar.model.model import Model

_SAMPLE = 4000


def sample_of(n_rows: int) -> np.ndarray:
    """The rows on which the members are compared."""
    return np.sort(permutation(n_rows, 0)[:_SAMPLE])


def fair_estimate(model: Model, lesson: Lesson, sums: Floats) -> Floats:
    """The estimate to measure, from each row's sums by the member that missed it.

    Leaving rows out tilts a member's level away from them, which would spoil their order.
    """
    task = model.task
    if task.compares_rows:
        codes = lesson.data.codes[sample_of(len(sums))]
        levels = member_sums(model.committees[0], lesson.n_members, codes, task.sum_units).mean(
            axis=1
        )
        sums = (sums - (levels - levels.mean(axis=0))[lesson.folds]).round(9)
    return model.within_bounds(task.estimand.from_sums(task.link, sums))


@dataclass(frozen=True)
class Judged:
    """Arrays are (rows, outputs) in the estimand's units, by the member that missed each row."""

    lesson: Lesson
    sums: Floats
    estimate: Floats
    residuals: Floats
    noise: Floats  # what errors are in proportion to: see `Estimand.sensitivity`, or `fit_noise`
    variances: Floats  # the expected squares of the residuals
    sample: np.ndarray  # some of the rows
    deviations: Floats  # (members, sample, outputs), from the members' mean

    def point_errors(self, committee: Committee) -> list[PointErrors]:
        lesson, sample, n_members = self.lesson, self.sample, self.lesson.n_members
        # How the member that missed a row differs from those that saw it.
        own = self.deviations[lesson.folds[sample], np.arange(len(sample))]
        own = own * n_members / (n_members - 1)
        leverage = np.maximum(lesson.mean(-own * self.residuals[sample], sample), 0)
        of_mean = np.array([lesson.data.variance_of_mean(column) for column in self.residuals.T])
        # Then a few rows may hold the weight, with no event among them and none of the noise.
        if is_uneven := len(lesson.precisions) > 0:
            expected = lesson.mean(lesson.row_weights[:, None] * self.variances)
            of_mean = np.maximum(of_mean, expected / lesson.data.n_rows)
        of_mean *= constants.few_units(lesson.data.n_units)
        to_spread = constants.FROM_SPREAD * constants.jackknife(n_members)
        noise = lesson.mean(self.noise**2) + 1e-300
        share = constants.FROM_LEVERAGE[: 1 + committee.n_pairs][-1]
        pooled = np.hypot(share * leverage, constants.FROM_UNSEEN * of_mean)
        pooled += lesson.link.doubt(committee.rounding, np.sqrt(noise))
        out_of_bag = pooled + to_spread * lesson.mean(own**2, sample) / n_members
        shared = of_mean / np.maximum(out_of_bag, 1e-300)
        parts = np.array([pooled / noise, out_of_bag / noise, shared, of_mean * is_uneven])
        return [PointErrors(to_spread, *column) for column in parts.T.tolist()]
