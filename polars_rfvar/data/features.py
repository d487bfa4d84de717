"""What a feature is, and how a column of any dtype becomes its numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow.compute as pc
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Mask
from polars_rfvar.data import text
from polars_rfvar.errors import InputError, InputTypeError

_EXACT_INTEGERS, _ROWS_WORTH_A_CAST = 2**53, 3000
_WIDE = (pl.Decimal, pl.Int128, pl.UInt128, pl.Float16, pl.Boolean)
_KIND_OF = {
    pl.Boolean: "number",
    pl.String: "category",
    pl.Categorical: "category",
    pl.Enum: "category",
    pl.Date: "date",
    pl.Datetime: "datetime",
    pl.Duration: "duration",
    pl.Time: "time",
}


def values_of(frame: pl.DataFrame, name: str) -> pl.Series:
    """Return a column without its name, which Polars' own methods may take for a pattern."""
    return frame.get_column(name).alias("values")


def kind_of(dtype: pl.DataType) -> str | None:
    return "number" if dtype.is_numeric() else _KIND_OF.get(dtype.base_type())


def as_numbers(column: pl.Series) -> NDArray[Any]:
    """View a numeric or Boolean column as an array, with NaN for null."""
    return (column.cast(pl.Float64) if isinstance(column.dtype, _WIDE) else column).to_numpy()


def distinct(column: pl.Series) -> list[Any]:
    """The sorted values. Arrow finds them, since Polars' own threads do not survive a fork."""
    values = pc.unique(column.to_arrow()).drop_null()
    return values.take(pc.sort_indices(values)).to_pylist()


def telling_values(column: pl.Series) -> str:
    """Quote a value for a message: of text, those that keep it from being numbers."""
    if kind_of(column.dtype) == "category":
        return checks.listed(text.worst_cells(distinct(column.cast(pl.String))))
    return repr(column.drop_nulls().head(1).to_list()[0])


def is_present(column: pl.Series) -> Mask:
    """False for null and NaN."""
    if column.dtype.is_float():
        return ~np.isnan(as_numbers(column))
    return column.is_not_null().to_numpy() if column.has_nulls() else np.ones(len(column), bool)


def _microseconds(column: pl.Series) -> NDArray[np.float64]:
    unit = getattr(column.dtype, "time_unit", "ns")  # a Time is in nanoseconds
    ticks = column.cast(pl.Int64)
    if column.dtype == pl.Date or unit == "ms":
        return ticks.to_numpy() * (1e3 if unit == "ms" else 86_400e6)
    if unit == "us":
        return ticks.to_numpy()
    return (ticks // 1000).to_numpy() + (ticks % 1000).to_numpy() / 1000


@dataclass(frozen=True)
class Feature:
    """A feature as it was in training."""

    name: str
    kind: str
    levels: tuple[str, ...] = ()  # sorted; a level's code is its position plus one
    origin: int = 0  # taken from integers that are too large for a float to tell apart
    time_zone: str | None = None

    def __post_init__(self) -> None:
        valid = self.kind in (*_KIND_OF.values(), "empty") and abs(self.origin) < 2**127
        valid &= (self.kind == "category") == bool(self.levels)
        if not valid or len(set(self.levels)) < len(self.levels):
            raise InputError(f"The feature {self.name!r} is not valid.")

    @classmethod
    def learn(cls, name: str, column: pl.Series) -> Feature:
        kind = kind_of(column.dtype)
        text.warn_of_no_name(name, column, is_empty := not is_present(column).any())
        if is_empty:
            return cls(name, "empty")
        if kind is None:
            raise InputTypeError(
                f"The feature {name!r} has dtype {column.dtype}, which a tree cannot split. "
                "Unpack it into plain columns, or leave it out with features=."
            )
        if kind == "category":
            levels = distinct(column.cast(pl.String))
            limits.check(len(levels), limits.LEVELS, f"levels in {name!r}", "Leave it out.")
            if column.dtype == pl.String:
                text.refuse_disguised(name, levels, column.count(), "feature")
                text.warn_of_near_duplicates(name, levels, "feature")
            return cls(name, kind, tuple(levels))
        if column.dtype.is_integer() and _is_huge(column):
            present = column.drop_nulls().sort()
            return cls(name, kind, origin=present[len(present) // 2])
        return cls(name, kind, time_zone=getattr(column.dtype, "time_zone", None))

    @property
    def n_codes(self) -> int:
        """The levels plus one for missing, or 0 if the feature is ordered."""
        return len(self.levels) + 1 if self.levels else 0

    @cached_property
    def is_plain(self) -> bool:
        """Whether its floats are read as they are."""
        return self.kind == "number" and not self.origin

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.levels)

    @cached_property
    def _code_of(self) -> dict[str | None, int]:
        return {level: code for code, level in enumerate(self.levels, 1)}

    def _codes(self, column: pl.Series) -> NDArray[Any]:
        """A cast is faster for each row, but is slow to start, and first reads every level."""
        if len(column) > _ROWS_WORTH_A_CAST + len(self.levels):
            return column.cast(self._enum, strict=False).to_physical().to_numpy() + np.float32(1)
        return np.array(list(map(self._code_of.get, column.to_list())), np.float32)

    def numbers(self, column: pl.Series) -> NDArray[Any]:
        """Return values to compare with thresholds, or level codes. Missing or unseen is NaN."""
        kind = kind_of(column.dtype)
        if kind == self.kind == "number":
            return self._from_origin(column) if self.origin else as_numbers(column)
        if kind == self.kind == "category":
            return self._codes(column)
        if self.kind == "empty" or not is_present(column).any():
            return np.full(len(column), np.nan)
        if {kind, self.kind} <= {"date", "datetime"}:
            return _microseconds(self._on_own_clock(column))
        if kind == self.kind:
            return _microseconds(column)
        raise InputTypeError(
            f"The feature {self.name!r} was a {self.kind} in training, but here it has dtype "
            f"{column.dtype}, with values such as {telling_values(column)}. "
            "Cast or parse it to match."
        )

    def _from_origin(self, column: pl.Series) -> NDArray[Any]:
        if column.dtype.is_float() or column.dtype == pl.UInt128:
            return as_numbers(column) - float(self.origin)
        return as_numbers(column.cast(pl.Int128) - pl.Series([self.origin], dtype=pl.Int128))

    def _on_own_clock(self, column: pl.Series) -> pl.Series:
        zone = getattr(column.dtype, "time_zone", None)
        if (zone is None) == (self.time_zone is None):
            return column
        if column.dtype == pl.Date:
            return column.cast(pl.Datetime("ms")).dt.replace_time_zone(self.time_zone)
        if self.kind == "date":
            return column.dt.replace_time_zone(None)
        raise InputTypeError(
            f"The feature {self.name!r} had time zone {self.time_zone} in training and has {zone} "
            "here, so the two clocks cannot be compared. Say what is meant with "
            ".dt.replace_time_zone(...)."
        )


def _is_huge(column: pl.Series) -> bool:
    extremes: list[Any] = [column.min(), column.max()]
    return max(map(abs, extremes)) > _EXACT_INTEGERS and extremes[1] < 2**126
