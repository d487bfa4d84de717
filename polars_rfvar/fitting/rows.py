"""Turn a frame that has the outcome into a dataset: to train on, to test with, or to refit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Codes
from polars_rfvar.correction.centring import read_nuisances
from polars_rfvar.data import frames, overlap
from polars_rfvar.data.dataset import Dataset, row_hashes
from polars_rfvar.data.features import Feature, values_of
from polars_rfvar.data.grid import Grid, even_grid, rank_columns
from polars_rfvar.data.labelled import LabelledRows
from polars_rfvar.data.reader import FeatureChoice, FeatureReader, choose_features
from polars_rfvar.data.survey import Surroundings
from polars_rfvar.errors import InputError, InputTypeError, TooFewRowsError
from polars_rfvar.model.model import Model
from polars_rfvar.model.roles import Roles
from polars_rfvar.options import Takes, option
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Target, TaskOptions
from polars_rfvar.tasks.task import Task

_BYTES_A_CELL, _BYTES_A_FLOAT = 10, 24  # as measured in fits. A float has a threshold of its own


def _directions(name: str, given: Any) -> Mapping[str, int]:
    if not isinstance(given, Mapping):
        raise InputTypeError(f"{name} must map features to 1 or -1, as in {{'income': -1}}.")
    return {own: checks.integer(f"{name}[{own!r}]", way, -1, 1) for own, way in given.items()}


def require_room(n_rows: int, names: list[str], held_here: pl.Schema | None) -> None:
    """`held_here` is None if another machine will hold the rows."""
    most = min(limits.ROWS, limits.TRAINING_CELLS // len(names))
    fix = "Use a sample or, in fit, a lower shard_rows."
    limits.check(n_rows, most, f"training rows to hold at once, for {len(names)} columns", fix)
    if held_here is not None:
        each = sum(_BYTES_A_FLOAT if held_here[n].is_float() else _BYTES_A_CELL for n in names)
        limits.require_memory(n_rows * each, f"{n_rows:,} rows of {len(names):,} columns", fix)


@dataclass(frozen=True, kw_only=True)
class RoleOptions(TaskOptions):
    weights: str | None = option(
        None,
        "A column that says how much each row counts in splits, estimates and measures of error. "
        "Only ratios matter, and a row of weight 0 is left out.",
        Takes.COLUMNS,
    )
    cluster: str | None = option(
        None,
        "A column of labels. Whole clusters are sampled, left out and resampled.",
        Takes.COLUMNS,
    )
    monotone: Mapping[str, int] | None = option(
        None,
        "Features with which the estimate never falls (1) or never rises (-1). For two classes, "
        "it is the chance of the second.",
        check=_directions,
    )

    def training_columns(
        self, schema: pl.Schema, target: Target, features: FeatureChoice
    ) -> tuple[list[str], list[str]]:
        """Return the features, and every column that training reads."""
        taken: dict[str, str] = {}
        others = [(self.weights, "weights"), (self.cluster, "cluster")]
        for name, role in self.outcome_roles(target) + [(n, r) for n, r in others if n is not None]:
            checks.require_columns([name], schema.names(), role)
            if name in taken:
                raise InputError(f"{name!r} cannot be both the {taken[name]} and the {role}.")
            taken[name] = role
        names = choose_features(schema, features, taken)
        limits.check(len(names), limits.FEATURES, "features", "Choose fewer with features=.")
        return names, list(dict.fromkeys([*names, *taken]))

    def learn_roles(
        self,
        frame: Any,
        target: Target,
        features: FeatureChoice,
        around: Surroundings | None = None,
    ) -> tuple[Roles, LabelledRows]:
        """Work out what each column of a training frame is. It may be a table's first shard."""
        names, needed = self.training_columns(schema := frames.schema_of(frame), target, features)
        require_room(frames.height_of(frame), needed, schema)
        outcomes = [name for name, _ in self.outcome_roles(target)]
        rows = LabelledRows(
            frames.collect(frame, needed),
            outcomes,
            self.weights,
            self.cluster,
            around.largest_weight if around else None,
        )
        if rows.frame.height < 2:
            raise TooFewRowsError(
                "Only one row can be used for training. A forest needs at least 2 rows."
            )
        task = self.learn_task(target, rows.frame)
        columns = {name: values_of(rows.frame, name) for name in names}
        for name, found in around.values.items() if around else ():
            columns[name] = pl.concat([columns[name], found["values"]])
        learnt = tuple(Feature.learn(name, column) for name, column in columns.items())
        roles, ways = Roles(task, learnt, self.weights, self.cluster), self.monotone or {}
        directed = {roles.feature(name).name: way for name, way in ways.items()}
        monotone: Any = tuple(directed.get(name, 0) for name in names)
        return replace(roles, monotone=monotone if any(monotone) else ()), rows


