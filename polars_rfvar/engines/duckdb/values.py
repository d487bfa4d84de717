"""Convert between DuckDB's Arrow values and Polars, and write names safely into SQL."""

import json
import re
import string
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of
from polars_rfvar.data import frames
from polars_rfvar.errors import InputTypeError
from polars_rfvar.jobs.shapes import COMPUTED, Schema

ALWAYS_THERE = "__rf_one"
PACKED = "STRUCT(numbers DOUBLE[], texts VARCHAR[])"  # a row of any result, in one type
_SENT_BOOLEAN = pa.decimal128(37, 36)
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_SQL_TYPES = {
    "Boolean": "BOOLEAN",
    "Float32": "FLOAT",
    "Float64": "DOUBLE",
    "Binary": "BLOB",
    **{"Date": "DATE", "Time": "TIME", "Datetime": "TIMESTAMP"},
    **{"Int8": "TINYINT", "Int16": "SMALLINT", "Int32": "INTEGER", "Int64": "BIGINT"},
    **{"UInt8": "UTINYINT", "UInt16": "USMALLINT", "UInt32": "UINTEGER", "UInt64": "UBIGINT"},
}


def folded(name: str) -> str:
    """DuckDB ignores the case of ASCII letters in names, and of no others."""
    return name.translate(_LOWER)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str | None) -> str:
    return "NULL" if text is None else "'" + checks.text("A name", text).replace("'", "''") + "'"


def source_name(name: str) -> str:
    """Spell a table or a file for a FROM clause. Dots and double quotes are syntax, if they can be.

    `query_table` would do it, but DuckDB 1 loses a quote within a name there.
    """
    checks.text("A table's name", name)
    part = r'"(?:[^"]|"")+"|[^".]+'
    if not re.fullmatch(rf"({part})(\.({part})){{0,2}}", name):
        return quoted(name)
    return ".".join(own if own[0] == '"' else quoted(own) for own in re.findall(part, name))


def sql_type(dtype: Any) -> str:
    if isinstance(dtype, pl.List):
        return f"{sql_type(dtype.inner)}[]"
    if isinstance(dtype, pl.Struct):
        return f"STRUCT({', '.join(f'{quoted(f.name)} {sql_type(f.dtype)}' for f in dtype.fields)})"
    if getattr(dtype, "time_zone", None):
        return "TIMESTAMPTZ"
    return _SQL_TYPES.get(dtype.base_type().__name__, "VARCHAR")


