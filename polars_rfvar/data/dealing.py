"""Deal a table's rows into shards, by their values alone.

A hash puts each row in one of many lots, and runs of lots make shards of even size. A stored
forest finds its shards again by these rules, so they are part of the format.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl
from msgspec import Meta

from polars_rfvar import checks
from polars_rfvar.data.dataset import row_hashes
from polars_rfvar.data.features import Feature, as_numbers, kind_of, values_of
from polars_rfvar.data.labelled import outcomes_known
from polars_rfvar.errors import TooFewRowsError

N_LOTS, UNUSED = 2**18, -1
_FEW = 8  # so many rows with equal features stay together, since some may be copies
_MOST_COPIES, _SHARE_OF_COPIES = 64, 50  # exact ones do too, unless they would crowd a shard
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # its multiples fall evenly
_LEAST_LOTS = 10  # in a shard
Lot = Annotated[int, Meta(ge=0, le=N_LOTS)]


def _digest(label: str) -> int:
    return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest(), "little")


def _words(name: str, column: pl.Series) -> np.ndarray:
    """Return 64 bits for each value, which are the same for every dtype that can hold it."""
    if (kind := kind_of(column.dtype)) == "category":
        labels = column.cast(pl.String)
        ranks = labels.rank("dense").fill_null(0).to_numpy()
        return np.array([0, *map(_digest, labels.drop_nulls().unique().sort())], np.uint64)[ranks]
    if kind is None:  # a fit refuses it, unless it is empty
        return np.full(len(column), np.nan).view(np.uint64)
    feature = Feature(name, kind, time_zone=getattr(column.dtype, "time_zone", None))
    values = feature.numbers(column).astype(np.float64) + 0.0
    words = np.where(np.isnan(values), np.nan, values).view(np.uint64)
    if column.dtype.is_integer() and (np.abs(values) >= 2**53).any():  # with what a float loses
        low = column.fill_null(0) % pl.Series([2**32], dtype=column.dtype)
        lost = low.cast(pl.Int64).to_numpy() - values % 2**32
        words ^= np.nan_to_num(lost).astype(np.int64).view(np.uint64) * _GOLDEN
    return words


def most_copies(shard_rows: int) -> int:
    return min(shard_rows // _SHARE_OF_COPIES, _MOST_COPIES)


@dataclass(frozen=True)
class Dealer:
    """Gives rows their lots, in two steps with a sort between them that the engine does."""

    features: list[str]
    outcomes: list[str]
    weights: str | None
    cluster: str | None
    seed: int
    most_copies: int

    @property
    def names(self) -> list[str]:
        others = checks.as_list(self.weights) + checks.as_list(self.cluster)
        return list(dict.fromkeys(self.features + self.outcomes + others))

    def _hash(self, batch: pl.DataFrame, names: list[str], start: np.ndarray) -> np.ndarray:
        words = np.column_stack([start, *(_words(n, values_of(batch, n)) for n in names)])
        return row_hashes(words.view(np.int32))

    def keys(self, batch: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's cell, a hash of its cluster or features, and one of the whole row."""
        used = outcomes_known(batch, self.outcomes)[0]
        if self.weights is not None and kind_of(batch.schema[self.weights]) == "number":
            used &= as_numbers(values_of(batch, self.weights)) != 0
        seeds = np.full(batch.height, self.seed, np.uint64)
        cells = self._hash(batch, checks.as_list(self.cluster) or self.features, seeds)
        rows = self._hash(batch, self.outcomes + checks.as_list(self.weights), cells)
        return np.where(used, (cells >> np.uint64(33)).astype(np.int32), UNUSED), rows.view("i8")

    def lots(
        self, cells: np.ndarray, ranks: np.ndarray, sizes: np.ndarray, are_copies: np.ndarray
    ) -> np.ndarray:
        """`ranks` count from 0 in each cell, by the rows' hashes, and the others describe it.

        A large cell is spread evenly. By a hash alone, a shard of discrete rows would have all of
        a cell's yeses and none of its noes.
        """
        is_large = sizes > np.maximum(_FEW, are_copies * self.most_copies)
        steps = (ranks * is_large * (self.cluster is None)).astype(np.uint64)
        places = (cells.astype(np.uint64) << np.uint64(33)) + steps * _GOLDEN
        lots = (places // np.uint64(2**64 // N_LOTS)).astype(np.int32)
        return np.where(cells == UNUSED, UNUSED, lots)


@dataclass(frozen=True)
class Deal:
    """Which shard has each lot."""

    stops: tuple[Lot, ...]  # the lot after each shard's last
    in_first: tuple[Lot, ...]  # lots that are moved to the first shard,
    in_last: tuple[Lot, ...]  # and to the last

    @classmethod
    def of(cls, counts: np.ndarray, in_first: np.ndarray, in_last: np.ndarray, most: int) -> Self:
        """Make the fewest even shards of `most` rows or fewer, given each lot's rows."""
        if (total := int(counts.sum())) <= most:
            return cls((N_LOTS,), (), ())
        if (n_moved := counts[in_first].sum()) > most:
            raise TooFewRowsError(
                f"shard_rows={most:,} is too small for one shard to have each of the target's "
                f"labels, which takes {n_moved:,} rows. Raise it or, if the target is "
                "numbers that were read as text, parse them."
            )
        others = counts.copy()
        others[in_first] = others[in_last] = 0
        before = n_moved + np.cumsum(others) - others
        for room in most, max(most - int(counts.max()), most // 2):
            n_shards = -(-total // room)
            stops = np.searchsorted(before * n_shards, np.arange(1, n_shards) * total)
            deal = cls((*stops.tolist(), N_LOTS), tuple(in_first.tolist()), tuple(in_last.tolist()))
            shards = deal.shards(np.arange(N_LOTS))
            sizes, n_lots = (np.bincount(shards, own, n_shards) for own in (counts, counts > 0))
            if sizes.max() <= most and n_lots.min() >= _LEAST_LOTS:
                return deal
        raise TooFewRowsError(
            f"shard_rows={most:,} is too small. A shard needs {_LEAST_LOTS} rows or whole "
            f"clusters, and up to {counts.max():,} rows must stay together here. Raise it."
        )

    def shards(self, lots: np.ndarray) -> np.ndarray:
        found = np.searchsorted(self.stops, lots, "right").astype(np.int32)
        found[np.isin(lots, self.in_last)] = len(self.stops) - 1
        found[np.isin(lots, self.in_first)] = 0
        return np.where(lots == UNUSED, UNUSED, found)
