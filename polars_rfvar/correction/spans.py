"""What training showed of each feature: its range, its usual values, and how much it matters."""

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.correction.basis import choose_knots, with_centres
from polars_rfvar.correction.folds import Lesson
from polars_rfvar.correction.reading import mean_over, member_sums
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.kernels.routing.splits import FEATURE_SHIFT, RULE
from polars_rfvar.model.correction import N_STAND_INS, Span
from polars_rfvar.model.trees import Trees

_ROWS, _MOST_FEATURES = 96, 64
_LEAST_GAP, _MOST_GAPS = 0.2, 20  # in standard deviations
_MATTERS = 0.1  # of the noise. A smaller effect only widens the interval of a missing value


def _effects(
    lesson: Lesson, committee: Trees, units: tuple[float, ...], features: np.ndarray
) -> dict[int, Floats]:
    """Measure how much each feature moves the sums, by swapping it among some rows."""
    data = lesson.data
    codes = data.codes[permutation(data.n_rows, 0)[:_ROWS]]
    versions = np.repeat(codes[None], 1 + len(features), axis=0)
    for version, feature in zip(versions[1:], features, strict=True):
        version[:, feature] = np.roll(codes[:, feature], 1)
    sums = member_sums(committee, lesson.n_members, versions.reshape(-1, codes.shape[1]), units)
    sums = mean_over(sums).reshape(*versions.shape[:2], -1)
    effects = np.sqrt(((sums[1:] - sums[0]) ** 2).mean(axis=1) / 2)
    return dict(zip(features.tolist(), effects, strict=True))


def _extent(values: Floats, counts: np.ndarray) -> tuple[tuple[float, ...], float]:
    """Return the edges and the spread. One far value must not hide the emptiness before it."""
    if len(values) < 2 or values[-1] == values[0]:
        return (), 0.0
    ranks = np.cumsum(counts)
    low, high = values[np.searchsorted(ranks, np.array([0.005, 0.995]) * ranks[-1])]
    low, high = (low, high) if high > low else values[[0, -1]]
    scaled = (values.clip(low, high) - low) / (high - low)
    spread = min(float(high - low) * float(np.cov(scaled, aweights=counts, ddof=0)) ** 0.5, 1e300)
    gaps = np.diff(values)
    wide = np.flatnonzero(gaps > _LEAST_GAP * spread)
    before = np.sort(wide[np.argsort(-gaps[wide], kind="stable")[:_MOST_GAPS]])
    return tuple(values[np.sort(np.r_[0, before, before + 1, len(values) - 1])].tolist()), spread


def _stand_ins(feature: int, values: Floats, counts: np.ndarray) -> Floats:
    """Each feature has its own order, so that several missing ones vary independently."""
    ranks = (permutation(N_STAND_INS, feature) + 0.5) / N_STAND_INS * counts.sum()
    codes = np.searchsorted(np.cumsum(counts), ranks)
    return 2 * values[codes - 1] if len(values) else codes.astype(np.float64)


def learn_spans(
    lesson: Lesson,
    halves: list[Floats],
    committee: Trees,
    units: tuple[float, ...],
    noise: Floats,
    n_outputs: int,
) -> tuple[Span, ...]:
    """`halves` are half of each ordered feature's distinct values, and `noise` each output's."""
    data, spans = lesson.data, []
    uses = np.bincount(committee.splits[:, RULE] >> FEATURE_SHIFT, minlength=len(halves))
    order = np.argsort(-uses, kind="stable")
    used = order[: min(np.count_nonzero(uses), _MOST_FEATURES)]
    effects = _effects(lesson, committee, units, used)
    knots = choose_knots(lesson, halves, order, n_outputs)
    for feature, values in enumerate(halves):
        counts, effect = np.bincount(data.by_feature[:, feature]), effects.get(feature, np.empty(0))
        matters = not counts[0] and len(effect) and (effect > _MATTERS * noise).any()
        stand_ins = _stand_ins(feature, values, counts) if matters else np.empty(0)
        known = tuple(effect.tolist()), tuple(stand_ins.tolist()), knots.get(feature, ())
        spans.append(Span(*_extent(values, counts[1:]), int(counts[0]), *known, ()))
    return with_centres(tuple(spans), lesson, halves, order, n_outputs)
