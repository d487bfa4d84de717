"""Choose an estimator for a forest, and steady its noisy answer with the forest's calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from polars_rfvar import limits
from polars_rfvar.arrays import Floats
from polars_rfvar.errors import InputError
from polars_rfvar.inference import constants, published
from polars_rfvar.inference.jackknives import FORMS, QuadraticForm
from polars_rfvar.inference.published import Estimate, Spread
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction
from polars_rfvar.parallel import ranges
from polars_rfvar.tasks.estimand import Estimand

Method = Literal[
    "pooled",
    "matched",
    "jackknife",
    "infinitesimal_jackknife",
    "balanced",
    "little_bags",
    "mentch_hooker",
]
_INDEPENDENT = ("bootstrap", "subsample", "anchored")
# The designs that each method supports. A design's default is the first method that lists it.
DESIGNS: dict[Method, tuple[str, ...]] = {
    "pooled": ("matched",),
    "matched": ("matched",),
    "jackknife": _INDEPENDENT,
    "infinitesimal_jackknife": _INDEPENDENT,
    "balanced": _INDEPENDENT,
    "little_bags": ("little_bags",),
    "mentch_hooker": ("anchored",),
}


def choose_method(model: Model, method: Method | None) -> Method:
    """Check that the forest's design supports a method, or pick its best."""
    settings = model.settings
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
    if not settings.has_errors:
        raise InputError(
            f"Standard errors need at least {max(2, settings.trees_a_group)} trees, and this "
            f"forest has {settings.n_estimators}. Refit with a larger n_estimators."
        )
    return method or next(name for name, designs in DESIGNS.items() if settings.sampling in designs)


def quadratic_form(model: Model, bag: Bag, method: str) -> QuadraticForm:
    if (key := (method, bag.trees.start)) not in model.cache:
        samples, n_trees = bag.samples, len(bag.samples.bits)
        size = n_trees * min(n_trees, samples.n_units)
        fix = "Use sampling='matched'."
        limits.check(size, limits.JACKKNIFE_CELLS, "cells for a jackknife", fix, bytes_each=32)
        units = ranges(samples.n_units, max(1024, 2**21 // n_trees), multiple=8)
        model.cache[key] = FORMS[method](
            lambda: (samples.counts(units=block) for block in units),
            model.settings.sampling == "bootstrap",
        )
    return model.cache[key]


def spread_of(found: Prediction, group_size: int) -> Spread:
    n_trees, _, width = found.deviations.shape
    usable = found.usable if found.usable is None else np.repeat(found.usable, width, axis=1)
    return Spread(found.deviations.reshape(n_trees, -1), usable, group_size)


def shape_of(among_trees: Floats, found: Prediction, estimand: Estimand) -> Floats:
    """What a prediction's variance is nearly proportional to.

    The trees' spread at a point reacts to a single wild neighbour, and the mean error of the
    neighbours misses unstable splits. Their product does better than either.
    """
    spread = np.sqrt(among_trees)
    error = estimand.typical_error(
        among_trees, None if found.noise is None else found.noise.ravel()
    )
    return among_trees if error is None else spread * (error + constants.SPREAD_SHARE * spread)


def _shrink(estimate: Estimate, prior: Floats, stray: float) -> Floats:
    trust = 1 / (1 + (estimate.scatter / (stray * prior)) ** 2)
    shrunk = prior + trust * (estimate.unbiased - prior)
    return np.where(np.isfinite(shrunk), np.maximum(shrunk, prior * (1 - trust) / 2), prior)


@dataclass(frozen=True)
class Estimator:
    """A method applied to a forest. Variances are (rows, outputs), in the outputs' unit squared."""

    model: Model
    estimand: Estimand
    method: Method
    calibrate: bool

    @classmethod
    def of(
        cls, model: Model, estimand: Estimand, method: Method | None = None, calibrate: bool = True
    ) -> Estimator:
        method = choose_method(model, method)
        for bag in model.bags * (method in FORMS):  # built now, and not by every thread at once
            quadratic_form(model, bag, method)
        return cls(model, estimand, method, calibrate)

    def _ratios(self, name: str, found: Prediction) -> Floats:
        """Return a field of each output's pool, for every row and output."""
        pools = self.model.pools_of(self.estimand)
        return np.tile([getattr(pool, name) for pool in pools], len(found.estimate))

    def estimate(self, spread: Spread) -> Estimate:
        """Shards are independent, so their variances add."""
        if len(bags := self.model.bags) == 1:
            return self._of_bag(bags[0], spread)
        totals = np.zeros((3, spread.deviations.shape[1]))
        for bag in bags:
            own = self._of_bag(bag, part := spread.of(bag.trees))
            square = np.square(np.divide(part.n_trees, spread.n_trees))
            totals += square * own.published, square * own.unbiased, (square * own.scatter) ** 2
        return Estimate(totals[0], totals[1], np.sqrt(totals[2]))

    def _of_bag(self, bag: Bag, spread: Spread) -> Estimate:
        if self.method in FORMS:
            return quadratic_form(self.model, bag, self.method).estimate(spread)
        if self.method == "little_bags":
            return published.little_bags(spread, not self.calibrate)
        if self.method == "mentch_hooker":
            n_units = bag.samples.n_units
            return published.mentch_hooker(spread, self.model.settings.n_draws(n_units), n_units)
        return published.matched(spread)

    def _variance(self, found: Prediction, steady: Callable[[Estimate, Floats], Floats]) -> Floats:
        with np.errstate(all="ignore"):  # 0/0 where trees agree, or none is usable
            spread = spread_of(found, self.model.settings.trees_a_group)
            estimate, v = self.estimate(spread), spread.among_trees
            variance = np.where(np.isinf(estimate.published), np.nan, estimate.published)
            if self.calibrate:
                # The second term is the error of averaging finitely many trees.
                variance = steady(estimate, v) + v / np.subtract(spread.n_trees, 1)
        return variance.reshape(found.estimate.shape)

    def of_points(self, found: Prediction) -> Floats:
        """The variance of single predictions."""

        def steady(estimate: Estimate, v: Floats) -> Floats:
            stray = constants.POOLED_STRAY if self.method == "pooled" else constants.NAMED_STRAY
            prior = self._ratios("to_shape", found) * shape_of(v, found, self.estimand)
            return _shrink(estimate, prior, stray)

        return self._variance(found, steady)

    def _of_sums(self, found: Prediction, multiple: float) -> Floats:
        """Trust the estimate itself, under an exponential prior: no one ratio suits all sums."""
        settings, typical = self.model.settings, multiple * self._ratios("to_spread", found)
        share = settings.max_samples
        bound = share if settings.sampling == "bootstrap" else share / (1 - share)
        most = constants.BOUND_SLACK * bound / len(self.model.bags)

        def steady(estimate: Estimate, v: Floats) -> Floats:
            centre = estimate.unbiased - estimate.scatter**2 / (typical * v)
            mean = published.positive_mean(centre, estimate.scatter, most * v)
            otherwise = np.minimum(typical, most) * v
            return np.where(np.isfinite(mean), constants.SUM_ALLOWANCE * mean, otherwise)

        return self._variance(found, steady)

    def of_contrasts(self, found: Prediction) -> Floats:
        """The variance of differences between two predictions."""
        return self._of_sums(found, constants.CONTRAST_MULTIPLE)

    def of_averages(self, found: Prediction) -> Floats:
        """The variance of means of predictions."""
        return self._of_sums(found, constants.AVERAGE_MULTIPLE)
