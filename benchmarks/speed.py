"""Time polars_rfvar beside its peers, on two threads, in one run.

    python benchmarks/speed.py [SECTION ...] [--data FOLDER]

Each time is the best of up to five. Ours starts from a Polars frame, and a fit includes encoding,
out-of-bag error and calibration. Peers start from arrays that are already encoded.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import harness
import peers
from harness import THREADS, duration, header, rmse, row, timed
from peers import as_matrices, in_r


def friedman(n_rows, n_features=20, seed=0):
    return designs.friedman(np.random.default_rng(seed), n_rows, n_features).drop("truth")


def warm_up():
    small = friedman(500)
    rfv.importance_ci(small, "y", n_estimators=4, n_resamples=2, bias_correction=False)
    rfv.predict_se(small, rfv.fit(small, "y", n_estimators=4, bias_correction=False))


def categorical(n_rows, seed):
    rng, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(20, 200))
    frame = friedman(n_rows, seed=seed)
    for column in range(4, 20):
        level = rng.integers(0, [4, 12, 40, 200][column % 4], n_rows)
        labels = pl.format("level {}", pl.Series(level)).alias(f"x{column + 1}")
        frame = frame.with_columns(labels, pl.col("y") + effects[column, level] * (column < 12))
    return frame


def mostly_null(n_rows, seed):
    rng, frame = np.random.default_rng(seed + 50), friedman(n_rows, seed=seed)
    return frame.with_columns(
        pl.when(pl.Series(rng.random(n_rows) < 0.2)).then(x) for x in frame.columns[:-1]
    )


def sorted_and_tied(n_rows, seed):
    return friedman(n_rows, seed=seed).with_columns(pl.exclude("y").round(1)).sort(pl.all())


def classes(n_rows, n_classes, seed):
    edges = friedman(10_000, seed=99)["y"].sort()[10_000 // n_classes :: 10_000 // n_classes]
    frame = friedman(n_rows, seed=seed)
    return frame.with_columns(y=pl.Series(np.digitize(frame["y"], edges)))


# Name: (a function of the seed, trees, features a split, whether to classify)
SHAPES = {
    "100,000 x 20": (lambda seed: friedman(100_000, seed=seed), 100, 6, False),
    "300 x 20": (lambda seed: friedman(300, seed=seed), 500, 6, False),
    "1,000,000 x 20": (lambda seed: friedman(1_000_000, seed=seed), 30, 6, False),
    "100,000 x 5": (lambda seed: friedman(100_000, 5, seed), 100, 2, False),
    "10,000 x 1,000": (lambda seed: friedman(10_000, 1000, seed), 50, 333, False),
    "mostly categorical": (lambda seed: categorical(100_000, seed), 100, 6, False),
    "80% null": (lambda seed: mostly_null(100_000, seed), 100, 6, False),
    "sorted and tied": (lambda seed: sorted_and_tied(100_000, seed), 100, 6, False),
    "2 classes": (lambda seed: classes(100_000, 2, seed), 100, 6, True),
    "50 classes": (lambda seed: classes(100_000, 50, seed), 100, 6, True),
}
WITH_EVERY_PEER = "100,000 x 20", "10,000 x 1,000"


def our_run(train, test, n_trees, max_features, classify):
    options = {"max_features": max_features, "min_samples_leaf": 5, "n_jobs": THREADS}
    options |= {"task": "classification"} if classify else {}
    fit, forest = timed(
        lambda: rfv.fit(train, "y", n_estimators=n_trees, bias_correction=False, **options)
    )
    predict, scored = timed(lambda: rfv.predict(test, forest, n_jobs=THREADS))
    return fit, predict, scored["predicted_class" if classify else "estimate"].to_numpy()


def peer_runs(train, test, n_trees, max_features, classify, every_peer):
    """Yield each peer's name, its times to fit and to score, and its estimates."""
    (x, x_test), y = as_matrices([train, test], pl.exclude("y")), train["y"].to_numpy()
    peer = peers.scikit_learn(n_trees, max_features, 5, classify, intelex=True)
    # intelex takes no NaN, so its users would put missing values below the range.
    rows, new = (np.nan_to_num(matrix, nan=-1) for matrix in (x, x_test))
    yield "intelex", timed(lambda: peer.fit(rows, y), 6, 3)[0], *timed(lambda: peer.predict(new))
    peer = peers.as_scikit_learn(peer)
    yield "scikit-learn", np.inf, *timed(lambda: peer.predict(new))
    if every_peer:
        yield "ONNX Runtime", np.inf, *timed(peers.onnx_scorer(peer, new))
        yield "XGBoost", np.inf, *timed(peers.xgboost_scorer(x, y, new, n_trees, max_features, 5))


