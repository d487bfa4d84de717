"""The split record, and the one rule for which way a row goes.

Features reach the trees as int32 codes, with 0 for a missing value. A split is four int32s:

    RULE   the feature's index, above four flag bits
    CUT    the highest code that goes left or, for a category, the offset of its set of levels
    LEFT   a child: a split's index, or `~index` of a leaf
    RIGHT  the other child

The levels in a set go right. A set is a bitset, or a hash table where a bitset would be mostly
empty: a mask, then slots that hold `level + 1`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import offsets_of
from polars_rfvar.kernels.compiler.jit import as_int, helper, inlined, kernel
from polars_rfvar.kernels.compiler.lanes import (
    Vector,
    gather,
    highest_bit,
    lane_bits,
    lane_numbers,
    lane_of,
    splat,
    store,
    where,
)
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, pick, raw

RULE, CUT, LEFT, RIGHT = range(4)
WIDTH = 4
MISSING_RIGHT, CATEGORICAL, HASHED, FEW_LEVELS = 1, 2, 4, 8  # the last: a bitset of one word
FEATURE_SHIFT = 4
ABOVE_ALL = 2**31 - 2  # a cut that sends every present value left
# What a loop must handle: ordered features with no missing value, ordered features, or any.
COMPLETE, ORDERED, ANYTHING = range(3)
SMALL_BITSET = 8  # words that are never worth hashing


@inlined
def _find_slot(table: Pointer, level: int) -> int:
    slot = (level * 0x9E3779B1 >> 12) & table[0]
    while table[1 + slot] != 0 and table[1 + slot] != level + 1:
        slot = (slot + 1) & table[0]
    return 1 + slot


@inlined
def goes_right(
    rule: Vector, cut: Vector, code: Vector, sets: Pointer, scratch: Pointer, handles: int
) -> Vector:
    """Return 1 in each lane whose row goes right, else 0. `handles` is a constant."""
    side = where(code > cut, splat(1, np.int32), 0)
    if handles == COMPLETE:
        return side
    side = where(code == 0, rule & MISSING_RIGHT, side)
    if handles == ORDERED:
        return side
    in_bitset = (rule & (CATEGORICAL | HASHED)) == CATEGORICAL
    store(scratch, 0, where(in_bitset, cut + (code >> 5), 0))
    side = where(in_bitset, (gather(sets, scratch) >> (code & 31)) & 1, side)
    hashed = lane_bits((rule & HASHED) > 0)
    while hashed:
        lane = highest_bit(hashed)
        hashed ^= 1 << lane
        table = advance(sets, lane_of(cut, lane))
        found = table[_find_slot(table, lane_of(code, lane))] != 0
        side = where(lane_numbers() == lane, splat(found, np.int32), side)
    return side


@helper
def store_set(
    split: Pointer, levels: Pointer, count: int, n_codes: int, sets: Pointer, used: int
) -> int:
    """Make `split` send `levels[:count]` right. Returns the words of `sets` now in use."""
    n_slots = 2
    while n_slots < 2 * count:
        n_slots *= 2
    n_words = (n_codes + 31) >> 5
    hashed = n_words > SMALL_BITSET and n_words > n_slots
    size = n_slots + 1 if hashed else n_words
    table = advance(sets, used)
    for word in range(size):
        table[word] = 0
    if hashed:
        table[0] = n_slots - 1
    for index in range(count):
        level = levels[index]
        if hashed:
            table[_find_slot(table, level)] = level + 1
        else:
            table[level >> 5] |= 1 << (level & 31)
    split[RULE] |= CATEGORICAL + HASHED * hashed + FEW_LEVELS * (n_words == 1)
    split[CUT] = used
    return used + size


def set_capacity(n_sets: int, n_members: int) -> int:
    """Bound the words that `store_set` uses."""
    return (SMALL_BITSET + 1) * n_sets + 4 * n_members + 1


@kernel
def pack_sets(
    splits: NDArray[np.int32],
    n_codes: NDArray[np.int32],
    starts: NDArray[np.int64],
    levels: NDArray[np.int32],
    sets: NDArray[np.int32],
) -> int:
    """Store `levels[starts[s]:starts[s + 1]]` as the set of each categorical split `s`."""
    used = 0
    for index in range(len(splits)):
        split = advance(raw(splits), index * WIDTH)
        size = as_int(n_codes[split[RULE] >> FEATURE_SHIFT])
        if size:
            members, count = advance(raw(levels), starts[index]), starts[index + 1] - starts[index]
            used = store_set(split, members, count, size, raw(sets), used)
    return used


def packed_sets(
    splits: NDArray[np.int32], n_codes: NDArray[np.int32], sizes: Any, levels: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Give each categorical split the next `sizes[split]` of `levels`, and return the sets."""
    if not len(levels):
        return levels
    sets = np.empty(set_capacity(int(np.count_nonzero(sizes)), len(levels)), np.int32)
    return sets[: pack_sets(splits, n_codes, offsets_of(sizes), levels, sets)].copy()


@kernel
def list_sets(
    splits: NDArray[np.int32],
    n_codes: NDArray[np.int32],
    sets: NDArray[np.int32],
    starts: NDArray[np.int64],
    levels: NDArray[np.int32],
) -> None:
    """Undo `pack_sets`, in no set order. With `levels` empty, only count into `starts`."""
    count = 0
    for index in range(len(splits)):
        rule, table = splits[index, RULE], advance(raw(sets), splits[index, CUT])
        hashed = rule & HASHED
        for place in range(table[0] + 1 if hashed else n_codes[rule >> FEATURE_SHIFT]):
            if table[1 + place] if hashed else (table[place >> 5] >> (place & 31)) & 1:
                if len(levels):
                    levels[count] = table[1 + place] - 1 if hashed else place
                count += 1
        starts[index + 1] = count


@kernel
def relocate(
    splits: NDArray[np.int32], roots: NDArray[np.int32], n_splits: int, n_leaves: int, n_words: int
) -> None:
    """Renumber trees that now come after this many other splits, leaves and words of sets."""
    for tree in range(len(roots)):
        roots[tree] += pick(roots[tree] >= 0, n_splits, -n_leaves)
    for index in range(len(splits)):
        split = advance(raw(splits), index * WIDTH)
        split[CUT] += pick(split[RULE] & CATEGORICAL != 0, n_words, 0)
        split[LEFT] += pick(split[LEFT] >= 0, n_splits, -n_leaves)
        split[RIGHT] += pick(split[RIGHT] >= 0, n_splits, -n_leaves)


@kernel
def renumber_cuts(
    splits: NDArray[np.int32], starts: NDArray[np.int64], numbers: NDArray[np.int32], mark: bool
) -> None:
    """Replace each cut with the item of `numbers` for its threshold, or only set that item to 1."""
    for index in range(len(splits)):
        split = advance(raw(splits), index * WIDTH)
        feature = split[RULE] >> FEATURE_SHIFT
        place = starts[feature] + split[CUT] - 1
        if split[RULE] & CATEGORICAL:
            continue
        if place >= starts[feature + 1]:
            split[CUT] = ABOVE_ALL
        elif mark:
            numbers[place] = 1
        else:
            split[CUT] = numbers[place]
