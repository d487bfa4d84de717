"""Read a frame that has the target: for training, for checking a forest, or to refit one."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data import overlap, table
from polars_rfvar.data.dataset import UNWEIGHTED, Dataset, coarsen
from polars_rfvar.data.features import Feature, as_numbers, is_present, kind_of, values_of
from polars_rfvar.data.grid import Columns, Grid, even_grid, rank_columns
from polars_rfvar.data.table import FeatureChoice, FeatureReader, Roles
from polars_rfvar.data.target import Target, choose_task, learn_classes, read_events
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.kernels.numerics.streams import hash_rows
from polars_rfvar.parallel import Workers


def require_rows(frame: pl.DataFrame) -> None:
    if frame.is_empty():
        raise InputError("The frame is empty: it has no rows. Check the filters that made it.")


def read_weights(frame: pl.DataFrame, name: str) -> Floats:
    column = values_of(frame, name)
    if kind_of(column.dtype) != "number":
        raise InputTypeError(f"The weights {name!r} have dtype {column.dtype}. Use numbers.")
    weights = as_numbers(column).astype(np.float64)
    for problem, found in [
        ("a null or NaN", np.isnan(weights).any()),
        ("an infinite value", np.isinf(weights).any()),
        ("a negative value", (weights < 0).any()),
    ]:
        if found:
            raise InputError(
                f"The weights {name!r} have {problem}. Each must be finite and at least 0."
            )
    return weights


def require_some_weight(name: str, largest: float) -> None:
    if not largest:
        raise InputError(f"The weights {name!r} are all zero. Some must be positive.")


def read_clusters(frame: pl.DataFrame, name: str) -> Codes:
    """Number the clusters in the order of their labels."""
    column = values_of(frame, name)
    kind = kind_of(column.dtype)
    if kind is None or not is_present(column).all():
        raise InputError(
            f"The cluster column {name!r} has "
            f"{'missing values' if kind else f'dtype {column.dtype}'}. Give every row a label."
        )
    labels = column.cast(pl.String) if kind == "category" else column
    return labels.rank("dense").to_numpy().astype(np.int32) - 1


class LabelledRows:
    """The rows of a frame that have an outcome and a positive weight."""

    def __init__(self, frame: pl.DataFrame, target: str, event: str | None, weights: str | None):
        require_rows(frame)
        keep = is_present(values_of(frame, target))
        if event is not None:
            keep = keep & is_present(values_of(frame, event))
        self.target, self.n_missing = target, frame.height - int(keep.sum())
        if self.n_missing == frame.height:
            raise InputError(f"The target {target!r} is missing in every row. Check the column.")
        self.positions = np.flatnonzero(keep).astype(np.int32)
        self.frame = frame.filter(keep) if self.n_missing else frame
        self.weight = UNWEIGHTED
        if weights is not None:
            weight = read_weights(self.frame, weights)
            positive = weight > 0
            require_some_weight(weights, weight.max())
            self.frame, self.positions = self.frame.filter(positive), self.positions[positive]
            relative = np.maximum(coarsen(weight[positive] / weight.max()), 1e-100)
            self.weight = relative if relative.min() < 1 else UNWEIGHTED

    def warn_of_missing(self) -> None:
        if self.n_missing:
            checks.warn(f"{self.n_missing:,} rows with a missing {self.target!r} are left out.")

    def dataset(self, roles: Roles, grid: Grid, codes: Codes) -> Dataset:
        """Return the rows as arrays, in the frame's order."""
        target, frame = roles.target, self.frame
        return Dataset(
            target=target,
            grid=grid,
            codes=codes,
            outcome=target.outcomes(values_of(frame, target.name)),
            events=None
            if target.event is None
            else read_events(target.event, values_of(frame, target.event)),
            weight=self.weight,
            clusters=None if roles.cluster is None else read_clusters(frame, roles.cluster),
            positions=self.positions,
        )


def _hashes(codes: Codes) -> NDArray[np.uint64]:
    hashes = np.empty(len(codes), np.uint64)
    hash_rows(codes, hashes)
    return hashes


def _in_order(data: Dataset, hashes: NDArray[np.uint64]) -> Dataset:
    order = np.argsort(hashes)
    ascending = hashes[order]
    if (ascending[1:] == ascending[:-1]).any():
        ties = [data.clusters, data.weight, data.events, data.outcome]
        order = np.lexsort([*(key for key in ties if key is not None and len(key)), hashes])
    if data.target.task != "regression":
        order = order[np.argsort(data.response[order], kind="stable")]
    return data.take(order)


def _code(columns: Columns, roles: Roles, n_steps: int, workers: Workers) -> tuple[Grid, Codes]:
    if not n_steps:
        return rank_columns(columns, roles.n_codes, workers)
    grid = even_grid(columns, n_steps)
    return grid, grid.encode_all(columns, workers)


