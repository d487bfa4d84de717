"""The steps that more than one engine takes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar.arrays import Codes
from polars_rfvar.data import frames
from polars_rfvar.errors import InputTypeError
from polars_rfvar.jobs.registry import Call
from polars_rfvar.jobs.shapes import TotalJob
from polars_rfvar.options import Takes


class RunningTotals:
    """A job's totals over some batches. Groups are numbered as they first appear."""

    def __init__(self, job: TotalJob) -> None:
        self.job, self.numbers = job, dict[Any, int]()
        self.totals = np.zeros((0, *job.totals_shape), np.int64)

    def add(
        self, batch: pl.DataFrame, keys: Iterable[Any], places: np.ndarray, largest: float
    ) -> Codes:
        """Each row's key is at its place in `keys`. Returns the keys' numbers."""
        known = self.numbers
        numbers = np.array([known.setdefault(key, len(known)) for key in keys], np.int32)
        self.job.make_room(self.totals, len(known))
        self.job.add_up(batch, numbers[places], largest, self.totals)
        return numbers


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
