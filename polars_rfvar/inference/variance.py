"""Choose an estimator for a forest, and steady its noisy answer with the forest's calibration."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.errors import InputError
from polars_rfvar.forest.model import Calibration, Model, Ratios
from polars_rfvar.forest.outputs import Outputs, Quantity
from polars_rfvar.inference import published
from polars_rfvar.inference.jackknives import FORMS, QuadraticForm
from polars_rfvar.inference.published import Estimate, Spread
from polars_rfvar.parallel import ranges

_INDEPENDENT = ("bootstrap", "subsample", "anchored")
# The designs that each method supports. A design's default is the first method that lists it.
DESIGNS = {
    "pooled": ("matched",),
    "matched": ("matched",),
    "jackknife": _INDEPENDENT,
    "infinitesimal_jackknife": _INDEPENDENT,
    "balanced": _INDEPENDENT,
    "little_bags": ("little_bags",),
    "mentch_hooker": ("anchored",),
}
# How far a true variance strays from the pooled one, as a share of it.
_POOLED_STRAY, _NAMED_STRAY = 0.2, 0.4
# Differences and means cancel much of the trees' own noise, so their ratios are typically larger.
_CONTRAST_MULTIPLE, _AVERAGE_MULTIPLE = 1.7, 9.0
_ALLOWANCE = 1.1  # their variances are themselves noisy, which costs coverage


def default_method(sampling: str) -> str:
    return next(method for method, designs in DESIGNS.items() if sampling in designs)


def choose_method(model: Model, method: str | None) -> str:
    """Check that the forest's design supports a method, or pick its best."""
    settings = model.settings
    if method is not None:
        checks.one_of("method", method, DESIGNS)
    if not settings.leaves_rows_out:
        raise InputError(
            "Standard errors need trees on different samples, but each of these saw every row. "
            "Refit with sampling='matched'."
        )
    if method is not None and settings.sampling not in DESIGNS[method]:
        raise InputError(
            f"method={method!r} does not suit this forest, which used "
            f"sampling={settings.sampling!r}. Refit with sampling={DESIGNS[method][0]!r}."
        )
    if settings.n_estimators < max(2, settings.group_size):
        raise InputError(
            f"Standard errors need at least {max(2, settings.group_size)} trees, and this forest "
            f"has {settings.n_estimators}. Refit with a larger n_estimators."
        )
    return method or default_method(settings.sampling)


