"""The squared error of a corrected estimate against the true value."""

from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.reading import mean_over
from polars_rfvar.kernels.numerics.tables import squared_lengths
from polars_rfvar.model.correction import OutputErrors
from polars_rfvar.model.reading import Prediction
from polars_rfvar.tasks.estimand import Estimand


@dataclass(frozen=True)
class TruthEstimator:
    """It stands where an `Estimator` does for a plain forest. Variances are (rows, outputs)."""

    estimand: Estimand
    outputs: list[OutputErrors]  # those that the estimand keeps
    calibrate = True

    def of_members(self, deviations: Floats) -> Floats:
        """The part of an error that the members' deviations (members, ..., outputs) show."""
        spread = mean_over(deviations**2) * len(deviations) / (len(deviations) - 1)
        return spread * [output.points.to_spread for output in self.outputs]

    def of_points(self, found: Prediction) -> Floats:
        assert found.noise is not None and found.doubt is not None
        errors = [output.points for output in self.outputs]
        missed = False if found.usable is None else found.usable.min(axis=0)[:, None] == 0
        to_noise = np.where(missed, [e.out_of_bag for e in errors], [e.to_noise for e in errors])
        variance = self.of_members(found.deviations) + to_noise * found.noise**2 + found.doubt
        # A chance can vary no more than the outcome itself does.
        most = found.estimate * (1 - found.estimate) if self.estimand.is_probability else np.inf
        return np.clip(variance, [e.least for e in errors], most)

    def of_averages(self, found: Prediction) -> Floats:
        variances = np.empty(found.estimate.shape[::-1])
        for index, output in enumerate(self.outputs):
            matrix, layers = output.means.matrix, found.deviations[:, :, index].T.copy()
            squared_lengths(matrix, layers, np.empty(len(matrix)), variances[index])
        return variances.T

    of_contrasts = of_averages
