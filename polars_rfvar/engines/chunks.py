"""What DuckDB and Spark both do with a chunk of rows that arrives as Arrow."""

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar.arrays import offsets_of
from polars_rfvar.jobs.shapes import TotalJob


def leading_totals(
    job: TotalJob, batch: pl.DataFrame, groups: np.ndarray, largest: float
) -> pa.Array:
    """Give the first row of each group that group's totals as a list, and other rows an empty one.

    `groups` are numbered from 0, in any order. The engine then adds the lists up by place.
    """
    firsts, totals = np.unique(groups, return_index=True)[1], np.zeros(0, np.int64)
    job.make_room(totals, len(firsts))
    job.add_up(batch, np.argsort(np.argsort(firsts))[groups], largest, totals)
    sizes = np.zeros(len(groups), np.int32)
    sizes[firsts] = np.prod(job.totals_shape)
    return pa.ListArray.from_arrays(offsets_of(sizes), totals.ravel())
