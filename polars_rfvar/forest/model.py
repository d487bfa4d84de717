"""What a fitted forest is made of."""

from dataclasses import dataclass, field
from typing import Any

from polars_rfvar.arrays import Codes
from polars_rfvar.data.grid import Grid
from polars_rfvar.data.overlap import Sketches
from polars_rfvar.data.table import Roles
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.forest.samples import Samples
from polars_rfvar.forest.settings import Settings


@dataclass(frozen=True)
class Ratios:
    """Sampling variance over the variance among trees, and over `variance.shape_of`."""

    to_spread: float
    to_shape: float


@dataclass(frozen=True)
class Calibration:
    """What out-of-bag rows showed about the forest's errors. See `inference.calibration`."""

    ratios: Ratios
    curve_ratios: Ratios | None  # for survival probabilities
    shared: float  # the correlation of two predictions that share no leaf
    noise_floor: float  # added to a row's noise before it scales `residuals`
    residuals: tuple[float, ...]  # ascending, each over its row's noise; equally likely


@dataclass(frozen=True, eq=False)
class Model:
    """The arrays and facts behind a `Forest`."""

    roles: Roles
    settings: Settings
    grid: Grid
    stages: tuple[Ensemble, ...]  # the trees, then any that correct their bias
    samples: Samples
    positions: Codes  # where each training row was in its frame
    clusters: Codes | None
    fingerprint: str
    sketches: Sketches
    calibration: Calibration | None  # None if no tree leaves a row out
    report: dict[str, Any]  # the measured part of `summary()`
    cache: dict[Any, Any] = field(default_factory=dict)  # derived arrays; never saved
