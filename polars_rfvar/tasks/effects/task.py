"""The effect of a treatment on an outcome.

With `u` and `v` the outcome and the treatment less their expected values, `u = effect * v + noise`.
So the effect is a regression of `u / v` with weights `v²` (the R-learner of Nie and Wager), and a
forest's weighted mean is a ratio of the trees' means of `u v` and `v²`.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset, coarsen
from polars_rfvar.data.features import kind_of, telling_values, values_of
from polars_rfvar.data.outcomes import centre_and_unit, read_numbers
from polars_rfvar.errors import InputError, InputTypeError, TooFewRowsError
from polars_rfvar.tasks.effects.overlap import LEAST_IN_AN_ARM, Overlap, in_smaller_arm
from polars_rfvar.tasks.effects.scale import Positive, Scale
from polars_rfvar.tasks.effects.scores import Scored, student
from polars_rfvar.tasks.estimand import UNBOUNDED, Estimand
from polars_rfvar.tasks.links import Link, Log
from polars_rfvar.tasks.regression import Regression
from polars_rfvar.tasks.task import Asked, Predict, weighted_mean

_LEAST_UNEXPLAINED = 0.02  # of the treatment's variance
_FROM_TRAINING = 1.2  # widens the test's error, since a row also trains the others' effects
_SHAPES_A_FEATURE = 3  # a rise, a fall or a bend
_LEAST_V = 0.01  # in standard deviations. It bounds u / v, in rows that have almost no weight


class _Parts(NamedTuple):
    """What a centred row is made of, as in `Scored`."""

    u: Floats
    v: Floats
    propensity: Floats
    variance: Floats
    weight: Floats
    mean: Floats  # of the outcome


@dataclass(frozen=True, kw_only=True)
class Effects(Regression):
    """`read` gives the outcome, the treatment and any propensity. `centred` makes a regression."""

    name, title, headline = "treatment effect", "treatment effects", "average_effect"
    offers = "bias_correction", "average_effect", "effect_projection", "effect_ranking"

    treatment: str
    propensity: str | float | None = None
    of_outcome: Scale = field(default_factory=Scale)
    of_treatment: Scale = field(default_factory=Scale)
    usual_variance: Positive = 1.0  # of the scaled treatment; for a dose, given the features
    to_variance: Positive = 1.0  # from the square of its mean absolute residual

    # Roles

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self | None:  # type: ignore[override]
        treatment, propensity = map(asked.roles.get, ("treatment", "propensity"))
        if treatment is None and propensity is not None:
            raise InputError(
                "propensity= is for treatment effects. Name the treatment= column too."
            )
        if treatment is None:
            return None
        if not isinstance(asked.target, str):
            raise InputError("treatment= is for one outcome. Fit a forest for each.")
        for name in asked.roles.keys() - {"treatment", "propensity"}:
            raise InputError(
                f"treatment= is for a numeric or Boolean outcome, and takes no {name}=."
            )
        return cls(asked.target, treatment=treatment, propensity=propensity)

    @property
    def columns(self) -> list[str]:
        return [n for n in (self.target, self.treatment, self.propensity) if isinstance(n, str)]

    @property
    def options(self) -> dict[str, Any]:
        return {"treatment": self.treatment, "propensity": self.propensity}

    @property
    def outcome(self) -> str:
        return f"the effect of {self.treatment!r} on {self.target!r}"

    def read(self, rows: pl.DataFrame) -> Floats:
        for role, name in zip(("target", "treatment"), self.columns, strict=False):
            if kind_of((column := values_of(rows, name)).dtype) == "category":
                raise InputTypeError(
                    f"The {role} {name!r} is text, with values such as {telling_values(column)}. "
                    f"An effect needs numbers, or a Boolean such as pl.col({name!r}) == ..."
                )
        roles = zip(self.columns, ("target", "treatment", "propensity"), strict=False)
        return np.array([read_numbers(rows, name, "an effect", role) for name, role in roles])

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        treatment = data.outcome[1]
        if not np.ptp(treatment):
            raise TooFewRowsError(
                f"The treatment {self.treatment!r} is {treatment[0]:g} in every row. An effect "
                "needs rows that were treated differently."
            )
        units = np.arange(data.n_rows) if data.clusters is None else data.clusters
        if (count := in_smaller_arm(treatment, units)) < LEAST_IN_AN_ARM:
            raise TooFewRowsError(
                f"Only {count} rows or clusters differ from the rest in the treatment "
                f"{self.treatment!r}. An effect needs at least {LEAST_IN_AN_ARM}."
            )
        of_outcome, of_treatment = map(Scale.of, data.outcome[:2])
        size = max(of_outcome.size / of_treatment.size, of_treatment.size / of_outcome.size)
        limits.check(
            size,
            limits.TARGET_SIZE / 1e6,
            "units of the target to one of the treatment, or the reverse",
            "Rescale one.",
        )
        return replace(self, of_outcome=of_outcome, of_treatment=of_treatment), data.outcome

    # Centring

    @property
    def nuisances(self) -> list[Link]:
        """The outcome's mean; the treatment's unless it is known; and a dose's scatter."""
        means = [self.of_outcome.link, self.of_treatment.link]
        means = means if self.propensity is None else means[:1]
        return means if self.of_treatment.is_binary else [*means, Log()]

    def _treatments(self, data: Dataset, found: list[Floats]) -> tuple[Floats, Floats]:
        """Return the scaled treatment, and its expected value."""
        scale, given = self.of_treatment, self.of_treatment(data.outcome[1])
        if scale.is_binary and not np.isin(given, [0, 1]).all():
            raise InputError(f"The treatment {self.treatment!r} has values that training did not.")
        if self.propensity is None:
            return given, found[1]
        known = data.outcome[2] if len(data.outcome) > 2 else np.full(data.n_rows, self.propensity)
        if scale.is_binary and not 0 < known.min() <= known.max() < 1:
            raise InputError(
                f"The propensity {self.propensity!r} must lie strictly between 0 and 1. A row that "
                "could get only one treatment says nothing of the effect: filter such rows out."
            )
        return given, known if scale.is_binary else scale(known)

    def to_centre(self, data: Dataset) -> list[Floats]:
        columns = [self.of_outcome(data.outcome[0]), self.of_treatment(data.outcome[1])]
        return columns if self.propensity is None else columns[:1]

    def scatter(self, data: Dataset, found: list[Floats]) -> Floats:
        return np.subtract(*self._treatments(data, found))

    def _parts(self, data: Dataset, found: list[Floats]) -> _Parts:
        (treatment, expected), mean, scatter = self._treatments(data, found), found[0], found[-1]
        variance = expected * (1 - expected)
        if not self.of_treatment.is_binary:
            variance = scatter**2 * self.to_variance
        u = self.of_outcome(data.outcome[0]) - mean
        return _Parts(u, treatment - expected, expected, variance, data.row_weights, mean)

    def with_nuisances(self, data: Dataset, found: list[Floats]) -> Self:
        _, v, expected, variance, weight, _ = self._parts(data, found)
        treatment, left = v + expected, weighted_mean(v**2, weight)
        whole = weighted_mean((treatment - weighted_mean(treatment, weight)) ** 2, weight)
        if left < _LEAST_UNEXPLAINED * whole and self.propensity is None:
            raise TooFewRowsError(
                f"The features all but determine the treatment {self.treatment!r}, so no rows that "
                "are alike were treated differently. Leave out any that follow from it."
            )
        if abs(weighted_mean(v, weight)) > 5 * data.variance_of_mean(v) ** 0.5:
            raise InputError(
                f"The propensity {self.propensity!r} does not match the treatment "
                f"{self.treatment!r}. It is the chance of the higher value, or a dose's mean."
            )
        task = replace(self, usual_variance=whole)
        if not self.of_treatment.is_binary:
            task = replace(
                self,
                usual_variance=left or 1.0,
                to_variance=weighted_mean(v**2 / variance, weight) or 1.0,
            )
        centre, unit = centre_and_unit(task.centred(data, found).outcome[0])
        return replace(task, centre=centre, unit=unit)

    def centred(self, data: Dataset, found: list[Floats]) -> Dataset:
        parts = self._parts(data, found)
        v = np.copysign(np.maximum(np.abs(parts.v), _LEAST_V * self.usual_variance**0.5), parts.v)
        masses, outcome = parts.weight * v**2, (parts.u / v * self.effect_unit)[None]
        masses = np.maximum(coarsen(masses / masses.max()), 1e-100)
        return replace(data, outcome=outcome, weight=masses, parts=np.array(parts))

    def precisions(self, data: Dataset) -> Floats:
        rows = self.scored(data, np.zeros((data.n_rows, 1)))
        variance = np.maximum(self.overlap.variance_seen(rows), 1e-4 * self.usual_variance)
        return np.array([own / own.mean() for own in (data.weight / rows.weight, variance)])

    # Estimates

    @property
    def least_leaf(self) -> int:
        return 40

    @property
    def effect_unit(self) -> float:
        """What turns an effect of the scaled columns into one in their own units."""
        return self.of_outcome.size / self.of_treatment.size

    @cached_property
    def estimand(self) -> Estimand:
        is_bounded = self.of_outcome.is_binary and self.of_treatment.is_binary
        bounds = (-self.effect_unit, self.effect_unit) if is_bounded else UNBOUNDED
        return Estimand((self.centre,), (self.unit,), bounds=bounds)

    def scored(self, data: Dataset, estimate: Floats) -> Scored:
        """A row with no estimate gets the usual one. Any keeps the scores unbiased."""
        effect = (self.centre + np.nan_to_num(estimate[:, 0]) * self.unit) / self.effect_unit
        u, v, propensity, variance, weight, mean = data.parts
        noise = mean * (1 - mean) if self.of_outcome.is_binary else None
        return Scored(u, v, propensity, variance, weight, effect, data.clusters, noise)

    @property
    def overlap(self) -> Overlap:
        is_binary, is_known = self.of_treatment.is_binary, self.propensity is not None
        return Overlap(self.treatment, self.usual_variance, is_binary, is_known)

    # Measures

    @property
    def facts(self) -> dict[str, Any]:
        return {"treatment": self.treatment}

    def measure_names(self, complete: bool = True) -> list[str]:
        return ["r_loss"]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        return [self.loss(data, estimate) * self.loss_unit]

    def blind_loss(self, data: Dataset) -> float:
        return self.loss(data, np.zeros((data.n_rows, 1))) * self.loss_unit

    def findings(self, data: Dataset, estimate: Floats) -> dict[str, float | None]:
        rows, found = self.scored(data, estimate), list[Any]([None] * 3)
        with suppress(TooFewRowsError), checks.gathered():  # `overlap` says why
            average = np.multiply(self.overlap.average(rows, "all")[:2], self.effect_unit).tolist()
            found = [*average, _heterogeneity(rows, data.codes.shape[1])]
        ends = np.quantile(rows.propensity, [0, 1]).tolist()
        ends = ends if self.of_treatment.is_binary else [None, None]
        return {
            "average_effect": found[0],
            "average_effect_std_error": found[1],
            "heterogeneity_p_value": found[2],
            "overlap": 1 - self.overlap.share_thin(rows),
            "propensity_min": ends[0],
            "propensity_max": ends[1],
        }

    def over_shards(
        self, found: list[dict[str, float | None]], shares: Floats
    ) -> dict[str, float | None]:
        """Variances add, and the tests combine by Fisher's rule."""
        whole = super().over_shards(found, shares)
        each: dict[str, Any] = {name: [own[name] for own in found] for name in whole}
        if self.of_treatment.is_binary:
            whole["propensity_min"] = min(each["propensity_min"])
            whole["propensity_max"] = max(each["propensity_max"])
        error, test = "average_effect_std_error", "heterogeneity_p_value"
        known = np.array([own is not None for own in each[error]])
        if known.mean() < 0.5:  # most shards lack overlap
            return whole | dict.fromkeys(["average_effect", error, test])
        errors, tails = (np.array(each[name], float)[known] for name in (error, test))
        tail = student().chdtrc(2 * len(tails), -2 * np.log(tails.clip(1e-300)).sum())
        std_error = np.hypot.reduce(shares[known] * errors) / shares[known].sum()
        return whole | {error: float(std_error), test: float(tail)}


def _heterogeneity(rows: Scored, n_features: int) -> float:
    """The p-value of the calibration test, times the shapes that the fit had to choose from.

    Every member saw most of the rows, so all of them choose the shape that luck favoured.
    """
    if np.ptp(rows.effect) <= 1e-9:
        return 1.0
    level = 1 - np.average(rows.effect, weights=rows.weight)  # the mean must not be 0
    slopes, errors = replace(rows, effect=rows.effect + level).calibration()
    errors = np.maximum(
        errors, replace(rows.with_usual_noise(), effect=rows.effect + level).calibration().std_error
    )
    tail = student().stdtr(rows.n_units - 2, -slopes[1] / (_FROM_TRAINING * errors[1] + 1e-300))
    return min(float(tail) * _SHAPES_A_FEATURE * n_features, 1.0)
