"""The fall in impurity at each cut, or -1 where the cut is not allowed."""

import numpy as np

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined
from polars_rfvar.kernels.compiler.lanes import Vector, convert, reinterpret, where
from polars_rfvar.kernels.compiler.native import LANES, load, splat, store
from polars_rfvar.kernels.growing.response import Whole
from polars_rfvar.kernels.growing.sums import Cuts, sum_left
from polars_rfvar.kernels.growing.workspace import Batch, Node, Problem, Response


@inlined
def _record(
    batch: Batch, cell: int, gain: Vector, left_rows: Vector, size: int, least: int
) -> None:
    allowed = (left_rows >= least) & (left_rows <= size - least)
    store(batch.gains, cell, where(allowed, max(gain, 0), -1))


@inlined
def squared_error_gains(
    problem: Problem,
    node: Node,
    whole: Whole,
    cuts: Cuts,
    response: Response,
    batch: Batch,
) -> None:
    """Score the cuts of a numeric response."""
    n_cells = cuts.with_copies * LANES
    if problem.weighted:
        sum_left(problem, node, response.weights, 0, node.size, cuts, batch)
        for cell in range(0, n_cells, LANES):
            store(batch.left_weight, cell, load(batch.sums, cell))
    sum_left(problem, node, response.values, 0, node.size, cuts, batch)
    value, weight = splat(whole.value, np.float32), splat(whole.weight, np.float32)
    share = splat(1 / whole.weight, np.float32)
    for cell in range(0, n_cells, LANES):
        rows, left_sum = load(batch.counts, cell), load(batch.sums, cell)
        left = load(batch.left_weight, cell) if problem.weighted else convert(rows, np.float32)
        right = weight - left
        excess = (left_sum * right - (value - left_sum) * left) * share
        gain = excess * excess / max(left * right, 1) * weight
        if problem.any_direction:
            rows = where(excess * load(batch.directions, 0) <= 0, rows, 0)
        _record(batch, cell, gain, rows, node.size, problem.min_leaf)


@inlined
def _x_log2_x(x: Vector) -> Vector:
    """Compute x * log2(x) to float32 accuracy, with the same bits on every machine."""
    bits = reinterpret(max(x, 1), np.int32) - 0x3F3504F3  # centre the mantissa on 1
    mantissa = reinterpret((bits & 0x7FFFFF) + 0x3F3504F3, np.float32)
    z = (mantissa - 1) / (mantissa + 1)
    square = z * z
    series = ((square * (1 / 7) + 1 / 5) * square + 1 / 3) * square + 1
    return x * (convert(bits >> 23, np.float32) + z * series * 2.8853900817779268)


@inlined
def _purity(weight: Vector, entropy: bool) -> Vector:
    return _x_log2_x(weight) if entropy else weight * weight


@inlined
def _score(purity: Vector, weight: Vector, entropy: bool) -> Vector:
    return purity - _x_log2_x(weight) if entropy else purity / max(weight, 1)


@helper
def class_gains(
    problem: Problem,
    node: Node,
    whole: Whole,
    cuts: Cuts,
    entropy: bool,
    response: Response,
    batch: Batch,
) -> None:
    """Score the cuts by Gini impurity or entropy, a class at a time."""
    n_cells = cuts.with_copies * LANES
    for cell in range(0, n_cells, LANES):
        store(batch.left_rows, cell, 0)
        store(batch.left_weight, cell, 0)
        store(batch.left_purity, cell, 0)
        store(batch.right_purity, cell, 0)
    purity = splat(0, np.float32)
    for index in range(whole.n_parts):
        first = as_int(response.class_starts[index])
        stop = as_int(response.class_starts[index + 1])
        sum_left(problem, node, response.weights, first, stop, cuts, batch)
        class_weight = 0 if problem.weighted else stop - first
        for i in range(first, stop if problem.weighted else first):
            class_weight += response.weights[i]
        in_class = splat(class_weight, np.float32)
        purity += _purity(in_class, entropy)
        for cell in range(0, n_cells, LANES):
            rows = load(batch.counts, cell)
            left = load(batch.sums, cell) if problem.weighted else convert(rows, np.float32)
            on_left, on_right = _purity(left, entropy), _purity(in_class - left, entropy)
            store(batch.left_rows, cell, load(batch.left_rows, cell) + rows)
            store(batch.left_weight, cell, load(batch.left_weight, cell) + left)
            store(batch.left_purity, cell, load(batch.left_purity, cell) + on_left)
            store(batch.right_purity, cell, load(batch.right_purity, cell) + on_right)
    weight = splat(whole.weight, np.float32)
    before = _score(purity, weight, entropy)
    for cell in range(0, n_cells, LANES):
        rows, left = load(batch.left_rows, cell), load(batch.left_weight, cell)
        after = _score(load(batch.left_purity, cell), left, entropy)
        after += _score(load(batch.right_purity, cell), weight - left, entropy)
        store(batch.counts, cell, rows)
        _record(batch, cell, after - before, rows, node.size, problem.min_leaf)
