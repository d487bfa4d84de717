"""What a fitted forest is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data.grid import Grid
from polars_rfvar.data.overlap import Sketches
from polars_rfvar.errors import InputError
from polars_rfvar.model.bags import Bag, Sharding
from polars_rfvar.model.correction import N_CENTRING_MEMBERS, Correction, OutputErrors
from polars_rfvar.model.profile import Profile
from polars_rfvar.model.roles import Roles
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees, drop_unused_thresholds
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.task import Task


@dataclass(frozen=True)
class Pool:
    """What out-of-bag rows showed of some outputs' errors. See `inference.calibration`."""

    to_spread: Annotated[float, Meta(gt=0)]  # the sampling variance over that among trees,
    to_shape: Annotated[float, Meta(gt=0)]  # and over `variance.shape_of`
    shared: Annotated[float, Meta(ge=0, le=1)]  # the correlation of rows that share no leaf
    noise_floor: Annotated[float, Meta(ge=0)] = 0.0  # added to the noise that scales `residuals`
    residuals: tuple[float, ...] = ()  # ascending, each over its row's noise; equally likely

    def times(self, factor: float) -> Pool:
        """The pool of a forest whose sampling variance is larger by a factor."""
        return replace(self, to_spread=self.to_spread * factor, to_shape=self.to_shape * factor)


@dataclass(frozen=True, eq=False)
class Header:
    """The part of a model that is stored as JSON."""

    roles: Roles
    settings: Settings
    fingerprint: str
    sketches: Sketches
    calibration: tuple[Pool, ...]  # empty if no tree leaves a row out
    report: dict[str, bool | int | float | None]  # the measured part of `summary()`
    correction: Correction | None = field(default=None, kw_only=True)
    profile: Profile | None = field(default=None, kw_only=True)  # None in older files
    sharding: Sharding | None = field(default=None, kw_only=True)
    # The stages of each committee that centres the outcome.
    centring_stages: tuple[Annotated[int, Meta(ge=1)], ...] = field(default=(), kw_only=True)

    @property
    def n_rows(self) -> int:
        return int(self.report.get("n_rows") or 0)

    @property
    def n_units(self) -> int:
        return int(self.report.get("n_clusters") or self.n_rows)


@dataclass(frozen=True, eq=False)
class Model(Header):
    """The facts and the arrays behind a `Forest`."""

    grid: Grid
    stages: tuple[Trees, ...]  # the plain trees. Version 1's `bias_correction` added a second
    bags: tuple[Bag, ...]  # one, or one for each shard that has trees. The same for every stage
    committees: tuple[Trees, ...] = ()  # the correction's: for the estimate, then for its noise
    centring: tuple[Trees, ...] = ()  # a committee for each of the task's nuisances
    has_copies: bool = False  # whether `resample` repeated its rows; never saved
    cache: dict[Any, Any] = field(default_factory=dict)  # derived arrays; never saved

    @property
    def task(self) -> Task:
        return self.roles.task

    def without_plain_trees(self) -> Model:
        """A much smaller model, to send to other machines for work that reads none of them."""
        committees, centring = (
            tuple(replace(trees, splits=trees.splits.copy()) for trees in own)
            for own in (self.committees, self.centring)
        )
        grid = drop_unused_thresholds(committees + centring, self.grid)
        kept: dict[str, Any] = {"grid": grid, "committees": committees, "centring": centring}
        return replace(self, stages=(), bags=(), cache={}, **kept)

    def require_no_copies(self, what: str) -> None:
        if self.has_copies:
            raise InputError(
                f"{what} is out of bag, but a bootstrap repeats rows, so their copies would leak. "
                "Use resample(..., method='delete_d')."
            )

    def numbered(self) -> Iterator[tuple[Trees, Codes, Codes]]:
        """Yield each set of trees, with each tree's stage and its number in that stage."""
        first, n_members = 0, self.correction.n_members if self.correction else 0
        sets = [(trees, trees.n_trees) for trees in self.stages]
        sets += [(trees, n_members) for trees in self.committees]
        for trees, size in sets + [(trees, N_CENTRING_MEMBERS) for trees in self.centring]:
            stages, numbers = np.divmod(np.arange(trees.n_trees, dtype=np.int32), size)
            yield trees, first + stages, numbers
            first += trees.n_trees // size

    def errors_of(self, estimand: Estimand, for_means: bool = False) -> list[OutputErrors]:
        assert self.correction is not None
        return [self.correction.between(*own, for_means) for own in estimand.among_references]

    def bounded(self, estimand: Estimand) -> Estimand:
        """Give an estimand the bounds that the correction found."""
        low, high = estimand.bounds
        ends = [(e.floor, e.ceiling) for e in self.errors_of(estimand)]
        own = tuple((low if a is None else a, high if b is None else b) for a, b in ends)
        return replace(estimand, own_bounds=own)

    def within_bounds(self, estimate: Floats) -> Floats:
        estimand = self.bounded(self.task.estimand)
        return np.clip(
            estimate, *(np.array(estimand.own_bounds).T - estimand.centres) / estimand.units
        )

    def pools_of(self, estimand: Estimand) -> list[Pool]:
        return [self.calibration[estimand.pools[output]] for output in estimand.kept]
