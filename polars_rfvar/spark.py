"""polars_rfvar for Spark DataFrames. It needs the `spark` extra.

Each function has its namesake's options. A result with a row for each row stays in Spark, and a
summary comes back as a Polars frame.
"""

from collections.abc import Callable
from typing import Any, Concatenate

import polars as pl

import polars_rfvar as rfv
from polars_rfvar.engines.spark import run
from polars_rfvar.engines.spark.values import DataFrame
from polars_rfvar.jobs.registry import VERBS


def _on_spark[**P, R, S](
    namesake: Callable[Concatenate[Any, P], Any], returns: type[R], otherwise: type[S] | None = None
) -> Callable[Concatenate[DataFrame, P], R | S]:
    verb = VERBS[namesake.__name__]

    def function(frame: DataFrame, *arguments: Any, **options: Any) -> Any:
        return run(verb, frame, verb.call(*arguments, **options))

    verb.publish(function, DataFrame, returns | otherwise if otherwise else returns)
    function.__module__ = __name__
    return function


fit = _on_spark(rfv.fit, rfv.Forest)
fit_by = _on_spark(rfv.fit_by, rfv.GroupedForests)
predict = _on_spark(rfv.predict, DataFrame)
predict_se = _on_spark(rfv.predict_se, DataFrame)
predict_interval = _on_spark(rfv.predict_interval, DataFrame)
predict_quantiles = _on_spark(rfv.predict_quantiles, DataFrame)
kernel = _on_spark(rfv.kernel, DataFrame)
forest_weights = _on_spark(rfv.forest_weights, DataFrame)
explain = _on_spark(rfv.explain, DataFrame)
novelty = _on_spark(rfv.novelty, DataFrame)
contrast = _on_spark(rfv.contrast, DataFrame, pl.DataFrame)
average = _on_spark(rfv.average, pl.DataFrame)
partial_dependence = _on_spark(rfv.partial_dependence, pl.DataFrame)
importance = _on_spark(rfv.importance, pl.DataFrame)
importance_ci = _on_spark(rfv.importance_ci, pl.DataFrame)
evaluate = _on_spark(rfv.evaluate, pl.DataFrame)
compare = _on_spark(rfv.compare, pl.DataFrame)
average_effect = _on_spark(rfv.average_effect, pl.DataFrame)
effect_projection = _on_spark(rfv.effect_projection, pl.DataFrame)
effect_ranking = _on_spark(rfv.effect_ranking, pl.DataFrame)
error_curve = _on_spark(rfv.error_curve, pl.DataFrame)

__all__ = [name for name, verb in VERBS.items() if "spark" in verb.engines]
