"""A query's running totals."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.engines.common import RunningTotals
from polars_rfvar.engines.duckdb import values
from polars_rfvar.jobs.shapes import TotalJob

_ROWS_A_BATCH, _BYTES_A_BATCH = 2**16, 2**26


class Tally:
    """Chunks wait for a full batch, since each batch passes over the totals of all its groups."""

    def __init__(self, job: TotalJob) -> None:
        self._running, self._lock = RunningTotals(job), threading.Lock()
        self._waiting: list[tuple[pa.Array, pa.Array]] = []
        self.n_rows, self._n_added, self._largest = 0, 0, 1.0

    def add(self, keys: pa.Array, rows: pa.Array, largest: float) -> None:
        """`keys` are bytes, and `largest` is the table's largest weight."""
        with self._lock:
            self._waiting.append((keys, rows))
            self.n_rows, self._largest = self.n_rows + len(rows), largest
            most = min(
                _ROWS_A_BATCH, _BYTES_A_BATCH * len(rows) // (rows.get_total_buffer_size() + 1)
            )
            if self.n_rows - self._n_added >= most:
                self._catch_up()

    def _catch_up(self) -> None:
        keys, rows = map(pa.concat_arrays, zip(*self._waiting, strict=True))
        self._waiting, self._n_added = [], self.n_rows
        job, coded = self._running.job, pc.dictionary_encode(keys)
        batch = values.frame_of(rows, job.inputs + checks.as_list(job.weights))
        distinct, places = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        self._running.add(batch, distinct, places, self._largest)

    def finish(self, keys: list[bytes]) -> pa.Array:
        """Return one list, with a list of result rows for each key."""
        if self._waiting:
            self._catch_up()
        job, numbers = self._running.job, list(map(self._running.numbers.get, keys))
        rows = values.pack(job.schema, job.finish(self._running.totals))
        each = values.as_lists(np.full(len(keys), len(rows) // max(len(keys), 1)), rows)
        return values.as_lists([len(keys)], each.take(pa.array(numbers, pa.int64())))
