"""Which features matter, and how sure that is."""

import math
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.importance.impurity import impurity
from polars_rfvar.importance.measures import PERMUTATIONS, Measure, every_row, out_of_bag
from polars_rfvar.importance.terms import GroupChoice, Terms
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import one_sided_p_values
from polars_rfvar.inference.out_of_bag import find_training_set, require_out_of_bag, training_set
from polars_rfvar.inference.resampling import BOOTSTRAPS, Plan
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.verbs.fitting import fit_with, with_defaults
from polars_rfvar.verbs.resampled import by_term, with_replicates
from polars_rfvar.verbs.rowwise import AnyFrame

METHODS = ("delete_d", "subsample", "double_bootstrap", "bootstrap")


def _on_training_rows(
    measure: Measure, model: Model, data: Dataset, coded: Dataset, workers: Workers
) -> Floats:
    if measure.kind in PERMUTATIONS:
        require_out_of_bag(model, "Permutation importance on the training rows")
    scored = out_of_bag(data, model.samples)
    return measure.of_forest(model.stages[0], model.settings, data, coded, scored, workers)


def _measure(
    measure: Measure, model: Model, frame: Any, oob: bool | None, workers: Workers
) -> Floats:
    roles, trees = model.roles, model.stages[0]
    if measure.kind == "impurity":
        falls = impurity(trees, roles.target, model.settings, len(roles.features))
        return measure.of_impurity(falls, roles.target)
    found = None
    if oob or measure.kind not in PERMUTATIONS:
        found = training_set(model, frame, f"kind={measure.kind!r} out of bag", workers)
    elif oob is None:
        found = find_training_set(model, frame, workers)
    if found is not None:
        return measure.floored(_on_training_rows(measure, model, *found, workers), found[0])
    data, seen = labelled.held_out_set(frame, roles, model.grid, model.sketches, workers)
    if seen and oob is None:
        raise InputError(
            "This frame repeats training rows, but its fingerprint is not the training frame's, so "
            "trees would be scored on rows that they saw. Pass the training frame unchanged, or "
            "held-out rows. oob=False takes the rows as held out."
        )
    if data.n_rows < 2:
        raise InputError("Permutation needs at least 2 rows to swap values between.")
    values = measure.of_forest(trees, model.settings, data, data, every_row(data), workers)
    return measure.floored(values, data)


