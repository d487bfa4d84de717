"""Make the additive stage monotone: each of its tables, and so their sum."""

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.additive import Additive
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.terms import Term


def _isotonic(values: Floats, weights: np.ndarray) -> Floats:
    """The nearest values that never fall along the last axis, by weighted least squares."""
    totals = np.insert(np.cumsum(values * weights, axis=-1), 0, 0, axis=-1)
    masses, fitted = np.append(0, np.cumsum(weights)), np.full_like(values, -np.inf)
    for first in range(len(weights)):
        means = totals[..., first + 1 :] - totals[..., [first]]
        means /= masses[first + 1 :] - masses[first]
        least = np.minimum.accumulate(means[..., ::-1], axis=-1)[..., ::-1]
        fitted[..., first:] = np.maximum(fitted[..., first:], least)
    return fitted


class _Line:
    """A table seen along an axis that has a direction, without the bin for missing values."""

    def __init__(self, term: Term, table: Floats, index: int, lesson: Lesson) -> None:
        shape, axis = [axis.size for axis in term.axes], term.axes[index]
        self.feature, self.bins = axis.feature, axis.of_code[1:]
        self.way = lesson.data.directions[axis.feature]
        self.cells = np.moveaxis(table.reshape(len(table), *shape), 1 + index, -1)[..., :-1]
        own = np.unravel_index(term.places, shape)[index]
        self.weights = np.bincount(own, lesson.row_weights + 1e-6, axis.size)[:-1].clip(1e-6)

    def take_slack_from(self, main: _Line) -> None:
        """A pair's effect falls somewhere, so it needs some of the feature's own rise."""
        masses = np.diff(np.searchsorted(main.bins, np.arange(len(main.weights) + 1)))
        own = self.bins[np.cumsum(masses) - (masses + 1) // 2]  # for each of the main's bins
        rise = np.add.reduceat((self.way * main.cells)[:, main.bins], self._firsts, axis=1)
        rise /= np.diff(self._firsts, append=len(self.bins))
        needed = -np.diff(self.way * self.cells).min(axis=1)
        steps = np.maximum(np.minimum(needed, np.diff(rise)), 0)
        moved = self.way * np.cumsum(np.insert(steps, 0, 0, axis=1), axis=1)
        self.cells += moved[:, None]
        main.cells -= moved[:, own]

    @property
    def _firsts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.bins, prepend=-1))


def in_directions(fitted: Additive, lesson: Lesson) -> Additive:
    """Return the nearest fit that follows the directions of the lesson's data."""
    if not (directions := lesson.data.directions):
        return fitted
    tables = [(term, np.array(table, order="C")) for term, table in fitted[1]]
    lines = [
        _Line(term, table, index, lesson)
        for term, table in tables
        for index, axis in enumerate(term.axes)
        if directions[axis.feature]
    ]
    mains = {line.feature: line for line in lines if line.cells.ndim == 2}
    for line in lines:
        if line.cells.ndim > 2 and line.feature in mains:
            line.take_slack_from(mains[line.feature])
    # Every slice has the same weights, so ordering a pair's second axis keeps its first in order.
    for line in lines:
        line.cells[:] = line.way * _isotonic(line.way * line.cells, line.weights)
    for line in lines:  # but for rounding
        line.cells[:] = line.way * np.maximum.accumulate(line.way * line.cells, axis=-1)
    return fitted[0], tables
