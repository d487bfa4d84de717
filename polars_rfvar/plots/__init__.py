"""Altair charts of the verbs' results. They need the `plot` extra."""

from polars_rfvar.plots.features import explanation, explanations, importance, partial_dependence
from polars_rfvar.plots.predictions import (
    calibration,
    effect_ranking,
    error_curve,
    estimates,
    survival,
)

__all__ = [
    "calibration",
    "effect_ranking",
    "error_curve",
    "estimates",
    "explanation",
    "explanations",
    "importance",
    "partial_dependence",
    "survival",
]
