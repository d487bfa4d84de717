"""What a task declares. The defaults suit one whose leaves hold the mean of its outcome."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polars_rfvar.arrays import NOTHING, Codes, Floats, NamedArrays
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError
from polars_rfvar.kernels.leaves.losses import squared_losses
from polars_rfvar.tasks.estimand import Estimand, has_estimate
from polars_rfvar.tasks.leaves import Draws, Leaves, Statistic
from polars_rfvar.tasks.links import Link

Filler = Callable[[Draws], NamedArrays]
Predict = Callable[[Estimand], Floats]
# From a run of trees' leaves (trees, 1 + terms, rows) and leaf starts, to (trees, terms).
TreeRises = Callable[[Codes, Codes], Floats]


class Asked(NamedTuple):
    """What `fit` was told of the outcome."""

    target: Any
    task: str | None
    roles: dict[str, Any]  # the options, such as `event`, that were given


class Task(ABC):
    """A frozen dataclass of what training learnt of the outcome. Its fields are stored as JSON."""

    name: ClassVar[str]  # as `task=` spells it
    title: ClassVar[str]  # in messages
    headline: ClassVar[str]  # the measure that stands for the rest
    offers: ClassVar[tuple[str, ...]] = ()  # the verbs and options that not every task has
    counted_measures: ClassVar[tuple[str, ...]] = ()  # those that are a share of the rows
    sorts_rows: ClassVar[bool] = False  # whether the criterion needs rows in the response's order
    compares_rows: ClassVar[bool] = False  # whether its loss is of the order of the estimates
    node_schema: ClassVar[dict[str, Any]] = {}  # columns of `nodes` that only this task has
    target: Any
    labels: tuple[Any, ...] = ()  # what the outcome's numbers stand for

    # Roles

    @classmethod
    @abstractmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Task | None:
        """Return the task for these rows, or None if another is meant."""

    @property
    def columns(self) -> list[str]:
        """The columns that make the outcome."""
        return [self.target]

    @property
    def options(self) -> dict[str, Any]:
        """The options of `fit` that ask for this task."""
        return {"task": self.name}

    @property
    def sorted_labels(self) -> list[Any]:
        return []

    @property
    def outcome(self) -> str:
        """What is predicted, in words. Forests whose words agree have the same measures."""
        labels = f" into {self.sorted_labels}" if self.labels else ""
        return f"{self.name} of {self.columns}{labels}"

    def measured_like(self, other: Self) -> Self:
        """Return the task with whatever must be the same for its measures to match another's."""
        return self

    @abstractmethod
    def read(self, rows: pl.DataFrame) -> Floats:
        """Return the outcome, as (columns, rows). No value is missing."""

    @abstractmethod
    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        """Return the task completed from its training rows, and their outcome in its terms."""

    # Centring, for a task that first takes something out of its outcome

    @property
    def nuisances(self) -> list[Link]:
        """The scale of each thing that must be estimated for that."""
        return []

    def to_centre(self, data: Dataset) -> list[Floats]:
        """The columns whose means are the first nuisances."""
        raise NotImplementedError

    def scatter(self, data: Dataset, found: list[Floats]) -> Floats:
        """If there is one more: the residuals whose size it is, given those means."""
        raise NotImplementedError

    def with_nuisances(self, data: Dataset, found: list[Floats]) -> Self:
        """Return the task once the training rows have all their estimates."""
        return self

    def centred(self, data: Dataset, found: list[Floats]) -> Dataset:
        """Return the rows to grow on. They may keep what their outcome was made of as `parts`."""
        return data

    def precisions(self, data: Dataset) -> Floats:
        """The part of each row's weight that is there because its outcome is less noisy, and
        that part's expected value given the features: (2, rows), if there is any."""
        return NOTHING

    # Growing

    @property
    def least_leaf(self) -> int:
        return 1

    @property
    @abstractmethod
    def criteria(self) -> dict[str, int]:
        """The grower's criterion for each name that `criterion=` takes, the default first."""

    @abstractmethod
    def response(self, data: Dataset) -> Floats:
        """What the criterion reads, as (rows, columns), whatever the outcome's units."""

    @property
    @abstractmethod
    def statistics(self) -> list[Statistic]:
        """What each leaf holds, beside its size and weight."""

    def oriented(self, directions: tuple[int, ...]) -> tuple[int, ...]:
        """If it offers `monotone`: from the estimate's directions to those of a leaf's value."""
        return directions

    def filler(self, data: Dataset) -> Filler:
        return partial(self.fill, data=data)

    def fill(self, draws: Draws, data: Dataset) -> NamedArrays:
        """Return the leaves' statistics, with their `size` and total `weight`."""
        centres = np.array(self.estimand.centres[: len(data.outcome)])
        deviations = data.outcome[: len(centres)] - centres[:, None]
        size, weight, means = draws.means(deviations, data.weight)
        return {"size": size, "weight": weight, "value": (means + centres).ravel()}

    # The correction, if the task offers `bias_correction`

    def for_correction(self, data: Dataset) -> Self:
        """Return the task with whatever its link needs of the rows."""
        return self

    def corrected(self, data: Dataset, sums: Floats) -> Self:
        """Return the task once each row has its sums, by the member that missed it."""
        return self

    @property
    def sum_units(self) -> tuple[float, ...]:
        """The unit of each value in a committee's leaf."""
        return self.estimand.units

    @property
    def reference(self) -> Estimand:
        """The outputs whose errors are stored."""
        return self.estimand

    def judged_residuals(self, data: Dataset, sums: Floats, estimate: Floats) -> Floats:
        """Return values (rows, outputs) whose means are the errors of `reference`."""
        return self.expected(data) - estimate

    @property
    def link(self) -> Link:
        return Link()

    def corrects_by_default(self, n_rows: int) -> bool:
        return "bias_correction" in self.offers

    def expected(self, data: Dataset) -> Floats:
        """What the link reads. Here, what the estimand is the mean of, in its units."""
        return (data.outcome.T - self.estimand.centres) / self.estimand.units

    def conformity(self, data: Dataset, estimate: Floats, scaled_residuals: Floats) -> Floats:
        """The scores (rows, columns) whose quantiles `predict_interval` uses."""
        return scaled_residuals

    # Estimates and their columns

    @cached_property
    @abstractmethod
    def estimand(self) -> Estimand:
        """What the measures read, with every output shown."""

    @property
    def usual(self) -> Estimand:
        """What verbs estimate by default."""
        return self.estimand

    def choose(self, chosen: dict[str, Any]) -> Estimand:
        """What they estimate given some options, such as `label`, that the task offers."""
        raise NotImplementedError

    def quantile_grid(self, data: Dataset) -> Floats:
        """If it offers `times`: those among which a quantile is sought."""
        raise NotImplementedError

    @property
    def n_pools(self) -> int:
        return max(self.estimand.pools) + 1

    def to_calibrate(self, data: Dataset) -> Iterator[Estimand]:
        """Yield estimands that use every pool between them, in order."""
        yield self.estimand

    def residuals(self, data: Dataset, estimate: Floats) -> Floats | None:
        """Return (rows, outputs) in the estimand's units, if the outputs have residuals."""
        return self.expected(data) - estimate

    def migrated(self, leaves: NamedArrays, version: int) -> NamedArrays:
        """Return the statistics that have changed since a version of the format."""
        return {}

    @abstractmethod
    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        """The task's columns of `nodes`."""

    @property
    def facts(self) -> dict[str, Any]:
        """The task's columns of `summary()`."""
        return {}

    # Measures

    @abstractmethod
    def measure_names(self, complete: bool = True) -> list[str]:
        """Those that `measure` returns. Without `predict`, they may not be complete."""

    @abstractmethod
    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        """Score the rows whose estimate is not NaN. `predict` gives any other estimand."""

    def findings(self, data: Dataset, estimate: Floats) -> dict[str, float | None]:
        """Anything else for `summary()`, from the training rows' out-of-bag estimates."""
        return {}

    def over_shards(
        self, found: list[dict[str, float | None]], shares: Floats
    ) -> dict[str, float | None]:
        """Combine each shard's measures and findings."""
        return mean_measures(found, shares)

    @abstractmethod
    def loss(self, data: Dataset, estimate: Floats) -> float:
        """What importance is a rise in, over `loss_unit`. Rows with no estimate are NaN."""

    @abstractmethod
    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        """Return the function that gives the rise in that loss for single trees."""

    @property
    def loss_unit(self) -> float:
        return 1.0

    def blind_loss(self, data: Dataset) -> float:
        """Roughly the loss of a forest that knew nothing."""
        return 1.0

    def impurity_totals(self, totals: Floats, weights: Floats) -> tuple[Floats, float]:
        """From leaves' weighted statistics, return those that impurity is of, and its unit."""
        return totals, self.estimand.units[0] ** 2

    # The same for every task

    def require(self, what: str, fix: str = "Drop it.") -> None:
        if what not in self.offers:
            titles = [task.title for task in _below(Task) if what in task.offers]
            raise InputError(f"{what} is for {' or '.join(titles)}, not {self.name}. {fix}")

    def measures(
        self, data: Dataset, estimate: Floats, predict: Predict | None = None
    ) -> dict[str, float | None]:
        """Name the measures. Rows with no estimate are left out, and an undefined one is None."""
        names, known = self.measure_names(predict is not None), has_estimate(estimate)
        if not known.any():
            return dict.fromkeys(names)
        with np.errstate(all="ignore"):
            values = self.measure(data, estimate, predict)
        return {n: float(v) if np.isfinite(v) else None for n, v in zip(names, values, strict=True)}


