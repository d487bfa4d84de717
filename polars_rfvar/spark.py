"""polars_rfvar for Spark DataFrames. It needs the `spark` extra."""

from polars_rfvar.engines.spark import fit, importance_ci, predict, predict_interval, predict_se

__all__ = ["fit", "importance_ci", "predict", "predict_interval", "predict_se"]
