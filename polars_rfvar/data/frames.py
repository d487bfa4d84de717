"""Eager and lazy Polars frames, alike."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError, InputTypeError

Frame = TypeVar("Frame", bound=pl.DataFrame | pl.LazyFrame)
AnyFrame = pl.DataFrame | pl.LazyFrame
_ROWS_A_BATCH = 65_536
_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])


def column(name: str) -> pl.Expr:
    """Refer to a column whose name may look like a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def collect(frame: Any, names: Sequence[str], role: str = "feature") -> pl.DataFrame:
    """Return just the named columns of an eager or lazy frame, or of a source."""
    checks.require_columns(names, names_of(frame := as_polars(frame)), role)
    names = list(dict.fromkeys(names))
    if isinstance(frame, Source):
        return frame.collect(names)
    if isinstance(frame, pl.LazyFrame):
        return frame.select(map(column, names)).collect()
    return pl.DataFrame({name: frame.get_column(name) for name in names})


def in_any_order(frame: Any, names: Sequence[str]) -> pl.DataFrame:
    """Like `collect`, but sorted, so that the frame's own order cannot matter."""
    rows = collect(frame, names)
    keys = [column(name) for name, dtype in rows.schema.items() if not dtype.is_nested()]
    return rows.sort(keys, nulls_last=True) if keys else rows


def names_of(frame: Any) -> list[str]:
    return frame.columns if isinstance(frame, pl.DataFrame) else schema_of(frame).names()


def with_text_categories(column: Any) -> Any:
    """Spell a pandas column's categories, since Polars would take numbered ones for quantities."""
    if column.dtype.name != "category":
        return column
    return column.cat.rename_categories(
        lambda label: checks.number_text(label) if isinstance(label, float) else str(label)
    )


def as_polars(table: Any) -> Any:
    """Convert a pandas frame or an Arrow table. Anything else is returned as it is."""
    if isinstance(table, AnyFrame) or hasattr(type(table), "sparkSession"):  # it may not fit
        return table
    if not hasattr(table, "__arrow_c_stream__") or getattr(table, "ndim", 2) != 2:
        return table
    if hasattr(table, "isetitem"):  # pandas need not be installed
        table = table.copy(deep=False)
        for index in range(table.shape[1]):
            table.isetitem(index, with_text_categories(table.iloc[:, index]))
    try:
        return pl.DataFrame(table)
    except (pa.ArrowException, pl.exceptions.PolarsError, ValueError) as error:
        raise InputTypeError(
            f"Polars cannot read this table: {error}. Give each column its own name and one type, "
            "or drop it."
        ) from None


def schema_of(frame: Any) -> pl.Schema:
    if not isinstance(frame := as_polars(frame), AnyFrame | Source):
        kind = f"{type(frame).__module__.split('.')[0]}.{type(frame).__name__}"
        raise InputTypeError(
            "Expected a Polars DataFrame or LazyFrame, a pandas frame or an Arrow table, not "
            f"{kind}. Convert it with pl.DataFrame(...) or, for Spark, use polars_rfvar.spark."
        )
    return frame.collect_schema()


def eager(frame: Any) -> pl.DataFrame:
    schema_of(frame)
    return frame.collect() if isinstance(frame, pl.LazyFrame) else frame


def height_of(frame: Any) -> int:
    frame = as_polars(frame)
    return (
        frame.select(pl.len()).collect().item() if isinstance(frame, pl.LazyFrame) else frame.height
    )


def batches(frame: AnyFrame, names: list[str]) -> Iterable[pl.DataFrame]:
    names = list(dict.fromkeys(names))
    if isinstance(frame, pl.DataFrame):
        return collect(frame, names).iter_slices(_ROWS_A_BATCH)
    collect(frame.clear(), names)  # an absent column gets our message
    return frame.select(map(column, names)).collect_batches(chunk_size=_ROWS_A_BATCH)


def series_of(name: str, array: pa.Array) -> pl.Series:
    """By the capsule, since Polars 1.36 garbles a large list of text that it is handed directly."""
    return pl.Series(SimpleNamespace(__arrow_c_array__=array.__arrow_c_array__)).alias(name)


def as_lists(sizes: np.ndarray, values: pl.Series) -> pl.Series:
    """Cut values into consecutive lists."""
    lists = pa.LargeListArray.from_arrays(offsets_of(sizes), values.rechunk().to_arrow())
    return series_of("", lists)


def _records(array: pa.Array, dtype: Any) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], dtype)[array.offset : array.offset + len(array)]


def readable(array: pa.Array) -> pa.Array:
    """Convert the types that Polars cannot read. An engine's time zone is a setting, so it goes."""
    kind = array.type
    if kind == pa.month_day_nano_interval():
        parts = _records(array, _INTERVAL)
        days = parts["months"].astype(np.int64) * 30 + parts["days"]  # as DuckDB compares them
        micros = days * 86_400_000_000 + parts["nanoseconds"] // 1000
        return pa.array(micros, pa.duration("us"), mask=array.is_null().to_numpy(False))
    if pa.types.is_timestamp(kind) and kind.tz:
        return array.view(pa.timestamp(kind.unit, "UTC"))
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        starts = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        return pa.LargeListArray.from_arrays(
            starts, readable(array.flatten()), mask=array.is_null()
        )
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            list(map(readable, array.flatten())), kind.names, mask=array.is_null()
        )
    if not isinstance(kind, pa.BaseExtensionType):
        return array
    if kind.extension_name in ("arrow.bool8", "arrow.uuid"):
        values = array.to_pylist()
        return pa.array(
            [value if isinstance(value, bool | None) else str(value) for value in values]
        )
    if getattr(kind, "type_name", "") == "hugeint":
        return array.storage.view(pa.decimal128(38, 0))
    return array.storage


def from_arrow(table: pa.Table) -> pl.DataFrame:
    columns = zip(table.column_names, table.columns, strict=True)
    return pl.DataFrame([series_of(name, readable(own.combine_chunks())) for name, own in columns])


def require_rows(frame: pl.DataFrame | Source) -> None:
    if not frame.height:
        raise InputError("The frame is empty: it has no rows. Check the filters that made it.")
