"""Tables on this machine. What is too large to hold waits in a temporary file."""

import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import limits
from polars_rfvar.data import frames, groups
from polars_rfvar.data.dealing import UNUSED, Deal, Dealer
from polars_rfvar.data.features import values_of
from polars_rfvar.data.sources import Lots, Lotted, OnRows, OnShard, Source
from polars_rfvar.errors import InputTypeError
from polars_rfvar.parallel import Workers

_BYTES_IN_MEMORY, _BYTES_A_BATCH, _BYTES_A_SORT = 2**26, 2**23, 2**26
_N_SORTS = 16
_POSITION = "__rf_position"


class Spool:
    """Batches in numbered piles. The file has no name, so it cannot outlive the process."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._piles: dict[int, list[tuple[int, int]]] = {}
        self._lock, self.n_rows = threading.Lock(), 0
        self.close = weakref.finalize(self, self._file.close)

    def add(self, batch: pl.DataFrame, pile: int = 0) -> None:
        content = batch.write_ipc(None).getbuffer()
        with self._lock:
            self._piles.setdefault(pile, []).append((self._file.seek(0, 2), len(content)))
            self._file.write(content)
            self.n_rows += batch.height

    def batches(self, pile: int = 0, least_bytes: int = _BYTES_A_BATCH) -> Iterator[pl.DataFrame]:
        """Yield a pile's rows in order, with small batches joined."""
        held, n_bytes = list[pl.DataFrame](), 0
        for start, size in self._piles.get(pile, []):
            self._file.seek(start)
            held.append(pl.read_ipc(self._file.read(size)))
            if (n_bytes := n_bytes + size) >= least_bytes:
                yield pl.concat(held)
                held, n_bytes = [], 0
        if held:
            yield pl.concat(held)


