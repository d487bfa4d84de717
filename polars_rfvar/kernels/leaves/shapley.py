"""Shapley values of trees, where an unknown feature follows the training rows down both sides.

For a leaf and a feature on its path, `c` is the share of rows that follow that feature's splits,
and `s` is 1 if this row does. With `f(t) = c + (s - c) t`, the leaf gives the feature its value
times the integral over (0, 1) of `(s - c) / f` times the product of every feature's `f`. That is a
polynomial, so Gauss's points integrate it exactly, and nothing cancels however deep the tree is.

One walk serves 16 rows. It carries the product down, and the leaves' terms back up.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined, kernel
from polars_rfvar.kernels.compiler.lanes import (
    LANES,
    aligned,
    lane_numbers,
    load,
    splat,
    store,
    where,
)
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw
from polars_rfvar.kernels.routing.route import Paths
from polars_rfvar.kernels.routing.splits import (
    ANYTHING,
    CUT,
    FEATURE_SHIFT,
    LEFT,
    ORDERED,
    RIGHT,
    RULE,
    WIDTH,
    goes_right,
)


class Shape(NamedTuple):
    """What the walk needs to know of some trees beforehand."""

    covers: Pointer  # the training weight in each leaf,
    split_covers: Pointer  # and under each split
    depths: Pointer  # for each tree: the most splits on a path,
    n_used: Pointer  # and the features that it uses


class Rule(NamedTuple):
    """Gauss's rules of 1, 2, ... points on (0, 1), end to end."""

    most: int
    points: Pointer
    weights: Pointer


class Trail(NamedTuple):
    """The edges from the root to the walk's place. Level 0 stands for a feature not yet met."""

    last: Pointer  # for each feature, the deepest level that splits on it; all zero between walks
    slots: Pointer  # from here on, for each level: the child's place among the splits
    earlier: Pointer  # the level that last split on the same feature
    shares: Pointer  # c
    follows: Pointer  # (lanes): s
    inverses: Pointer  # (points): 1 / f, where s is 1
    down: Pointer  # (points, lanes): the product of f, times the point's weight
    up: Pointer  # (points, lanes): the sum of that times the value, over the leaves so far
    scratch: Pointer


def new_trail(n_features: int, depth: int, n_points: int) -> Trail:
    n_levels = depth + 1
    return Trail(
        last=np.zeros(n_features, np.int64),
        slots=np.zeros(n_levels, np.int64),
        earlier=np.zeros(n_levels, np.int64),
        shares=np.ones(n_levels),
        follows=np.ones(n_levels * LANES, np.int32),
        inverses=np.ones(n_levels * n_points),
        down=aligned(n_levels * n_points * LANES, np.float64),
        up=aligned(n_levels * n_points * LANES, np.float64),
        scratch=aligned(LANES, np.int32),
    )


@inlined
def _cover(shape: Shape, node: int) -> float:
    return shape.split_covers[node] if node >= 0 else shape.covers[~node]


@kernel
def measure_trees(
    trees: Paths, heights: NDArray[np.int32], last_user: NDArray[np.int32], found: Shape
) -> None:
    """Fill `found` from its `covers`. `last_user` comes as -1 for each feature."""
    paths, shape = raw(trees), raw(found)
    for tree in range(len(trees.roots)):
        root, n_used = as_int(paths.roots[tree]), 0
        for index in range(paths.leaf_starts[tree + 1] - paths.leaf_starts[tree] - 2, -1, -1):
            split, cover, height = advance(paths.splits, (root + index) * WIDTH), 0.0, 0
            for child in (split[LEFT], split[RIGHT]):
                cover += _cover(shape, child)
                height = max(height, heights[child - root] if child >= 0 else 0)
            shape.split_covers[root + index], heights[index] = cover, height + 1
            n_used += last_user[split[RULE] >> FEATURE_SHIFT] != tree
            last_user[split[RULE] >> FEATURE_SHIFT] = tree
        shape.depths[tree], shape.n_used[tree] = heights[0] if n_used else 0, n_used


class _Block(NamedTuple):
    """Up to 16 rows, and one tree's rule."""

    codes: Pointer  # (features, stride)
    out: Pointer  # (features, stride)
    stride: int
    size: int
    n_points: int
    points: Pointer


