"""Fit a model: read the rows, grow and calibrate the plain trees, and correct them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.correction.centring import fit_centring
from polars_rfvar.correction.committee import Recipe
from polars_rfvar.correction.folds import with_copies_as_clusters
from polars_rfvar.data.dataset import Dataset, count_units
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.data.survey import Surroundings
from polars_rfvar.fitting.correcting import distinct_halves, fit_correction
from polars_rfvar.fitting.rows import RoleOptions, code_training_rows
from polars_rfvar.fitting.suspects import warn_of_a_wild_value, warn_of_leaks
from polars_rfvar.inference.calibration import calibrate
from polars_rfvar.inference.out_of_bag import out_of_bag_estimates
from polars_rfvar.inference.resampling import WITH_COPIES
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.correction import N_CENTRING_MEMBERS
from polars_rfvar.model.growing import grow, tree_runs
from polars_rfvar.model.model import Model
from polars_rfvar.model.profile import Profile
from polars_rfvar.model.roles import Roles
from polars_rfvar.model.samples import Samples
from polars_rfvar.model.settings import MATCHED_SHARE, ForestOptions, Settings, resolve
from polars_rfvar.model.trees import Trees, drop_unused_thresholds
from polars_rfvar.parallel import Workers
from polars_rfvar.profiles.learning import learn_profile
from polars_rfvar.tasks import Target
from polars_rfvar.tasks.estimand import has_estimate
from polars_rfvar.tasks.leaves import Draws, Leaves

_UNSETTLED = dict.fromkeys(["std_error_noise", "enough_trees", "suggested_n_estimators"])


@dataclass(frozen=True, kw_only=True)
class FitOptions(ForestOptions, RoleOptions):
    """Everything that decides a forest, but for its rows, its target and its features."""


class Recipes(NamedTuple):
    correction: Recipe | None
    centring: tuple[Recipe, ...]  # for the nuisances that are means


def fit_model(
    frame: pl.DataFrame,
    target: Target,
    features: list[str],
    options: FitOptions,
    workers: Workers,
    around: Surroundings | None = None,
) -> tuple[Model, Recipes]:
    """Fit a table, or its first shard. Other shards can then follow the recipes."""
    roles, rows = options.learn_roles(frame, target, features, around)
    n_rows = rows.frame.height
    settings = resolve(options, roles, n_rows, count_units(n_rows, rows.clusters))
    task, data = code_training_rows(roles, rows, settings.n_steps, workers)
    if around:
        data = replace(data, level_counts=tuple(map(around.level_counts, roles.features)))
    rows.warn_of_missing()
    warn_of_leaks(roles, data)
    counts = {"n_rows": n_rows, "n_missing_target": rows.n_missing}
    columns = FeatureReader(roles.features).read(rows.frame)
    has_committees = settings.bias_correction or task.nuisances
    halves = distinct_halves(columns, roles.n_codes) if has_committees else []
    if settings.bias_correction and task.link.has_noise:
        warn_of_a_wild_value(roles, data)
    with workers.meanwhile(partial(_profile, columns, rows.positions, data)) as profiled:
        del rows, columns  # a lazy or filtered frame's copy is not needed while the trees grow
        model, recipes = _learn(replace(roles, task=task), data, halves, settings, workers)
        profile = profiled()
    has_copies = WITH_COPIES.get() and roles.cluster is None
    grid = drop_unused_thresholds(model.stages + model.committees + model.centring, model.grid)
    report = counts | model.report
    return replace(model, grid=grid, report=report, profile=profile, has_copies=has_copies), recipes


def _profile(columns: FeatureValues, positions: Codes, data: Dataset) -> Profile:
    order, clusters = (
        np.searchsorted(positions, data.positions),
        with_copies_as_clusters(data).clusters,
    )
    return learn_profile(columns, data.grid.n_codes, order, clusters)


def _learn(
    roles: Roles,
    data: Dataset,
    halves: list[Floats],
    settings: Settings,
    workers: Workers,
) -> tuple[Model, Recipes]:
    """Centre the outcome, if the task does, and then grow the plain trees and any correction."""
    task, centring, of_centring = roles.task, tuple[Trees, ...](), tuple[Recipe, ...]()
    fingerprint, free = data.fingerprint(task.labels), replace(settings, min_samples_leaf=1)
    if task.nuisances:
        usual = replace(free, min_samples_split=None, max_depth=None)
        centring, of_centring, found = fit_centring(task, data, halves, usual, workers)
        task = task.with_nuisances(data, found)
        data = task.centred(data, found)
    plain = partial(_train, replace(roles, task=task), data, settings, workers)
    if settings.bias_correction:
        with workers.meanwhile(plain) as finished:
            small = replace(free, min_samples_leaf=settings.correction_min_leaf or 1)
            corrected, recipe = fit_correction(task, data, halves, small, workers)
            model = corrected(finished())
    else:
        model, recipe = plain(), None
    n_stages = tuple(trees.n_trees // N_CENTRING_MEMBERS for trees in centring)
    model = replace(model, fingerprint=fingerprint, centring=centring, centring_stages=n_stages)
    return model, Recipes(recipe, of_centring)


def grow_plain(
    roles: Roles, data: Dataset, settings: Settings, workers: Workers
) -> tuple[Model, Floats, Floats | None]:
    """Return a bare model, its out-of-bag estimates, and any residuals that its errors read."""
    task, (trees, samples) = roles.task, grow(roles.task, data, settings, workers)
    bag = Bag(slice(0, trees.n_trees), samples, data.positions, data.clusters)
    model = Model(roles, settings, "", data.sketches, (), {}, data.grid, (trees,), (bag,))
    estimate = out_of_bag_estimates(model, samples, data, workers, task.estimand)
    residuals = task.residuals(data, estimate) if settings.has_errors else None
    if residuals is not None:
        model = replace(
            model, stages=(_with_noise(trees, samples, data, settings, residuals, workers),)
        )
    return model, estimate, residuals


def _train(roles: Roles, data: Dataset, settings: Settings, workers: Workers) -> Model:
    task, (model, estimate, residuals) = roles.task, grow_plain(roles, data, settings, workers)
    report: dict[str, Any] = {
        "n_clusters": None if data.clusters is None else data.n_units,
        "n_never_oob": int((~has_estimate(estimate)).sum()),
    }
    predict = partial(out_of_bag_estimates, model, model.bags[0].samples, data, workers)
    if settings.bias_correction:  # a correction measures itself
        report |= dict.fromkeys(task.measure_names())
    else:
        report |= task.measures(data, estimate, predict) | task.findings(data, estimate)
    model = replace(model, report=report | _UNSETTLED)
    if not settings.has_errors:
        return model
    if settings.sampling == "matched" and settings.max_samples * settings.trees_a_group > 0.95:
        return _calibrated_by_a_stand_in(model, data, workers)
    calibration, settledness = calibrate(model, data, residuals, workers)
    return replace(model, calibration=calibration, report=report | settledness)


def _with_noise(
    trees: Trees,
    samples: Samples,
    data: Dataset,
    settings: Settings,
    residuals: Floats,
    workers: Workers,
) -> Trees:
    """Store in each leaf the mean absolute out-of-bag residual of its rows."""
    errors = np.ascontiguousarray(np.abs(residuals).T)
    for column, known in zip(errors, ~np.isnan(errors), strict=True):
        column[~known] = column[known].mean() if known.any() else 0
    noise = np.empty((trees.leaf_starts[-1], len(errors)), np.float32)

    def fill(run: slice) -> None:
        counts = data.by_row(samples.filling(run))
        starts = trees.leaf_starts[run.start : run.stop + 1]
        draws = Draws(counts, trees.route(data.routed, run, counts), starts)
        noise[starts[0] : starts[-1]] = draws.means(errors, data.weight)[2]

    list(workers.map(fill, tree_runs(data, settings, workers), "Local errors"))
    return replace(trees, leaves=Leaves(trees.leaves, noise=noise.ravel()))


def _calibrated_by_a_stand_in(model: Model, data: Dataset, workers: Workers) -> Model:
    """Groups that use up the rows leave none to calibrate on.

    A forest on slightly smaller samples stands in, and ratios grow as the odds of being drawn.
    """
    share, usual = model.settings.max_samples, MATCHED_SHARE / model.settings.trees_a_group
    stand_in = _train(model.roles, data, replace(model.settings, max_samples=usual), workers)
    growth = share / (1 - share) / (usual / (1 - usual))
    pools = tuple(pool.times(growth) for pool in stand_in.calibration)
    settledness = {name: stand_in.report[name] for name in _UNSETTLED}
    return replace(model, calibration=pools, report=model.report | settledness)
