"""What a treatment does on average, for whom it does more, and whether a ranking of that holds."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import frames, groups
from polars_rfvar.data.design import design_matrix, levels_of
from polars_rfvar.data.features import as_numbers, kind_of, values_of
from polars_rfvar.data.labelled import read_clusters
from polars_rfvar.data.reader import FeatureChoice, choose_features
from polars_rfvar.data.sources import Source
from polars_rfvar.engines.common import beside_keys
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.fitting.rows import code_held_out_rows
from polars_rfvar.fitting.training import on_training_rows, require_training_rows
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import FOUR_COLUMNS, as_series
from polars_rfvar.jobs.estimates import held_out_estimate, joined, out_of_bag_estimate
from polars_rfvar.jobs.grouped import EachGroup
from polars_rfvar.jobs.shapes import QUOTED, TableJob, floats, refuse_clashes
from polars_rfvar.model.model import Model
from polars_rfvar.options import Takes, about, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.effects.scores import Among, Scored, student
from polars_rfvar.tasks.effects.task import Effects
from polars_rfvar.verbs.arguments import Level, Threaded
from polars_rfvar.verbs.declare import verb

_TESTED = floats([*FOUR_COLUMNS, "p_value"])
_SHARES = tuple(tenths / 10 for tenths in range(1, 11))


@dataclass(frozen=True)
class _OfEffects(Level, Threaded):
    forest: Forest

    def opened(self, name: str) -> tuple[Model, Effects]:
        model: Any = model_of(self.forest)
        model.task.require(name, "Fit it with treatment=.")
        return model, model.task

    def columns(
        self, task: Effects, estimate: Any, std_error: Any, freedom: Any
    ) -> list[pl.Series]:
        """The four columns and a two-sided p-value, by Student's t."""
        estimate, std_error = (np.multiply(own, task.effect_unit) for own in (estimate, std_error))
        with np.errstate(all="ignore"):
            scores = np.where((estimate == 0) & (std_error == 0), 0, np.abs(estimate) / std_error)
        margin = student().stdtrit(freedom, (1 + self.conf_level) / 2) * std_error
        values = estimate, std_error, estimate - margin, estimate + margin
        return as_series(
            dict(zip(_TESTED, (*values, 2 * student().stdtr(freedom, -scores)), strict=True))
        )


def _training_rows(
    model: Model, task: Effects, frame: pl.DataFrame, name: str, workers: Workers
) -> tuple[Scored, np.ndarray]:
    """Return their scores, and their positions in the frame."""
    data, estimate = joined(require_training_rows(model, frame, out_of_bag_estimate, name, workers))
    return task.scored(data, estimate), data.positions


@dataclass(frozen=True)
class AverageEffect(_OfEffects):
    by: str | Sequence[str] | None = option(
        None, "The columns that form the groups.", Takes.COLUMNS
    )
    among: Among = option(
        "all",
        'The rows to average over. `"overlap"` weights each by how uncertain its treatment was.',
    )


@verb(AverageEffect)
def average_effect(call: AverageEffect, workers: Workers) -> TableJob[pl.DataFrame]:
    """The four columns and `p_value` for the mean effect, overall or in each group.

    Call it on the training frame. It is doubly robust, and is for the population that the rows
    were drawn from. A group that cannot give one gets nulls and a warning.
    """
    (model, task), keys = call.opened("average_effect"), groups.key_names(call.by)
    if call.among in ("treated", "control") and not task.of_treatment.is_binary:
        raise InputError(f"among={call.among!r} needs a treatment with two values.")
    refuse_clashes(keys, _TESTED)

    def run(given: Source) -> pl.DataFrame:
        checks.require_columns(keys, frames.names_of(given), "by")
        frame = frames.collect(given, model.roles.names + keys, "training")
        rows, positions = _training_rows(model, task, frame, "average_effect", workers)
        distinct, members = pl.DataFrame(), [np.arange(len(positions))]
        if keys:
            distinct, members = groups.runs_of(frames.collect(frame, keys)[positions])
        found, each = np.full((len(members), 3), np.nan), EachGroup(keys)
        if not keys:
            found[0] = task.overlap.average(rows, call.among)
        for index, key in enumerate(groups.keys_of(distinct) if keys else []):
            with each.within(key, TooFewRowsError):
                found[index] = task.overlap.average(rows.take(np.sort(members[index])), call.among)
        each.report(len(members), "get nulls")
        return beside_keys(distinct, call.columns(task, *found.T))

    return TableJob(model.roles.names + keys, dict.fromkeys(keys, QUOTED) | _TESTED, run)


@dataclass(frozen=True)
class EffectProjection(_OfEffects):
    features: FeatureChoice = field(
        metadata=about("Columns of the frame, which need not be the forest's.", Takes.COLUMNS)
    )
    _: KW_ONLY
    among: Literal["all", "overlap"] = option("all", "As in `average_effect`.")