def quadratic_form(model: Model, method: str) -> QuadraticForm:
    if method not in model.cache:
        samples, n_trees = model.samples, model.settings.n_estimators
        size = n_trees * min(n_trees, samples.n_units)
        limits.check(
            size, limits.JACKKNIFE_CELLS, "cells for a jackknife", "Use sampling='matched'."
        )
        units = ranges(samples.n_units, max(1024, 2**21 // n_trees), multiple=8)
        model.cache[method] = FORMS[method](
            lambda: (samples.counts(units=block) for block in units),
            model.settings.sampling == "bootstrap",
        )
    return model.cache[method]


def spread_of(outputs: Outputs, group_size: int) -> Spread:
    n_trees, _, width = outputs.deviations.shape
    usable = outputs.usable if outputs.usable is None else np.repeat(outputs.usable, width, axis=1)
    return Spread(outputs.deviations.reshape(n_trees, -1), usable, group_size)


def shape_of(among_trees: Floats, outputs: Outputs, model: Model) -> Floats:
    """What a prediction's variance is nearly proportional to.

    The trees' spread at a point reacts to a single wild neighbour, and the mean error of the
    neighbours misses unstable splits. Their product does better than either.
    """
    spread = np.sqrt(among_trees)
    if model.roles.target.many_classes:  # a share's mean absolute error is about 2 v
        return spread * (2 * among_trees + 0.1 * spread)
    return among_trees if outputs.noise is None else spread * (outputs.noise + 0.1 * spread)


def _shrink(estimate: Estimate, prior: Floats, stray: float) -> Floats:
    trust = 1 / (1 + (estimate.noise / (stray * prior)) ** 2)
    shrunk = prior + trust * (estimate.unbiased - prior)
    return np.where(np.isfinite(shrunk), np.maximum(shrunk, prior * (1 - trust) / 2), prior)


@dataclass(frozen=True)
class Estimator:
    """A method applied to a forest. Variances are (rows, outputs), in the outputs' unit squared."""

    model: Model
    method: str
    calibrate: bool = True
    on_curves: bool = False  # whether the outputs are survival probabilities

    @classmethod
    def of(
        cls, model: Model, method: str | None, quantity: Quantity, calibrate: bool = True
    ) -> "Estimator":
        method = choose_method(model, method)
        if method in FORMS:  # built now, and not by every thread at once
            quadratic_form(model, method)
        return cls(model, method, checks.flag("calibrate", calibrate), len(quantity.times) > 0)

    @property
    def calibration(self) -> Calibration:
        assert self.model.calibration is not None  # `choose_method` refuses the forests with none
        return self.model.calibration

    @property
    def ratios(self) -> Ratios:
        return (self.on_curves and self.calibration.curve_ratios) or self.calibration.ratios

    def estimate(self, spread: Spread) -> Estimate:
        if self.method in FORMS:
            return quadratic_form(self.model, self.method).estimate(spread)
        if self.method == "little_bags":
            return published.little_bags(spread, not self.calibrate)
        if self.method == "mentch_hooker":
            n_units = self.model.samples.n_units
            return published.mentch_hooker(spread, self.model.settings.n_draws(n_units), n_units)
        return published.matched(spread)

    def _variance(self, outputs: Outputs, steady: Callable[[Estimate, Floats], Floats]) -> Floats:
        with np.errstate(all="ignore"):  # 0/0 where trees agree, or none is usable
            spread = spread_of(outputs, self.model.settings.group_size)
            estimate, v = self.estimate(spread), spread.among_trees
            variance = np.where(np.isinf(estimate.published), np.nan, estimate.published)
            if self.calibrate:
                # The second term is the error of averaging finitely many trees.
                variance = steady(estimate, v) + v / np.subtract(spread.n_trees, 1)
        return variance.reshape(outputs.estimate.shape)

    def of_points(self, outputs: Outputs) -> Floats:
        """The variance of single predictions."""

        def steady(estimate: Estimate, v: Floats) -> Floats:
            stray = _POOLED_STRAY if self.method == "pooled" else _NAMED_STRAY
            return _shrink(estimate, self.ratios.to_shape * shape_of(v, outputs, self.model), stray)

        return self._variance(outputs, steady)

    def _of_sums(self, outputs: Outputs, multiple: float) -> Floats:
        """Trust the estimate itself, under an exponential prior: no one ratio suits all sums."""
        settings, typical = self.model.settings, multiple * self.ratios.to_spread
        share = settings.sample_share
        # Hoeffding: the forest's variance is at most k/n of one tree's. The rest allows for noise.
        most = 1.25 * (share if settings.sampling == "bootstrap" else share / (1 - share))

        def steady(estimate: Estimate, v: Floats) -> Floats:
            centre = estimate.unbiased - estimate.noise**2 / (typical * v)
            mean = published.positive_mean(centre, estimate.noise, most * v)
            return np.where(np.isfinite(mean), _ALLOWANCE * mean, min(typical, most) * v)

        return self._variance(outputs, steady)

    def of_contrasts(self, outputs: Outputs) -> Floats:
        """The variance of differences between two predictions."""
        return self._of_sums(outputs, _CONTRAST_MULTIPLE)

    def of_averages(self, outputs: Outputs) -> Floats:
        """The variance of means of predictions."""
        return self._of_sums(outputs, _AVERAGE_MULTIPLE)