def shapes(args):
    """intelex fits several times faster than scikit-learn, so only its fit is timed."""
    header(
        "Shape",
        "Trees",
        "Fit",
        "intelex",
        "Gain",
        "Predict",
        "Fastest peer",
        "Gain",
        "Error over intelex's",
    )
    for name, (draw, *settings) in SHAPES.items():
        if args.shape not in name:
            continue
        train, test = draw(0), draw(1)
        others = list(peer_runs(train, test, *settings, name in WITH_EVERY_PEER))
        (fit, predict, estimate), (_, their_fit, _, theirs) = (
            our_run(train, test, *settings),
            others[0],
        )
        peer, _, their_predict, _ = min(others, key=lambda run: run[2])
        y = test["y"].to_numpy()
        errors = [np.mean(e != y) if settings[2] else rmse(e, y) for e in (estimate, theirs)]
        fits = duration(fit), duration(their_fit), f"{their_fit / fit:.1f}x"
        scores = f"{peer} {duration(their_predict)}", f"{their_predict / predict:.1f}x"
        row(name, settings[0], *fits, duration(predict), *scores, errors[0] / errors[1])


def versus(job, ours, peer, theirs):
    row(job, duration(ours), peer, duration(theirs), f"{theirs / ours:.1f}x")


def versus_header():
    header("Job", "Ours", "Peer", "Theirs", "Gain")


VECTORS = """
import harness, speed
train, test = speed.friedman(100_000), speed.friedman(100_000, seed=1)
speed.warm_up()
print(*speed.our_run(train, test, 100, 6, False)[:2])
"""


def vectors(args):
    """Needs an x86 processor. Its 128-bit instructions stand in for ARM's."""
    header("Compiled for", "Fit, 100,000 x 20", "Predict")
    targets = {"this processor": {}, "AVX2": {"NAME": "x86-64-v3", "FEATURES": "+avx2"}}
    targets["128-bit vectors"] = {"NAME": "x86-64-v2", "FEATURES": ""}
    for name, target in targets.items():
        env = os.environ | {f"NUMBA_CPU_{key}": value for key, value in target.items()}
        command = [sys.executable, "-c", VECTORS]
        printed = subprocess.check_output(command, env=env, cwd=Path(__file__).parent)
        row(name, *map(duration, map(float, printed.split())))


def standard_errors(args):
    import forestci
    from econml.grf import RegressionForest

    train, test = friedman(20_000), friedman(20_000, seed=1)
    (x, new), y = as_matrices([train, test], pl.exclude("y")), train["y"].to_numpy()
    settings = {"max_features": 6, "min_samples_leaf": 5, "n_jobs": THREADS}
    forest = rfv.fit(train, "y", bias_correction=False, **settings)
    ours = timed(lambda: rfv.predict_se(test, forest, n_jobs=THREADS))[0]
    econml = RegressionForest(500, max_samples=0.45, honest=False, **settings).fit(x, y)
    peer = peers.scikit_learn(500, 6, 5).fit(x, y)
    slow = timed(lambda: forestci.random_forest_error(peer, x.shape, new))[0]
    job = "predict_se, 20,000 rows, 500 trees"
    versus_header()
    versus(job, ours, "EconML", timed(lambda: econml.predict(new, interval=True))[0])
    versus(job, ours, "forestci", slow)
    versus(job, ours, "our predict", timed(lambda: rfv.predict(test, forest, n_jobs=THREADS))[0])
    bootstrap = rfv.fit(train, "y", sampling="bootstrap", max_samples=0.6, **settings)
    first_call = timed(
        lambda: rfv.predict_se(test, bootstrap, method="infinitesimal_jackknife"), most=1
    )
    versus("the same by the IJ, first call", first_call[0], "forestci", slow)