@verb(EffectProjection)
def effect_projection(call: EffectProjection, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return `term`, the four columns and `p_value` for the best linear summary of the effect.

    Call it on the training frame. The first term is `"(intercept)"`, and a category has one for
    each level but its first.
    """
    model, task = call.opened("effect_projection")

    def chosen(schema: pl.Schema) -> list[str]:
        choice = model.roles.feature_names if call.features is None else call.features
        return choose_features(schema, choice, {task.target: "target", task.treatment: "treatment"})

    def run(given: Source) -> pl.DataFrame:
        names = chosen(frames.schema_of(given))
        frame = frames.collect(given, model.roles.names + names, "training")
        rows, positions = _training_rows(model, task, frame, "effect_projection", workers)
        task.overlap.require(rows, call.among)
        table = frames.collect(frame, names)[positions]
        terms, columns, back = design_matrix(table, rows.units)
        for name, members in levels_of(table):
            each = EachGroup([name])
            for key, own in members.items():
                with each.within(key):
                    task.overlap.require(rows.take(own), call.among)
        estimate, error = rows.projection(columns, call.among, back)
        floor = rows.with_usual_noise().projection(columns, call.among, back).std_error
        found = estimate, np.maximum(error, floor)
        freedom = rows.n_units - len(terms)
        return pl.DataFrame([pl.Series("term", terms), *call.columns(task, *found, freedom)])

    named = checks.as_list(call.features)
    inputs = model.roles.names + named if all(isinstance(name, str) for name in named) else []
    return TableJob(inputs, {"term": pl.String} | _TESTED, run)


def _shares(name: str, given: Any) -> tuple[float, ...]:
    shares = checks.as_list(given.tolist() if isinstance(given, np.ndarray) else given)
    if not all(checks.is_number(share) and 0 < share <= 1 for share in shares):
        raise InputError(f"{name} must be numbers above 0 and up to 1, not {given!r}.")
    return tuple(map(float, shares))


@dataclass(frozen=True)
class EffectRanking(_OfEffects):
    _: KW_ONLY
    priority: str | None = option(
        None,
        "A column to rank by, the highest first. By default, the forest's estimate.",
        Takes.COLUMNS,
    )
    shares: Sequence[float] | None = option(
        None, "For the curve. By default, tenths.", check=_shares
    )
    n_resamples: int = option(
        200, "Of half the rows or clusters.", check=within(2, limits.RESAMPLES)
    )


def _priorities(frame: pl.DataFrame, name: str) -> Floats:
    column = values_of(frame, name)
    if kind_of(column.dtype) != "number" or np.isnan(values := as_numbers(column) * 1.0).any():
        raise InputError(f"The priority {name!r} must be a number in every row.")
    return values


@verb(EffectRanking)
def effect_ranking(call: EffectRanking, workers: Workers) -> TableJob[pl.DataFrame]:
    """How much more the rows that rank highest gain from the treatment than the average row.

    Call it on rows that the forest did not see. Returns `term`, `share`, the four columns and
    `p_value`. The term `"toc"` is that gain for the top `share`. `"autoc"` is the area under its
    curve, and `"qini"` the same with each share weighted by its size.
    """
    model, task = call.opened("effect_ranking")
    shares, cluster = np.array(call.shares or _SHARES), model.roles.cluster
    inputs = model.roles.names + checks.as_list(call.priority)

    def run(given: Source) -> pl.DataFrame:
        present = frames.names_of(given)
        checks.require_columns(model.roles.feature_names, present, "feature")
        checks.require_columns(checks.as_list(call.priority), present, "priority")
        checks.require_columns(checks.as_list(cluster), present, "cluster")
        frame = frames.in_any_order(given, [name for name in inputs if name in present])
        data, seen = code_held_out_rows(model, frame, workers, strict=True)
        if seen or on_training_rows(model, frame, lambda *_: None, workers):
            raise InputError(
                "effect_ranking needs rows that the forest did not see: on its training rows, "
                "noise looks like a ranking. Hold some out, or read summary()'s test."
            )
        frame = frame[data.positions]
        data = replace(data, clusters=None if cluster is None else read_clusters(frame, cluster))
        rows = task.scored(data, held_out_estimate(model, data, task.estimand, workers))
        freedom, usual = task.overlap.require(rows, "all"), rows.with_usual_noise()
        ranks = rows.effect if call.priority is None else _priorities(frame, call.priority)

        def statistic(draw: resampling.Resample) -> Floats:
            halves = (own.take(draw.rows) for own in (rows, usual))
            return np.array([own.ranking(ranks[draw.rows], shares) for own in halves])

        sizes = call.n_resamples, rows.n_units // 2, model.settings.seed
        plan = resampling.Plan("delete_d", data.n_rows, data.clusters, *sizes)
        replicates = np.array(resampling.replicate(statistic, plan, workers.here()))
        found = (
            rows.ranking(ranks, shares),
            plan.scale * resampling.spread_about(replicates, None).max(axis=0),
        )
        terms = {"term": ["autoc", "qini", *["toc"] * len(shares)], "share": [None, None, *shares]}
        return pl.DataFrame(terms).hstack(call.columns(task, *found, freedom))

    return TableJob(inputs, {"term": pl.String, "share": pl.Float64()} | _TESTED, run)
