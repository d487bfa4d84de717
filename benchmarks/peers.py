"""The other packages, behind small common calls. R's need `Rscript` on the PATH."""

import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from harness import THREADS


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


def scikit_learn(n_trees, max_features, leaf, classify=False, intelex=False):
    """A forest on 45% distinct rows a tree: 0.6 n draws with replacement."""
    if intelex:
        from sklearnex import ensemble
    else:
        from sklearn import ensemble
    kind = ensemble.RandomForestClassifier if classify else ensemble.RandomForestRegressor
    options = {"max_features": max_features, "min_samples_leaf": leaf, "max_samples": 0.6}
    return kind(n_trees, **options, n_jobs=THREADS, random_state=0)


def ydf_learner(n_trees, max_features, leaf, classify=False):
    import ydf

    ydf.verbose(0)
    return ydf.RandomForestLearner(
        label="y",
        task=ydf.Task.CLASSIFICATION if classify else ydf.Task.REGRESSION,
        num_trees=n_trees,
        num_candidate_attributes=max_features,
        min_examples=leaf,
        max_depth=-1,
        bootstrap_size_ratio=0.45,
        sampling_with_replacement=False,
        compute_oob_performances=False,
        winner_take_all=False,
        num_threads=THREADS,
    )


def for_ydf(frame):
    filled = frame.with_columns(pl.selectors.string().fill_null(""))
    return {
        c.name: c.to_numpy().astype(str) if c.dtype == pl.String else c.to_numpy() for c in filled
    }
