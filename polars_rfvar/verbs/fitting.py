"""Fit a forest, or one for each group."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from polars_rfvar import checks
from polars_rfvar.data import frames, groups
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.data.reader import FeatureChoice
from polars_rfvar.errors import InputError
from polars_rfvar.fitting.pipeline import FitOptions, fit_model
from polars_rfvar.forest.public import Forest, GroupedForests
from polars_rfvar.jobs.grouped import naming_group
from polars_rfvar.jobs.shapes import TableJob
from polars_rfvar.options import Takes, about, option
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Target
from polars_rfvar.verbs.arguments import Threaded
from polars_rfvar.verbs.declare import verb

FEATURES = "Names or selectors. By default, every column that has no other role."


def fitting(
    options: FitOptions, target: Target, features: FeatureChoice, workers: Workers
) -> TableJob[Forest]:
    def run(frame: AnyFrame) -> Forest:
        return Forest(fit_model(frame, target, features, options, workers))

    named = [name for _, given in options.taking(Takes.COLUMNS) for name in checks.as_list(given)]
    known = features is not None and all(isinstance(name, str) for name in named)
    return TableJob(
        named if known else [],
        {},
        run,
        lambda schema: options.training_columns(schema, target, features)[1],
    )


@dataclass(frozen=True)
class Fit(FitOptions, Threaded):
    target: Target = field(
        metadata=about("The column to predict, or a list of numeric ones.", Takes.COLUMNS)
    )
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)


@verb(Fit)
def fit(call: Fit, workers: Workers) -> TableJob[Forest]:
    """Fit a random forest. The same rows, in any order, and the same seed give the same trees."""
    return fitting(call, call.target, call.features, workers)


@dataclass(frozen=True)
class FitBy(FitOptions, Threaded):
    by: str | Sequence[str]
    target: Target
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)


@verb(FitBy, engines=())
def fit_by(call: FitBy, workers: Workers) -> TableJob[GroupedForests]:
    """Fit a forest for each group of rows.

    `predict`, `predict_se` and `predict_interval` send each row to its group's forest.
    """
    keys, quiet = groups.key_names(call.by), replace(workers, progress=False)
    if not keys or any(name in keys for name in checks.as_list(call.target)):
        raise InputError("by must name the columns that form the groups, and not the target.")

    def run(frame: AnyFrame) -> GroupedForests:
        names, needed = call.training_columns(frames.schema_of(frame), call.target, call.features)
        rows = frames.collect(frame, [*keys, *needed], "by")
        frames.require_rows(rows)
        distinct, members = groups.runs_of(frames.collect(rows, keys))
        job = fitting(call, call.target, [name for name in names if name not in keys], quiet)

        def fit_group(index: int) -> Forest:
            with naming_group(groups.key_of(distinct.row(index)), keys):
                return job.run(rows[members[index]])

        forests = Workers(1, workers.progress).map(fit_group, range(len(members)), "Fitting groups")
        return GroupedForests(distinct, tuple(forests))

    return TableJob([], {}, run)