def _lots_of(dealer: Dealer, cells: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Sort a part of the cells at a time, to take less memory."""
    lots = np.full(len(cells), UNUSED, np.int32)
    for part in range(_N_SORTS):
        rows = np.flatnonzero(cells // (2**31 // _N_SORTS) == part)
        rows = rows[np.lexsort([hashes[rows], cells[rows]])]
        firsts = np.flatnonzero(np.diff(cells[rows], prepend=UNUSED))
        sizes = np.diff(firsts, append=len(rows))
        ranks = np.arange(len(rows)) - np.repeat(firsts, sizes)
        are_copies = hashes[rows[firsts]] == hashes[rows[firsts + sizes - 1]]
        lots[rows] = dealer.lots(cells[rows], ranks, sizes.repeat(sizes), are_copies.repeat(sizes))
    return lots


class _Spooled(Lotted):
    """The table is read once, since a query need not give its rows in the same order twice."""

    def __init__(self, source: LocalSource, dealer: Dealer) -> None:
        self._rows, self._shards, self._is_ordered = Spool(), Spool(), source.is_ordered
        self._none = source.no_rows(dealer.names).with_row_index(_POSITION)
        self._is_dealt = False
        for name, dtype in self._none.schema.items():
            if dtype == pl.Object:
                raise InputTypeError(f"The column {name!r} holds Python objects. Cast or drop it.")
        cells, hashes = bytearray(), bytearray()  # they grow in place
        for batch in source.batches(dealer.names):
            for whole, part in zip((cells, hashes), dealer.keys(batch), strict=True):
                whole += part.data.cast("B")
            self._rows.add(batch.with_row_index(_POSITION, self._rows.n_rows))
        self._lots = _lots_of(dealer, np.frombuffer(cells, "i4"), np.frombuffer(hashes, "i8"))

    def close(self) -> None:
        self._rows.close()
        self._shards.close()

    def _lots_in(self, batch: pl.DataFrame) -> np.ndarray:
        return self._lots[batch[_POSITION].to_numpy()]

    def survey[Result](self, function: Callable[[Lots], Result]) -> Iterable[Result]:
        return [function((batch, self._lots_in(batch)) for batch in self._rows.batches())]

    def _deal(self, deal: Deal) -> None:
        for block in self._rows.batches(least_bytes=_BYTES_A_SORT):  # so each part is worth a read
            keys, members = groups.runs_of(pl.DataFrame([deal.shards(self._lots_in(block))]))
            for shard, rows in zip(keys.to_series(), members, strict=False):
                self._shards.add(block[rows], shard)
        self._rows.close()
        self._lots, self._is_dealt = self._lots[:0].copy(), True

    def map[Result](
        self, function: OnShard[Result], deal: Deal, shards: range, workers: Workers, label: str
    ) -> Iterator[Result]:
        def run(shard: int) -> Result:
            rows = pl.concat([self._none, *self._shards.batches(shard)], rechunk=True)
            positions = rows.drop_in_place(_POSITION).to_numpy().astype(np.int32)
            return function(shard, rows, positions if self._is_ordered else None, quiet)

        if not self._is_dealt:
            self._deal(deal)
        quiet = workers if len(shards) == 1 else Workers(workers.n_threads)
        return Workers(1, workers.progress).map(run, shards, label * (len(shards) > 1))


class LocalSource(Source):
    is_ordered: bool  # whether its rows have positions

    @abstractmethod
    def batches(self, names: list[str]) -> Iterable[pl.DataFrame]: ...

    def no_rows(self, names: Sequence[str]) -> pl.DataFrame:
        return frames.collect(pl.DataFrame(schema=self.collect_schema()), names)

    def apply[Result](self, function: OnRows[Result], names: list[str], workers: Workers) -> Result:
        return function(self._to_fit(names), workers)

    def _to_fit(self, names: list[str]) -> pl.DataFrame:
        """Rows that have no order are given one, since `inbag` numbers them."""
        if self.is_ordered:
            return self.collect(names)
        wanted = set(names)
        return frames.in_any_order(self, [n for n in self.collect_schema() if n in wanted])

    def each_group[Result](
        self, function: OnRows[Result], keys: list[str], names: list[str], workers: Workers
    ) -> Iterator[Result]:
        rows, quiet = self._to_fit(names), Workers(workers.n_threads)
        # The smallest go first, since they are the likeliest to fail.
        members = sorted(groups.runs_of(frames.collect(rows, keys))[1], key=len)
        in_turn = Workers(1, workers.progress)
        return in_turn.map(lambda own: function(rows[own], quiet), members, "Fitting groups")

    def labels(self, name: str) -> pl.Series:
        return values_of(self.collect([name]), name)

    def lotted(self, dealer: Dealer) -> closing[_Spooled]:
        limits.check(self.height, limits.DEALT_ROWS, "rows for one machine", "Use Spark.")
        return closing(_Spooled(self, dealer))


class FrameSource(LocalSource):
    """An eager or a lazy Polars frame."""

    is_ordered = True

    def __init__(self, frame: frames.AnyFrame) -> None:
        self._frame, self._schema = frame, frames.schema_of(frame)

    def collect_schema(self) -> pl.Schema:
        return self._schema

    @cached_property
    def height(self) -> int:
        return frames.height_of(self._frame)

    def collect(self, names: Sequence[str]) -> pl.DataFrame:
        return frames.collect(self._frame, names)

    def batches(self, names: list[str]) -> Iterable[pl.DataFrame]:
        return frames.batches(self._frame, names)


class SpoolSource(LocalSource):
    """Batches that another engine handed over, in any order."""

    is_ordered = False

    def __init__(self, spool: Spool, schema: pl.Schema) -> None:
        self._spool, self._schema = spool, schema

    def collect_schema(self) -> pl.Schema:
        return self._schema

    @property
    def height(self) -> int:
        return self._spool.n_rows

    def collect(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.concat([self.no_rows(names), *self.batches(list(names))], rechunk=True)

    def batches(self, names: list[str]) -> Iterable[pl.DataFrame]:
        return (frames.collect(batch, names) for batch in self._spool.batches())


def as_source(table: Any) -> Source:
    return table if isinstance(table, Source) else FrameSource(table)
