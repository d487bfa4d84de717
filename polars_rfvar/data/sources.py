"""A table that may be too large to hold, wherever its engine keeps it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from polars_rfvar.parallel import Workers

if TYPE_CHECKING:
    from polars_rfvar.data.dealing import Deal, Dealer

Lots = Iterable[tuple[pl.DataFrame, np.ndarray]]  # batches, with each row's lot
type OnRows[Result] = Callable[[pl.DataFrame, Workers], Result]
# It takes a shard's number, its rows, and their positions in the table if they have any.
type OnShard[Result] = Callable[[int, pl.DataFrame, np.ndarray | None, Workers], Result]


class Lotted(ABC):
    """A table whose rows each have a lot. Functions run where the rows are."""

    @abstractmethod
    def survey[Result](self, function: Callable[[Lots], Result]) -> Iterable[Result]:
        """Apply a function to parts of the table that make up the whole, in any order."""

    @abstractmethod
    def map[Result](
        self, function: OnShard[Result], deal: "Deal", shards: range, workers: Workers, label: str
    ) -> Iterator[Result]:
        """Apply a function to each of some shards, in order."""


class Source(ABC):
    @abstractmethod
    def collect_schema(self) -> pl.Schema: ...

    @property
    @abstractmethod
    def height(self) -> int: ...

    @abstractmethod
    def collect(self, names: Sequence[str]) -> pl.DataFrame:
        """Bring some columns into memory."""

    @abstractmethod
    def apply[Result](self, function: OnRows[Result], names: list[str], workers: Workers) -> Result:
        """Apply a function to all the rows at once, where they are."""

    @abstractmethod
    def each_group[Result](
        self, function: OnRows[Result], keys: list[str], names: list[str], workers: Workers
    ) -> Iterator[Result]:
        """The same for each group's rows, in any order."""

    @abstractmethod
    def labels(self, name: str) -> pl.Series:
        """A column, without its order. A common value may lose some of its repeats."""

    @abstractmethod
    def lotted(self, dealer: "Dealer") -> AbstractContextManager[Lotted]: ...
