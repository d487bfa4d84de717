"""What a corrected forest stores beside its committee's trees. `correction/` fits and reads it."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from polars_rfvar.arrays import Floats

N_STAND_INS = 16
Size = Annotated[float, Meta(ge=0, le=1e300)]


@dataclass(frozen=True)
class Span:
    """How a feature varied in training, and how much that mattered."""

    low: float = 0.0  # halved, as are `high`, `spread` and `knots`, so that no difference overflows
    high: float = 0.0
    spread: Size = 0.0  # its standard deviation; 0 for a category
    complete: bool = False  # whether it had no missing value
    effects: tuple[Size, ...] = ()  # the standard deviation that it gave each output's sum, if any
    stand_ins: tuple[float, ...] = ()  # values to average over where it is missing, if it matters
    knots: tuple[float, ...] = ()  # of the basis for means; for a category, its levels' codes


def width_of(span: Span, is_category: bool) -> int:
    """The terms that a feature has in the basis for means."""
    if is_category or not span.knots:
        return len(span.knots)
    return len(span.knots) - 1 + (not span.complete)


@dataclass(frozen=True)
class PointErrors:
    to_spread: Size  # a point's squared error is this times the variance among members,
    to_noise: Size  # plus this times its squared noise,
    out_of_bag: Size  # or this, for a training row scored by the member that missed it
    shared: Annotated[float, Meta(ge=0, le=1)]  # the correlation that all rows' errors have


@dataclass(frozen=True)
class MeanErrors:
    adjustment: tuple[float, ...]  # coefficients on the basis for means
    factor: str  # float32 in base 64. The error of a mean is the length of its layers times this

    @classmethod
    def of(cls, adjustment: Floats, matrix: Floats) -> "MeanErrors":
        factor = base64.b64encode(matrix.astype("<f4").tobytes()).decode()
        return cls(tuple(adjustment.tolist()), factor)

    @cached_property
    def matrix(self) -> Floats:
        cells = np.frombuffer(base64.b64decode(self.factor), "<f4").astype(np.float64)
        return cells.reshape(int(len(cells) ** 0.5), -1)

    def is_square(self, n_cells: int) -> bool:
        try:
            return self.matrix.size == n_cells and bool(np.isfinite(self.matrix).all())
        except ValueError:
            return False


@dataclass(frozen=True)
class OutputErrors:
    """What the missed folds showed of one output, in its estimand's units."""

    points: PointErrors
    means: MeanErrors
    floor: float | None  # what the outcome plainly cannot pass, in its own units
    ceiling: float | None
    residuals: tuple[float, ...]  # ascending and equally likely: over the noise, or class scores


@dataclass(frozen=True)
class Correction:
    n_members: Annotated[int, Meta(ge=2, le=100)]
    n_stages: tuple[Annotated[int, Meta(ge=1)], ...]  # of the committee, then of any for the noise
    effective_rows: Size
    description: str
    spans: tuple[Span, ...]
    outputs: tuple[OutputErrors, ...]