SRC = """
library(randomForestSRC)
result <- data.frame(seconds = seconds({{
  fit <- rfsrc(y ~ ., train, ntree = 500, nodesize = 5, importance = "permute", block.size = 1)
  subsample(fit, B = 100, subratio = {share}, verbose = FALSE)
}}))
"""


def importance(args):
    versus_header()
    tables = {"10,000 x 20": (friedman(10_000), 1163)} if args.shape in "10,000 x 20" else {}
    if args.data:
        tables = {"Boston": (designs.read_table(args.data, "boston"), 186)} | tables
    for name, (train, size) in tables.items():
        alike = {"max_features": -(-(train.width - 1) // 3), "min_samples_split": 10}
        alike |= {"sampling": "subsample", "subsample_size": size, "kind": "permutation"}
        ways = {"the plain forest, at its settings": alike}
        ways |= {"the plain forest's defaults": {"bias_correction": False}, "the defaults": {}}
        theirs = in_r(SRC.format(share=(size + 0.5) / train.height), train=train).item()
        for way, options in ways.items():
            ours = timed(lambda: rfv.importance_ci(train, "y", n_jobs=THREADS, **options))[0]
            versus(f"importance_ci, {name}: {way}", ours, "randomForestSRC", theirs)


def quantiles(args):
    from quantile_forest import RandomForestQuantileRegressor

    header(
        "Table",
        "Fit and predict",
        "quantile-forest",
        "Gain",
        "Gain, predict alone",
        "Pinball loss / theirs",
    )
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    for name in ["california", "diamonds"] if args.data else []:
        frame = (
            designs.read_table(args.data, name)
            .drop_nulls()
            .sample(fraction=1, shuffle=True, seed=0)
        )
        train, test = frame[len(frame) // 4 :], frame[: len(frame) // 4]
        x, new = as_matrices([train, test], pl.exclude("y"))
        settings = {
            "n_estimators": 200,
            "max_features": 5,
            "min_samples_leaf": 5,
            "n_jobs": THREADS,
        }
        peer = RandomForestQuantileRegressor(**settings, max_samples=0.6, max_samples_leaf=None)
        fit, forest = timed(lambda: rfv.fit(train, "y", bias_correction=False, **settings))
        predict, ours = timed(lambda: rfv.predict_quantiles(test, forest, train, levels))
        their_fit = timed(lambda: peer.fit(x, train["y"]))[0]
        their_predict, theirs = timed(lambda: peer.predict(new, list(levels), weighted_leaves=True))
        misses = [test["y"].to_numpy()[:, None] - q for q in (ours[:, -5:].to_numpy(), theirs)]
        losses = [np.maximum(levels * miss, (levels - 1) * miss).mean() for miss in misses]
        totals = fit + predict, their_fit + their_predict
        gains = f"{totals[1] / totals[0]:.1f}x", f"{their_predict / predict:.1f}x"
        row(name, *map(duration, totals), *gains, losses[0] / losses[1])


if __name__ == "__main__":
    warm_up()
    sections = [shapes, standard_errors, importance, vectors, quantiles]
    data, shape = (str, None, "a folder of Parquet tables"), (str, "", "only shapes with this text")
    harness.run(__doc__, sections, data=data, shape=shape)
