"""Fit a whole model: grow the trees, measure them out of bag, and calibrate."""

from dataclasses import replace
from typing import Any

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.table import Roles
from polars_rfvar.forest.columnar import drop_unused_thresholds
from polars_rfvar.forest.ensemble import Ensemble
from polars_rfvar.forest.growing import grow, leaf_means, tree_runs
from polars_rfvar.forest.model import Calibration, Model, Ratios
from polars_rfvar.forest.outputs import Quantity
from polars_rfvar.forest.settings import MATCHED_SHARE, Settings
from polars_rfvar.inference import metrics
from polars_rfvar.inference.calibration import calibrate
from polars_rfvar.inference.out_of_bag import map_out_of_bag
from polars_rfvar.parallel import Workers

_UNSETTLED = dict.fromkeys(["std_error_noise", "enough_trees", "suggested_n_estimators"])


def out_of_bag_estimates(
    model: Model, data: Dataset, quantity: Quantity, workers: Workers
) -> Floats:
    rows = np.arange(data.n_rows)
    return np.concatenate(
        map_out_of_bag(model, data, rows, quantity, lambda o: o.estimate, workers)
    )


def _residuals(data: Dataset, estimate: Floats) -> Floats | None:
    target = data.target
    if target.many_classes or target.task == "survival":
        return None
    return (data.outcome - target.centre) / target.unit - estimate[:, 0]


def _with_correction(model: Model, data: Dataset, estimate: Floats, workers: Workers) -> Model:
    """Add trees fitted to the out-of-bag residuals on the same samples (Ghosal and Hooker)."""
    target = data.target
    residuals = np.nan_to_num(data.outcome - target.centre - estimate[:, 0] * target.unit)
    errors = replace(data, target=replace(target, centre=0.0), outcome=residuals)
    return replace(model, stages=(*model.stages, grow(errors, model.settings, workers, stage=1)[0]))


def _with_noise(model: Model, data: Dataset, residuals: Floats, workers: Workers) -> Ensemble:
    """Store in each leaf the mean absolute out-of-bag residual of its rows."""
    trees, errors, known = model.stages[0], np.abs(residuals), ~np.isnan(residuals)
    errors[~known] = errors[known].mean() if known.any() else 0
    noise = np.empty(len(trees.size), np.float32)

    def fill(run: slice) -> None:
        counts = data.by_row(model.samples.filling(run))
        starts = trees.leaf_starts[run.start : run.stop + 1]
        means = leaf_means(data, counts, trees.route(data.codes, run, counts), starts, errors)[2]
        noise[starts[0] : starts[-1]] = means

    list(workers.map(fill, tree_runs(data, model.settings, workers), "Local errors"))
    return replace(trees, noise=noise)


def _calibrate(
    model: Model, data: Dataset, residuals: Floats | None, workers: Workers
) -> tuple[Calibration, dict[str, Any]]:
    settings = model.settings
    usual = MATCHED_SHARE / settings.group_size
    if settings.sampling != "matched" or settings.sample_share * settings.group_size <= 0.95:
        return calibrate(model, data, residuals, workers)
    # Groups that use up the rows leave none to calibrate on. A forest on slightly smaller samples
    # stands in, and the ratio grows as the odds of being drawn.
    stand_in = _train(model.roles, data, replace(settings, sample_share=usual), workers)
    found, share = stand_in.calibration, settings.sample_share
    assert found is not None
    growth = share / (1 - share) / (usual / (1 - usual))
    ratios, curve_ratios = (
        r and Ratios(r.to_spread * growth, r.to_shape * growth)
        for r in (found.ratios, found.curve_ratios)
    )
    grown = replace(found, ratios=ratios or found.ratios, curve_ratios=curve_ratios)
    return grown, {name: stand_in.report[name] for name in _UNSETTLED}


def _train(roles: Roles, data: Dataset, settings: Settings, workers: Workers) -> Model:
    trees, samples = grow(data, settings, workers)
    model = Model(
        roles=replace(roles, target=data.target),
        settings=settings,
        grid=data.grid,
        stages=(trees,),
        samples=samples,
        positions=data.positions,
        clusters=data.clusters,
        fingerprint=data.fingerprint,
        sketches=data.sketches,
        calibration=None,
        report={},
    )
    quantity, curves = Quantity(data.target), None
    estimate = out_of_bag_estimates(model, data, quantity, workers)
    if settings.bias_correction:
        model = _with_correction(model, data, estimate, workers)
        estimate = out_of_bag_estimates(model, data, quantity, workers)
    if data.events is not None:
        at_times = Quantity(data.target, metrics.brier_times(data))
        curves = out_of_bag_estimates(model, data, at_times, workers)
    report = {
        "n_clusters": None if data.clusters is None else data.n_units,
        "n_never_oob": int(np.isnan(estimate[:, 0]).sum()),
        **metrics.measure(data, estimate, curves),
    }
    if not settings.leaves_rows_out or settings.n_estimators < max(2, settings.group_size):
        return replace(model, report=report | _UNSETTLED)
    residuals = _residuals(data, estimate)
    if residuals is not None:
        first = _with_noise(model, data, residuals, workers)
        model = replace(model, stages=(first, *model.stages[1:]))
    calibration, settledness = _calibrate(model, data, residuals, workers)
    return replace(model, calibration=calibration, report=report | settledness)


def train(roles: Roles, data: Dataset, settings: Settings, workers: Workers) -> Model:
    model = _train(roles, data, settings, workers)
    return replace(model, grid=drop_unused_thresholds(model.stages, model.grid))
