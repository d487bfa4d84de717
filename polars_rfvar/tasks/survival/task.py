"""The survival task. Its outcome is the time, the cause and any entry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from msgspec import Meta
from numpy.typing import NDArray

from polars_rfvar import checks
from polars_rfvar.arrays import Codes, Floats, NamedArrays, offsets_of
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.features import values_of
from polars_rfvar.data.frames import as_lists
from polars_rfvar.data.outcomes import centre_and_unit
from polars_rfvar.errors import InputError, TooFewRowsError, UnknownOutputError
from polars_rfvar.kernels.growing.workspace import LOGRANK
from polars_rfvar.kernels.leaves.curves import Curves, Histories, leaf_curves, to_product_limit
from polars_rfvar.kernels.leaves.fill import Steps
from polars_rfvar.tasks.estimand import Estimand, Shown
from polars_rfvar.tasks.leaves import N_STEPS, STEP_KEY, STEP_VALUE, VALUE, Draws, Leaves, Statistic
from polars_rfvar.tasks.survival import histories, measures
from polars_rfvar.tasks.survival.baseline import Baseline, borrowed_hazards, ends_at_zero
from polars_rfvar.tasks.survival.curves import Areas, Curve, States
from polars_rfvar.tasks.survival.hazards import Hazards
from polars_rfvar.tasks.survival.histories import History, Status
from polars_rfvar.tasks.task import Asked, Filler, Predict, Task, TreeRises

_AS_GOOD_AS_ZERO = 0.005
_QUANTILE_TIMES = 500
Time = Annotated[float, Meta(ge=0)]


@dataclass(frozen=True)
class Survival(Task):
    """A leaf holds its curves and, as its values, the areas under them up to `horizon`."""

    name, title, headline = "survival", "a survival forest", "c_index"
    offers = "time", "times", "cause", "bias_correction", "predict_quantiles"
    sorts_rows = compares_rows = True
    n_pools = 2  # the areas', and the curves'

    target: str
    event: str
    centre: float = 0.0
    unit: Annotated[float, Meta(gt=0)] = 1.0
    horizon: Time = 0.0  # if none is asked for, training sets it to the last event time
    follow_up: Time = 0.0  # the last time of any row
    closed: bool = False  # whether every row that lasted until then had an event
    entry: str | None = None
    censored: Status | None = None
    causes: Annotated[tuple[Status, ...], Meta(min_length=1)] = (1,)
    in_days: bool = False  # whether the times were Durations
    baseline: Baseline | None = None  # of the correction

    def __post_init__(self) -> None:
        if self.baseline and self.baseline.shape[1] != len(self.causes):
            raise InputError("the baseline does not match the causes")

    # Roles

    @classmethod
    def learn(cls, asked: Asked, rows: pl.DataFrame) -> Self | None:
        event, own = asked.roles.get("event"), asked.roles.keys() & {"censored", "entry", "horizon"}
        if asked.task is not None and (asked.task == cls.name) != (event is not None):
            raise InputError("task='survival' and event= go together: event names the 0/1 column.")
        if event is None and own:
            raise InputError(f"{min(own)}= is for a survival forest. Name the event= column too.")
        if event is None:
            return None
        in_days, given = rows.schema[asked.target] == pl.Duration, asked.roles.get("horizon")
        if not (horizon := histories.as_time(given, in_days)) and given is not None:
            raise InputError(f"horizon must be a time above 0, not {given!r}.")
        task = cls(
            asked.target,
            event,
            horizon=horizon or 0.0,
            entry=asked.roles.get("entry"),
            in_days=in_days,
        )
        if (censored := asked.roles.get("censored")) is not None:
            censored = censored.item() if isinstance(censored, np.generic) else censored
            causes = histories.learn_causes(event, values_of(rows, event), censored)
            task = replace(task, censored=censored, causes=causes)
        if task.entry is not None:
            exits, codes, entries = task.read(rows)
            history = History(exits, codes, entries, np.ones(rows.height))
            histories.warn_of_an_early_collapse(task.entry, history)
        return task

    @property
    def columns(self) -> list[str]:
        return [self.target, self.event, *checks.as_list(self.entry)]

    @property
    def options(self) -> dict[str, Any]:
        roles = {"event": self.event, "censored": self.censored, "entry": self.entry}
        return super().options | roles | {"horizon": self.horizon or None}

    @property
    def outcome(self) -> str:
        return f"{super().outcome}, with the causes {list(self.causes)}"

    def measured_like(self, other: Self) -> Self:
        return replace(self, horizon=min(self.horizon, other.horizon))

    def read(self, rows: pl.DataFrame) -> Floats:
        exits = histories.read_times(rows, self.target, self.in_days)
        column = values_of(rows, self.event)
        causes = histories.read_causes(self.event, column, self.censored, self.causes)
        if self.entry is None:
            return np.stack([exits, causes])
        entries = histories.read_times(rows, self.entry, self.in_days)
        histories.require_time_at_risk(self.entry, entries, exits)
        return np.stack([exits, causes, entries])

    def settled(self, data: Dataset, hashes: NDArray[np.uint64]) -> tuple[Self, Floats]:
        history = History.of(data)
        if not history.causes.any():
            raise TooFewRowsError(
                f"The event column {self.event!r} has no event: every time is censored. "
                "It must be true or 1 where the event happened, or differ from censored=."
            )
        follow_up, closed = float(history.exits.max()), ends_at_zero(history)
        horizon = self.horizon or float(history.exits[history.causes > 0].max())
        if horizon > follow_up and not closed:
            raise InputError(
                f"horizon={horizon:g} is past the last follow-up, {follow_up:g}, and nothing is "
                "known of survival there. Choose an earlier one."
            )
        centre, unit = centre_and_unit(history.exits)
        unit = max(unit, centre_and_unit(np.array([0, horizon]))[1])
        found = replace(self, centre=centre, unit=unit, horizon=horizon)
        return replace(found, follow_up=follow_up, closed=closed), data.outcome

    # Growing

    @property
    def least_leaf(self) -> int:
        """Splits bias a curve where few are at risk, and late entry leaves fewer."""
        return 10 if self.entry is None else 30

    @property
    def criteria(self) -> dict[str, int]:
        return {"logrank": LOGRANK}

    def response(self, data: Dataset) -> Floats:
        """See `kernels.growing.logrank`."""
        exits, causes, entries, _ = History.of(data)
        times, ranks = np.unique(exits, return_inverse=True)
        order = 2.0 * ranks + (causes == 0)
        if self.entry is None and len(self.causes) == 1:
            return order[:, None]
        flags = causes[:, None] == 1 + np.arange(len(self.causes))
        return np.column_stack([order, 2 * np.searchsorted(times, entries, "right"), flags])

    @property
    def _n_states(self) -> int:
        """A single cause's incidence needs no curve of its own."""
        return 1 + len(self.causes) if len(self.causes) > 1 else 1

    @property
    def statistics(self) -> list[Statistic]:
        areas, states = (own._replace(width=self._n_states) for own in (VALUE, STEP_VALUE))
        return [areas, N_STEPS, STEP_KEY, states]

    def filler(self, data: Dataset) -> Filler:
        history, n_causes = History.of(data), len(self.causes)
        marks, borrowed = borrowed_hazards(history, n_causes)
        rows = Histories(*history, n_causes, self.horizon, len(marks), marks, borrowed)
        return partial(self._fill, data, rows)

    def _fill(self, data: Dataset, rows: Histories, draws: Draws) -> NamedArrays:
        (size, weight, _), n_causes = draws.means(data.outcome[:0], data.weight), rows.n_causes
        most, scratch = int(size.sum()) + len(size) * rows.n_marks, 2 * int(size.max() + n_causes)
        incidences, areas = np.empty((most, n_causes)), np.zeros((len(size), 1 + n_causes))
        out = Curves(incidences, areas, np.empty(scratch))
        filled = draws.in_steps(leaf_curves, rows, out, most=most)
        if n_causes > 1:
            states = filled["step_value"], incidences[: len(filled["step_key"])]
            filled["step_value"] = np.column_stack(states).ravel()
        return filled | {
            "size": size,
            "weight": weight,
            "value": areas[:, : self._n_states].ravel(),
        }

    # The correction

    def for_correction(self, data: Dataset) -> Self:
        return replace(self, baseline=Baseline.of(History.of(data), len(self.causes)))

    def corrected(self, data: Dataset, sums: Floats) -> Self:
        reshaped = self.link.baseline.reshaped(History.of(data), self.link.ratios(sums))
        return replace(self, baseline=reshaped)

    @property
    def link(self) -> Hazards:
        return Hazards(self.baseline)  # type: ignore[arg-type]

    @property
    def sum_units(self) -> tuple[float, ...]:
        return (1.0,) * int(np.prod(self.baseline.shape)) if self.baseline else ()

    def expected(self, data: Dataset) -> Floats:
        return self.link.outcome(History.of(data))

    @cached_property
    def reference(self) -> States:
        """Every state at the end of each interval, and the areas."""
        times, areas = tuple(self.link.baseline.knots.tolist()), self.estimand
        count = len(times) * self._n_states
        scaling = (0.0,) * count + areas.centres, (1.0,) * count + areas.units
        return States(*scaling, (0,) * len(scaling[0]), times=times, **self._shared)

    def judged_residuals(self, data: Dataset, sums: Floats, estimate: Floats) -> Floats:
        influences = self.link.influences(self.expected(data), sums, data.row_weights)
        return self.reference.change_along(self.link, sums, influences)

    def conformity(self, data: Dataset, estimate: Floats, scaled_residuals: Floats) -> Floats:
        return scaled_residuals[:, :0]

    # Estimates and their columns

    @property
    def _shared(self) -> dict[str, Any]:
        hazards = self.link if self.baseline else None
        return {
            "n_states": self._n_states,
            "horizon": self.horizon,
            "hazards": hazards,
            "closed": self.closed,
        }

    @cached_property
    def estimand(self) -> Areas:
        n = self._n_states
        scaling = (self.centre,) + (0.0,) * (n - 1), (self.unit,) * n
        shown = tuple(Shown(f"_{state}", state) for state in range(n))
        return Areas(*scaling, (0,) * n, shown, (0.0, self.horizon), **self._shared)

    @cached_property
    def usual(self) -> Estimand:
        return replace(self.estimand, shown=(Shown(),))

    def curve(self, times: Any, state: int = 0, shown: Sequence[Shown] = ()) -> Curve:
        n, unknown = len(times), np.greater(times, self.follow_up) & (not self.closed)
        return Curve(
            *((0.0,) * n, (1.0,) * n, (1,) * n, tuple(shown), (0, 1), True),
            most_known=tuple(np.where(unknown, _AS_GOOD_AS_ZERO, np.inf).tolist()),
            times=tuple(map(float, times)),
            state=state if self._n_states > 1 else 0,
            **self._shared,
        )

    def _state(self, cause: Any) -> int:
        if cause is not None and (np.ndim(cause) or cause not in self.causes):
            raise UnknownOutputError(
                f"Unknown cause {cause!r}. The causes are {checks.listed(self.causes)}."
            )
        return 0 if cause is None else 1 + self.causes.index(cause)

    def choose(self, chosen: dict[str, Any]) -> Estimand:
        state = self._state(chosen.get("cause"))
        if "time" in chosen and "times" in chosen:
            raise InputError("Give either time= or times=, and not both.")
        if chosen.keys() == {"cause"} and self._n_states == 1:
            raise InputError("With a single cause, cause= needs time= or times=.")
        if chosen.keys() == {"cause"}:
            return replace(self.estimand, shown=(Shown("", state),))
        asked = histories.as_times(chosen.get("times", [chosen.get("time")]), self.in_days)
        times = sorted(asked)
        suffixes = (f"_{checks.number_text(t)}" * ("times" in chosen) for t in asked)
        shown = [Shown(s, times.index(t), state > 0) for s, t in zip(suffixes, asked, strict=True)]
        return self.curve(times, state, shown)

    def quantile_grid(self, data: Dataset) -> Floats:
        events = data.outcome[0, data.outcome[1] > 0]
        if len(times := np.unique(events)) <= _QUANTILE_TIMES:
            return times
        return np.unique(np.quantile(events, np.linspace(0, 1, _QUANTILE_TIMES), method="lower"))

    def to_calibrate(self, data: Dataset) -> Iterator[Estimand]:
        events = data.outcome[0, data.outcome[1] > 0]
        yield self.estimand
        yield self.curve(np.unique(np.quantile(events, [0.25, 0.5, 0.75], method="lower")))

    def residuals(self, data: Dataset, estimate: Floats) -> None:
        return None

    def migrated(self, leaves: NamedArrays, version: int) -> NamedArrays:
        """Version 1 stored survival as exp(-hazard), which is too high."""
        if version > 1:
            return {}
        keys, values = (np.array(leaves[name]) for name in ("step_key", "step_value"))
        areas = np.empty(len(leaves["size"]))
        to_product_limit(Steps(offsets_of(leaves["n_steps"]), keys, values), self.horizon, areas)
        return {"value": areas, "step_value": values}

    def describe_leaves(self, leaves: Leaves) -> dict[str, pl.Series]:
        areas, survival = (leaves[name][:: self._n_states] for name in ("value", "step_value"))
        steps = pl.DataFrame({"time": leaves["step_key"], "survival": survival})
        return {"value": pl.Series(areas), "curve": as_lists(leaves["n_steps"], steps.to_struct())}

    @property
    def facts(self) -> dict[str, Any]:
        return {"horizon": self.horizon}

    # Measures

    def measure_names(self, complete: bool = True) -> list[str]:
        return ["c_index", "integrated_brier_score"][: 1 + complete]

    def measure(self, data: Dataset, estimate: Floats, predict: Predict | None) -> list[float]:
        c_index, known = 1 - self.loss(data, estimate), ~np.isnan(estimate[:, 0])
        if predict is None:
            return [c_index]
        # Even steps up to the horizon or, if sooner, the time that nine rows in ten have reached.
        end = min(self.horizon, float(np.quantile(data.outcome[0], 0.9)))
        times = end * (np.arange(measures.BRIER_TIMES) + 0.5) / measures.BRIER_TIMES
        curves = [predict(self.curve(times, state))[known] for state in range(self._n_states)]
        states = np.array([curves[0], *(1 - curve for curve in curves[1:] or curves)])
        return [c_index, measures.integrated_brier(History.of(data.take(known)), times, states)]

    def loss(self, data: Dataset, estimate: Floats) -> float:
        judge, scores = measures.Concordance(History.of(data)), []
        for cause, safety in enumerate(measures.safeties(estimate), 1):
            ranks = np.where(np.isnan(safety), np.int32(-1), measures.ranks_of(safety))
            scores.append(judge.of_ranks(ranks[None], cause))
        return 1 - measures.mean_over_causes(scores)[0]

    def tree_rises(self, leaves: Leaves, data: Dataset) -> TreeRises:
        judge = measures.Concordance(History.of(data))
        areas = leaves["value"].reshape(-1, self._n_states)

        def fall(versions: Codes, first: int, stop: int) -> Floats:
            scores = []
            for cause, safety in enumerate(measures.safeties(areas[first:stop]), 1):
                ranks = np.take(measures.ranks_of(safety), versions - first, mode="clip")
                scores.append(judge.of_ranks(np.where(versions[0] < 0, -1, ranks), cause))
            c_index = measures.mean_over_causes(scores)
            return c_index[0] - c_index[1:]

        return lambda reached, starts: np.array(
            list(map(fall, reached, starts[:-1], starts[1:], strict=True))
        )
