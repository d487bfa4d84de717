"""The scales on which an outcome and a treatment are centred."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import coarsen
from polars_rfvar.data.outcomes import centre_and_unit
from polars_rfvar.tasks.links import Link, Logit

Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class Scale:
    """What brings a column near 0 and 1. Two values become exactly those."""

    origin: float = 0.0
    size: Positive = 1.0
    is_binary: bool = False

    @classmethod
    def of(cls, values: Floats) -> Scale:
        low, high = float(values.min()), float(values.max())
        if high > low and np.isin(values, [low, high]).all():
            return cls(low, high - low, True)
        centre = centre_and_unit(values)[0]
        return cls(centre, max(high - centre, centre - low) or 1.0)

    def __call__(self, values: Floats) -> Floats:
        return coarsen((values - self.origin) / self.size)

    @property
    def link(self) -> Link:
        return Logit() if self.is_binary else Link()
