"""The shapes of work. A verb plans a job of one shape, and each engine runs each shape once."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.data.frames import collect
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError

Schema = dict[str, Any]
COMPUTED = "__rf_computed"  # an input: a struct of the options that take expressions, evaluated
CELLS = "__rf_cells"  # the column of a reference that is a list of values
QUOTED = pl.Unknown  # in a schema: the dtype of the reference's `quoted` column, or of a namesake


class Reference(NamedTuple):
    """Rows that a job must see whole before it starts."""

    option: str | None  # the option that holds them; None for the verb's own frame
    columns: list[str]
    quoted: str | None = None  # the column whose values appear in the result under other names


class Job:
    """It knows what it reads and what it gives before it sees a row."""

    inputs: list[str]
    schema: Schema
    reference: Reference | None = None
    learnt: Any = None
    reads_plain_trees = True  # if not, a much smaller forest will do on other machines

    def learn(self, reference: pl.DataFrame) -> Any:
        """Return what the job needs of its reference. It may be sent to other machines."""
        raise NotImplementedError

    def informed(self, rows: Any) -> Self:
        """Return the job once it has seen its reference: a frame, or a list of values."""
        assert self.reference is not None
        option, columns, _ = self.reference
        if columns == [CELLS]:
            cells = rows.to_series() if isinstance(rows, pl.DataFrame) else rows
            rows = pl.Series(CELLS, cells, strict=False).to_frame()
        role = "training" if option == "train" else "feature or id"
        return self.knowing(self.learn(collect(rows, columns, role)))

    def rehearse(self, no_rows: pl.DataFrame) -> None:
        """Refuse now what would be wrong with every batch of these columns."""

    def knowing(self, learnt: Any) -> Self:
        job = copy.copy(self)
        job.learnt = learnt
        return job


class RowJob(Job, ABC):
    """Row by row: new columns for each row of a batch."""

    prefix = ""
    needs_all_rows = False  # in one batch

    @abstractmethod
    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]: ...


class ListJob(Job, ABC):
    """Row by row, but a row gives any number of rows. The engine names it, in the column `row`."""

    id: str | None

    @abstractmethod
    def __call__(self, batch: pl.DataFrame) -> tuple[np.ndarray, list[pl.Series]]:
        """Return how many rows each gives, and their columns."""

    def require_id(self) -> str:
        if self.id is None:
            raise InputError("Rows have no position here. Name a column to tell them by, with id.")
        return self.id


class StreamedListJob(ListJob, ABC):
    """One whose rows each give at least one, and which keeps a lazy frame lazy."""


class TotalJob(Job, ABC):
    """A mergeable total: integers for each group, which can be added up in any order."""

    keys: list[str]
    weights: str | None

    @property
    @abstractmethod
    def totals_shape(self) -> tuple[int, ...]:
        """Of one group. The last axis holds the parts of one number."""

    def make_room(self, totals: np.ndarray, n_groups: int) -> None:
        """Extend `totals` with zeros, in place."""
        fix = "Use fewer groups, or a part of them at a time."
        size, each = n_groups * math.prod(self.totals_shape[:-1]), 8 * self.totals_shape[-1]
        limits.check(size, limits.GROUP_CELLS, "groups times trees", fix, each)
        totals.resize((n_groups, *self.totals_shape), refcheck=False)

    @abstractmethod
    def add_up(
        self, batch: pl.DataFrame, groups: np.ndarray, largest: float, totals: np.ndarray
    ) -> None:
        """Add each row to its group's totals. `largest` is the whole table's largest weight."""

    @abstractmethod
    def finish(self, totals: np.ndarray) -> list[pl.Series]:
        """Return the result's columns, with the same number of rows for each group."""


@dataclass
class TableJob[Result](Job):
    """The whole table, to collect or to take in shards. With no `inputs`, it may read any."""

    inputs: list[str]
    schema: Schema
    run: Callable[[Source], Result]


def floats(names: Iterable[str]) -> Schema:
    return dict.fromkeys(names, pl.Float64())


def refuse_clashes(present: Sequence[str], outputs: Iterable[str], prefix: str = "") -> None:
    if clashes := sorted({prefix + name for name in outputs}.intersection(present)):
        raise InputError(
            f"The frame already has the column {checks.listed(clashes)}, and nothing is "
            "overwritten. Rename it or, in a row-wise verb, pass prefix=."
        )
