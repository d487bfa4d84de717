"""Product-limit curves: of the rows in each leaf, and of a model's hazards."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import as_int, helper, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw
from polars_rfvar.kernels.leaves.fill import Steps

ALL_FAIL = 1 - 1e-12  # a hazard above this is 1, but for rounding


class Histories(NamedTuple):
    """The training rows, sorted by exit, and what a leaf borrows where nobody in it is at risk."""

    exits: Pointer
    causes: Pointer  # 0 for a censored row
    entries: Pointer
    weights: Pointer
    n_causes: int
    horizon: float
    n_marks: int
    marks: Pointer  # ascending times
    borrowed: Pointer  # (marks, causes): the whole table's hazards about each


class Curves(NamedTuple):
    """Where the rest of the leaves' curves go, beside their steps."""

    incidences: Pointer  # (steps, causes)
    areas: Pointer  # (leaves, 1 + causes), zeroed: under survival, then under each incidence
    scratch: Pointer  # room for twice a leaf's rows, and twice the causes


@helper
def _find_risk_sets(rows: Histories, members: Pointer, size: int, scratch: Pointer) -> None:
    """Fill in the weight at risk at each member's exit, then the first entry from there on."""
    at_risk, earliest = scratch, advance(scratch, size)
    for place in range(size):
        at_risk[place] = 0
    for place in range(size):
        low, high, entry = 0, place, rows.entries[members[place]]
        while low < high and entry >= 0:
            middle = (low + high) // 2
            missed = rows.exits[members[middle]] <= entry
            low, high = (middle + 1, high) if missed else (low, middle)
        if low:
            at_risk[low - 1] -= rows.weights[members[place]]
    total, first = 0.0, np.inf
    for place in range(size - 1, -1, -1):
        total += at_risk[place] + rows.weights[members[place]]
        first = min(first, rows.entries[members[place]])
        at_risk[place], earliest[place] = total, first


@kernel
def leaf_curves(
    starts: NDArray[np.int64],
    members: NDArray[np.int32],
    steps: Steps,
    histories: Histories,
    curves: Curves,
) -> None:
    """Write each leaf's Kaplan-Meier and Aalen-Johansen steps, and their areas to the horizon.

    Where nobody in a leaf is at risk, a flat curve would be too high, so it borrows its hazard.
    """
    rows, out, count = raw(histories), raw(curves), 0
    width, hazards = rows.n_causes, out.scratch
    incidence, at_risk = advance(hazards, width), advance(hazards, 2 * width)
    for leaf in range(len(starts) - 1):
        own, size = advance(raw(members), starts[leaf]), starts[leaf + 1] - starts[leaf]
        _find_risk_sets(rows, own, size, at_risk)
        areas, place, mark, alive = advance(out.areas, leaf * (1 + width)), 0, 0, 1.0
        for cause in range(width):
            incidence[cause] = 0
        while alive > 0 and size and (place < size or mark < rows.n_marks):
            time, total = rows.exits[own[place]] if place < size else np.inf, 0.0
            is_mark = mark < rows.n_marks and rows.marks[mark] <= time
            time = rows.marks[mark] if is_mark else time
            borrows = is_mark and (place == size or at_risk[size + place] >= time)
            for cause in range(width):
                hazards[cause] = rows.borrowed[mark * width + cause] if borrows else 0.0
            mark, first = mark + is_mark, place
            while not is_mark and place < size and rows.exits[own[place]] == time:
                row, place = own[place], place + 1
                if rows.causes[row]:
                    share = rows.weights[row] / max(at_risk[first], rows.weights[row])
                    hazards[as_int(rows.causes[row]) - 1] += share
            for cause in range(width):
                total += hazards[cause]
            if total == 0:
                continue
            fall, left = alive * (1 if total > ALL_FAIL else total), max(rows.horizon - time, 0)
            alive, areas[0] = alive - fall, areas[0] + fall * min(time, rows.horizon)
            for cause in range(width):
                rise = fall * (hazards[cause] / total)
                incidence[cause] = min(incidence[cause] + rise, 1)
                out.incidences[count * width + cause] = incidence[cause]
                areas[1 + cause] += rise * left
            steps.keys[count], steps.values[count], count = time, alive, count + 1
        areas[0] += alive * rows.horizon
        steps.starts[leaf + 1] = count


@kernel
def to_product_limit(steps: Steps, horizon: float, areas: Floats) -> None:
    """Rewrite curves of exp(-H), with H the Nelson-Aalen hazard, and find their areas."""
    for leaf in range(len(areas)):
        before, alive, area = 1.0, 1.0, 0.0
        for step in range(steps.starts[leaf], steps.starts[leaf + 1]):
            after = max(steps.values[step], 1e-300)
            hazard, before = max(np.log(before / after), 0), after
            fall = alive * (1 if hazard > ALL_FAIL else hazard)
            alive, area = alive - fall, area + fall * min(steps.keys[step], horizon)
            steps.values[step] = alive
        areas[leaf] = area + alive * horizon


class Segments(NamedTuple):
    """Stretches of time in order, over each of which hazards are constant."""

    hazards: Floats  # (segments, causes): the baseline's, in total
    intervals: NDArray[np.int64]  # which of a row's ratios apply
    widths: Floats  # the length that lies before the horizon
    slots: NDArray[np.int64]  # where the state at its end is written, or -1


@kernel
def follow_hazards(segments: Segments, ratios: Floats, state: Floats, table: Floats) -> None:
    """Fill `table` (rows, slots + 1, 1 + causes) with survival and each cause's incidence.

    The last slot comes zeroed, and gets their areas. `ratios` is (rows, intervals, causes).
    """
    hazards, intervals, widths, slots = segments
    n_causes = hazards.shape[1]
    for row in range(len(table)):
        areas = table[row, table.shape[1] - 1]
        for place in range(1 + n_causes):
            state[place] = place == 0
        for segment in range(len(widths)):
            own, width, total = ratios[row, intervals[segment]], widths[segment], 0.0
            for cause in range(n_causes):
                total += hazards[segment, cause] * own[cause]
            for place in range(1 + n_causes):
                areas[place] += width * state[place]
            if total > 0:
                share = -np.expm1(-total)
                fall, mean_fall = state[0] * share, state[0] * (1 - share / total)
                state[0], areas[0] = state[0] - fall, areas[0] - width * mean_fall
                for cause in range(n_causes):
                    part = hazards[segment, cause] * own[cause] / total
                    state[1 + cause] += part * fall
                    areas[1 + cause] += part * width * mean_fall
            if slots[segment] >= 0:
                for place in range(1 + n_causes):
                    table[row, slots[segment], place] = state[place]