def _below(task: Any) -> list[type[Task]]:
    return [own for child in task.__subclasses__() for own in (child, *_below(child))]


def weighted_mean(values: np.ndarray, weights: Floats) -> float:
    return (values * weights).sum() / weights.sum()


def mean_measures(found: list[dict[str, float | None]], shares: Floats) -> dict[str, float | None]:
    """The mean of each measure, over the shards in which it is defined."""
    columns = {name: np.array([own[name] for own in found], float) for name in found[0]}
    known = {name: ~np.isnan(values) for name, values in columns.items()}
    return {
        name: float(weighted_mean(columns[name][own], shares[own])) if own.any() else None
        for name, own in known.items()
    }


def scored_rows(data: Dataset, estimate: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the outcome, the estimate and the weight of the rows that have an estimate."""
    known = has_estimate(estimate)
    return data.outcome[:, known], estimate[known], data.row_weights[known]


def squared_rises(values: Floats, leaves: Leaves, outcome: Floats, data: Dataset) -> TreeRises:
    """Squared error of `values` against `outcome` (rows, columns) or else the Brier score."""

    def rises(reached: Codes, leaf_starts: Codes) -> Floats:
        found = np.empty((len(reached), reached.shape[1] - 1))
        scratch = np.empty(data.n_rows + 1, np.int32)
        squared_losses(reached, values, leaves.steps, outcome, data.row_weights, scratch, found)
        return found

    return rises