def _in_order(task: Task, data: Dataset, hashes: NDArray[np.uint64]) -> Dataset:
    order = np.argsort(hashes)
    ascending = hashes[order]
    if (ascending[1:] == ascending[:-1]).any():
        ties = [data.clusters, data.weight, *data.outcome[::-1]]
        order = np.lexsort([*(key for key in ties if key is not None and len(key)), hashes])
    if task.sorts_rows:
        order = order[np.argsort(task.response(data)[order, 0], kind="stable")]
    return data.take(order)


def _dataset(task: Task, rows: LabelledRows, grid: Grid, codes: Codes) -> Dataset:
    return Dataset(grid, codes, task.read(rows.frame), rows.weight, rows.clusters, rows.positions)


def code_training_rows(
    roles: Roles, rows: LabelledRows, n_steps: int, workers: Workers, is_settled: bool = False
) -> tuple[Task, Dataset]:
    """Code rows by their own ranks or, given `n_steps`, by even steps of their range."""
    columns = [feature.numbers(values_of(rows.frame, feature.name)) for feature in roles.features]
    if n_steps:
        grid = even_grid(columns, n_steps)
        data = _dataset(roles.task, rows, grid, grid.encode_all(columns, workers))
    else:
        data = _dataset(roles.task, rows, *rank_columns(columns, roles.n_codes, workers))
    hashes = row_hashes(data.codes)
    task, outcome = (roles.task, data.outcome) if is_settled else roles.task.settled(data, hashes)
    sketches = overlap.sketch(columns, outcome[0])
    data = replace(
        data, outcome=outcome, sketches=sketches, directions=task.oriented(roles.monotone)
    )
    return task, _in_order(task, data, hashes)


def code_held_out_rows(
    model: Model, frame: Any, workers: Workers, weights: str | None = None, strict: bool = False
) -> tuple[Dataset, bool]:
    """Code rows for a fitted forest, and say whether they seem to be its training rows.

    Weights, by default the forest's, are used if the frame has their column. With `strict`, it is
    enough that some of the rows are training rows.
    """
    present, task = frames.names_of(frame), model.task
    weights = weights or model.roles.weights
    weights = weights if weights in present else None
    roles = replace(model.roles, weights=weights, cluster=None)
    checks.require_columns(task.columns, present, "target")
    rows = LabelledRows(frames.collect(frame, roles.names), task.columns, weights)
    rows.warn_of_missing()
    columns = FeatureReader(roles.features).read(rows.frame)
    data = _dataset(task, rows, model.grid, model.grid.encode_all(columns, workers))
    seen = overlap.repeats_training(model.sketches, columns, data.outcome[0])
    seen |= strict and overlap.shares_rows(model.sketches, columns, data.outcome[0])
    data = _in_order(task, data, row_hashes(data.codes))
    return task.centred(data, read_nuisances(model, data.codes, None, workers)), seen


def refuse_repeats(seen: bool) -> None:
    if seen:
        raise InputError(
            "This frame repeats training rows, but its fingerprint is not the training frame's, so "
            "trees would be scored on rows that they saw. Pass the training frame unchanged, or "
            "held-out rows. oob=False takes the rows as held out."
        )
