"""The job that averages a forest's estimates at each point of a grid."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.data.features import Feature, is_present, values_of
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.inference.averages import Totals
from polars_rfvar.jobs.columns import Intervals
from polars_rfvar.jobs.scoring import Block, Scoring
from polars_rfvar.jobs.shapes import CELLS, QUOTED, Reference, refuse_clashes
from polars_rfvar.jobs.totals import Means
from polars_rfvar.model.reading import Prediction

_MOST_LEVELS_SHOWN = 200
_POINTS = {1: 20, 2: 10}  # by default, for each of so many features


def _quantiles(ascending: pl.Series, n_points: int) -> pl.Series:
    """The outer 2% is left out, since the forest has few rows there. A value that would take
    several points takes one, and leaves the others to the rest."""
    places = np.linspace(0.02, 0.98, n_points) if n_points > 1 else np.array([0.5])
    points = ascending.gather(np.rint(places * (len(ascending) - 1)).astype(np.int64))
    common = points.filter(points.is_duplicated()).unique()
    if common.is_empty():
        return points
    rest = ascending.filter(~ascending.is_in(common.implode()))
    return pl.concat([common, _quantiles(rest, n_points - len(common))]).sort()


def _default_grid(feature: Feature, column: pl.Series, asked: int | None, usual: int) -> pl.Series:
    values, n_points = column.filter(is_present(column)), asked or usual
    grid = values.unique().sort()
    if feature.levels:
        limits.check(len(grid), _MOST_LEVELS_SHOWN, "levels for a default grid", "Pass grid=.")
    elif len(grid) > n_points:
        grid = _quantiles(values.sort(), n_points)
    shows_null = asked is None and 0 < len(values) < len(column)
    return grid.append(grid.clear(1)) if shows_null else grid


def _is_listed(grid: Any) -> bool:
    return isinstance(grid, Iterable) and not isinstance(grid, str | Mapping)


def _choice(feature: Feature, grid: Any) -> int | pl.Series | None:
    if _is_listed(grid):
        values = pl.Series(grid if isinstance(grid, pl.Series) else list(grid), strict=False)
        if values.dtype != pl.String or feature.kind not in ("date", "datetime", "time"):
            return values
        zone = {"time_zone": "UTC"} if feature.time_zone else {}
        return getattr(values.str, f"to_{feature.kind}")(**zone)  # SQL's options are JSON
    return None if grid is None else checks.integer("grid", grid, 2, limits.GRID_POINTS)


def _by_feature(grid: Any, names: list[str]) -> Mapping[str, Any]:
    """Each feature's own count or values. A single list is left out."""
    if isinstance(grid, Mapping):
        return {checks.one_of("Each key of grid", name, names): own for name, own in grid.items()}
    if not _is_listed(grid):
        return dict.fromkeys(names, grid)
    if len(names) > 1:
        raise InputTypeError(f"With two features, grid names each: {{{names[0]!r}: [...]}}.")
    return {}


class Dependence(Means):
    """A version of the rows for each point of the grid."""

    def __init__(
        self,
        scoring: Scoring,
        intervals: Intervals,
        by: Any,
        weights: str | None,
        names: list[str],
        grid: Any,
    ) -> None:
        super().__init__(scoring, intervals, by, weights)
        self.features = list(map(scoring.model.roles.feature, names))
        if len(set(names)) != len(names) or len(names) not in _POINTS:
            raise InputError(f"partial_dependence takes one feature or two, not {names!r}.")
        if both := set(names) & set(self.keys):
            raise InputError(
                f"{checks.listed(both)} is set by the grid, so it cannot be in by too."
            )
        refuse_clashes(names, self.schema)
        self.inputs = [other for other in self.inputs if other not in names] or names
        own = _by_feature(grid, names)
        self.choices = {f.name: _choice(f, own.get(f.name)) for f in self.features}
        listed = {n: c.dtype for n, c in self.choices.items() if isinstance(c, pl.Series)}
        self.schema = dict.fromkeys(names, QUOTED) | listed | self.schema
        self.reference = Reference(
            None, [name for name in names if name not in listed] or self.inputs[:1]
        )
        if _is_listed(grid):  # as a reference, it keeps its type in every engine
            self.reference = Reference("grid", [CELLS], CELLS)

    def learn(self, reference: pl.DataFrame) -> pl.DataFrame:
        grids = []
        for feature, grid in zip(self.features, self.choices.values(), strict=True):
            if CELLS in reference.columns:
                grid = values_of(reference, CELLS)
            elif not isinstance(grid, pl.Series):
                column = values_of(reference, feature.name)
                grid = _default_grid(feature, column, grid, _POINTS[len(self.features)])
            if grid.is_empty():
                raise InputError(
                    f"There is no value of {feature.name!r} for the grid. Pass some with grid=."
                )
            grids.append(grid.alias(feature.name))
        sizes = list(map(len, grids))
        limits.check(
            math.prod(sizes), limits.GRID_POINTS, "points in the grid", "Use a smaller one."
        )
        places = np.indices(sizes).reshape(len(sizes), -1)
        return pl.DataFrame([grid.gather(own) for grid, own in zip(grids, places, strict=True)])

    @property
    def n_versions(self) -> int:
        return len(self.learnt)

    def versions(self, batch: pl.DataFrame) -> Iterator[Block[Prediction]]:
        for index in range(self.n_versions):
            yield self.scoring.of(batch, self.learnt[np.full(batch.height, index)].to_dict())

    def finish(self, totals: Totals) -> list[pl.Series]:
        return [
            *self.learnt[np.tile(np.arange(self.n_versions), len(totals))],
            *super().finish(totals),
        ]
