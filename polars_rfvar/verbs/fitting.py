"""Fit a forest, or one for each group."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames, groups
from polars_rfvar.data.features import Feature, values_of
from polars_rfvar.data.frames import AnyFrame
from polars_rfvar.data.labelled import LabelledRows
from polars_rfvar.data.reader import FeatureChoice
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.fitting.pipeline import FitOptions, fit_model
from polars_rfvar.forest.public import Forest, GroupedForests
from polars_rfvar.jobs.grouped import EachGroup
from polars_rfvar.jobs.shapes import TableJob
from polars_rfvar.options import Takes, about, option
from polars_rfvar.parallel import Workers, one_blas_thread
from polars_rfvar.tasks import Target
from polars_rfvar.verbs.arguments import Threaded
from polars_rfvar.verbs.declare import verb

FEATURES = "Names or selectors. By default, every column that has no other role."


def fitting(
    options: FitOptions, target: Target, features: FeatureChoice, workers: Workers
) -> TableJob[Forest]:
    def run(frame: AnyFrame) -> Forest:
        with one_blas_thread():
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

    `predict`, `predict_se` and `predict_interval` send each row to its group's forest. Groups that
    are too small to fit are left out, with one warning that names them.
    """
    keys, quiet = groups.key_names(call.by), replace(workers, progress=False)
    if not keys or any(name in keys for name in checks.as_list(call.target)):
        raise InputError("by must name the columns that form the groups, and not the target.")

    def run(frame: AnyFrame) -> GroupedForests:
        names, needed = call.training_columns(frames.schema_of(frame), call.target, call.features)
        rows = frames.collect(frame, [*keys, *needed], "by")
        frames.require_rows(rows)
        distinct, members = groups.runs_of(frames.collect(rows, keys))
        features = [name for name in names if name not in keys]
        job = fitting(call, call.target, features, quiet)
        for name in (name for name in features if rows.schema[name] == pl.String):
            Feature.learn(name, values_of(rows, name))  # text is judged once, on the whole table
            rows = rows.with_columns(frames.column(name).cast(pl.Categorical))

        labels, each, forests = groups.keys_of(distinct), EachGroup(keys), dict[int, Forest]()
        outcomes = [name for name, _ in call.outcome_roles(call.target)]
        LabelledRows(rows, outcomes, None).warn_of_missing()

        def fit_group(index: int) -> None:
            with each.within(labels[index], TooFewRowsError):
                forests[index] = job.run(rows[members[index]])

        # The smallest go first, since they are the likeliest to fail.
        order = np.argsort(list(map(len, members)), kind="stable").tolist()
        list(Workers(1, workers.progress).map(fit_group, order, "Fitting groups"))
        each.report(
            len(members), "have too little to fit on, and get no forest", but="warn_of_missing"
        )
        return GroupedForests(
            distinct[sorted(forests)], tuple(map(forests.__getitem__, sorted(forests)))
        )

    return TableJob([], {}, run)
