"""What must be known of a whole table before any shard of it is fitted."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import NOTHING
from polars_rfvar.data.dealing import N_LOTS, UNUSED, Dealer
from polars_rfvar.data.features import Feature, is_present, kind_of, values_of
from polars_rfvar.data.labelled import outcomes_known, read_weights
from polars_rfvar.data.sources import Lots


@dataclass(frozen=True)
class Surroundings:
    """What the first shard is told of the whole table."""

    values: dict[str, pl.DataFrame]  # each feature's labels or ends, and the `rows` with each
    largest_weight: float | None

    def level_counts(self, feature: Feature) -> np.ndarray:
        """The rows with each of a category's codes."""
        if not feature.levels:
            return NOTHING
        found = self.values[feature.name]
        codes = feature.numbers(found["values"]).astype(np.int64)
        return np.bincount(codes, found["rows"], feature.n_codes)


class Survey:
    """The rows in each lot, and each column's labels or ends with the least lot that has each.

    `as_labels` are the columns of numbers that stand for labels.
    """

    def __init__(self, dealer: Dealer, as_labels: list[str]) -> None:
        self.dealer, self.as_labels = dealer, as_labels
        self.counts, self.gapped = np.zeros(N_LOTS, np.int64), set[str]()
        self.n_known = self.n_missing = 0  # rows, by their outcome
        names = dealer.features + dealer.outcomes + checks.as_list(dealer.weights)
        self._found: dict[str, list[pl.DataFrame]] = {name: [] for name in names}

    @classmethod
    def of(cls, dealer: Dealer, as_labels: list[str], batches: Lots) -> Self:
        survey = cls(dealer, as_labels)
        for batch, lots in batches:
            survey._read(batch, lots)
        return survey

    def joined(self, others: Iterable[Self]) -> Self:
        for other in others:
            self.counts += other.counts
            self._count(other.n_known, other.n_missing, other.gapped)
            for name, parts in other._found.items():
                for part in parts:
                    self._note(name, part)
        return self

    def _count(self, n_known: int, n_missing: int, gapped: Iterable[str]) -> None:
        self.n_known += n_known
        self.n_missing += n_missing
        self.gapped.update(gapped)

    def _read(self, batch: pl.DataFrame, lots: np.ndarray) -> None:
        known, gapped = outcomes_known(batch, self.dealer.outcomes)
        self._count(int(known.sum()), int((~known).sum()), gapped)
        np.add.at(self.counts, lots[used := lots != UNUSED], 1)
        if self.dealer.weights is not None and known.any():
            read_weights(batch.filter(known), self.dealer.weights)
        for name in self._found:
            if kind_of((column := values_of(batch, name)).dtype):
                found = pl.DataFrame([column, pl.Series("lot", lots)]).with_columns(
                    rows=pl.lit(1, pl.Int64)
                )
                self._note(name, self._telling(name, found.filter(used & is_present(column))))

    def _has_labels(self, name: str, dtype: pl.DataType) -> bool:
        return kind_of(dtype) == "category" or dtype == pl.Boolean or name in self.as_labels

    def _telling(self, name: str, found: pl.DataFrame) -> pl.DataFrame:
        values = pl.col("values")
        if not self._has_labels(name, found["values"].dtype):
            found = found.filter((values == values.min()) | (values == values.max()))
        found = found.group_by(values).agg(pl.min("lot"), pl.sum("rows"))
        limits.check(found.height, limits.LEVELS, f"levels in {name!r}", "Leave it out.")
        return found

    def _note(self, name: str, part: pl.DataFrame) -> None:
        (parts := self._found[name]).append(part)
        if sum(map(len, parts)) > 2 * len(parts[0]) + 100:  # seldom, so the cost stays linear
            parts[:] = [self._telling(name, pl.concat(parts))]

    def _of(self, name: str) -> pl.DataFrame:
        return self._telling(name, pl.concat(self._found[name])).sort("values")

    def surroundings(self) -> Surroundings:
        values = {name: self._of(name) for name in self.dealer.features if self._found[name]}
        weights = self.dealer.weights
        largest = (
            None if weights is None else float(read_weights(self._of(weights), "values").max())
        )
        return Surroundings(values, largest)

    def lots_to_move(self, with_ends: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return lots for the first shard, and lots to keep from it.

        It must see each of the outcome's labels, and the ends of some columns. Other ends may be
        wild, and would hide the shape from so few rows.
        """
        wanted, unwanted = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        for name in filter(self._found.get, self.dealer.outcomes):
            found = self._of(name)
            is_wanted = self._has_labels(name, found["values"].dtype) or name in with_ends
            (wanted if is_wanted else unwanted).append(
                found["lot"][: limits.CLASSES + 1].to_numpy()
            )
        return np.unique(np.concatenate(wanted)), np.unique(np.concatenate(unwanted))
