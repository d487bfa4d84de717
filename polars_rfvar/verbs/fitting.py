"""Fit a forest, or one for each group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames, groups, labelled
from polars_rfvar.data.features import Feature
from polars_rfvar.data.reader import FeatureChoice
from polars_rfvar.data.sources import Source
from polars_rfvar.data.spool import FrameSource
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.fitting.pipeline import FitOptions
from polars_rfvar.fitting.tables import fit_source
from polars_rfvar.forest.public import Forest, GroupedForests
from polars_rfvar.jobs.grouped import EachGroup
from polars_rfvar.jobs.shapes import TableJob
from polars_rfvar.model.model import Model
from polars_rfvar.options import Takes, about, option
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Target
from polars_rfvar.verbs.arguments import Threaded
from polars_rfvar.verbs.declare import verb

_TARGET = "The column to predict, or a list of numeric ones."
FEATURES = "Names or selectors. By default, every column that has no other role."


def fitting(
    options: FitOptions, target: Target, features: FeatureChoice, workers: Workers
) -> TableJob[Forest]:
    def run(table: Source) -> Forest:
        return Forest(fit_source(table, target, features, options, workers))

    named = [name for _, given in options.taking(Takes.COLUMNS) for name in checks.as_list(given)]
    known = features is not None and all(isinstance(name, str) for name in named)
    return TableJob(named if known else [], {}, run)


@dataclass(frozen=True)
class Fit(FitOptions, Threaded):
    target: Target = field(metadata=about(_TARGET, Takes.COLUMNS))
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)


@verb(Fit)
def fit(call: Fit, workers: Workers) -> TableJob[Forest]:
    """Fit a random forest. The same rows, in any order, and the same seed give the same trees."""
    return fitting(call, call.target, call.features, workers)


@dataclass(frozen=True)
class FitBy(FitOptions, Threaded):
    by: str | Sequence[str] = field(
        metadata=about("The columns that form the groups.", Takes.COLUMNS)
    )
    target: Target = field(metadata=about(_TARGET, Takes.COLUMNS))
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)


class _Outcome(NamedTuple):
    """What came of one group, which may be fitted on another machine."""

    key: pl.DataFrame
    model: Model | None
    n_missing: int
    gapped: list[str]
    remarks: EachGroup


def _fit_group(call: FitBy, features: list[str], rows: pl.DataFrame, workers: Workers) -> _Outcome:
    each, model = EachGroup(keys := groups.key_names(call.by)), None
    key = groups.runs_of(frames.collect(rows, keys).head(1))[0]
    outcomes = [name for name, _ in call.outcome_roles(call.target)]
    texts = (frames.column(name) for name in features if rows.schema[name] == pl.String)
    judged = rows.with_columns(text.cast(pl.Categorical) for text in texts)  # on the whole table
    with each.within(groups.keys_of(key)[0], TooFewRowsError):
        model = fit_source(FrameSource(judged), call.target, features, call, workers)
    known, gapped = labelled.outcomes_known(rows, outcomes)
    return _Outcome(key, model, int((~known).sum()), gapped, each)


@verb(FitBy, engines=("spark",))
def fit_by(call: FitBy, workers: Workers) -> TableJob[GroupedForests]:
    """Fit a forest for each group of rows.

    `predict`, `predict_se` and `predict_interval` send each row to its group's forest. Groups that
    are too small to fit are left out, with one warning that names them.
    """
    keys = groups.key_names(call.by)
    if not keys or any(name in keys for name in checks.as_list(call.target)):
        raise InputError("by must name the columns that form the groups, and not the target.")

    def run(table: Source) -> GroupedForests:
        schema = table.collect_schema()
        names, needed = call.training_columns(schema, call.target, call.features)
        checks.require_columns(keys, schema.names(), "by")
        frames.require_rows(table)
        features = [name for name in names if name not in keys]
        for name in (name for name in features if schema[name] == pl.String):
            Feature.learn(name, table.labels(name))
        fit_group, read = partial(_fit_group, call, features), list(dict.fromkeys(keys + needed))
        found = list(table.each_group(fit_group, keys, read, workers))
        distinct, members = groups.runs_of(pl.concat(own.key for own in found))
        found, each = [found[index] for (index,) in members], EachGroup(keys)
        n_missing = sum(own.n_missing for own in found)
        gapped = dict.fromkeys(name for own in found for name in own.gapped)
        labelled.require_an_outcome(table.height - n_missing, gapped)
        labelled.warn_of_missing(n_missing, gapped)
        for own in found:
            each.absorb(own.remarks)
        each.report(
            len(found), "have too little to fit on, and get no forest", but="warn_of_missing"
        )
        forests = tuple(Forest(own.model) for own in found if own.model)
        return GroupedForests(distinct.filter([own.model is not None for own in found]), forests)

    return TableJob(fitting(call, call.target, call.features, workers).inputs, {}, run)