def importance(
    frame: AnyFrame,
    forest: Forest,
    kind: str = "permutation",
    groups: GroupChoice = None,
    *,
    scale: bool = False,
    normalize: bool = False,
    oob: bool | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pl.DataFrame:
    """Return `term`, `estimate` and `relative`, the share of the top term's estimate.

    Parameters
    ----------
    kind
        `"permutation"`: the mean rise in a tree's loss. `"forest_permutation"`: the rise in the
        forest's loss, with values under 1e-7 of the target's variance set to 0. `"conditional"`:
        permutation among rows that are alike in the features that predict the term.
        `"impurity"`, or `"corrected_impurity"`, which does not favour features with many values.
    groups
        Names for lists of features that count as one term.
    scale
        Divide by the standard deviation of the trees' rises.
    normalize
        Make impurities sum to 1.
    oob
        By default, the training frame is scored out of bag and any other is a held-out set.
    """
    model = model_of(forest)
    measure = Measure(kind, Terms.of(model.roles, groups), scale, normalize)
    oob = None if oob is None else checks.flag("oob", oob)
    values = _measure(measure, model, frame, oob, workers_for(n_jobs, progress))
    top = np.fmax.reduce(values)
    return by_term(
        measure.terms.names, {"estimate": values, "relative": values / (top if top > 0 else np.nan)}
    )


def default_subsample(n_units: int) -> int:
    """Half of a small table. On a large one, a size that grows as its square root."""
    return min(n_units // 2, round(12 * math.sqrt(n_units)))


def _plan(model: Model, data: Dataset, method: str, n_resamples: int, size: Any, seed: Any) -> Plan:
    n_units, units = data.n_units, "rows" if data.clusters is None else "clusters"
    if method in BOOTSTRAPS and size is not None:
        raise InputError(
            f"method={method!r} draws as many {units} as there are. Drop subsample_size."
        )
    kept = default_subsample(n_units)
    if size is not None:
        kept = checks.count_or_share("subsample_size", size, n_units, units)
    if method not in BOOTSTRAPS and not (
        2 <= kept < n_units and model.settings.can_draw_from(kept)
    ):
        raise InputError(
            f"A forest cannot be refitted on {kept} of the {n_units} {units}. "
            "Use more of them, or another subsample_size."
        )
    seed = model.settings.seed if seed is None else checks.seed(seed)
    n_resamples = checks.integer("n_resamples", n_resamples, 2, limits.RESAMPLES)
    return Plan(method, data.n_rows, data.clusters, n_resamples, kept, seed)


def importance_ci_with(
    frame: AnyFrame, forest: Forest | str, given: dict[str, Any], workers: Workers
) -> pl.DataFrame:
    """`importance_ci`, on the given workers. `given` holds every one of its keywords."""
    method = "delete_d" if given["method"] is None else given["method"]
    checks.one_of("method", method, METHODS)
    checks.one_of("interval", given["interval"], ("normal", "quantile"))
    conf_level, fit_options = checks.level(given["conf_level"]), dict(given["fit_options"])
    if isinstance(forest, str):
        features = fit_options.pop("features", None)
        options = with_defaults(fit_options | {"seed": given["seed"] or 0})
        forest = fit_with(frame, forest, features, options, workers)
    elif fit_options:
        raise InputTypeError(
            f"importance_ci has no option {checks.listed(fit_options)} for a fitted forest."
        )
    model = model_of(forest)
    measure = Measure(
        given["kind"], Terms.of(model.roles, given["groups"]), given["scale"], given["normalize"]
    )
    data, coded = training_set(model, frame, "importance_ci", workers)
    plan = _plan(model, data, method, given["n_resamples"], given["subsample_size"], given["seed"])
    values = _on_training_rows(measure, model, data, coded, workers)
    refit = partial(measure.of_refit, data, model.settings, method)
    replicates = np.array(resampling.replicate(refit, plan, workers))
    shift = measure.floored(values, data) - values  # the floor moves the estimate, not its spread
    columns = resampling.summarise(
        values + shift,
        replicates + shift,
        resampling.scale_to_full_size(method, plan.size / plan.n_units, plan.n_units),
        about_estimate=method == "delete_d",
        percentile=method in BOOTSTRAPS,
        interval=given["interval"],
        conf_level=conf_level,
    )
    columns["p_value"] = one_sided_p_values(columns["estimate"], columns["std_error"])
    return with_replicates(by_term(measure.terms.names, columns), replicates, given["replicates"])


def importance_ci(
    frame: AnyFrame,
    forest: Forest | str,
    *,
    method: str | None = None,
    n_resamples: int = 100,
    kind: str = "permutation",
    groups: GroupChoice = None,
    conf_level: float = 0.95,
    interval: str = "normal",
    subsample_size: int | float | None = None,
    scale: bool = False,
    normalize: bool = False,
    replicates: bool = False,
    seed: int | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **fit_options: Any,
) -> pl.DataFrame:
    """Return `term`, the four columns, and a one-sided `p_value` against no importance.

    Call it on the training frame. It refits the forest on resampled rows or clusters (Ishwaran
    and Lu). `kind`, `groups`, `scale` and `normalize` are as in `importance`.

    Parameters
    ----------
    forest
        A fitted forest, or a target to fit one for with `fit_options`.
    method
        `"delete_d"` (the default), `"subsample"`, `"double_bootstrap"`, or the naive `"bootstrap"`.
    interval
        `"normal"`, or `"quantile"` for one from the replicates' quantiles.
    subsample_size
        A count or a fraction. By default, half the rows, up to 12 times their square root.
    replicates
        Add a list column of each refit's importance.
    seed
        By default, the forest's.
    """
    given = locals()
    return importance_ci_with(frame, forest, given, workers_for(n_jobs, progress))
