"""What a corrected forest stores beside its committee's trees. `correction/` fits and reads it."""

import base64
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from math import comb
from typing import Annotated

import numpy as np
from msgspec import Meta

from polars_rfvar.arrays import Codes, Floats

N_STAND_INS = 16
N_CENTRING_MEMBERS = 5
N_DOUBTS = 6  # the last layers of a mean: see `correction.doubts`
Size = Annotated[float, Meta(ge=0, le=1e300)]


@dataclass(frozen=True)
class Span:
    """How a feature varied in training, and how much that mattered."""

    # Values are halved in `edges`, `spread` and `knots`, so that no difference overflows.
    edges: tuple[float, ...]  # the start and the end of each stretch that its values fill
    spread: Size  # its standard deviation without the extremes; 0 for a category
    n_missing: Annotated[int, Meta(ge=0)]
    effects: tuple[Size, ...]  # the standard deviation that it gave each output's sum, if any
    stand_ins: tuple[float, ...]  # values to average over where it is missing, if it matters
    knots: tuple[float, ...]  # of the basis for means; for a category, its levels' codes
    centres: tuple[float, ...]  # of the columns that it gives to that basis' products


def n_products(spans: tuple[Span, ...]) -> int:
    return comb(sum(len(span.centres) for span in spans), 2)


def n_terms(spans: tuple[Span, ...], n_codes: Codes) -> int:
    """The width of the basis for means."""
    own = (
        len(s.knots) - (not n and not s.n_missing)
        for s, n in zip(spans, n_codes, strict=True)
        if s.knots
    )
    return 1 + sum(own) + n_products(spans)


@dataclass(frozen=True)
class PointErrors:
    to_spread: Size  # a point's squared error is this times the variance among members,
    to_noise: Size  # plus this times its squared noise,
    out_of_bag: Size  # or this, for a training row scored by the member that missed it
    shared: Annotated[float, Meta(ge=0, le=1)]  # the correlation that all rows' errors have
    least: Size = 0.0  # no point's squared error is less


@dataclass(frozen=True)
class MeanErrors:
    adjustment: tuple[float, ...]  # coefficients on the basis for means
    factor: str  # float32 in base 64. The error of a mean is the length of its layers times this

    @classmethod
    def of(cls, adjustment: Floats, matrix: Floats) -> MeanErrors:
        factor = base64.b64encode(matrix.astype("<f4").tobytes()).decode()
        return cls(tuple(adjustment.tolist()), factor)

    @cached_property
    def matrix(self) -> Floats:
        cells = np.frombuffer(base64.b64decode(self.factor), "<f4").astype(np.float64)
        return cells.reshape(int(len(cells) ** 0.5), -1)

    def from_before(self, before: MeanErrors | None, share: float, n_members: int) -> MeanErrors:
        """Move from `before` to this. The basis' errors build up, so variances are blended."""
        own, last = slice(n_members, -N_DOUBTS), self.matrix
        first, start = (before.matrix, np.array(before.adjustment)) if before else (last.copy(), 0)
        if before is None:
            first[own] = 0
        matrix = first + share * (last - first)
        parts = (1 - share) ** 0.5 * first[own, own], share**0.5 * last[own, own]
        matrix[own, own] = np.linalg.qr(np.hstack(parts).T).R.T
        return MeanErrors.of(start + share * (np.array(self.adjustment) - start), matrix)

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

    def between(
        self, first: int | None, second: int, share: float, for_means: bool
    ) -> OutputErrors:
        """The errors of an output `share` of the way from one stored output to another."""
        after, before = self.outputs[second], None if first is None else self.outputs[first]
        if share >= 1:
            return after
        ends = np.array([astuple(errors.points) for errors in (before or after, after)])
        points = PointErrors(*(ends[0] + share * (ends[1] - ends[0])).tolist())
        if not for_means:
            return replace(after, points=points)
        means = after.means.from_before(before.means if before else None, share, self.n_members)
        return replace(after, points=points, means=means)
