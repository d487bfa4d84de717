"""Add a forest's predictions up by group, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from polars_rfvar import limits
from polars_rfvar.arrays import Floats
from polars_rfvar.data import labelled, table
from polars_rfvar.data.grid import Columns
from polars_rfvar.forest.outputs import Outputs
from polars_rfvar.inference import averages
from polars_rfvar.inference.averages import Totals
from polars_rfvar.kernels.numerics.exact import N_PARTS
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.verbs.rowwise import HIDDEN, AnyFrame, refuse_clashes
from polars_rfvar.verbs.scorers import ErrorPredictor

_ROWS_A_BATCH = 65_536


def batches(frame: AnyFrame, names: list[str]) -> Iterable[pl.DataFrame]:
    names = list(dict.fromkeys(names))
    if isinstance(frame, pl.DataFrame):
        return table.collect(frame, names).iter_slices(_ROWS_A_BATCH)
    table.collect(frame.clear(), names)  # an absent column gets our message
    return frame.select(map(table.column, names)).collect_batches(chunk_size=_ROWS_A_BATCH)


class Averager(ErrorPredictor):
    """Means of predictions or, for rows paired in the struct column `HIDDEN`, of differences."""

    with_noise = False

    def read(self, batch: pl.DataFrame) -> Callable[[slice, Workers], Outputs]:
        """Return the function that evaluates a block of the batch."""
        columns = self.reader.read(batch)
        if HIDDEN not in batch.columns:
            return lambda rows, workers: self.outputs(columns, rows, workers)
        others: Columns = self.reader.read(batch.get_column(HIDDEN).struct.unnest())

        def subtract(rows: slice, workers: Workers) -> Outputs:
            first, second = (
                self.outputs(columns, rows, workers),
                self.outputs(others, rows, workers),
            )
            np.subtract(first.deviations, second.deviations, out=first.deviations)
            return Outputs(first.estimate - second.estimate, first.deviations)

        return subtract

    @property
    def totals_shape(self) -> tuple[int, int, int]:
        width = self.selection.quantity.width if len(self.selection.picks) > 1 else 1
        return averages.FIRST_TREE + self.model.settings.n_estimators, width, N_PARTS

    def add_up(
        self, batch: pl.DataFrame, groups: np.ndarray, weights: Floats
    ) -> Iterator[tuple[np.ndarray, Totals]]:
        """Yield, block by block, some groups' numbers and their totals."""
        order = np.argsort(groups, kind="stable")
        evaluate, groups, weights = self.read(batch[order]), groups[order], weights[order]

        def total(rows: slice, workers: Workers) -> tuple[np.ndarray, Totals]:
            present, firsts = np.unique(groups[rows], return_index=True)
            starts = np.append(firsts, rows.stop - rows.start)
            return present, averages.add_up(evaluate(rows, workers), weights[rows], starts)

        return self.map_blocks(batch.height, total)

    def finish(self, totals: Totals, difference: bool = False) -> list[pl.Series]:
        """Return the four columns for each group's totals."""
        parts = []
        for groups in ranges(len(totals), 2**21 // totals[:1].size) if len(totals) else [slice(0)]:
            means = averages.means_of(totals[groups])
            parts.append(np.stack([means.estimate, self.estimator.of_averages(means)]))
        return self.show(np.concatenate(parts, axis=1), difference)


def scaled_weights(batch: pl.DataFrame, name: str, largest: float) -> Floats:
    """Bring weights to at most 1, by a power of two so that nothing is rounded."""
    return np.ldexp(labelled.read_weights(batch, name), -np.frexp(largest)[1])


def _largest_weight(frame: AnyFrame, weights: str) -> float:
    largest = max(
        (labelled.read_weights(b, weights).max() for b in batches(frame, [weights]) if len(b)),
        default=1,
    )
    labelled.require_some_weight(weights, largest)
    return float(largest)


def average_by(
    averager: Averager, frame: AnyFrame, by: Any, weights: str | None, difference: bool = False
) -> pl.DataFrame:
    """Stream a frame through the averager. Memory follows the groups, not the rows."""
    keys = table.key_names(by, frame)
    refuse_clashes(keys, [*averager.selection.names(averager.stems())], "")
    largest = 1.0 if weights is None else _largest_weight(frame, weights)
    extra = [name for name, used in ((weights, weights is not None), (HIDDEN, difference)) if used]
    numbers: dict[str, int] = {} if keys else {"": 0}
    found = [table.collect(frame.clear(), keys)]
    totals = np.zeros((1, *averager.totals_shape), np.int64)
    for batch in batches(frame, [*averager.inputs, *keys, *map(str, extra)]):
        groups = np.zeros(batch.height, np.int64)
        if keys and batch.height:
            distinct, members = table.runs_of(table.collect(batch, keys))
            known = len(numbers)
            codes = np.array(
                [numbers.setdefault(repr(key), len(numbers)) for key in distinct.iter_rows()]
            )
            groups[np.concatenate(members)] = np.repeat(codes, list(map(len, members)))
            found.append(distinct.filter(codes >= known))
        fix = "Use fewer groups, or a part of them at a time."
        limits.check(
            len(numbers) * totals[0].size // N_PARTS, limits.GROUP_CELLS, "groups times trees", fix
        )
        if len(numbers) > len(totals):
            totals.resize((len(numbers), *totals.shape[1:]), refcheck=False)
        row_weights = (
            np.ones(batch.height) if weights is None else scaled_weights(batch, weights, largest)
        )
        for present, part in averager.add_up(batch, groups, row_weights):
            totals[present] += part
    columns = averager.finish(totals[: len(numbers)], difference)
    if not keys:
        return pl.DataFrame(columns)
    return pl.concat(found).hstack(columns).sort(map(table.column, keys), nulls_last=True)
