"""A prediction as a baseline and a part for each feature, from plain trees or from a committee."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from polars_rfvar.arrays import NOTHING, Codes, Floats
from polars_rfvar.attribution.shapley import Game, carried, total_of
from polars_rfvar.correction import constants
from polars_rfvar.correction.doubts import of_features
from polars_rfvar.correction.reading import mean_over, read_committee, versions_of
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import new_sums, read_forest
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import ranges
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.links import Log

_VALUES_A_RUN = 2**19


@dataclass(frozen=True)
class Contributions:
    """Arrays end in (rows, terms, outputs), in the estimand's units. The baseline is term 0."""

    prediction: Floats  # (rows, outputs)
    estimate: Floats
    deviations: Floats  # of each tree or member
    doubt: Floats  # the variance that they do not show


def _game(model: Model, trees: Trees) -> Game:
    return model.cache.setdefault(("game", id(trees)), Game(trees, len(model.roles.features)))


def _runs(trees: Trees, width: int, multiple: int = 1) -> list[slice]:
    cells_a_tree = -(-len(trees.leaves["size"]) * width // trees.n_trees)
    return ranges(trees.n_trees, _VALUES_A_RUN // cells_a_tree, multiple=multiple)


def _layers(game: Game, estimand: Estimand, codes: Codes, run: slice, n_layers: int) -> Floats:
    """Return (layers, rows, terms, statistics) for a run of trees."""
    first, stop = game.trees.leaf_starts[[run.start, run.stop]].tolist()
    sums, each = new_sums(stop - first, estimand.width), np.arange(first, stop, dtype=np.int32)
    estimand.read(game.trees.leaves, each[None], NOTHING, False, np.empty(0, np.float32), sums)
    layers = np.empty((n_layers, len(codes), 1 + game.n_features, estimand.width))
    baselines = game.baselines(run, sums.total).reshape(-1, n_layers, 1, estimand.width)
    layers[:, :, 0] = baselines.sum(axis=0)
    layers[:, :, 1:] = game.contributions(run, sums.total, codes, n_layers)
    return layers


def _of_stage(model: Model, stage: int, estimand: Estimand, codes: Codes) -> Floats:
    """Return each tree's terms. Trees count as they do in the row's prediction."""
    trees, own = model.stages[stage], estimand.of_stage(stage)
    runs, game = _runs(trees, own.width), _game(model, trees)
    layers = np.concatenate([_layers(game, own, codes, r, r.stop - r.start) for r in runs])
    if len(weights := trees.leaves.kerf_weight if own.kerf else trees.leaves["weight"]):
        weights = weights[trees.route(codes)]
        weights /= np.where((mean := mean_over(weights)) > 0, mean, np.nan)
        weights, features = weights[:, :, None, None], layers[:, :, 1:]
        mean = mean_over(weights * features)
        features[:] = mean + weights * (features - mean)
    return layers


def of_plain_trees(model: Model, estimand: Estimand, codes: Codes) -> Contributions:
    layers = _of_stage(model, 0, estimand, codes)
    for stage in range(1, len(model.stages)):
        layers += _of_stage(model, stage, estimand, codes)
    estimate = mean_over(layers)
    baseline, gradient = estimand.link(estimate[:1, 0])
    if gradient is not None:
        ends = estimate[0, 0], total_of(estimate)
        layers = carried(lambda means: estimand.link(means)[0], *ends, layers)
        estimate = mean_over(layers)
    layers -= estimate
    estimate[:, 0], kept = baseline, estimand.kept
    prediction, estimate = read_forest(model, codes, estimand).estimate, estimate[..., kept]
    deviations = layers if len(kept) == layers.shape[-1] else layers[..., kept]
    return Contributions(prediction, estimate, deviations, np.zeros_like(estimate))


def _of_members(model: Model, estimand: Estimand, codes: Codes) -> tuple[Floats, Floats, Floats]:
    """Return the terms, the members' deviations, and the terms' slopes against a shift in sums."""
    assert model.correction is not None
    trees, n_members, task = model.committees[0], model.correction.n_members, model.task
    values, game = Estimand((0.0,) * len(task.sum_units), task.sum_units), _game(model, trees)
    runs = _runs(trees, values.width, n_members)
    layers = sum(_layers(game, values, codes, run, n_members) for run in runs)
    assert isinstance(layers, np.ndarray)
    sums, function = mean_over(layers), partial(estimand.from_sums, task.link)
    start, end = sums[0, 0], total_of(sums)
    if task.link.has_noise:
        return sums, layers - sums, np.ones_like(sums)
    layers = carried(function, start, end, layers)
    estimate = mean_over(layers)
    deviations, estimate[:, 0] = layers - estimate, function(start[None])
    way = [start + share * (end - start) for share in (0, 0.5, 1)]
    first, middle, last = (estimand.sensitivity(task.link, s, function(s))[0] for s in way)
    slopes = np.repeat((first + 4 * middle + last)[:, None] / 6, sums.shape[1], axis=1)
    slopes[:, 0] = first
    return estimate, deviations, slopes


def _usual_noise(model: Model) -> Floats:
    assert model.correction is not None
    trees, width = model.committees[1], len(model.task.sum_units)
    logs = _game(model, trees).baselines(
        slice(0, trees.n_trees), trees.leaves["value"].reshape(-1, width)
    )
    return Log().mean(logs.sum(axis=0) / model.correction.n_members)


def _pooled_doubt(model: Model, estimand: Estimand, deviations: Floats, noise: Floats) -> Floats:
    """Share the error that all points have among the terms, and add that of centring them."""
    assert model.correction is not None
    errors, spans = [own.points for own in model.errors_of(estimand)], model.correction.spans
    spreads = mean_over(deviations**2)
    spreads[:, 0] = 0
    shares = spreads / (total_of(spreads)[:, None] + 1e-300)
    of_mean = np.array([e.shared * e.out_of_bag for e in errors])
    pooled = shares * [e.to_noise for e in errors] + constants.TERM_UNSEEN * of_mean
    nothing = (0.0,) * len(model.task.sum_units)
    squares = np.square([span.effects or nothing for span in spans])
    squares = np.vstack([squares.sum(axis=0), squares])
    n_units = min(model.correction.effective_rows, model.n_units)
    return pooled * noise**2 + model.task.link.doubt(squares / n_units, noise)


def of_committee(
    model: Model, estimand: Estimand, codes: Codes, columns: FeatureValues, rows: slice
) -> Contributions:
    """A value that is missing for the first time is averaged over, as in the prediction."""
    found = read_committee(model, estimand, codes, with_errors=True)
    assert found.noise is not None
    estimate, deviations, slopes = _of_members(model, estimand, codes)
    doubt, (gapped, filled) = np.zeros_like(estimate), versions_of(model, codes)
    if gapped.any():
        each = [_of_members(model, estimand, version) for version in filled]
        terms, apart, own = (np.array(part) for part in zip(*each, strict=True))
        estimate[gapped], deviations[:, gapped], slopes[gapped] = map(
            mean_over, (terms, apart, own)
        )
        doubt[gapped] = mean_over((terms - estimate[gapped]) ** 2)
    noise = slopes
    if model.task.link.has_noise:  # a term's rows may differ from this one in what sets the noise
        usual = _usual_noise(model)
        noise = slopes * np.sqrt((found.noise[:, None] ** 2 + usual**2) / 2)
        noise[:, 0] = usual
    doubt += _pooled_doubt(model, estimand, deviations, noise)
    for _, feature, errors in of_features(model, noise[:, -1], columns, rows):
        doubt[:, 1 + feature] += errors**2
    parts = found.estimate, estimate, deviations, doubt
    return Contributions(*(part[..., estimand.kept] for part in parts))
