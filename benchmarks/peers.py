"""The other packages, behind small common calls. R's need `Rscript` on the PATH."""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from harness import THREADS, rmse, timed


def as_matrices(frames, features):
    """Code categories by their sorted labels, as a scikit-learn user's OrdinalEncoder does."""
    both = pl.concat([frame.select(features) for frame in frames])
    labels = pl.selectors.by_dtype(pl.String, pl.Categorical)
    both = both.with_columns(labels.rank("dense")).select(pl.all().to_physical().cast(pl.Float64))
    return np.split(both.to_numpy(order="c"), np.cumsum([len(frame) for frame in frames])[:-1])


def in_r(script, **frames):
    """Run an R script on some frames, and return the data frame that it leaves in `result`."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"options(rf.cores = {THREADS}, ranger.num.threads = {THREADS})"]
        for name, frame in frames.items():
            path = Path(folder) / f"{name}.csv"
            frame.write_csv(path, null_value="NA")
            lines.append(f"{name} <- read.csv('{path.as_posix()}')")
        lines += [
            "seconds <- function(work) system.time(work)[['elapsed']]",
            f"invisible(capture.output({{ {script} }}))",
            "write.csv(result, row.names = FALSE)",
        ]
        (Path(folder) / "run.R").write_text("\n".join(lines))
        done = subprocess.run(
            ["Rscript", Path(folder) / "run.R"], stdout=subprocess.PIPE, check=True
        )
    return pl.read_csv(io.BytesIO(done.stdout), null_values=["NA", "NaN"], infer_schema_length=None)


def catboost(train, new):
    """Return its test RMSE or log loss at its defaults, and the seconds that it took to fit."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = pl.selectors.string() | pl.selectors.enum() | pl.selectors.categorical()
    plain = [
        part.with_columns(text.cast(pl.String).fill_null(""), pl.selectors.temporal().to_physical())
        for part in (train, new)
    ]
    (x, y), (new_x, new_y) = ((part.drop("y").to_pandas(), part["y"].to_numpy()) for part in plain)
    kind = CatBoostRegressor if train["y"].dtype.is_numeric() else CatBoostClassifier
    model = kind(verbose=0, thread_count=THREADS, allow_writing_files=False)
    labels = train.drop("y").select(text).columns
    seconds = timed(lambda: model.fit(x, y, cat_features=labels), most=1)[0]
    if kind is CatBoostRegressor:
        return rmse(model.predict(new_x), new_y), seconds
    right = model.predict_proba(new_x)[new_y[:, None] == model.classes_]
    return -np.log(right).mean(), seconds


def local_spark(heap="1g"):
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    builder = SparkSession.builder.master(f"local[{THREADS}]").config("spark.ui.enabled", "false")
    return (
        builder.config("spark.driver.memory", heap)
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )


def onnx_scorer(forest, rows):
    """A fitted scikit-learn forest in ONNX Runtime, with its rows already in single precision."""
    import onnxruntime
    from skl2onnx import to_onnx

    rows, options = rows.astype(np.float32), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(to_onnx(forest, rows[:1]).SerializeToString(), options)
    return lambda: session.run(None, {"X": rows})


def xgboost_scorer(x, y, rows, n_trees, max_features, leaf):
    """Only its scoring is timed, so it is fitted on few bins."""
    from xgboost import XGBRFRegressor

    options = {"max_depth": 0, "min_child_weight": leaf, "subsample": 0.45, "reg_lambda": 0}
    options |= {"colsample_bynode": max_features / x.shape[1], "max_bin": 32, "n_jobs": THREADS}
    forest, rows = XGBRFRegressor(n_estimators=n_trees, **options).fit(x, y), rows.astype("f4")
    return lambda: forest.predict(rows)


def scikit_learn(n_trees, max_features, leaf, classify=False, intelex=False):
    """A forest on 45% distinct rows a tree: 0.6 n draws with replacement."""
    if intelex:
        from sklearnex import ensemble
    else:
        from sklearn import ensemble
    kind = ensemble.RandomForestClassifier if classify else ensemble.RandomForestRegressor
    options = {"max_features": max_features, "min_samples_leaf": leaf, "max_samples": 0.6}
    return kind(n_trees, **options, n_jobs=THREADS, random_state=0)


def as_scikit_learn(fitted):
    """The same trees as an intelex forest's, for scikit-learn's own code to score."""
    from sklearn import ensemble

    forest = getattr(ensemble, type(fitted).__name__)()
    vars(forest).update({n: v for n, v in vars(fitted).items() if not n.startswith("_")})
    forest.estimators_, forest.n_outputs_ = fitted.estimators_, 1
    return forest
