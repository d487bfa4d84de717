"""The steps that more than one engine takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar.arrays import offsets_of
from polars_rfvar.data import frames
from polars_rfvar.errors import InputTypeError
from polars_rfvar.jobs.registry import Call
from polars_rfvar.jobs.shapes import TotalJob
from polars_rfvar.options import Takes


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


def computed(call: Call, as_column: Callable[[Any], Any], struct: Callable[..., Any]) -> list[Any]:
    """Return the fields of `COMPUTED`, in any engine whose columns have an `alias`."""
    sides = [as_column(None).alias("none")]  # a struct needs a field
    for name, changes in call.taking(Takes.EXPRESSIONS):
        if not (isinstance(changes, Mapping) and changes):
            raise InputTypeError(f"{name} must map features to values, as in {{'age': 40}}.")
        values = [as_column(value).alias(str(key)) for key, value in changes.items()]
        sides.append(struct(*values).alias(name))
    return sides


def beside_keys(keys: pl.DataFrame, columns: list[pl.Series]) -> pl.DataFrame:
    """Put each group's key beside its rows of a total, and sort by it."""
    if not keys.width:
        return pl.DataFrame(columns)
    repeated = keys[np.repeat(np.arange(keys.height), len(columns[0]) // max(keys.height, 1))]
    order = map(frames.column, keys.columns)
    return repeated.hstack(columns).sort(order, nulls_last=True, maintain_order=True)
