"""Read a column of the outcome as numbers, and find the scale to work with them on."""

import numpy as np
import polars as pl

from polars_rfvar import limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data.features import as_numbers, kind_of, telling_values, values_of
from polars_rfvar.errors import InputError, InputTypeError


def read_numbers(rows: pl.DataFrame, name: str, task: str, role: str = "target") -> Floats:
    column = values_of(rows, name)
    if kind_of(column.dtype) != "number":
        fix = "Convert it with .dt.total_days() or the like" if column.dtype.is_temporal() else None
        raise InputTypeError(
            f"The {role} {name!r} has dtype {column.dtype}, with values such as "
            f"{telling_values(column)}, but {task} needs numbers. {fix or 'Cast it'}."
        )
    values = as_numbers(column).astype(np.float64) + 0.0  # adding 0 turns -0.0 into 0.0
    largest = np.abs(values).max()
    if largest > limits.TARGET_SIZE:
        found = "an infinite value" if np.isinf(largest) else f"a value past {limits.TARGET_SIZE}"
        raise InputError(f"The {role} {name!r} has {found}. Drop or cap those rows.")
    return values


def plain_bounds(values: Floats) -> tuple[float | None, float | None]:
    """Return the floor and the ceiling that an outcome plainly has.

    An end at which rows pile up is one. So is 0, if no value is beyond it, and 1 for shares.
    """
    distinct, counts = np.unique(values, return_counts=True)
    low, high = float(distinct[0]), float(distinct[-1])
    piled = max(10, len(values) / 20, 2 * np.median(counts) * (len(counts) > 7))
    floor = 0.0 if low >= 0 else None
    ceiling = 0.0 if high <= 0 else 1.0 if low >= 0 and 0.9 < high <= 1 else None
    at_low, at_high = counts[[0, -1]] >= piled
    return low if at_low else floor, high if at_high else ceiling


def centre_and_unit(values: Floats) -> tuple[float, float]:
    """Return a median, and a power of two that no value is further from it than."""
    centre = float(np.partition(values, len(values) // 2)[len(values) // 2])
    spread = max(float(np.abs(values - centre).max()), 1e-300)
    return centre, 2.0 ** np.frexp(spread)[1].item()