def single(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def speller(names: Sequence[str]) -> Callable[[Any], Any]:
    """Return what spells a name, or each in a list, as `names` do where it differs only in case."""
    spelled = {folded(name): name for name in names} | {n: n for n in names}

    def spell(given: Any) -> Any:
        if isinstance(given, list):
            return list(map(spell, given))
        return (
            spelled.get(given, spelled.get(folded(given), given))
            if isinstance(given, str)
            else given
        )

    return spell


def _respelled(sides: pa.Array, spell: Callable[[Any], Any]) -> pa.Array:
    def one(side: pa.Array) -> pa.Array:
        if pa.types.is_struct(side.type):
            return pa.StructArray.from_arrays(side.flatten(), spell(side.type.names))
        # A NULL means that the side was not given, whatever type DuckDB chose for it.
        return pa.nulls(len(side)) if side.null_count == len(side) else side

    return pa.StructArray.from_arrays(list(map(one, sides.flatten())), sides.type.names)


@cache
def _sent_values() -> list[pa.Scalar]:
    return [pa.scalar(value, _SENT_BOOLEAN) for value in (0, 1)]


def _with_booleans(array: pa.Array) -> pa.Array:
    """Undo the macro `_rf_sent`."""
    kind = array.type
    if kind == _SENT_BOOLEAN:
        is_false, is_true = (pc.equal(array, value) for value in _sent_values())
        return is_true if pc.or_(is_false, is_true).false_count == 0 else array
    if pa.types.is_struct(kind):
        parts = list(map(_with_booleans, array.flatten()))
        return pa.StructArray.from_arrays(parts, kind.names, mask=array.is_null())
    if isinstance(kind, pa.ListType | pa.LargeListType) and kind.value_type == _SENT_BOOLEAN:
        starts = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        cells = _with_booleans(array.flatten())
        return pa.LargeListArray.from_arrays(starts, cells, mask=array.is_null())
    return array


class _Layout(NamedTuple):
    names: list[str]
    places: list[int]  # among a struct's fields
    to_convert: list[int]


@lru_cache(64)
def _layout(kind: pa.StructType, names: tuple[str, ...] | None) -> _Layout:
    """It is the same for each chunk of a query."""
    places = {name: place for place, name in enumerate(kind.names) if name != ALWAYS_THERE}
    if names is not None:
        by_fold = {folded(name): place for name, place in places.items()}
        matched = {name: places.get(name, by_fold.get(folded(name))) for name in names}
        found = {name: place for name, place in matched.items() if place is not None}
        # If one is absent, its near misses stay, for the verb's error to name.
        near = {checks.fold(name) for name in matched.keys() - found.keys()}
        places = {
            n: place for n, place in places.items() if near and checks.fold(n) in near
        } | found
    kinds = enumerate(kind.field(place).type for place in places.values())
    to_convert = [
        index
        for index, own in kinds
        if not pa.types.is_floating(own) and not pa.types.is_integer(own)
    ]
    return _Layout(list(places), list(places.values()), to_convert)


def frame_of(rows: pa.Array, names: Sequence[str] | None = None) -> pl.DataFrame:
    """Return a struct's fields, or those that match `names`, which then spell them."""
    if not pa.types.is_struct(rows.type):
        raise InputTypeError(
            f"Expected a whole row, but got {rows.type}. Pass the table's alias, as in "
            "rf_predict('m', t) FROM listings t, and let no column share the alias's name."
        )
    layout = _layout(rows.type, names if names is None else tuple(names))
    # Only these fields are touched: Arrow aborts on some that DuckDB makes, such as a UNION.
    take = partial(pc.struct_field, rows) if rows.null_count else rows.field
    arrays = list(map(take, layout.places))
    for index in layout.to_convert:
        if names is not None and layout.names[index] == COMPUTED:
            arrays[index] = _respelled(arrays[index], speller(names))
        arrays[index] = _with_booleans(frames.readable(arrays[index]))
    if not arrays:
        return pl.DataFrame()
    return frames.series_of("", pa.StructArray.from_arrays(arrays, layout.names)).struct.unnest()


def listed_rows(lists: pa.ChunkedArray) -> pa.Array:
    """Open the one list that an aggregate made. It is null if there were no rows."""
    return single(lists).flatten()


def as_lists(sizes: Any, rows: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets_of(sizes), rows)


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        return pl.Series(map(json.dumps, column.to_list()), dtype=pl.String)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds().cast(pl.String) + " microseconds"
    return column.cast(pl.String)


def pack(schema: Schema, columns: list[pl.Series]) -> pa.Array:
    """Floats cross as they are, and anything else as text that the query casts back."""
    n_rows = len(columns[0])
    numbers = [c.to_numpy() for c in columns if schema[c.name] == pl.Float64]
    texts = [_as_text(c).rechunk().to_arrow() for c in columns if schema[c.name] != pl.Float64]
    cells = [
        pa.array(np.array(numbers, np.float64).T.ravel(), from_pandas=True),  # NaN becomes null
        pa.concat_arrays(texts or [pa.nulls(0, pa.large_string())]),
    ]
    if len(texts) > 1:
        cells[1] = cells[1].take(np.arange(len(cells[1])).reshape(len(texts), n_rows).T.ravel())
    starts = (np.arange(n_rows + 1) * len(part) for part in (numbers, texts))
    lists = list(map(pa.LargeListArray.from_arrays, starts, cells, strict=True))
    return pa.StructArray.from_arrays(lists, ["numbers", "texts"])


def as_struct(columns: Iterable[pl.Series]) -> pa.Array:
    series = list(columns)
    arrays = [column.rechunk().to_arrow() for column in series]
    return pa.StructArray.from_arrays(arrays, [column.name for column in series])
