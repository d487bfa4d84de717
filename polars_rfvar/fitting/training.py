"""Find a fitted forest's training rows again: the whole table, or a shard at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Self

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.correction.centring import read_nuisances
from polars_rfvar.correction.folds import Lesson, lesson_of
from polars_rfvar.data import frames
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.data.dealing import Dealer
from polars_rfvar.data.labelled import LabelledRows
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.data.spool import as_source
from polars_rfvar.errors import InputError
from polars_rfvar.fitting.rows import code_training_rows
from polars_rfvar.model.model import Model
from polars_rfvar.model.samples import Samples, n_planes
from polars_rfvar.parallel import Workers


@dataclass(frozen=True)
class Training:
    """The rows of a forest's table, or of one of its shards."""

    model: Model
    shard: int
    data: Dataset  # coded as they were for the fit
    coded: Dataset  # on the model's grid, which has only the thresholds that it uses
    fingerprint: str
    weight: float  # their total

    @classmethod
    def of(cls, model: Model, shard: int, frame: pl.DataFrame, workers: Workers) -> Self:
        roles, largest = model.roles, model.sharding.largest_weight if model.sharding else None
        rows = LabelledRows(frame, roles.task.columns, roles.weights, roles.cluster, largest)
        task, data = code_training_rows(roles, rows, model.settings.n_steps, workers, True)
        facts = data.fingerprint(task.labels), float(data.row_weights.sum())
        codes = model.grid.encode_all(FeatureReader(roles.features).read(rows.frame), workers)
        in_order = codes[np.searchsorted(rows.positions, data.positions)]
        if model.centring:
            data = task.centred(data, read_nuisances(model, in_order, data, workers))
        return cls(model, shard, data, replace(data, grid=model.grid, codes=in_order), *facts)

    @cached_property
    def samples(self) -> Samples:
        """Every plain tree's draws from these rows. Other shards' trees drew none."""
        bags, settings, n_units = self.model.bags, self.model.settings, self.data.n_units
        if len(bags) == 1 and not self.shard:
            return bags[0].samples
        bits = np.zeros((settings.n_estimators, n_planes(settings), (n_units + 7) // 8), np.uint8)
        for bag in bags[self.shard : self.shard + 1]:
            bits[bag.trees] = bag.samples.bits
        return Samples(bits, n_units, settings.honest)

    @cached_property
    def lesson(self) -> Lesson:
        """The correction's, on the model's grid."""
        model = self.model
        assert model.correction is not None
        return self.on_grid(
            lesson_of(model.task, self.data, model.settings.seed, model.correction.n_members)
        )

    def on_grid(self, lesson: Lesson) -> Lesson:
        return replace(
            lesson, data=replace(lesson.data, grid=self.coded.grid, codes=self.coded.codes)
        )

    def at(self, positions: np.ndarray) -> Self:
        """The same rows, given where the rows of their frame lie in a larger one."""
        own = positions[self.data.positions]
        data, coded = (replace(rows, positions=own) for rows in (self.data, self.coded))
        return replace(self, data=data, coded=coded)


type OnTraining[Result] = Callable[[Training, Workers], Result]


def _if_found[Result](
    model: Model,
    function: OnTraining[Result],
    shard: int,
    frame: pl.DataFrame,
    positions: np.ndarray | None,
    workers: Workers,
) -> list[Result]:
    known = model.sharding.shards[shard] if model.sharding else model
    if frame.height < known.n_rows:
        return []
    try:
        with checks.gathered():
            rows = Training.of(model, shard, frame, workers)
    except InputError:  # so these are not the rows that a fit accepted
        return []
    if rows.fingerprint != known.fingerprint or rows.data.n_units != known.n_units:
        return []
    return [function(rows if positions is None else rows.at(positions), workers)]


def on_training_rows[Result](
    model: Model, table: Any, function: OnTraining[Result], workers: Workers
) -> list[Result] | None:
    """Return a function's result for each shard, or None if these are not the training rows."""
    roles, source, run = model.roles, as_source(table), partial(_if_found, model, function)
    if not set(roles.names) <= set(frames.names_of(source)):
        return None
    if model.sharding is None:
        return run(0, source.collect(roles.names), None, workers) or None
    if source.height < model.n_rows:
        return None
    others = roles.task.columns, roles.weights, roles.cluster, model.settings.seed
    shards = range(len(model.sharding.shards))
    with source.lotted(Dealer(roles.feature_names, *others, model.sharding.most_copies)) as lotted:
        each = lotted.map(run, model.sharding.deal, shards, workers, "Shards")
        found = [result for (result,) in takewhile(len, each)]
    return found if len(found) == len(shards) else None


def require_training_rows[Result](
    model: Model, table: Any, function: OnTraining[Result], what: str, workers: Workers
) -> list[Result]:
    """Like `on_training_rows`, but refuse other rows."""
    checks.require_columns(model.roles.names, frames.names_of(table), "training")
    found = on_training_rows(model, table, function, workers)
    if found is None:
        raise InputError(
            f"{what} needs the {model.n_rows:,} rows that the forest was trained on, in "
            "any order, and this frame's fingerprint differs. Pass the training frame unchanged."
        )
    return found
