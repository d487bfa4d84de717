"""The grower: from inbag counts to splits, depth first."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, pick, raw
from polars_rfvar.kernels.growing.search import Choice, choose_blindly, choose_split, no_split
from polars_rfvar.kernels.growing.workspace import CENTERED, Node, Problem, Workspace
from polars_rfvar.kernels.numerics import streams
from polars_rfvar.kernels.routing.splits import (
    CUT,
    FEATURE_SHIFT,
    LEFT,
    RIGHT,
    RULE,
    WIDTH,
    store_set,
)


class Growth(NamedTuple):
    """Where the grower writes. Splits and leaves are numbered depth first, left before right."""

    splits: Pointer
    sets: Pointer
    roots: Pointer
    leaf_starts: Pointer  # each tree's first leaf, then the number of leaves
    leaves: Pointer  # (trees, rows): the leaf of each row that was drawn


@inlined
def _partition(node: Node, sides: Pointer, n_left: int, children: Node) -> None:
    """Copy the node's rows to `children`, left ones first."""
    left, right = 0, n_left
    for i in range(node.size):
        side = as_int(sides[i])
        place = pick(side != 0, right, left)
        children.rows[place], children.target[place] = node.rows[i], node.target[i]
        left, right = left + 1 - side, right + side


@inlined
def _choose(problem: Problem, node: Node, depth: int, splits: Pointer, work: Workspace) -> Choice:
    if depth >= problem.max_depth:
        return no_split()
    if problem.splitter >= CENTERED:
        return choose_blindly(problem, depth, splits, work)
    return choose_split(problem, node, work) if node.size >= problem.min_split else no_split()


@inlined
def _push(stack: Pointer, top: int, start: int, size: int, depth: int, slot: int) -> int:
    stack[top], stack[top + 1], stack[top + 2], stack[top + 3] = start, size, depth, slot
    return top + 4


@helper
def list_draws(counts: Pointer, n_rows: int, rows: Pointer) -> int:
    """List each row as often as it was drawn. `rows` needs room for one more."""
    size = 0
    for row in range(n_rows):
        rows[size] = row
        for copy in range(1, counts[row]):
            rows[size + copy] = row
        size += counts[row]
    return size


@kernel
def grow_trees(
    problem: Problem,
    inbag: NDArray[np.uint8],
    seed: int,
    first_tree: int,
    workspace: Workspace,
    growth: Growth,
) -> int:
    """Grow a tree for each row of `inbag`. Returns the words of `growth.sets` in use."""
    task, work, out = raw(problem), raw(workspace), raw(growth)
    n_trees, n_rows = inbag.shape
    n_splits, n_leaves, n_words = 0, 0, 0
    for tree in range(n_trees):
        streams.start(work.stream, seed, first_tree + tree)
        streams.start(work.levels.stream, ~seed, first_tree + tree)
        for feature in range(task.n_features):
            work.feature_order[feature] = feature
        size = list_draws(advance(raw(inbag), tree * n_rows), n_rows, work.rows)
        matrix = advance(task.target, tree * task.target_stride)
        for i in range(size):
            work.target[i] = matrix[work.rows[i] * task.n_columns]
        out.leaf_starts[tree] = n_leaves
        top = _push(work.stack, 0, 0, size, 0, -1)
        while top:
            top -= 4
            start, size = work.stack[top], work.stack[top + 1]
            depth, slot = work.stack[top + 2], work.stack[top + 3]
            work.path[depth] = slot
            node = Node(advance(work.rows, start), advance(work.target, start), size, matrix)
            choice = _choose(task, node, depth, out.splits, work)
            link = advance(out.splits, slot) if depth else advance(out.roots, tree)
            if choice.gain < 0:
                link[0] = ~n_leaves
                for i in range(size):
                    out.leaves[tree * n_rows + node.rows[i]] = n_leaves
                n_leaves += 1
                continue
            link[0], slot = n_splits, n_splits * WIDTH
            n_splits += 1
            split = advance(out.splits, slot)
            split[RULE] = choice.feature << FEATURE_SHIFT | choice.missing_right
            split[CUT] = choice.cut
            n_codes, n_left = as_int(task.n_codes[choice.feature]), choice.n_left
            if n_codes:
                chosen = work.levels.chosen
                n_words = store_set(split, chosen, choice.cut, n_codes, out.sets, n_words)
            start += -work.capacity if depth & 1 else work.capacity
            children = Node(advance(work.rows, start), advance(work.target, start), size, matrix)
            _partition(node, work.sides, n_left, children)
            top = _push(work.stack, top, start + n_left, size - n_left, depth + 1, slot + RIGHT)
            top = _push(work.stack, top, start, n_left, depth + 1, slot + LEFT)
    out.leaf_starts[n_trees] = n_leaves
    return n_words
