"""The error at values that training did not prepare for.

The estimate is flat where a feature had no values, but the truth may go on at its usual rate.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.grid import FeatureValues
from polars_rfvar.model.correction import N_DOUBTS, Span
from polars_rfvar.model.model import Model
from polars_rfvar.model.reading import Prediction

_FARTHEST = 1e3  # units of error; more would say nothing more, and could overflow a total
_ENOUGH_MISSING = 15  # about this many rows show what a missing value means


def _distances(span: Span, halves: Floats) -> Floats:
    """From the nearest value seen, signed, in standard deviations."""
    if not span.spread:
        return np.zeros_like(halves)
    edges = np.array(span.edges)
    above = np.searchsorted(edges, halves)
    below = halves - edges[np.maximum(above - 1, 0)]
    beyond = halves - edges[np.minimum(above, len(edges) - 1)]
    offsets = np.where(above % 2, 0, np.where(np.abs(below) < np.abs(beyond), below, beyond))
    most = min(1e9 * span.spread, 1e308)
    return offsets.clip(-most, most) / span.spread


def _is_usual(span: Span, values: Floats) -> bool:
    """A quick test that all are present and within one stretch that training filled."""
    low, high = (float(end.reduce(values)) / 2 for end in (np.minimum, np.maximum))
    if not span.spread:  # only missing counts, which for a level is code 0
        return low > 0
    end = bisect_left(span.edges, high) | 1
    return end < len(span.edges) and span.edges[end - 1] <= low and high <= span.edges[end]


def _if_missing(span: Span) -> float:
    """The share of a feature's effect that is in doubt where it is missing."""
    if not span.n_missing:
        return float(not span.stand_ins)
    return float(np.sqrt((1 + 1 / span.n_missing) * np.exp(-span.n_missing / _ENOUGH_MISSING)))


def of_features(
    model: Model, noise: Floats, columns: FeatureValues, rows: slice
) -> Iterator[tuple[int, int, Floats]]:
    """Yield the rank, the index and the signed errors (rows, outputs) of each feature in doubt."""
    assert model.correction is not None
    spans = [(max(s.effects), j, s) for j, s in enumerate(model.correction.spans) if s.effects]
    for rank, (_, feature, span) in enumerate(sorted(spans, reverse=True)):
        if not len(values := columns[feature][rows]) or _is_usual(span, values):
            continue
        halves = values.astype(np.float64) / 2
        missing = np.isnan(halves) | ((halves == 0) & bool(model.roles.n_codes[feature]))
        distances = np.where(missing, _if_missing(span), _distances(span, halves))
        if distances.any():
            effects = np.sqrt(model.task.link.doubt(np.square(span.effects), noise))
            yield rank, feature, (distances[:, None] * effects).clip(-_FARTHEST, _FARTHEST)


def errors(model: Model, found: Prediction, columns: FeatureValues, rows: slice) -> Floats:
    """Return signed errors (N_DOUBTS, rows, outputs), with `found.doubt` in the last.

    The features that matter most have a layer each, so that in a mean or a difference, errors
    cancel only where they have one cause.
    """
    assert found.doubt is not None and found.noise is not None
    layers = np.zeros((N_DOUBTS, *found.estimate.shape))
    for rank, _, own in of_features(model, found.noise, columns, rows):
        layers[rank % (N_DOUBTS - 1)] += own
    layers[-1] = np.sqrt(found.doubt)
    return layers.clip(-_FARTHEST, _FARTHEST)


def with_doubt(found: Prediction, layers: Floats) -> Prediction:
    return replace(found, doubt=sum(layers[1:] ** 2, layers[0] ** 2))
