"""Squared error, summed over the target's columns, or over the log-rank scores of its causes.

Each column is quantised on its own scale, so its gains are brought back to the target's before
they are added. Category levels are ordered by the first, which each node picks at random.
"""

import numpy as np

from polars_rfvar.kernels.compiler.jit import helper, inlined
from polars_rfvar.kernels.compiler.lanes import where
from polars_rfvar.kernels.compiler.native import LANES, load, splat, store
from polars_rfvar.kernels.compiler.pointers import Pointer, advance
from polars_rfvar.kernels.growing.gains import squared_error_gains
from polars_rfvar.kernels.growing.logrank import FIRST_CAUSE, logrank_scores
from polars_rfvar.kernels.growing.response import Whole, quantize_scores
from polars_rfvar.kernels.growing.sums import Cuts
from polars_rfvar.kernels.growing.workspace import (
    LOGRANK,
    PADDING,
    Batch,
    Node,
    Problem,
    Response,
)
from polars_rfvar.kernels.numerics.streams import below


@inlined
def _column(response: Response, index: int, node: Node) -> Response:
    values, weights, scores, row_weights, class_starts, hazards, joining, columns = response
    values = advance(values, index * (node.size + PADDING))
    return Response(values, weights, scores, row_weights, class_starts, hazards, joining, columns)


@helper
def prepare_columns(
    problem: Problem, node: Node, weight: float, response: Response, stream: Pointer
) -> Whole:
    """Quantise each column that varies in the node."""
    by_cause, columns = problem.criterion == LOGRANK, response.columns
    width = problem.n_columns - FIRST_CAUSE * by_cause
    first, count, units, explainable = below(stream, width), 0, 0.0, 0.0
    for step in range(width):
        column, own = (first + step) % width, _column(response, count, node)
        if by_cause:
            logrank_scores(problem, node, column, own)
        else:
            for i in range(node.size):
                own.scores[i] = node.matrix[node.rows[i] * width + column]
        unit, total, _ = quantize_scores(own.scores, node.size, problem.weighted, own)
        columns[2 * count], columns[2 * count + 1] = unit, total
        count, units = count + (unit > 0), units + unit
    for index in range(count):
        columns[2 * index] = (columns[2 * index] / units) ** 2
        # Ordering levels by the first column also finds gain in whatever is correlated with it.
        values, shared, squares = _column(response, index, node).values, 0.0, 0.0
        for i in range(node.size * problem.any_categorical):
            shared += float(values[i]) * response.values[i]
            squares += float(response.values[i]) ** 2
        explainable += columns[2 * index] * shared**2 / max(squares, 1.0)
    return Whole(count > 0, 0.0, weight, count, explainable * node.size / weight)


@helper
def column_gains(
    problem: Problem,
    node: Node,
    whole: Whole,
    cuts: Cuts,
    response: Response,
    batch: Batch,
) -> None:
    """Score the cuts a column at a time."""
    n_cells, so_far = cuts.with_copies * LANES, batch.left_purity
    for index in range(whole.n_parts):
        factor, total = response.columns[2 * index], response.columns[2 * index + 1]
        one, own = Whole(True, total, whole.weight, 0, 0.0), _column(response, index, node)
        squared_error_gains(problem, node, one, cuts, own, batch)
        for cell in range(0, n_cells, LANES):
            gain, before = load(batch.gains, cell), load(so_far, cell)
            summed = gain * factor + (before if index else splat(0, np.float32))
            store(so_far, cell, summed)
            store(batch.gains, cell, where(gain < 0, gain, summed))
