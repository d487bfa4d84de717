"""Classification: the chance of each class. The outcome is a position in `labels`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow.compute as pc
import scipy
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import NOTHING, Codes, Floats, NamedArrays
from polars_rfvar.data import text
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.features import distinct, kind_of, values_of
from polars_rfvar.data.frames import as_lists
from polars_rfvar.data.outcomes import read_numbers
from polars_rfvar.errors import InputError, InputTypeError, TooFewRowsError, UnknownOutputError
from polars_rfvar.kernels.growing.workspace import ENTROPY, GINI, SQUARED_ERROR
from polars_rfvar.kernels.leaves.fill import class_shares
from polars_rfvar.kernels.leaves.readout import Sums, read_steps
from polars_rfvar.tasks.estimand import Estimand, Shown
from polars_rfvar.tasks.leaves import (
    N_STEPS,
    NOISE,
    STEP_KEY,
    STEP_VALUE,
    VALUE,
    Draws,
    Leaves,
    Statistic,
)
from polars_rfvar.tasks.links import Link, Logit, Softmax
from polars_rfvar.tasks.task import (
    Asked,
    Predict,
    Task,
    TreeRises,
    scored_rows,
    squared_rises,
    weighted_mean,
)

_DTYPES = {
    dtype.__name__: dtype
    for dtype in (
        *(pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Float32, pl.Float64),
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
    )
}


@dataclass(frozen=True)
class Chances(Estimand):
    """With two classes, a leaf's value is the share of the second."""

    classes: pl.Series | None = None

    def verdicts(self, estimate: Floats) -> list[pl.Series]:
        if self.classes is None or len(self.shown) == 1:
            return []
        best = np.where(np.isnan(estimate[:, 0]), np.nan, _shares(estimate).argmax(axis=1))
        positions = pl.Series(best, nan_to_null=True).cast(pl.UInt32)
        return [self.classes.gather(positions).alias("predicted_class")]

    def likely(self, estimate: Floats, least: float) -> pl.Series:
        assert self.classes is not None
        shares = _shares(estimate)
        order = np.argsort(-shares, axis=1, kind="stable")
        chosen = np.take_along_axis(shares, order, 1) >= least
        chosen[:, 0] = True
        return as_lists(chosen.sum(axis=1), self.classes.gather(order[chosen])).alias("pred_set")


class ManyChances(Chances):
    """With more, a leaf has a step for each class in it."""

    def whole(self) -> Self:
        return replace(self, keeps_all=True)

    def in_order(self, means: Floats) -> Floats:
        if not self.keeps_all:
            return means
        shares = np.maximum(means, 1e-8)
        return shares / shares.sum(axis=-1, keepdims=True)

    def read(
        self,
        leaves: Leaves,
        reached: Codes,
        weights: Floats,
        uneven: bool,
        noise: np.ndarray,
        sums: Sums,
    ) -> None:
        read_steps(reached, leaves.steps, NOTHING, weights, sums)

    def for_measures(self, estimate: Floats) -> Floats:
        """Where classes are many, few of them are in a row's leaves."""
        if self.width <= limits.CORRECTED_CLASSES:
            return estimate
        estimate[np.isnan(estimate[:, 0]), 1:] = 0
        return scipy.sparse.csr_array(estimate)

    def typical_error(self, among_trees: Floats, noise: Floats | None) -> Floats:
        return 2 * among_trees  # as it is for leaves that hold one class


