"""Read a committee: the estimate, each member's deviation from it, and what else is in doubt."""

import numpy as np

from polars_rfvar.arrays import Codes, Floats, Mask
from polars_rfvar.model.correction import N_STAND_INS
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction, new_sums
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import SERIAL, Workers
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.links import Log

CELLS_A_ROW = 700  # what a block of rows is sized by. The trees are read a run at a time


def member_sums(
    trees: Trees, n_members: int, codes: Codes, units: tuple[float, ...], workers: Workers = SERIAL
) -> Floats:
    """Return the sum of each member's trees, as (members, rows, outputs)."""
    sums = new_sums(n_members * len(codes), len(units))
    values = Estimand((0.0,) * len(units), units)
    for _, reached in trees.routes(codes, workers, multiple=n_members):
        by_stage = reached.reshape(len(reached) // n_members, len(sums.total))
        values.add(trees.leaves, by_stage, sums, False, False)
    return sums.total.reshape(n_members, len(codes), len(units))


def own_sums(
    trees: Trees, n_members: int, folds: Codes, codes: Codes, units: tuple[float, ...]
) -> Floats:
    """Return (rows, outputs): for each row, the sum of the member that `folds` names."""
    sums = np.zeros((len(codes), len(units)))
    for member in range(n_members):
        own, rows = trees.only(np.arange(member, trees.n_trees, n_members)), folds == member
        sums[rows] = member_sums(own, 1, codes[rows], units)[0]
    return sums


def mean_over(parts: Floats) -> Floats:
    """The mean along the first axis, added in order so that batches cannot matter."""
    return sum(parts[1:], parts[0]) / len(parts)


def _known(
    model: Model,
    estimand: Estimand,
    codes: Codes,
    own: Codes | None,
    with_errors: bool,
    workers: Workers,
) -> Prediction:
    assert model.correction is not None
    n_members, link, units = model.correction.n_members, model.task.link, model.task.sum_units
    sums = member_sums(model.committees[0], n_members, codes, units, workers)

    def combined(parts: Floats) -> Floats:
        if own is None:
            return mean_over(parts)
        return np.where(own[:, None] < 0, mean_over(parts), parts[own, np.arange(len(own))])

    estimate, usable = estimand.from_sums(link, combined(sums)), None
    if not with_errors:
        return Prediction(estimate, np.empty((0, *estimate.shape)))
    members = estimand.from_sums(link, sums)
    deviations = members - mean_over(members)
    if own is not None:  # how the member that missed a row differs from the rest is the row's noise
        usable = (own != np.arange(n_members)[:, None]).view(np.uint8)
        deviations += np.where(own[:, None] < 0, 0, combined(deviations) / (n_members - 1))
        deviations *= usable[:, :, None]
    if not link.has_noise:
        return Prediction(
            estimate, deviations, usable, *estimand.sensitivity(link, combined(sums), estimate)
        )
    logs = member_sums(model.committees[1], n_members, codes, (1.0,) * len(units), workers)
    varies = [bool(output.points.to_noise) for output in model.correction.outputs]
    noise = Log().mean(combined(logs)) * varies
    return Prediction(estimate, deviations, usable, noise, np.zeros_like(estimate))


def versions_of(model: Model, codes: Codes) -> tuple[Mask, Codes]:
    """Mark the rows that lack a value for the first time, and fill them in with each stand-in."""
    assert model.correction is not None
    if "stand_ins" not in model.cache:
        spans = model.correction.spans
        values = [np.array(span.stand_ins or [np.nan] * N_STAND_INS) for span in spans]
        features = np.flatnonzero([bool(span.stand_ins) for span in spans])
        model.cache["stand_ins"] = features, model.grid.encode(values, slice(None))
    features, stand_ins = model.cache["stand_ins"]
    gapped = np.count_nonzero(codes[:, features], axis=1) < len(features)
    return gapped, np.where(codes[gapped] == 0, stand_ins[:, None], codes[gapped])


def read_committee(
    model: Model,
    estimand: Estimand,
    codes: Codes,
    own: Codes | None = None,
    with_errors: bool = False,
    workers: Workers = SERIAL,
) -> Prediction:
    """Predict every output. `own` is the member that missed each row in training, or -1.

    A value that is missing for the first time is averaged over what it might have been.
    """
    gapped, filled = versions_of(model, codes)
    found = _known(model, estimand, codes, own, with_errors, workers)
    if not gapped.any():
        return found
    each = _known(model, estimand, filled.reshape(-1, codes.shape[1]), None, with_errors, workers)

    def averaged(values: Floats) -> Floats:
        by_version = values.reshape(*values.shape[:-2], N_STAND_INS, gapped.sum(), estimand.width)
        return mean_over(np.moveaxis(by_version, -3, 0))

    found.estimate[gapped] = averaged(each.estimate)
    if with_errors:
        assert found.noise is not None and each.noise is not None
        assert found.doubt is not None and each.doubt is not None
        apart = each.estimate - np.tile(found.estimate[gapped], (N_STAND_INS, 1))
        found.deviations[:, gapped] = averaged(each.deviations)
        found.noise[gapped] = averaged(each.noise)
        found.doubt[gapped] = averaged(apart**2 + each.doubt)
    return found