def _describe_outcome(data: Dataset, hashes: NDArray[np.uint64]) -> Dataset:
    """Complete the target from the data."""
    target, outcome = data.target, data.outcome
    if target.classes:
        # Classes are ordered by their rows, so that renaming them changes nothing.
        classes = outcome.astype(np.int64)
        order = np.argsort(np.bincount(classes, hashes >> np.uint64(40)), kind="stable")
        target = replace(target, classes=tuple(target.classes[index] for index in order))
        return replace(data, target=target, outcome=np.argsort(order)[classes].astype(np.float64))
    if data.events is not None:
        if not data.events.any():
            raise InputError(
                f"The event column {target.event!r} has no event: every time is censored. "
                "It must be true or 1 where the event happened."
            )
        target = replace(target, horizon=float(outcome[data.events == 1].max()))
    centre = float(np.partition(outcome, len(outcome) // 2)[len(outcome) // 2])
    spread = max(float(np.abs(outcome - centre).max()), 1e-300)
    return replace(
        data, target=replace(target, centre=centre, unit=2.0 ** np.frexp(spread)[1].item())
    )


def training_columns(
    schema: pl.Schema, features: FeatureChoice, **roles: str | None
) -> tuple[list[str], list[str]]:
    """Return the features, and every column that training reads."""
    taken: dict[str, str] = {}
    for role, name in roles.items():
        if name is not None or role == "target":
            checks.require_columns([name], schema.names(), role)  # type: ignore[list-item]
            if taken.setdefault(str(name), role) != role:
                raise InputError(f"{name!r} cannot be both the {taken[str(name)]} and the {role}.")
    names = table.choose_features(schema, features, taken)
    limits.check(len(names), limits.FEATURES, "features", "Choose fewer with features=.")
    return names, list(dict.fromkeys([*names, *taken]))


def _collect_within_limits(frame: Any, names: list[str]) -> pl.DataFrame:
    most = min(limits.ROWS, limits.TRAINING_CELLS // len(names))
    n_rows = (
        frame.select(pl.len()).collect().item() if isinstance(frame, pl.LazyFrame) else len(frame)
    )
    limits.check(n_rows, most, f"training rows for {len(names)} columns", "Fit on a sample.")
    return table.collect(frame, names)


def learn_roles(
    frame: Any,
    target: str,
    features: FeatureChoice,
    task: str | None,
    event: str | None,
    weights: str | None,
    cluster: str | None,
) -> tuple[Roles, LabelledRows]:
    """Work out what each column of a training frame is."""
    names, needed = training_columns(
        table.schema_of(frame),
        features,
        target=target,
        event=event,
        weights=weights,
        cluster=cluster,
    )
    rows = LabelledRows(_collect_within_limits(frame, needed), target, event, weights)
    if rows.frame.height < 2:
        raise InputError("Only one row can be used for training. A forest needs at least 2 rows.")
    outcome = values_of(rows.frame, target)
    described = Target(target, choose_task(outcome, task, event), event)
    if described.task == "classification":
        described = learn_classes(target, outcome, task is not None)
    learned = tuple(Feature.learn(name, values_of(rows.frame, name)) for name in names)
    return Roles(described, learned, weights, cluster), rows


def training_set(roles: Roles, rows: LabelledRows, n_steps: int, workers: Workers) -> Dataset:
    """Code training rows by their own ranks or, given `n_steps`, by even steps of their range."""
    columns = [feature.numbers(values_of(rows.frame, feature.name)) for feature in roles.features]
    data = rows.dataset(roles, *_code(columns, roles, n_steps, workers))
    data, hashes = (
        replace(data, sketches=overlap.sketch(columns, data.outcome)),
        _hashes(data.codes),
    )
    return _in_order(_describe_outcome(data, hashes), hashes)


def held_out_set(
    frame: Any, roles: Roles, grid: Grid, sketches: overlap.Sketches, workers: Workers
) -> tuple[Dataset, bool]:
    """Code rows for a fitted forest, and say whether they seem to be its training rows.

    Weights are used if the frame has their column.
    """
    present = table.schema_of(frame)
    weights = roles.weights if roles.weights is not None and roles.weights in present else None
    roles = replace(roles, weights=weights, cluster=None)
    checks.require_columns([roles.target.name], present.names(), "target")
    frame = table.collect(frame, roles.names)
    rows = LabelledRows(frame, roles.target.name, roles.target.event, weights)
    rows.warn_of_missing()
    columns = FeatureReader(roles).read(rows.frame)
    data = rows.dataset(roles, grid, grid.encode_all(columns, workers))
    seen = overlap.repeats_training(sketches, columns, data.outcome)
    return _in_order(data, _hashes(data.codes)), seen
