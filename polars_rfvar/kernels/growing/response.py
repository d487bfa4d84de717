"""Turn a node's target into the integers that the split search adds up.

Every task becomes one number a row. Squared error uses the target. Log-rank uses the node's
scores. With classes it is a random two-way grouping of them, which only orders category levels.
"""

from typing import NamedTuple

import numpy as np

from polars_rfvar.kernels.compiler.jit import helper, inlined
from polars_rfvar.kernels.compiler.lanes import Vector, convert, lane_sum, vectors_of, where
from polars_rfvar.kernels.compiler.pointers import Pointer
from polars_rfvar.kernels.growing.workspace import (
    EXACT_ROWS,
    Node,
    Response,
)
from polars_rfvar.kernels.numerics.streams import below

LANES = 8  # on every machine, since it sets the order in which floats are added
load, store, splat, lane_numbers, _ = vectors_of(LANES)


class Whole(NamedTuple):
    """The node as a whole, in the units of `Response`."""

    splittable: bool
    value: float
    weight: float
    n_parts: int  # the classes or columns that are scored one at a time
    explainable: float  # the gain of a split that knew each row's response


@inlined
def sum_budget(size: int) -> float:
    """What absolute values may add up to. Small nodes pack a count into the same int32."""
    return 2.0**23 if size <= EXACT_ROWS else 2.0**30


@helper
def quantize_weights(node: Node, weight: Pointer, response: Response) -> float:
    total = 0.0
    for i in range(node.size):
        response.row_weights[i] = weight[node.rows[i]]
        total += response.row_weights[i]
    scale, quantized = sum_budget(node.size) / total, 0
    for i in range(node.size):
        response.weights[i] = np.int32(response.row_weights[i] * scale) + 1
        quantized += response.weights[i]
    return float(quantized)


@helper
def find_classes(node: Node, starts: Pointer) -> int:
    n_classes = 1
    starts[0] = 0
    for i in range(1, node.size):
        starts[n_classes] = i
        n_classes += node.target[i] != node.target[i - 1]
    starts[n_classes] = node.size
    return n_classes


@helper
def group_classes(
    n_classes: int, entropy: bool, weighted: bool, response: Response, stream: Pointer
) -> float:
    """Score the classes 0 or 1 at random, and return the gain of telling the two apart."""
    anchor = below(stream, n_classes - 1)
    ones, zeros, squared_ones, squared_zeros = 0.0, 0.0, 0.0, 0.0
    for index in range(n_classes):
        side = index - anchor if 0 <= index - anchor <= 1 else below(stream, 2)
        weight = 0.0
        for i in range(response.class_starts[index], response.class_starts[index + 1]):
            response.scores[i] = side
            weight += response.weights[i] if weighted else 1
        ones += side * weight
        zeros += (1 - side) * weight
        squared_ones += side * weight * weight
        squared_zeros += (1 - side) * weight * weight
    both = ones + zeros
    if entropy:
        return ones * np.log2(both / ones) + zeros * np.log2(both / zeros)
    return squared_ones / ones + squared_zeros / zeros - (squared_ones + squared_zeros) / both


@inlined
def _first(values: Vector, count: int) -> Vector:
    if count >= LANES:
        return values
    return where(lane_numbers() < count, values, 0)


@inlined
def quantize_scores(
    scores: Pointer, size: int, weighted: bool, response: Response
) -> tuple[float, float, float]:
    """Fill `response.values`. Returns their unit (0 if constant), sum and sum of squares."""
    origin, zero = scores[0], splat(0, np.float64)  # from the first score, a constant is exactly 0
    total, mass = zero, zero
    for i in range(0, size, LANES):
        offsets = load(scores, i) - origin
        if weighted:
            offsets = offsets * load(response.row_weights, i)
            mass += _first(load(response.row_weights, i), size - i)
        total += _first(offsets, size - i)
    mean = lane_sum(total) / (lane_sum(mass) if weighted else float(size))
    spread = zero
    for i in range(0, size, LANES):
        deviation = load(scores, i) - origin - mean
        if weighted:
            deviation = deviation * load(response.row_weights, i)
        deviation = _first(deviation, size - i)
        store(response.scores, i, deviation)
        spread += max(deviation, zero - deviation)
    absolute = lane_sum(spread)
    if not absolute > 1e-280:
        return 0.0, 0.0, 0.0
    scale, sums, squares = sum_budget(size) / absolute, splat(0, np.int32), splat(0, np.float32)
    for i in range(0, size, LANES):
        values = convert(load(response.scores, i) * scale, np.int32)
        store(response.values, i, values)
        sums += values
        squares += convert(values, np.float32) * convert(values, np.float32)
    return 1 / scale, np.float64(lane_sum(sums)), np.float64(lane_sum(squares))
