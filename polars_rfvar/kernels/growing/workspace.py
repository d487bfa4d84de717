"""What the grower reads, and the scratch memory that it works in.

Each is a named tuple of arrays in Python, and of pointers inside a kernel.
"""

from typing import NamedTuple

import numpy as np

from polars_rfvar.kernels.compiler import native
from polars_rfvar.kernels.compiler.lanes import LANES, aligned
from polars_rfvar.kernels.compiler.pointers import Pointer

SQUARED_ERROR, GINI, ENTROPY, LOGRANK, SUMMED_ERROR = range(5)
BEST, RANDOM, CENTERED, UNIFORM = range(4)

EXACT_ROWS = 48  # nodes up to this size try every cut; larger ones cut between buckets
PADDING = LANES  # room for one more vector
MAX_BUCKETS = 128
SPARE_BUCKETS = 8
CHUNK_ROWS = 128  # rows that go into a histogram at one time


class Problem(NamedTuple):
    """Training rows and the rules for splitting them.

    Partitions are stable, so if the rows are sorted by class or time, each node's are too.
    """

    codes: Pointer  # int32 (rows, features), readable for LANES items past its end
    n_features: int
    n_codes: Pointer  # int32 a feature: 0 if ordered, else its levels plus one for missing
    any_categorical: bool
    any_missing: bool
    directions: Pointer  # int32 a feature: 1 or -1 if the target may only rise or fall with it
    any_direction: bool
    target: Pointer  # float64 (rows, columns); a node keeps a copy of the first column
    n_columns: int
    target_stride: int  # from one tree's target to the next's; 0 if they share one
    weight: Pointer  # float64
    weighted: bool
    criterion: int
    splitter: int
    n_splits: int  # cuts a feature for RANDOM; steps across the range for CENTERED and UNIFORM
    max_features: int
    min_leaf: int
    min_split: int
    max_depth: int


class Node(NamedTuple):
    """The rows of the node being split."""

    rows: Pointer
    target: Pointer
    size: int
    matrix: Pointer  # the tree's whole target


class Response(NamedTuple):
    """The node's target as integers, whose sums are exact in any order."""

    values: Pointer  # int32 a row and column: weight * centred response
    weights: Pointer  # int32 a row
    scores: Pointer  # float64 a row: the response, where it is not the target itself
    row_weights: Pointer  # float64 a row
    class_starts: Pointer  # where each class present begins, then the node's size; or entries
    hazards: Pointer  # float64 a row, and one more: see `logrank`
    joining: Pointer
    columns: Pointer  # float64 (columns, 2): the unit and the sum of each column's values


class Batch(NamedTuple):
    """Candidate features, one to each of the machine's lanes, and their statistics at each cut."""

    features: Pointer
    directions: Pointer  # float32; zero unless some feature has one
    keys: Pointer  # (rows, lanes): what the rows are ordered by
    low: Pointer  # bucket = 2 + ((key - low) >> shift)
    shift: Pointer
    slots: Pointer
    histogram: Pointer  # (buckets, lanes): sum << 32 | count
    sums: Pointer  # (cuts, lanes) from here on: what lies left of each cut
    counts: Pointer
    left_rows: Pointer
    left_weight: Pointer
    left_purity: Pointer
    right_purity: Pointer
    gains: Pointer


class Levels(NamedTuple):
    """For each lane with a categorical feature, the levels in the node and their keys."""

    stream: Pointer  # for random keys; apart, or the number of lanes would change the draws
    stride: int
    totals: Pointer  # (lanes, stride): sum << 32 | weight; all zero between uses
    keys: Pointer  # (lanes, stride)
    listed: Pointer  # (lanes, stride): the levels that are present
    n_present: Pointer
    found: Pointer  # what some rows add, or the totals of one lane's levels,
    ranked: Pointer  # and their keys
    chosen: Pointer  # the levels that the best split so far sends right


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    stream: Pointer
    feature_order: Pointer
    capacity: int
    rows: Pointer  # two halves: a node in one is partitioned into the other
    target: Pointer
    sides: Pointer  # 1 for each of the node's rows that the best split so far sends right
    stack: Pointer
    path: Pointer  # the parent's child slot at each depth
    response: Response
    batch: Batch
    levels: Levels


def allocate(problem: Problem, n_draws: int) -> Workspace:
    """Make the scratch memory for trees of up to `n_draws` rows."""
    capacity = n_draws + PADDING
    stride = int(problem.n_codes.max()) + 1
    depth = min(problem.max_depth, n_draws + 64) + 2
    n_cells = 2 * max(MAX_BUCKETS, EXACT_ROWS + 4) * LANES
    return Workspace(
        stream=np.empty(1, np.uint64),
        feature_order=aligned(problem.n_features, np.int32),
        capacity=capacity,
        rows=aligned(2 * capacity, np.int32),
        target=aligned(2 * capacity, np.float64),
        sides=np.empty(capacity, np.uint8),
        stack=np.empty(4 * depth, np.int64),
        path=np.empty(depth, np.int64),
        response=Response(
            values=aligned(capacity * problem.n_columns, np.int32),
            weights=aligned(capacity, np.int32),
            scores=aligned(capacity, np.float64),
            row_weights=aligned(capacity, np.float64),
            class_starts=aligned(capacity, np.int32),
            hazards=np.empty(capacity),
            joining=np.empty(capacity),
            columns=np.empty(2 * problem.n_columns),
        ),
        batch=Batch(
            features=aligned(LANES, np.int32),
            directions=np.zeros(LANES, np.float32),
            keys=aligned(capacity * native.LANES, np.int32),
            low=aligned(LANES, np.int32),
            shift=aligned(LANES, np.int32),
            slots=aligned(2 * MAX_BUCKETS * LANES, np.int32),
            histogram=aligned((MAX_BUCKETS + SPARE_BUCKETS) * LANES, np.int64),
            sums=aligned(n_cells, np.float32),
            counts=aligned(n_cells, np.int32),
            left_rows=aligned(n_cells, np.int32),
            left_weight=aligned(n_cells, np.float32),
            left_purity=aligned(n_cells, np.float32),
            right_purity=aligned(n_cells, np.float32),
            gains=aligned(n_cells, np.float32),
        ),
        levels=Levels(
            stream=np.empty(1, np.uint64),
            stride=stride,
            totals=np.zeros(LANES * stride, np.int64),
            keys=np.empty(LANES * stride, np.int32),
            found=aligned(stride + CHUNK_ROWS, np.int64),
            ranked=aligned(stride, np.int32),
            listed=np.empty(LANES * stride, np.int32),
            n_present=aligned(LANES, np.int32),
            chosen=np.empty(stride, np.int32),
        ),
    )
