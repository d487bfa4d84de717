"""The groups that `by=` makes of a frame's rows. Keys are compared as typed values."""

import math
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import Codes, Offsets, offsets_of
from polars_rfvar.data.features import kind_of
from polars_rfvar.errors import InputTypeError

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


def key_names(by: Any) -> list[str]:
    """Read a `by=` option."""
    return list(dict.fromkeys(checks.text("Each name in by", name) for name in checks.as_list(by)))


def _values(column: pl.Series) -> list[Any]:
    """Python's times stop at microseconds, so finer ones are NumPy's."""
    if getattr(column.dtype, "time_unit", "ns") == "ns" and column.dtype.is_temporal():
        ticks = column.to_physical()
        if column.dtype != pl.Date and (ticks % 1000 > 0).any():
            kind: Any = np.datetime64 if column.dtype == pl.Datetime else np.timedelta64
            return [tick if tick is None else kind(tick, "ns") for tick in ticks]
    return column.to_list()


def keys_of(keys: pl.DataFrame) -> list[Any]:
    """Each row's key as users see it: a value, or a tuple of them."""
    rows = zip(*map(_values, keys), strict=True)
    return [row if keys.width > 1 else row[0] for row in rows]


def nanoseconds(value: Any) -> int | None:
    """A time's distance from its origin, or None for another value."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(f"{value.dtype.kind}8[ns]").astype(np.int64))
    if isinstance(value, time):
        value = datetime.combine(_EPOCH, value)
    elif isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value, time())
    if isinstance(value, datetime):  # an hour that a clock repeats has two offsets
        value -= _EPOCH.replace(tzinfo=UTC) if value.tzinfo else _EPOCH
    return value // _MICROSECOND * 1000 if isinstance(value, timedelta) else None


def identity(key: Any) -> Any:
    """Return what is equal, and hashes equally, for the keys of one group and no other."""
    if isinstance(key, tuple | list | dict):
        return tuple(map(identity, key.values() if isinstance(key, dict) else key))
    if (ticks := nanoseconds(key)) is not None:
        return "time", ticks
    return math.nan if key != key else key  # a dict finds NaN only as the same object


def require_comparable(known: pl.DataFrame, keys: pl.DataFrame) -> None:
    def kind(column: pl.Series) -> str | None:
        has_zone, plain = getattr(column.dtype, "time_zone", None), kind_of(column.dtype)
        return "instant" if has_zone else "date" if plain == "datetime" else plain

    for old, new in zip(known, keys, strict=True):
        if kind(old) != kind(new) and old.count() and new.count():
            raise InputTypeError(
                f"The groups' key {old.name!r} had dtype {old.dtype} in training, but here it has "
                f"{new.dtype}, so no group can match. Cast it."
            )


def _grouped(keys: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray, Offsets]:
    """Return the distinct keys in sorted order, the rows in that order, and where each begins."""
    columns = (c.alias(f"key_{index}") for index, c in enumerate(keys))
    plain = pl.DataFrame([c.replace(-0.0, 0.0) if c.dtype.is_float() else c for c in columns])
    groups = plain.with_row_index().group_by(plain.columns).agg("index").sort(plain.columns)
    rows = groups["index"].explode().to_numpy()
    starts = offsets_of(groups["index"].list.len().to_numpy())
    distinct = plain[rows[starts[:-1]]]
    distinct.columns = keys.columns
    return distinct, rows, starts


def runs_of(keys: pl.DataFrame) -> tuple[pl.DataFrame, list[np.ndarray]]:
    """Return the distinct keys in sorted order, and the rows that have each."""
    distinct, rows, starts = _grouped(keys)
    return distinct, np.split(rows, starts[1:-1])


def places_of(keys: pl.DataFrame, n_rows: int) -> tuple[pl.DataFrame, Codes]:
    """Return the distinct keys, and each row's place among them. No columns make one group."""
    places = np.zeros(n_rows, np.int32)
    if not keys.height:
        return keys, places
    distinct, rows, starts = _grouped(keys)
    places[rows] = np.repeat(np.arange(distinct.height), np.diff(starts))
    return distinct, places
