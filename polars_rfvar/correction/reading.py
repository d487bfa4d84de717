"""Read a committee: the estimate, each member's deviation from it, and what else is in doubt."""

from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.model.correction import N_STAND_INS, Correction
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction, new_sums
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import SERIAL, Workers, ranges
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.links import Log

CELLS_A_ROW = 700  # what a block of rows is sized by. The trees are read a run at a time
_CELLS_A_RUN = 2**19
_FARTHEST = 1e3  # units of doubt; more would say nothing more, and could overflow a total


def member_sums(
    trees: Trees, n_members: int, codes: Codes, units: tuple[float, ...], workers: Workers = SERIAL
) -> Floats:
    """Return the sum of each member's trees, as (members, rows, outputs)."""
    sums = new_sums(n_members * len(codes), len(units))
    values = Estimand((0.0,) * len(units), units)
    for run in ranges(trees.n_trees, _CELLS_A_RUN // max(len(codes), 1), multiple=n_members):
        reached = trees.route(codes, run, workers=workers)
        by_stage = reached.reshape(len(reached) // n_members, len(sums.total))
        values.add(trees.leaves, by_stage, sums, False, False)
    return sums.total.reshape(n_members, len(codes), len(units))


def mean_over(parts: Floats) -> Floats:
    """The mean along the first axis, added in order so that batches cannot matter."""
    return sum(parts[1:], parts[0]) / len(parts)


def _known(
    model: Model, correction: Correction, codes: Codes, own: Codes | None, workers: Workers
) -> Prediction:
    n_members, link, units = correction.n_members, model.task.link, model.task.estimand.units
    sums = member_sums(model.committees[0], n_members, codes, units, workers)
    members, usable = link.mean(sums), None

    def combined(parts: Floats) -> Floats:
        if own is None:
            return mean_over(parts)
        return np.where(own[:, None] < 0, mean_over(parts), parts[own, np.arange(len(own))])

    estimate, deviations = link.mean(combined(sums)), members - mean_over(members)
    if own is not None:  # how the member that missed a row differs from the rest is the row's noise
        usable = (own != np.arange(n_members)[:, None]).view(np.uint8)
        deviations += np.where(own[:, None] < 0, 0, combined(deviations) / (n_members - 1))
        deviations *= usable[:, :, None]
    if link.is_probability:
        noise = estimate * (1 - estimate)
    else:
        logs = member_sums(model.committees[1], n_members, codes, (1.0,) * len(units), workers)
        varies = [bool(output.points.to_noise) for output in correction.outputs]
        noise = Log().mean(combined(logs)) * varies
    return Prediction(estimate, deviations, usable, noise, np.zeros_like(estimate))


def _stand_in_codes(model: Model, correction: Correction) -> tuple[np.ndarray, Codes]:
    if "stand_ins" not in model.cache:
        values = [np.array(span.stand_ins or [np.nan] * N_STAND_INS) for span in correction.spans]
        features = np.flatnonzero([bool(span.stand_ins) for span in correction.spans])
        model.cache["stand_ins"] = features, model.grid.encode(values, slice(None))
    return model.cache["stand_ins"]


def read_committee(
    model: Model, codes: Codes, own: Codes | None = None, workers: Workers = SERIAL
) -> Prediction:
    """Predict every output. `own` is the member that missed each row in training, or -1.

    A value that is missing for the first time is averaged over what it might have been.
    """
    correction = model.correction
    assert correction is not None
    features, stand_ins = _stand_in_codes(model, correction)
    found, gapped = _known(model, correction, codes, own, workers), ~codes[:, features].all(axis=1)
    if not gapped.any():
        return found
    filled = np.where(codes[gapped] == 0, stand_ins[:, None], codes[gapped])
    each = _known(model, correction, filled.reshape(-1, codes.shape[1]), None, workers)
    assert found.noise is not None and each.noise is not None and found.doubt is not None
    shape = N_STAND_INS, -1, found.estimate.shape[1]
    estimates = each.estimate.reshape(shape)
    deviations = each.deviations.reshape(correction.n_members, *shape)
    found.estimate[gapped] = mean_over(estimates)
    found.deviations[:, gapped] = mean_over(deviations.swapaxes(0, 1))
    found.noise[gapped] = mean_over(each.noise.reshape(shape))
    found.doubt[gapped] = mean_over((estimates - found.estimate[gapped]) ** 2)
    return found


def with_novelty(
    model: Model, found: Prediction, columns: FeatureValues, rows: slice
) -> Prediction:
    """Add the doubt of values that training did not prepare for.

    The estimate is flat outside a feature's range, but the truth may go on at its usual rate.
    """
    assert model.correction is not None and found.doubt is not None and found.noise is not None
    added = np.zeros_like(found.estimate)
    for span, column in zip(model.correction.spans, columns, strict=True):
        if span.effects:
            halves = column[rows].astype(np.float64) / 2
            distance = np.isnan(halves) * float(span.complete and not span.stand_ins)
            if span.spread:
                outside = np.fmax(np.fmax(span.low - halves, halves - span.high), 0)
                distance += np.minimum(outside, min(1e9 * span.spread, 1e308)) / span.spread
            added += (distance[:, None] * span.effects) ** 2
    slopes = found.noise if model.task.link.is_probability else 1.0
    return replace(found, doubt=np.minimum(found.doubt + added * slopes**2, _FARTHEST**2))
