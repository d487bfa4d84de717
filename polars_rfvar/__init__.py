"""Random forests that say how sure they are, for Polars, DuckDB and Spark."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from polars_rfvar import errors
from polars_rfvar.forest.public import Forest, GroupedForests, load, load_grouped
from polars_rfvar.neighbors.infinite import centered_kernel, uniform_kernel
from polars_rfvar.verbs.comparing import compare
from polars_rfvar.verbs.effects import average, contrast, covariance, partial_dependence
from polars_rfvar.verbs.evaluating import error_curve, evaluate
from polars_rfvar.verbs.explaining import explain, novelty
from polars_rfvar.verbs.fitting import fit, fit_by
from polars_rfvar.verbs.importances import importance, importance_ci
from polars_rfvar.verbs.neighbors import forest_weights, kernel, predict_quantiles
from polars_rfvar.verbs.predicting import predict, predict_interval, predict_se, prediction
from polars_rfvar.verbs.smoothing import kerf, kerf_errors
from polars_rfvar.verbs.statistics import resample
from polars_rfvar.verbs.treatments import average_effect, effect_projection, effect_ranking

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__version__ = "0.1.0"
__all__ = [
    "Forest",
    "GroupedForests",
    "average",
    "average_effect",
    "centered_kernel",
    "compare",
    "contrast",
    "covariance",
    "effect_projection",
    "effect_ranking",
    "error_curve",
    "errors",
    "evaluate",
    "explain",
    "fit",
    "fit_by",
    "forest_weights",
    "importance",
    "importance_ci",
    "kerf",
    "kerf_errors",
    "kernel",
    "load",
    "load_grouped",
    "novelty",
    "partial_dependence",
    "predict",
    "predict_interval",
    "predict_quantiles",
    "predict_se",
    "prediction",
    "register",
    "resample",
    "uniform_kernel",
]


def register(
    con: "DuckDBPyConnection", forests: Mapping[str, Forest | GroupedForests] | None = None
) -> Mapping[str, Forest | GroupedForests]:
    """Add the `rf_*` functions to a DuckDB database, and these forests under their names.

    It may be called again, to add or replace forests. It returns a live view of the database's
    forests, in which those from `rf_fit` and `rf_load` appear too.
    """
    from polars_rfvar.engines.duckdb import register  # importing DuckDB takes time

    return register(con, forests or {})