@dataclass(frozen=True)
class Classes(Task):
    name, title, headline = "classification", "classifiers", "error_rate"
    offers, sorts_rows = ("label", "bias_correction", "predict_interval", "monotone"), True
    counted_measures = ("error_rate",)

    target: str
    dtype: str
    labels: tuple[str | bool | int | float, ...] = ()  # in an order that ignores their names
    enum_levels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        limits.check(
            len(self.labels), limits.CLASSES, f"classes in {self.target!r}", "Merge the rare ones."
        )
        if self.dtype not in _DTYPES or not 2 <= len(self._by_name) == len(self.labels):
            raise InputError(f"The classes of {self.target!r} are not valid.")

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self | None:
        name, column = asked.target, values_of(rows, asked.target)
        dtype, is_text = column.dtype, kind_of(column.dtype) == "category"
        if asked.task != cls.name and (asked.task or not (is_text or dtype == pl.Boolean)):
            return None
        if dtype.base_type().__name__ not in _DTYPES:
            raise InputTypeError(
                f"The target {name!r} has dtype {dtype}. Cast it to String to classify it."
            )
        labels = distinct(column.cast(pl.String) if is_text else column)
        if dtype == pl.String:
            if not asked.task:
                text.check_classes(name, labels, len(column))
            text.warn_of_near_duplicates(name, labels, "target")
        if len(labels) < 2:
            raise TooFewRowsError(
                f"The target {name!r} has only one class, {labels[0]!r}. A classifier needs two."
            )
        if dtype.is_float():
            read_numbers(rows, name, cls.name)
        levels = tuple(dtype.categories) if isinstance(dtype, pl.Enum) else ()
        return cls(name, dtype.base_type().__name__, tuple(labels), levels)

    @property
    def _many(self) -> bool:
        return len(self.labels) > 2

    @cached_property
    def _series(self) -> pl.Series:
        dtype = pl.Enum(self.enum_levels) if self.dtype == "Enum" else _DTYPES[self.dtype]
        return pl.Series("class", self.labels, dtype=dtype)

    @cached_property
    def _by_name(self) -> dict[str, int]:
        """Each class as text, in sorted order, with its position in `labels`."""
        names = self._series.cast(pl.String)
        keys = self._series.to_physical().to_list() if self.enum_levels else self.labels
        return {names[index]: index for index in sorted(range(len(keys)), key=keys.__getitem__)}

    @property
    def sorted_labels(self) -> list[Any]:
        return [self.labels[index] for index in self._by_name.values()]

    def read(self, rows: pl.DataFrame) -> Floats:
        column = values_of(rows, self.target)
        as_text = kind_of(self._series.dtype) == "category"
        known = self._series.cast(pl.String) if as_text else self._series
        if kind_of(column.dtype) != kind_of(known.dtype):
            raise InputTypeError(
                f"The target {self.target!r} had dtype {self.dtype} in training, but here it has "
                f"{column.dtype}. Cast it to match."
            )
        if as_text:
            column = column.cast(known.dtype)
        elif column.dtype != known.dtype:
            column, known = column.cast(pl.Float64), known.cast(pl.Float64)
        positions = pl.Series(pc.index_in(column.to_arrow(), known.to_arrow()))
        if positions.has_nulls():
            unknown = column.filter(positions.is_null()).unique(maintain_order=True)
            hint = checks.suggestion(str(unknown[0]), self._by_name)
            raise InputError(
                f"The target {self.target!r} has classes that training did not: "
                f"{checks.listed(unknown)}.{hint} Filter those rows out, or refit."
            )
        return positions.to_numpy().astype(np.float64)[None]

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        """Order the classes by their rows, so that renaming them changes nothing."""
        classes = data.outcome.astype(np.int64)
        order = np.argsort(np.bincount(classes[0], hashes >> np.uint64(40)), kind="stable")
        labels = tuple(self.labels[index] for index in order)
        return replace(self, labels=labels), np.argsort(order)[classes].astype(np.float64)

    @property
    def criteria(self) -> dict[str, int]:
        # Gini on two classes is squared error on 0 and 1, which is faster.
        return {"gini": GINI if self._many else SQUARED_ERROR, "entropy": ENTROPY}

    def response(self, data: Dataset) -> Floats:
        return data.outcome.T

    @property
    def statistics(self) -> list[Statistic]:
        if self._many:
            return [N_STEPS, STEP_KEY._replace(bounds=(0, len(self.labels) - 1)), STEP_VALUE]
        return [VALUE._replace(bounds=(0, 1)), NOISE]

    def oriented(self, directions: tuple[int, ...]) -> tuple[int, ...]:
        if directions and self._many:
            raise InputError(
                f"monotone needs two classes, and {self.target!r} has {len(self.labels)}. "
                "Fit one class against the rest."
            )
        is_second = self.labels[-1] == self.sorted_labels[-1]
        return directions if is_second else tuple(-way for way in directions)

    def fill(self, draws: Draws, data: Dataset) -> NamedArrays:
        steps = draws.in_steps(class_shares, data.outcome[0], data.weight) if self._many else {}
        return super().fill(draws, data) | steps

    @property
    def link(self) -> Link:
        return Softmax() if self._many else Logit()

    def corrects_by_default(self, n_rows: int) -> bool:
        fits = not self._many or n_rows * len(self.labels) <= limits.CORRECTED_CLASS_CELLS
        return fits and len(self.labels) <= limits.CORRECTED_CLASSES

    def expected(self, data: Dataset) -> Floats:
        return (
            (np.arange(len(self.labels)) == data.outcome.T) * 1.0 if self._many else data.outcome.T
        )

    def conformity(self, data: Dataset, estimate: Floats, scaled_residuals: Floats) -> Floats:
        """The true class's chance, or 1 if it is the likeliest, which every set holds."""
        classes, shares = data.outcome.T.astype(np.int64), _shares(estimate)
        return np.where(
            shares.argmax(axis=1)[:, None] == classes, 1, np.take_along_axis(shares, classes, 1)
        )

    def _shown(self, suffix: str, index: int) -> Shown:
        return Shown(suffix, index) if self._many else Shown(suffix, 0, complement=index == 0)

    @cached_property
    def estimand(self) -> Estimand:
        kind, n = (ManyChances, len(self.labels)) if self._many else (Chances, 1)
        shown = tuple(self._shown(f"_{name}", index) for name, index in self._by_name.items())
        return kind((0.0,) * n, (1.0,) * n, (0,) * n, shown, (0, 1), True, classes=self._series)

    def choose(self, chosen: dict[str, Any]) -> Estimand:
        label = chosen["label"]
        if label not in self.labels and not (isinstance(label, str) and label in self._by_name):
            hint = checks.suggestion(str(label), self._by_name)
            raise UnknownOutputError(
                f"label={label!r} is not a class of {self.target!r}.{hint} "
                f"The classes are {checks.listed(self.sorted_labels)}."
            )
        index = self.labels.index(label) if label in self.labels else self._by_name[label]
        return replace(self.estimand, shown=(self._shown("", index),))

    def residuals(self, data: Dataset, estimate: Floats) -> Floats | None:
        return None if self._many else super().residuals(data, estimate)

    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        sizes, classes, shares = leaves["n_steps"], leaves["step_key"], leaves["step_value"]
        if not self._many:
            both = _shares(leaves["value"][:, None]) * (leaves["size"][:, None] > 0)
            sizes, classes, shares = (both > 0).sum(axis=1), np.nonzero(both)[1], both[both > 0]
        labels = self._series.cast(pl.String).gather(classes.astype(np.int64))
        steps = pl.DataFrame({"label": labels, "share": shares})
        return {"classes": as_lists(sizes, steps.to_struct())}

    def measure_names(self, complete: bool = True) -> list[str]:
        return ["error_rate", "log_loss", "brier_score", "auc"]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        (y,), known, weights = scored_rows(data, estimate)
        classes, shares = y.astype(np.int64), _shares(known)
        present = np.unique(classes) if self._many else [1]
        return [
            weighted_mean(shares.argmax(axis=1) != classes, weights),
            weighted_mean(-np.log(np.maximum(shares[np.arange(len(y)), classes], 1e-15)), weights),
            self.loss(data, estimate),
            float(np.mean(list(_aucs(classes, shares, weights, present)))),
        ]

    def loss(self, data: Dataset, estimate: Floats) -> float:
        """The Brier score."""
        (y,), estimate, weights = scored_rows(data, estimate)
        shares = _shares(estimate)
        right = shares[np.arange(len(y)), y.astype(np.int64)]
        losses = np.maximum((shares * shares).sum(axis=1) - 2 * right + 1, 0)
        return weighted_mean(losses, weights) / (1 if self._many else 2)

    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        return squared_rises(leaves["value"], leaves, data.outcome.T, data)

    def impurity_totals(self, totals: Floats, weights: Floats) -> tuple[Floats, float]:
        return totals if self._many else np.hstack([weights[:, None] - totals, totals]), 1.0


