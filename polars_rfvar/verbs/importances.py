"""Which features matter, and how sure that is."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.attribution.committee import held_out_rises, out_of_bag_rises
from polars_rfvar.attribution.impurity import impurity
from polars_rfvar.attribution.measures import PERMUTATIONS, Kind, Measure, every_row, out_of_bag
from polars_rfvar.attribution.terms import GroupChoice, Terms
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.reader import FeatureChoice
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.fitting.pipeline import FitOptions
from polars_rfvar.fitting.rows import code_held_out_rows, refuse_repeats
from polars_rfvar.fitting.training import Training, on_training_rows, require_training_rows
from polars_rfvar.forest.public import Forest, GroupedForests, model_of
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import FOUR_COLUMNS, one_sided_p_values
from polars_rfvar.inference.out_of_bag import require_out_of_bag
from polars_rfvar.inference.resampling import BOOTSTRAPS, Plan
from polars_rfvar.jobs.shapes import TableJob, floats
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import SEEDS, Settings
from polars_rfvar.options import Takes, about, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Target
from polars_rfvar.verbs.arguments import Threaded
from polars_rfvar.verbs.declare import verb
from polars_rfvar.verbs.fitting import FEATURES, fitting
from polars_rfvar.verbs.statistics import Resampled, by_term

_KIND = (
    'By default, `"forest_permutation"`: the rise in the loss of the whole estimate, with values '
    "under 1e-7 of the target's variance set to 0. The others describe the plain trees. "
    '`"permutation"`, which `scale` implies: the mean rise in a tree\'s loss. '
    '`"conditional"`: that, among rows that are alike in the features that predict the term. '
    '`"impurity"`, or `"corrected_impurity"`, which does not favour features with many values.'
)
_GROUPS = "Names for lists of features that count as one term."


@dataclass(frozen=True, kw_only=True)
class _Measured(Threaded):
    scale: bool = option(False, "Divide by the standard deviation of the trees' rises.")
    normalize: bool = option(False, "Make impurities sum to 1.")

    def measure(self, model: Model, kind: Kind | None, groups: GroupChoice) -> Measure:
        kind = kind or ("permutation" if self.scale else "forest_permutation")
        return Measure(model.task, kind, Terms.of(model.roles, groups), self.scale, self.normalize)


def _of_committee(measure: Measure, model: Model) -> bool:
    return measure.kind == "forest_permutation" and model.correction is not None


class _Found(NamedTuple):
    """The importances on some training rows and, given a plan, those of its refits."""

    weight: float
    blind_loss: float
    values: Floats
    replicates: Floats
    plan: Plan | None


def _of_shard(
    measure: Measure, planner: Callable[[Dataset], Plan] | None, rows: Training, workers: Workers
) -> _Found:
    model, data, settings = rows.model, rows.data, rows.model.settings
    found = partial(_Found, rows.weight, model.task.blind_loss(data))
    if _of_committee(measure, model):
        model.require_no_copies("Permutation importance on the training rows")
        plan = planner and planner(rows.lesson.data)
        return found(*out_of_bag_rises(model, rows.lesson, measure.terms, plan, workers), plan)
    if measure.kind in PERMUTATIONS:
        require_out_of_bag(model, "Permutation importance on the training rows")
    plan, scored = planner and planner(data), out_of_bag(data, rows.samples)
    values = measure.of_forest(model.stages[0], settings, data, rows.coded, scored, workers)
    if plan is None:
        return found(values, np.empty((0, len(values))), None)
    refit = partial(measure.of_refit, data, settings, plan.method)
    return found(values, np.array(resampling.replicate(refit, plan, workers)), plan)


def _joined(shards: list[_Found]) -> _Found:
    """Each shard is resampled apart, so the mean of their refits varies as their mean does."""
    total = sum(own.weight for own in shards)

    def mean(part: str) -> Any:
        return np.sum([own.weight / total * getattr(own, part) for own in shards], axis=0)

    blind_loss, values, replicates = map(mean, ("blind_loss", "values", "replicates"))
    if len(shards) > 1 and len(replicates):  # their offset, from fewer rows, does not average away
        replicates += values - np.nan_to_num(replicates).sum(0) / np.isfinite(replicates).sum(
            0
        ).clip(1)
    return _Found(total, blind_loss, values, replicates, shards[0].plan)


def _to_send(measure: Measure, model: Model) -> Model:
    is_spared = model.sharding and _of_committee(measure, model)
    return model.without_plain_trees() if is_spared else model


def _measure(
    measure: Measure, model: Model, table: Source, oob: bool | None, workers: Workers
) -> Floats:
    trees = model.stages[0]
    if measure.kind == "impurity":
        n_features = len(model.roles.features)
        return measure.of_impurity(*impurity(model.task, trees, model.settings, n_features))
    found, given = None, (_to_send(measure, model), table, partial(_of_shard, measure, None))
    if oob or measure.kind not in PERMUTATIONS:
        found = require_training_rows(*given, f"kind={measure.kind!r} out of bag", workers)
    elif oob is None:
        found = on_training_rows(*given, workers)
    if found is not None:
        return measure.floored((whole := _joined(found)).values, whole.blind_loss)
    data, seen = code_held_out_rows(model, table, workers)
    refuse_repeats(seen and oob is None)
    if data.n_rows < 2:
        raise InputError("Permutation needs at least 2 rows to swap values between.")
    if _of_committee(measure, model):
        values = held_out_rises(model, data, measure.terms, workers)
    else:
        values = measure.of_forest(trees, model.settings, data, data, every_row(data), workers)
    return measure.floored(values, model.task.blind_loss(data))


@dataclass(frozen=True)
class Importance(_Measured):
    forest: Forest
    kind: Kind | None = option(None, _KIND)
    groups: GroupChoice = option(None, _GROUPS)
    _: KW_ONLY
    oob: bool | None = option(None, "By default, only the training frame is scored out of bag.")


@verb(Importance)
def importance(call: Importance, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return `term`, `estimate` and `relative`, the share of the top term's estimate."""
    model = model_of(call.forest)
    measure = call.measure(model, call.kind, call.groups)

    def run(table: Source) -> pl.DataFrame:
        values = _measure(measure, model, table, call.oob, workers)
        top = np.fmax.reduce(values)
        columns = {"estimate": values, "relative": values / (top if top > 0 else np.nan)}
        return by_term(measure.terms.names, columns)

    return TableJob(model.roles.names, {"term": pl.String} | floats(["estimate", "relative"]), run)


