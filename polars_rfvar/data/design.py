"""Columns as the terms of a linear model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import groups
from polars_rfvar.data.features import Feature, as_numbers, is_present, kind_of, values_of
from polars_rfvar.errors import InputError, InputTypeError, TooFewRowsError


def _terms(name: str, column: pl.Series) -> Iterator[tuple[str, Floats]]:
    if not is_present(column).all():
        raise InputError(
            f"{name!r} has missing values, which a line cannot use. Fill a copy of it."
        )
    if kind_of(column.dtype) == "number":
        if not np.isfinite(values := as_numbers(column).astype(np.float64)).all():
            raise InputError(f"{name!r} has an infinite value, which a line cannot use.")
        yield name, values
    elif kind_of(column.dtype) == "category":
        levels, texts = Feature.learn(name, column).levels, column.cast(pl.String)
        limits.check(
            len(levels), limits.LINEAR_TERMS, f"levels in {name!r}", "Merge the rare ones."
        )
        if isinstance(column.dtype, pl.Enum):
            levels = tuple(level for level in column.dtype.categories if level in levels)
        for level in levels[1:]:
            yield f"{name}={level}", (texts == level).to_numpy() * 1.0
    else:
        raise InputTypeError(
            f"{name!r} has dtype {column.dtype}. Make a number of it, such as days."
        )


def design_matrix(frame: pl.DataFrame, units: np.ndarray) -> tuple[list[str], Floats, Floats]:
    """Return the terms, their columns centred and scaled, and the matrix that turns coefficients
    on those back. Each term must be told from the others without any one of the rows' `units`."""
    names, columns = ["(intercept)"], [np.ones(frame.height)]
    for name in frame.columns:
        for term, values in _terms(name, values_of(frame, name)):
            names.append(term)
            columns.append(values)
        limits.check(len(names), limits.LINEAR_TERMS, "terms", "Choose fewer columns.")
    if len(names) >= units.max():
        raise TooFewRowsError(
            f"{units.max() + 1} rows or clusters are too few for {len(names)} terms."
        )
    matrix = np.column_stack(columns)
    centres = np.append(0, np.median(matrix[:, 1:], axis=0))
    sizes = np.abs(matrix - centres).max(axis=0)
    matrix = (matrix - centres) / np.where(sizes > 0, sizes, 1)
    basis, triangle = np.linalg.qr(matrix)
    for name, column, left in zip(names, matrix.T, np.abs(triangle.diagonal()), strict=True):
        if left <= 1e-6 * np.linalg.norm(column):
            raise InputError(
                f"The term {name!r} is constant, or follows from those before it. Drop it."
            )
    for unit in np.flatnonzero(np.bincount(units, (basis**2).sum(axis=1)) > 1 - 1e-8):
        if np.linalg.norm(basis[units == unit], 2) > 1 - 1e-8:
            raise TooFewRowsError(
                "One row or cluster alone decides a term, which then has no standard error. Merge "
                "or drop the levels that occur once."
            )
    back = np.diag(1 / sizes)
    back[0, 1:] = -centres[1:] / sizes[1:]
    return names, matrix, back


def levels_of(frame: pl.DataFrame) -> Iterator[tuple[str, dict[Any, np.ndarray]]]:
    """Yield each column whose terms compare groups of rows, with each group's rows."""
    for name in frame.columns:
        column = values_of(frame, name)
        if kind_of(column.dtype) == "category" or column.n_unique() == 2:
            distinct, members = groups.runs_of(column.to_frame())
            yield name, dict(zip(groups.keys_of(distinct), map(np.sort, members), strict=True))
