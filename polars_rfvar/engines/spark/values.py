"""Convert between Spark's columns and Polars'."""

from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from polars_rfvar import extras
from polars_rfvar.data import frames

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, Window
else:
    _sql = extras.require("pyspark.sql", "spark")
    Column, DataFrame, Window = _sql.Column, _sql.DataFrame, _sql.Window

__all__ = ["Column", "DataFrame", "Window"]
functions = extras.require("pyspark.sql.functions", "spark")
arrow_types = extras.require("pyspark.sql.pandas.types", "spark")
_UNREADABLE = "interval", "yearmonthinterval", "variant"


def column(name: str) -> Any:
    return functions.col("`" + name.replace("`", "``") + "`")


def named(names: list[str]) -> list[Any]:
    """The columns, spelled as given, whatever their case in the frame."""
    return [column(name).alias(name) for name in names]


def _portable(column: pl.Series) -> pa.Array:
    """Spark has no unsigned integers, and no categories."""
    if column.dtype == pl.List:
        lists = column.rechunk().to_arrow()
        return pa.ListArray.from_arrays(lists.offsets, _portable(pl.Series(lists.values)))
    if column.dtype.is_unsigned_integer():
        column = column.cast(pl.Int64)
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return (
        column.cast(pl.String).to_arrow().cast(pa.string())
        if is_text
        else column.rechunk().to_arrow()
    )


def as_struct(columns: list[pl.Series], prefix: str = "") -> pa.Array:
    names = [prefix + column.name for column in columns]
    return pa.StructArray.from_arrays(list(map(_portable, columns)), names)


def local(frame: DataFrame) -> pl.DataFrame:
    return frames.from_arrow(frame.toArrow())


def schema_of(frame: DataFrame) -> pl.Schema:
    """A column that Arrow cannot hold is an Object, which is refused only if it is used."""
    fields = frame.schema.fields
    plain = [field for field in fields if not field.dataType.typeName().startswith(_UNREADABLE)]
    once = {field.name: index for index, field in enumerate(plain)}
    empty = frame.sparkSession.createDataFrame([], type(frame.schema)(plain)).limit(0).toArrow()
    known = frames.from_arrow(empty.select(list(once.values()))).schema
    return pl.Schema({field.name: known.get(field.name, pl.Object()) for field in fields})


def spelled(frame: DataFrame, names: list[str]) -> list[str]:
    """The frame's columns, spelled as `names` are. Spark ignores case."""
    wanted = {name.lower(): name for name in names}
    return [c if c in names else wanted.get(c.lower(), c) for c in frame.columns]
