"""A forest for each group, in one table that other engines may change the keys' types of."""

import json
from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from polars_rfvar.data import frames, groups
from polars_rfvar.storage.files import Stored
from polars_rfvar.storage.header import damaged, require

_LOST = "a group is lost or changed"


def _spelled(value: Any) -> Any:
    """A time is its microseconds, which every engine keeps, and then its nanoseconds."""
    ticks = groups.nanoseconds(value)
    return str(value) if ticks is None else list(divmod(ticks, 1000))


def _spellings(keys: pl.DataFrame) -> list[list[Any]]:
    rows = (key if keys.width > 1 else (key,) for key in groups.keys_of(keys))
    return [list(map(_spelled, row)) for row in rows]


def is_grouped(table: Stored) -> bool:
    return "group_check" in table.column_names


def joined(keys: pl.DataFrame, tables: list[pa.Table]) -> pa.Table:
    owners = [index for index, table in enumerate(tables) for _ in range(table.num_rows)]
    keys = keys.cast({pl.Categorical: pl.String, pl.Enum: pl.String})
    zones = [getattr(dtype, "time_zone", None) for dtype in keys.dtypes]
    checks = [json.dumps([len(tables), key, zones]) for key in _spellings(keys)]
    table = pa.concat_tables(tables).append_column("group", keys[owners].to_struct().to_arrow())
    return table.append_column("group_check", pa.array([checks[index] for index in owners]))


def _restored(column: pl.Series, stored: list[Any], zone: str | None) -> pl.Series:
    """Check a key against what was stored, and put back its zone and any nanoseconds."""
    for (found,), own in zip(_spellings(column.to_frame()), stored, strict=True):
        require(found[:1] == own[:1] if isinstance(own, list) else found == own, _LOST)
    unit: Any = getattr(column.dtype, "time_unit", "ns")
    ticks = column.to_physical()
    if any(isinstance(own, list) and own[1] for own in stored):
        exact = [own[0] * 1000 + own[1] if isinstance(own, list) else None for own in stored]
        unit, ticks = "ns", pl.Series(column.name, exact)
    kinds = {
        pl.Datetime: pl.Datetime(unit, zone),
        pl.Duration: pl.Duration(unit),
        pl.Time: pl.Time(),
    }
    dtype = next((own for kind, own in kinds.items() if column.dtype == kind), None)
    return column if dtype is None else ticks.cast(dtype)


def parted(table: pa.Table) -> tuple[pl.DataFrame, Iterator[pa.Table]]:
    """Undo `joined`."""
    require({"group", "group_check"} <= set(table.column_names), "it has no group column")
    index = frames.from_arrow(table.select(["group", "group_check"])).with_row_index()
    found = index.group_by("group", "group_check").agg("index")
    found = found.sort("group", "group_check")
    keys = found["group"].struct.unnest()
    require(found.height, _LOST)
    try:
        counts, stored, *zones = map(list, zip(*map(json.loads, found["group_check"]), strict=True))
        require(set(counts) == {found.height}, _LOST)
        if zones:
            columns = map(list, zip(*stored, strict=True))
            keys = pl.DataFrame(list(map(_restored, keys, columns, zones[0][0], strict=True)))
        elif not any(dtype.is_temporal() for dtype in keys.dtypes):  # version 1 kept their text
            require(stored == list(map(str, keys.iter_rows())), _LOST)
    except (TypeError, LookupError, ValueError) as error:
        raise damaged(_LOST) from error
    return keys, (table.take(rows.to_numpy()) for rows in found["index"])