@dataclass(frozen=True)
class ImportanceCI(Resampled, _Measured, FitOptions):
    forest: Forest | Target = field(
        metadata=about("A forest, or a target to fit one for with `fit`'s options.", Takes.COLUMNS)
    )
    _: KW_ONLY
    method: Literal["delete_d", "subsample", "double_bootstrap", "bootstrap"] | None = option(
        None, 'By default, `"delete_d"`. The naive `"bootstrap"` is only for comparison.'
    )
    n_resamples: int = option(100, "The number of refits.", check=within(2, limits.RESAMPLES))
    kind: Kind | None = option(None, _KIND)
    groups: GroupChoice = option(None, _GROUPS)
    subsample_size: int | float | None = option(
        None, "A count or a fraction. By default, half the rows, up to 12 times their square root."
    )
    seed: int | None = option(None, "By default, the forest's.", check=SEEDS)  # type: ignore[assignment]
    features: FeatureChoice = option(None, FEATURES, Takes.COLUMNS)

    def plan(self, settings: Settings, data: Dataset) -> Plan:
        method, size, n_units = self.method or "delete_d", self.subsample_size, data.n_units
        units = "rows" if data.clusters is None else "clusters"
        if method in BOOTSTRAPS and size is not None:
            raise InputError(
                f"method={method!r} draws as many {units} as there are. Drop subsample_size."
            )
        kept = min(n_units // 2, round(12 * math.sqrt(n_units)))
        if size is not None:
            kept = checks.count_or_share("subsample_size", size, n_units, units)
        if method not in BOOTSTRAPS and not (2 <= kept < n_units and settings.can_draw_from(kept)):
            raise InputError(
                f"A forest cannot be refitted on {kept} of the {n_units} {units}. "
                "Use more of them, or another subsample_size."
            )
        seed = settings.seed if self.seed is None else self.seed
        return Plan(method, data.n_rows, data.clusters, self.n_resamples, kept, seed)


@verb(ImportanceCI)
def importance_ci(call: ImportanceCI, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return `term`, the four columns, and a one-sided `p_value` against no importance.

    Call it on the training frame. It refits the forest on resampled rows or clusters (Ishwaran
    and Lu). A corrected forest keeps its trees, and refits the size of each term's effect.
    """
    schema = {"term": pl.String} | floats([*FOUR_COLUMNS, "p_value"])
    schema |= {"replicates": pl.List(pl.Float64)} if call.replicates else {}

    def run(forest: Forest, table: Source) -> pl.DataFrame:
        model = model_of(forest)
        measure = call.measure(model, call.kind, call.groups)
        of_shard = partial(
            _of_shard, measure, partial(replace(call, forest="").plan, model.settings)
        )
        found = require_training_rows(
            _to_send(measure, model), table, of_shard, "importance_ci", workers
        )
        _, blind_loss, values, replicates, plan = _joined(found)
        assert plan is not None
        shift = (
            measure.floored(values, blind_loss) - values
        )  # it moves the estimate, not its spread
        columns = call.columns(plan, values + shift, replicates + shift, plan.method == "delete_d")
        columns["p_value"] = one_sided_p_values(columns["estimate"], columns["std_error"])
        return call.table(measure.terms.names, columns, replicates)

    if isinstance(call.forest, Forest | GroupedForests):
        unused = call.given(FitOptions).keys() - {"seed"} if call.features is None else {"features"}
        if unused:
            raise InputTypeError(
                f"importance_ci has no option {checks.listed(unused)} for a fitted forest."
            )
        return TableJob(model_of(call.forest).roles.names, schema, partial(run, call.forest))
    fit = fitting(replace(call, seed=call.seed or 0), call.forest, call.features, workers)
    return TableJob(fit.inputs, schema, lambda table: run(fit.run(table), table))
