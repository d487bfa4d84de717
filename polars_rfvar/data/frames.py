"""Eager and lazy Polars frames, alike."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import checks
from polars_rfvar.arrays import offsets_of
from polars_rfvar.errors import InputError, InputTypeError

Frame = TypeVar("Frame", bound=pl.DataFrame | pl.LazyFrame)
AnyFrame = pl.DataFrame | pl.LazyFrame
_ROWS_A_BATCH = 65_536


def column(name: str) -> pl.Expr:
    """Refer to a column whose name may look like a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def collect(frame: Any, names: Sequence[str], role: str = "feature") -> pl.DataFrame:
    """Return just the named columns of an eager or lazy frame."""
    checks.require_columns(names, names_of(frame), role)
    names = list(dict.fromkeys(names))
    if isinstance(frame, pl.LazyFrame):
        return frame.select(map(column, names)).collect()
    return pl.DataFrame({name: frame.get_column(name) for name in names})


def names_of(frame: Any) -> list[str]:
    return frame.columns if isinstance(frame, pl.DataFrame) else schema_of(frame).names()


def schema_of(frame: Any) -> pl.Schema:
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise InputTypeError(
            f"Expected a Polars DataFrame or LazyFrame, not {type(frame).__name__}. "
            "Convert it with pl.DataFrame(...)."
        )
    return frame.collect_schema()


def eager(frame: Any) -> pl.DataFrame:
    schema_of(frame)
    return frame.collect() if isinstance(frame, pl.LazyFrame) else frame


def height_of(frame: AnyFrame) -> int:
    return (
        len(frame) if isinstance(frame, pl.DataFrame) else frame.select(pl.len()).collect().item()
    )


def batches(frame: AnyFrame, names: list[str]) -> Iterable[pl.DataFrame]:
    names = list(dict.fromkeys(names))
    if isinstance(frame, pl.DataFrame):
        return collect(frame, names).iter_slices(_ROWS_A_BATCH)
    collect(frame.clear(), names)  # an absent column gets our message
    return frame.select(map(column, names)).collect_batches(chunk_size=_ROWS_A_BATCH)


def as_lists(sizes: np.ndarray, values: pl.Series) -> pl.Series:
    """Cut values into consecutive lists."""
    return pl.Series(pa.LargeListArray.from_arrays(offsets_of(sizes), values.rechunk().to_arrow()))


def require_rows(frame: pl.DataFrame) -> None:
    if frame.is_empty():
        raise InputError("The frame is empty: it has no rows. Check the filters that made it.")
