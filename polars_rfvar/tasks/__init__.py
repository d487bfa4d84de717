"""The tasks, one to a file, and the options that choose among them and among their outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import polars as pl

from polars_rfvar import checks
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.options import Options, Takes, option
from polars_rfvar.tasks.classes import Classes
from polars_rfvar.tasks.effects.task import Effects
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.regression import Regression
from polars_rfvar.tasks.several import SeveralTargets
from polars_rfvar.tasks.survival.task import Survival
from polars_rfvar.tasks.task import Asked, Task

# By the names that stored forests know them by. The first that accepts a fit takes it.
TASKS: dict[str, type[Task]] = {
    "effects": Effects,
    "several": SeveralTargets,
    "survival": Survival,
    "classes": Classes,
    "regression": Regression,
}
Target = str | Sequence[str]


def _name_or_number(name: str, value: Any) -> str | float:
    if not (isinstance(value, str) or (checks.is_number(value) and math.isfinite(value))):
        raise InputTypeError(f"{name} must be a number or a column's name, not {value!r}.")
    return value if isinstance(value, str) else float(value)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    task: Literal["regression", "classification", "survival"] | None = option(
        None, "By default, from the target's dtype."
    )
    event: str | None = option(
        None,
        "A Boolean or 0/1 column, false where the target is a censored time; or see `censored`.",
        Takes.COLUMNS,
    )
    censored: str | bool | int | float | None = option(
        None, "The value of `event` that means no event. Every other one is a competing cause."
    )
    entry: str | None = option(
        None, "A column of the times at which rows came under observation.", Takes.COLUMNS
    )
    horizon: float | timedelta | None = option(
        None, "The end of the restricted mean. By default, the last event time."
    )
    treatment: str | None = option(
        None,
        "A Boolean or numeric column. The forest then estimates its effect on the target.",
        Takes.COLUMNS,
    )
    propensity: str | float | None = option(
        None,
        "The known chance of treatment, as in an experiment, or a dose's known mean: a number or a "
        "column. By default it is learnt.",
        Takes.COLUMNS,
        check=_name_or_number,
    )

    def outcome_roles(self, target: Target) -> list[tuple[str, str]]:
        """Each column of the outcome, with its role."""
        given = self.given(TaskOptions)
        named = [(name, role) for role, name in self.taking(Takes.COLUMNS) if role in given]
        named = [
            (name, role) for name, role in named if role != "propensity" or isinstance(name, str)
        ]
        targets = checks.as_list(target)
        if not targets or not all(isinstance(name, str) for name in targets):
            raise InputTypeError(
                f"The target must be a column's name or a list of them, not {target!r}."
            )
        if len(set(targets)) < len(targets):
            raise InputError(
                f"The targets {checks.listed(targets)} repeat a column. List each once."
            )
        return [(name, "target") for name in targets] + named

    def labelled_columns(self, target: Target) -> list[str]:
        """The outcome's columns whose values are labels, even if they are numbers."""
        return checks.as_list(target) * (self.task == Classes.name) + checks.as_list(self.event)

    def timed_columns(self, target: Target) -> list[str]:
        """Those whose ends the task must see, as the last follow-up is one."""
        return [] if self.event is None else checks.as_list(target)

    def learn_task(self, target: Target, rows: pl.DataFrame) -> Task:
        asked = Asked(target, self.task, self.given(TaskOptions))
        return next(filter(None, (task.learn(asked, rows) for task in TASKS.values())))


@dataclass(frozen=True, kw_only=True)
class OutputChoice(Options):
    """A verb takes those of the options below that suit it."""

    def estimand(self, task: Task, also: dict[str, Any]) -> Estimand:
        chosen = self.given(OutputOptions) | also
        kerf = chosen.pop("aggregate", None)
        for name in chosen:
            task.require(name)
        estimand = task.choose(chosen) if chosen else task.usual
        return replace(estimand, kerf=True) if kerf else estimand


@dataclass(frozen=True, kw_only=True)
class Aggregation(OutputChoice):
    aggregate: Literal["mean", "kerf"] = option(
        "mean", '`"kerf"` weights the trees by the size of the row\'s leaf.'
    )


@dataclass(frozen=True, kw_only=True)
class Labelled(OutputChoice):
    label: str | bool | int | float | None = option(
        None, "Give only this class's probability, or this target's estimate, without a suffix."
    )


@dataclass(frozen=True, kw_only=True)
class Caused(OutputChoice):
    cause: str | bool | int | float | None = option(
        None, "Give this cause's cumulative incidence or, with no time, the time lost to it."
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Caused, Aggregation, Labelled):
    time: float | timedelta | None = option(None, "Give the chance of surviving past this time.")
    times: Sequence[float] | Sequence[timedelta] | None = option(
        None, "The same for each, with the suffix `_<time>`."
    )
