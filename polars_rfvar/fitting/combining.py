"""Make one forest of a table's shards, once the first has settled its shape.

Every shard fits the committee's values again, and grows its share of the plain trees. The values
are averaged, so no part of the forest grows with the shards.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polars_rfvar import checks
from polars_rfvar.arrays import Floats, totals_of
from polars_rfvar.correction.means import fit_means
from polars_rfvar.correction.refitting import averaged, levelled
from polars_rfvar.data import overlap
from polars_rfvar.errors import InputError
from polars_rfvar.fitting.correcting import most_residuals
from polars_rfvar.fitting.shards import Fitted, Grown, Measured, Pattern, measure, misfit_of
from polars_rfvar.inference.calibration import residual_table
from polars_rfvar.model.bags import Shard
from polars_rfvar.model.correction import N_CENTRING_MEMBERS, Correction
from polars_rfvar.model.model import Model
from polars_rfvar.model.trees import Trees, onto_one_grid
from polars_rfvar.parallel import Workers

EachShard = Callable[..., Iterator[Any]]  # from a function and a `label` to its results


def _with_trees(model: Model, parts: list[Grown], workers: Workers) -> Model:
    """Add the shards' plain trees. Their forests are independent, so its variance is smaller."""
    sets = [([part.trees], part.grid) for part in parts]
    grid = onto_one_grid([*sets, (list(model.committees + model.centring), model.grid)])
    bags, runs = tuple(part.bag for part in parts), [part.trees for part in parts]
    if any(len(run.leaves["weight"]) for run in runs):
        for leaves in (run.leaves for run in runs if not len(run.leaves["weight"])):
            leaves["weight"] = np.ones(len(leaves["size"]))
    del sets, parts[:]  # so that each run is freed once it is copied
    pools = tuple(pool.times(1 / len(bags)) for pool in model.calibration)
    stages = (Trees.concatenate(runs, workers),)
    return replace(model, grid=grid, stages=stages, bags=bags, calibration=pools, cache={})


def _within(correction: Correction, ends: Floats) -> Correction:
    """Drop any floor or ceiling of the first shard's that another's outcome passes."""
    outputs = list(correction.outputs)
    for index, (own, values) in enumerate(zip(outputs, ends.T, strict=False)):
        floor = None if own.floor is None or own.floor > values.min() else own.floor
        ceiling = None if own.ceiling is None or own.ceiling < values.max() else own.ceiling
        outputs[index] = replace(own, floor=floor, ceiling=ceiling)
    return replace(correction, outputs=tuple(outputs))


def _averaged(model: Model, fits: Iterable[Fitted]) -> tuple[Model, list[Grown], Floats]:
    """Return the model of all the shards, its plain trees apart, and each shard's share."""
    assert model.sharding is not None
    shards, grown, weights, sketches = list[Shard](), list[Grown](), list[float](), None
    totals, inverse_rows, ends = np.zeros(1), 0.0, list[Floats]()
    for own in fits:
        shards.append(own.shard)
        grown += filter(None, [own.grown])
        weights.append(own.weight)
        sketches = overlap.joined(sketches, own.sketches) if sketches else own.sketches
        if model.correction:
            totals = totals + own.weight * own.totals
            ends.append(own.ends)
            inverse_rows += own.weight**2 / own.effective_rows
    if len(shards) < len(model.sharding.deal.stops) or shards[0].fingerprint != model.fingerprint:
        raise InputError(
            "The table gave other rows when it was read again, as a random or changing one does. "
            "Write it out, and fit on that copy."
        )
    counts: dict[str, Any] = {"n_rows": sum(own.n_rows for own in shards), "n_shards": len(shards)}
    counts["n_clusters"] = model.roles.cluster and sum(own.n_units for own in shards)
    sharding = replace(model.sharding, shards=tuple(shards))
    model = replace(model, sharding=sharding, sketches=sketches or (), report=model.report | counts)
    if model.correction:
        committees = averaged(model.committees[0], totals), *model.committees[1:]
        correction = _within(model.correction, np.vstack(ends))
        correction = replace(correction, effective_rows=sum(weights) ** 2 / inverse_rows)
        model = replace(model, committees=committees, correction=correction, cache={})
    return model, grown, np.divide(weights, sum(weights))


def _pooled(tables: Sequence[Floats], shares: Floats, most: int) -> tuple[float, ...]:
    sizes = np.array(list(map(len, tables)))
    return residual_table(np.concatenate(tables), np.repeat(shares / sizes.clip(1), sizes), most)


def _as_measured(model: Model, each: Iterable[Measured], shares: Floats) -> Model:
    """A point keeps the first shard's allowance for bias, which all the shards have alike."""
    assert model.correction is not None
    moments, measures, found = None, [], []
    for own in each:
        moments = own.moments if moments is None else moments + own.moments
        measures.append(own.measures)
        found.append(own.tables)
    assert moments is not None
    most = most_residuals(model.n_rows, model.correction.effective_rows)
    tables = [_pooled(own, shares, most) for own in zip(*found, strict=True)]
    roles, correction = model.roles, model.correction
    means = fit_means(moments, correction.spans, roles.n_codes, model.task.oriented(roles.monotone))
    parts = zip(correction.outputs, means, tables, strict=True)
    outputs = tuple(replace(errors, means=own, residuals=table) for errors, own, table in parts)
    report = model.report | model.task.over_shards(measures, shares)
    return replace(model, correction=replace(correction, outputs=outputs), report=report)


def _levelled(model: Model, each: EachShard) -> Model:
    assert model.correction is not None
    if model.task.link.has_noise:
        return model
    totals = sum(each(partial(misfit_of, model), label="Levelling shards"), np.zeros(1))
    committee = levelled(model.committees[0], model.correction.n_members, *totals)
    return replace(model, committees=(committee,))


def _centred(pattern: Pattern, each: EachShard) -> Pattern:
    """Refit the means that centre the outcome, whose errors would not average away."""

    def using(means: Iterable[Trees]) -> Pattern:
        centring = *means, *pattern.model.centring[len(pattern.recipes.centring) :]
        return replace(pattern, model=replace(pattern.model, centring=centring))

    totals = totals_of(each(pattern.centre, label="Centring shards"))
    pattern = using(map(averaged, pattern.model.centring, totals, strict=False))
    misfits = totals_of(each(pattern.centring_misfits, label="Levelling shards"))
    parts = zip(pattern.model.centring, misfits, strict=False)
    return using(levelled(trees, N_CENTRING_MEMBERS, *own) for trees, own in parts)


def combine(pattern: Pattern, each: EachShard, workers: Workers) -> Model:
    pattern = _centred(pattern, each) if pattern.recipes.centring else pattern
    model, grown, shares = _averaged(pattern.model, each(pattern.follow, label="Fitting shards"))
    if model.correction:
        model = _levelled(model, each)
        model = _as_measured(model, each(partial(measure, model), label="Measuring shards"), shares)
    elif len(grown) < len(shares):
        checks.warn(
            f"{model.settings.n_estimators} trees draw from only {len(grown)} of the "
            f"{len(shares)} shards. Raise n_estimators or shard_rows to use every row."
        )
    return _with_trees(model, grown, workers)
