"""The `rf` namespace: `frame.rf.verb(...)` is `polars_rfvar.verb(frame, ...)`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import polars as pl

from polars_rfvar.verbs import (
    effects,
    evaluating,
    fitting,
    importances,
    kernels,
    predicting,
    resampled,
)


def _method(verb: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(verb)
    def method(self: "Namespace", *args: Any, **options: Any) -> Any:
        return verb(self._frame, *args, **options)

    return method


@pl.api.register_dataframe_namespace("rf")
@pl.api.register_lazyframe_namespace("rf")
class Namespace:
    """Random forests that say how sure they are."""

    def __init__(self, frame: pl.DataFrame | pl.LazyFrame) -> None:
        self._frame = frame

    fit = _method(fitting.fit)
    fit_by = _method(fitting.fit_by)
    predict = _method(predicting.predict)
    predict_se = _method(predicting.predict_se)
    predict_interval = _method(predicting.predict_interval)
    average = _method(effects.average)
    contrast = _method(effects.contrast)
    partial_dependence = _method(effects.partial_dependence)
    covariance = _method(effects.covariance)
    importance = _method(importances.importance)
    importance_ci = _method(importances.importance_ci)
    evaluate = _method(evaluating.evaluate)
    error_curve = _method(evaluating.error_curve)
    resample = _method(resampled.resample)
    predict_quantiles = _method(kernels.predict_quantiles)
    forest_weights = _method(kernels.forest_weights)
    kernel = _method(kernels.kernel)
    kerf = _method(kernels.kerf)
    kerf_errors = _method(kernels.kerf_errors)