def _shares(estimate: Floats) -> Floats:
    """Return a column a class, also when the trees hold only the second of two."""
    return estimate if estimate.shape[1] > 1 else np.hstack([1 - estimate, estimate])


def _aucs(classes: np.ndarray, shares: Any, weights: Floats, wanted: Any) -> Iterator[float]:
    """Of each wanted class against the rest."""
    if isinstance(shares, np.ndarray):
        yield from (_auc(classes == c, shares[:, c], weights) for c in wanted)
        return
    columns, totals = shares.tocsc(), np.bincount(classes, weights)
    for c in wanted:  # two rows stand for all those that give the class no chance
        stored = slice(*columns.indptr[c : c + 2])
        own, positive = weights[rows := columns.indices[stored]], classes[rows] == c
        yes, no = totals[c] - own[positive].sum(), totals.sum() - totals[c] - own[~positive].sum()
        yield _auc(
            np.r_[positive, True, False], np.r_[columns.data[stored], 0, 0], np.r_[own, yes, no]
        )


def _auc(positive: np.ndarray, scores: Floats, weights: Floats) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    yes, no = np.bincount(ranks, weights * positive), np.bincount(ranks, weights * ~positive)
    return (yes * (np.cumsum(no) - no / 2)).sum() / (yes.sum() * no.sum())
