"""Time polars_rfvar beside its peers, on two threads, in one run.

    python benchmarks/speed.py [SECTION ...] [--data FOLDER]

Each time is the best of up to five. Ours starts from a Polars frame, and a fit includes encoding,
out-of-bag error and calibration. Peers start from arrays that are already encoded.
"""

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


def our_run(train, test, n_trees, max_features, classify):
    options = {"max_features": max_features, "min_samples_leaf": 5, "n_jobs": THREADS}
    options |= {"task": "classification"} if classify else {}
    fit, forest = timed(
        lambda: rfv.fit(train, "y", n_estimators=n_trees, bias_correction=False, **options)
    )
    predict, scored = timed(lambda: rfv.predict(test, forest, n_jobs=THREADS))
    return fit, predict, scored["predicted_class" if classify else "estimate"].to_numpy()


def peer_runs(train, test, n_trees, max_features, classify):
    x, x_test = as_matrices([train, test], pl.exclude("y"))
    for name in "intelex", "scikit-learn":
        peer = peers.scikit_learn(n_trees, max_features, 5, classify, intelex=name == "intelex")
        # intelex takes no NaN, so its users would put missing values below the range.
        rows, new = (np.nan_to_num(m, nan=-1) if name == "intelex" else m for m in (x, x_test))
        fit, _ = timed(lambda: peer.fit(rows, train["y"].to_numpy()), most=3)
        yield name, fit, *timed(lambda: peer.predict(new))
    learner, rows, new = (
        peers.ydf_learner(n_trees, max_features, 5, classify),
        *map(peers.for_ydf, (train, test)),
    )
    fit, model = timed(lambda: learner.train(rows), most=3)
    predict, estimate = timed(lambda: model.predict(new))
    yield "YDF", fit, predict, model.predict_class(new).astype(int) if classify else estimate


def shapes(args):
    header(
        "Shape",
        "Trees",
        "Fit",
        "Fastest peer",
        "Gain",
        "Predict",
        "Fastest peer",
        "Gain",
        "Error / that of the fastest to fit",
    )
    for name, (draw, *settings) in SHAPES.items():
        train, test = draw(0), draw(1)
        ours, others = our_run(train, test, *settings), list(peer_runs(train, test, *settings))
        cells = []
        for step in 0, 1:
            peer = min(others, key=lambda run, step=step: run[step + 1])
            cells += [
                duration(ours[step]),
                f"{peer[0]} {duration(peer[step + 1])}",
                f"{peer[step + 1] / ours[step]:.1f}x",
            ]
        y, theirs = test["y"].to_numpy(), min(others, key=lambda run: run[1])[3]
        errors = [np.mean(e != y) if settings[2] else rmse(e, y) for e in (ours[2], theirs)]
        row(name, settings[0], *cells, errors[0] / errors[1])


def versus(job, ours, peer, theirs):
    row(job, duration(ours), peer, duration(theirs), f"{theirs / ours:.1f}x")


def versus_header():
    header("Job", "Ours", "Peer", "Theirs", "Gain")


def main_job(args):
    versus_header()
    ratios = []
    for seed in 0, 2, 4:
        train, test = friedman(100_000, seed=seed), friedman(100_000, seed=seed + 1)
        ours, runs = our_run(train, test, 100, 6, False), peer_runs(train, test, 100, 6, False)
        for name, fit, predict, estimate in runs:
            if seed == 0:
                versus("fit, 100,000 x 20, 100 trees", ours[0], name, fit)
                versus("predict, 100,000 rows", ours[1], name, predict)
            if name == "scikit-learn":
                ratios.append(rmse(ours[2], test["y"]) / rmse(estimate, test["y"]))
    print(f"\nTest RMSE over scikit-learn's, mean of three seeds: {np.mean(ratios):.4f}")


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
    tables = {"10,000 x 20": (friedman(10_000), 1163)}
    if args.data:
        tables = {"Boston": (designs.read_table(args.data, "boston"), 186)} | tables
    for name, (train, size) in tables.items():
        settings = {
            "max_features": -(-(train.width - 1) // 3),
            "min_samples_leaf": 5,
            "n_jobs": THREADS,
        }
        settings |= {"sampling": "subsample", "subsample_size": size}
        ours = timed(
            lambda: rfv.importance_ci(
                train, "y", kind="permutation", bias_correction=False, **settings
            )
        )[0]
        theirs = in_r(SRC.format(share=(size + 0.5) / train.height), train=train).item()
        versus(f"importance_ci, {name}", ours, "randomForestSRC", theirs)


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
    sections = [main_job, standard_errors, shapes, importance, quantiles]
    harness.run(__doc__, sections, data=(str, None, "a folder of Parquet tables"))
