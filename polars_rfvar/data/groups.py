"""The groups that `by=` makes of a frame's rows."""

import math
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of


def key_names(by: Any) -> list[str]:
    """Read a `by=` option."""
    return list(dict.fromkeys(checks.text("Each name in by", name) for name in checks.as_list(by)))


def key_of(values: tuple[Any, ...]) -> Any:
    """Return a group's key for a dict, in which NaN is found only as one and the same object."""
    values = tuple(math.nan if value != value else value for value in values)
    return values if len(values) > 1 else values[0]


def runs_of(keys: pl.DataFrame) -> tuple[pl.DataFrame, list[np.ndarray]]:
    """Return the distinct keys in sorted order, and the rows that have each."""
    columns = (c.alias(f"key_{index}") for index, c in enumerate(keys))
    plain = pl.DataFrame([c.replace(-0.0, 0.0) if c.dtype.is_float() else c for c in columns])
    groups = plain.with_row_index().group_by(plain.columns).agg("index").sort(plain.columns)
    rows = groups["index"].explode().to_numpy()
    starts = offsets_of(groups["index"].list.len().to_numpy())
    distinct = plain[rows[starts[:-1]]]
    distinct.columns = keys.columns
    return distinct, np.split(rows, starts[1:-1])
