"""What a forest remembers of its training rows' features. `profiles/` learns and reads it."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from polars_rfvar.data.features import Feature

NUMBER_CELLS = "missing", "finite", "-inf", "inf"
Count = Annotated[int, Meta(ge=0, lt=2**40)]
Counts = tuple[Count, ...]


@dataclass(frozen=True)
class Margin:
    """One feature by itself."""

    counts: Counts  # of the missing values, and then of each level or of those in `NUMBER_CELLS`
    knots: tuple[float, ...]  # half of its values at some ranks, from the least to the greatest
    cuts: tuple[float, ...]  # for tables: half the values between its bins, or its common levels

    @property
    def n_bins(self) -> int:
        """One is for missing values, and a category's last is for its rare levels."""
        return len(self.cuts) + 2


@dataclass(frozen=True)
class Table:
    """Two features that go together, and the rows in each pair of their bins."""

    features: tuple[Count, Count]
    counts: Counts


@dataclass(frozen=True)
class Profile:
    margins: tuple[Margin, ...]
    tables: tuple[Table, ...]
    related: Counts  # the features whose normal scores are predicted from each other's
    precision: tuple[float, ...]  # the inverse of those scores' sums of products
    n_sampled: Count  # the rows behind the knots, the tables and the precision
    scores: tuple[float, ...] = ()  # quantiles of those rows' scores, each as if it were new

    def describes(self, features: tuple[Feature, ...]) -> bool:
        margins, width = self.margins, len(features)
        used = [*self.related, *(j for table in self.tables for j in table.features)]
        if len(margins) != width or max(used, default=0) >= width or len(self.scores) < 2:
            return False
        sizes = [margins[t.features[0]].n_bins * margins[t.features[1]].n_bins for t in self.tables]
        return (
            [len(m.counts) for m in margins] == [f.n_codes or len(NUMBER_CELLS) for f in features]
            and sizes == [len(table.counts) for table in self.tables]
            and all(margins[feature].knots for feature in self.related)
            and len(self.precision) == len(self.related) ** 2
        )
