"""Attach a scorer's columns to an eager frame, a lazy one or an expression."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import table
from polars_rfvar.errors import InputError, InputTypeError

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
AnyFrame = pl.DataFrame | pl.LazyFrame
HIDDEN = "__polars_rfvar_other"  # the second row of a contrast
_RESULT = "__polars_rfvar_result"


class Scorer(ABC):
    """Turns a batch of rows into new columns. Every engine calls one of these."""

    inputs: list[str]
    schema: dict[str, pl.DataType]

    @abstractmethod
    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]: ...

    def expression(self, prefix: str = "") -> pl.Expr:
        """Return the new columns as one struct."""
        dtype = pl.Struct({prefix + name: kind for name, kind in self.schema.items()})

        def score(rows: pl.Series) -> pl.Series:
            return pl.DataFrame(prefixed(self(rows.struct.unnest()), prefix)).to_struct()

        inputs = pl.struct(map(table.column, self.inputs))
        return inputs.map_batches(score, dtype, is_elementwise=True)


def floats(names: Sequence[str]) -> dict[str, pl.DataType]:
    return dict.fromkeys(names, pl.Float64())


def prefixed(columns: list[pl.Series], prefix: str) -> list[pl.Series]:
    return [column.alias(prefix + column.name) for column in columns] if prefix else columns


def refuse_clashes(present: Sequence[str], outputs: Sequence[str], prefix: str) -> None:
    if not isinstance(prefix, str):
        raise InputTypeError(f"prefix must be text, not {prefix!r}.")
    if clashes := sorted({prefix + name for name in outputs}.intersection(present)):
        raise InputError(
            f"The frame already has the column {checks.listed(clashes)}, and nothing is "
            "overwritten. Rename it or, in a row-wise verb, pass prefix=."
        )


def attach(frame: Frame, scorer: Scorer, prefix: str) -> Frame:
    """Return the frame with the scorer's columns. A lazy frame stays lazy, and streams."""
    names = table.names_of(frame)
    checks.require_columns(scorer.inputs, names, "feature")
    refuse_clashes(names, list(scorer.schema), prefix)
    if isinstance(frame, pl.DataFrame):
        return frame.hstack(prefixed(scorer(frame), prefix))
    return frame.with_columns(scorer.expression(prefix).alias(_RESULT)).unnest(_RESULT)
