"""What a fitted forest is made of."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from polars_rfvar.arrays import Codes
from polars_rfvar.data.grid import Grid
from polars_rfvar.data.overlap import Sketches
from polars_rfvar.model.roles import Roles
from polars_rfvar.model.samples import Samples
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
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


@dataclass(frozen=True, eq=False)
class Header:
    """The part of a model that is stored as JSON."""

    roles: Roles
    settings: Settings
    fingerprint: str
    sketches: Sketches
    calibration: tuple[Pool, ...]  # empty if no tree leaves a row out
    report: dict[str, bool | int | float | None]  # the measured part of `summary()`


@dataclass(frozen=True, eq=False)
class Model(Header):
    """The facts and the arrays behind a `Forest`."""

    grid: Grid
    stages: tuple[Trees, ...]  # their predictions add up
    samples: Samples  # the same for every stage
    positions: Codes  # where each training row was in its frame
    clusters: Codes | None
    cache: dict[Any, Any] = field(default_factory=dict)  # derived arrays; never saved

    @property
    def task(self) -> Task:
        return self.roles.task

    def pools_of(self, estimand: Estimand) -> list[Pool]:
        return [self.calibration[estimand.pools[output]] for output in estimand.kept]