@inlined
def _descend(paths: Paths, shape: Shape, block: _Block, trail: Trail, level: int) -> None:
    """Take the edge in `trail.slots[level]`."""
    slot, n = trail.slots[level], block.n_points
    split = advance(paths.splits, slot - slot % WIDTH)
    feature, whole = as_int(split[RULE] >> FEATURE_SHIFT), shape.split_covers[slot // WIDTH]
    code = where(lane_numbers() < block.size, load(block.codes, feature * block.stride), 0)
    rule, cut = splat(split[RULE], np.int32), splat(split[CUT], np.int32)
    if paths.handles == ANYTHING:
        side = goes_right(rule, cut, code, paths.sets, trail.scratch, ANYTHING)
    else:
        side = goes_right(rule, cut, code, paths.sets, trail.scratch, ORDERED)
    earlier = trail.last[feature]
    before = load(trail.follows, earlier * LANES)
    after = where(side == slot % WIDTH - LEFT, before, 0)
    ratio = _cover(shape, paths.splits[slot]) / whole if whole > 0 else 0.5
    share = trail.shares[earlier] * ratio
    trail.earlier[level], trail.last[feature], trail.shares[level] = earlier, level, share
    store(trail.follows, level * LANES, after)
    for point in range(n):
        t, inverse = block.points[point], trail.inverses[earlier * n + point]
        strayed, cell = share * (1 - t), (level * n + point) * LANES
        trail.inverses[level * n + point] = 1 / (strayed + t)
        factor = where(before > 0, splat(strayed * inverse, np.float64), ratio)
        factor = where(after > 0, splat((strayed + t) * inverse, np.float64), factor)
        store(trail.down, cell, load(trail.down, cell - n * LANES) * factor)


@inlined
def _ascend(paths: Paths, block: _Block, trail: Trail, level: int, at: Pointer, by: float) -> None:
    """Leave an edge, below which the terms are `at` times `by`.

    Its feature gets the change in `(s - c) / f`, which is -1 / (1 - t) wherever `s` is 0.
    """
    slot, earlier, n = trail.slots[level], trail.earlier[level], block.n_points
    feature = as_int(paths.splits[slot - slot % WIDTH + RULE] >> FEATURE_SHIFT)
    before, after = load(trail.follows, earlier * LANES), load(trail.follows, level * LANES)
    total = splat(0, np.float64)
    for point in range(n):
        cell = (level * n + point) * LANES
        old = (1 - trail.shares[earlier]) * trail.inverses[earlier * n + point]
        new = (1 - trail.shares[level]) * trail.inverses[level * n + point]
        strayed = -1 / block.points[n - 1 - point]  # the points are symmetric
        below = load(at, cell) * by
        total += below * where(after > 0, splat(new - old, np.float64), strayed - old)
        if slot % WIDTH == RIGHT:
            below += load(trail.up, cell - n * LANES)
        store(trail.up, cell - n * LANES, below)
    out = advance(block.out, feature * block.stride)
    store(out, 0, load(out, 0) + where(before > 0, total, 0))
    trail.last[feature] = earlier


@helper
def _walk(
    paths: Paths, shape: Shape, values: Pointer, root: int, block: _Block, trail: Trail
) -> None:
    level = 1
    trail.slots[level] = root * WIDTH + LEFT
    while level:
        _descend(paths, shape, block, trail, level)
        child = paths.splits[trail.slots[level]]
        if child >= 0:
            level += 1
            trail.slots[level] = child * WIDTH + LEFT
            continue
        at, by = trail.down, values[~child]
        while level:
            _ascend(paths, block, trail, level, at, by)
            if trail.slots[level] % WIDTH == LEFT:
                trail.slots[level] += RIGHT - LEFT
                break
            level, at, by = level - 1, trail.up, 1.0


@kernel
def add_contributions(
    trees: Paths,
    measured: Shape,
    values: Floats,
    codes: NDArray[np.int32],
    rules: Rule,
    scratch: Trail,
    sizes: tuple[int, int, int],
    out: Floats,
) -> None:
    """Add each tree's Shapley values to `out`, of `sizes` (layers, features, rows), by turns.

    `values` begins at the first tree's first leaf, and `codes` is (features, rows). Both `codes`
    and `out` are flat, with room for one more vector.
    """
    paths, shape, rule, trail = raw(trees), raw(measured), raw(rules), raw(scratch)
    (n_layers, n_features, n_rows), table = sizes, advance(raw(values), -paths.leaf_starts[0])
    for tree in range(len(trees.roots)):
        n = min((min(shape.depths[tree], shape.n_used[tree]) + 1) // 2, rule.most)
        start, layer = n * (n - 1) // 2, advance(raw(out), tree % n_layers * n_features * n_rows)
        for first in range(0, n_rows if n else 0, LANES):
            size = n_rows - first
            for point in range(n):
                weight, trail.inverses[point] = rule.weights[start + point], 1
                root = where(lane_numbers() < size, splat(weight, np.float64), 0)
                store(trail.down, point * LANES, root)
            own = advance(raw(codes), first), advance(layer, first), n_rows, size, as_int(n)
            block = _Block(*own, advance(rule.points, start))
            _walk(paths, shape, table, paths.roots[tree], block, trail)
