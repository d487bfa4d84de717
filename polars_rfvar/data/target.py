"""What is predicted: a number, a class, or the time to an event."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow.compute as pc

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import text
from polars_rfvar.data.features import as_numbers, distinct, kind_of
from polars_rfvar.errors import InputError, InputTypeError

TASKS = ("regression", "classification", "survival")
LABEL_DTYPES = {
    dtype.__name__: dtype
    for dtype in (
        *(pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Float32, pl.Float64),
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
    )
}


@dataclass(frozen=True)
class Target:
    """The target as it was in training."""

    name: str
    task: str
    event: str | None = None
    classes: tuple[Any, ...] = ()  # in the trees' order, which does not depend on their names
    dtype: str | None = None
    enum_levels: tuple[str, ...] = ()
    centre: float = 0.0  # arithmetic is on (value - centre) / unit, which cannot overflow
    unit: float = 1.0
    horizon: float | None = None  # the last event time

    @property
    def many_classes(self) -> bool:
        """With two classes, a leaf holds one number: the share of the second."""
        return len(self.classes) > 2

    @cached_property
    def labels(self) -> pl.Series:
        """The classes in the target's dtype."""
        dtype = pl.Enum(self.enum_levels) if self.dtype == "Enum" else LABEL_DTYPES[str(self.dtype)]
        return pl.Series("class", self.classes, dtype=dtype)

    @cached_property
    def label_names(self) -> dict[str, int]:
        """Each class as text, in sorted order, with its position in `classes`."""
        names = self.labels.cast(pl.String)
        keys = self.labels.to_physical().to_list() if self.enum_levels else self.classes
        return {names[index]: index for index in sorted(range(len(keys)), key=keys.__getitem__)}

    @property
    def sorted_classes(self) -> list[Any]:
        return [self.classes[index] for index in self.label_names.values()] if self.classes else []

    def find_class(self, label: Any) -> int:
        if not self.classes:
            raise InputError(f"label= is for classifiers, but this forest's task is {self.task}.")
        if label in self.classes:
            return self.classes.index(label)
        if isinstance(label, str) and label in self.label_names:
            return self.label_names[label]
        hint = checks.suggestion(str(label), self.label_names)
        raise InputError(
            f"label={label!r} is not a class of {self.name!r}.{hint} "
            f"The classes are {checks.listed(self.sorted_classes)}."
        )

    def outcomes(self, column: pl.Series) -> Floats:
        """Return a column with no missing values as numbers, times or positions in `classes`."""
        if self.task != "classification":
            return _quantities(self.name, column, self.task)
        as_text = kind_of(self.labels.dtype) == "category"
        known = self.labels.cast(pl.String) if as_text else self.labels
        if kind_of(column.dtype) != kind_of(known.dtype):
            raise InputTypeError(
                f"The target {self.name!r} had dtype {self.dtype} in training, but here it has "
                f"{column.dtype}. Cast it to match."
            )
        if as_text:
            column = column.cast(known.dtype)
        elif column.dtype != known.dtype:
            column, known = column.cast(pl.Float64), known.cast(pl.Float64)
        positions = pl.Series(pc.index_in(column.to_arrow(), known.to_arrow()))
        if positions.has_nulls():
            unknown = column.filter(positions.is_null()).unique(maintain_order=True)
            hint = checks.suggestion(str(unknown[0]), self.label_names)
            raise InputError(
                f"The target {self.name!r} has classes that training did not: "
                f"{checks.listed(unknown)}.{hint} Filter those rows out, or refit."
            )
        return positions.to_numpy().astype(np.float64)


def choose_task(column: pl.Series, task: str | None, event: str | None) -> str:
    """Check the task against the target's dtype, or infer it."""
    if task is not None:
        checks.one_of("task", task, TASKS)
    if task is not None and (task == "survival") != (event is not None):
        raise InputError("task='survival' and event= go together: event names the 0/1 column.")
    if event is not None:
        return "survival"
    is_label = kind_of(column.dtype) == "category" or column.dtype == pl.Boolean
    return task or ("classification" if is_label else "regression")


def learn_classes(name: str, column: pl.Series, task_was_given: bool) -> Target:
    """Describe a classifier's target, with its classes in sorted order."""
    dtype = column.dtype
    if dtype.base_type().__name__ not in LABEL_DTYPES:
        raise InputTypeError(f"The target {name!r} has dtype {dtype}. Cast it to String.")
    labels = distinct(column.cast(pl.String) if kind_of(dtype) == "category" else column)
    if dtype == pl.String:
        if not task_was_given:
            text.check_classes(name, labels, len(column))
        text.warn_of_near_duplicates(name, labels, "target")
    limits.check(len(labels), limits.CLASSES, f"classes in {name!r}", "Merge the rare ones.")
    if len(labels) < 2:
        raise InputError(
            f"The target {name!r} has only one class, {labels[0]!r}. A classifier needs two."
        )
    if dtype.is_float():
        _quantities(name, column, "classification")
    levels = tuple(dtype.categories) if isinstance(dtype, pl.Enum) else ()
    return Target(name, "classification", None, tuple(labels), dtype.base_type().__name__, levels)


def _quantities(name: str, column: pl.Series, task: str) -> Floats:
    if kind_of(column.dtype) != "number":
        fix = "Convert it with .dt.total_days() or the like" if column.dtype.is_temporal() else None
        raise InputTypeError(
            f"The target {name!r} has dtype {column.dtype}, with values such as "
            f"{column.head(1).to_list()[0]!r}, but {task} needs numbers. {fix or 'Cast it'}."
        )
    values = as_numbers(column).astype(np.float64) + 0.0  # adding 0 turns -0.0 into 0.0
    largest = np.abs(values).max()
    if largest > limits.TARGET_SIZE:
        found = "an infinite value" if np.isinf(largest) else f"a value past {limits.TARGET_SIZE}"
        raise InputError(f"The target {name!r} has {found}. Drop or cap those rows.")
    if task == "survival" and values.min() < 0:
        raise InputError(
            f"The time {name!r} has a negative value, {values.min():g}. "
            "Times run from 0; correct or drop those rows."
        )
    return values


def read_events(name: str, column: pl.Series) -> Floats:
    """Return 1 where the event happened and 0 where the time is censored."""
    if kind_of(column.dtype) == "number":
        events = as_numbers(column).astype(np.float64)
        column = column.filter(pl.Series((events != 0) & (events != 1)))
        if column.is_empty():
            return events
    raise InputError(
        f"The event column {name!r} must be Boolean or 0/1, but it holds "
        f"{column.head(1).to_list()[0]!r}. Write it as a comparison that is true for an event."
    )
