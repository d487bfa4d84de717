"""Which rows the plain trees drew and, for a table that was fitted in shards, what those were."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from polars_rfvar import limits
from polars_rfvar.arrays import Codes
from polars_rfvar.data.dealing import Deal
from polars_rfvar.model.samples import Samples

Rows = Annotated[int, Meta(ge=2, le=limits.ROWS)]


@dataclass(frozen=True)
class Bag:
    """The rows of a table or of a shard, in a dataset's order, and some trees' draws from them."""

    trees: slice
    samples: Samples
    positions: Codes  # where each row was in its frame; empty for a shard that had no frame
    clusters: Codes | None

    @property
    def n_rows(self) -> int:
        return self.samples.n_units if self.clusters is None else len(self.clusters)


@dataclass(frozen=True)
class Shard:
    n_rows: Rows
    n_units: Rows
    n_trees: Annotated[int, Meta(ge=0)]  # those that have none come last
    fingerprint: str


@dataclass(frozen=True)
class Sharding:
    deal: Deal
    most_copies: Annotated[int, Meta(ge=0, le=2**31)]
    largest_weight: Annotated[float, Meta(gt=0)] | None
    shards: tuple[Shard, ...]

    def holds(self, n_trees: int) -> bool:
        """Whether it could be that of a forest of so many trees."""
        counts = [shard.n_trees for shard in self.shards]
        is_ordered = sorted(counts, key=bool, reverse=True) == counts
        return is_ordered and sum(counts) == n_trees and len(counts) == len(self.deal.stops)
