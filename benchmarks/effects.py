"""Treatment effects against the true ones, and beside grf. `peer` and `speed` need R with grf."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import harness
from harness import THREADS, duration, header, rmse, row, timed
from truths import logistic, normal, uniform


def softplus(x):
    return np.logaddexp(0, x)


def positive(x):
    return np.maximum(x, 0)


def table(x, y, w, effect):
    return designs.table(x, effect + 0 * y, y).with_columns(w=w)


def binary(features, base, chance, effect):
    def draw(rng, n):
        x = features(rng, n)
        w, truth = rng.random(n) < chance(*x.T), effect(*x.T)
        return table(x, base(*x.T) + (w - 0.5) * truth + rng.normal(size=n), w, truth)

    return draw


def dose(rng, n):
    x = rng.normal(size=(n, 6))
    w = x[:, 0] + np.sin(x[:, 1]) + rng.normal(size=n) * (0.5 + logistic(x[:, 2]))
    truth = 1 + np.tanh(x[:, 0]) + 0.5 * (x[:, 3] > 0)
    return table(x, x[:, 0] ** 2 + x[:, 1] + w * truth + rng.normal(size=n), w, truth)


def clustered(rng, n):
    """Clusters of 20 are treated whole, and share two features and some noise."""
    x, group = rng.normal(size=(n, 6)), np.arange(n) // 20
    x[:, :2] = rng.normal(size=(n // 20, 2))[group]
    w = rng.random(n // 20)[group] < logistic(x[:, 0] / 2)
    truth = 1 + x[:, 2] / 2 + positive(x[:, 1]) / 2
    y = x[:, 0] + x[:, 3] + w * truth + rng.normal(size=n) + rng.normal(0, 0.5, n // 20)[group]
    return table(x, y, w, truth).with_columns(group=group)


def purchases(rng, n):
    """A Boolean outcome, in a campaign that reaches a fifth of the rows."""
    x, w = rng.normal(size=(n, 8)), rng.random(n) < 0.2
    without, lift = x[:, 0] - x[:, 1] ** 2 / 2 - 1, 1.2 * logistic(2 * x[:, 2])
    truth = logistic(without + lift) - logistic(without)
    return table(x, 1.0 * (rng.random(n) < logistic(without + w * lift)), w, truth)


def bump(x):
    return 1 + logistic(20 * (x - 1 / 3))


# The first six are Nie and Wager's, and Wager and Athey's. Those with * set no constant.
DESIGNS = {
    "A": binary(
        uniform(6),
        lambda a, b, c, d, e, _: np.sin(np.pi * a * b) + 2 * (c - 0.5) ** 2 + d + e / 2,
        lambda a, b, *_: np.sin(np.pi * a * b).clip(0.1, 0.9),
        lambda a, b, *_: (a + b) / 2,
    ),
    "B": binary(
        normal(6),
        lambda a, b, c, d, e, _: positive(np.maximum(a + b, c)) + positive(d + e),
        lambda *_: 0.5,
        lambda a, b, *_: a + softplus(b),
    ),
    "C": binary(
        normal(6),
        lambda a, b, c, *_: 2 * softplus(a + b + c),
        lambda a, b, c, *_: logistic(-b - c),
        lambda *_: 1.0,
    ),
    "D": binary(
        normal(6),
        lambda a, b, c, d, e, _: (positive(a + b + c) + positive(d + e)) / 2,
        lambda a, b, *_: 1 / (1 + np.exp(-a) + np.exp(-b)),
        lambda a, b, c, d, e, _: positive(a + b + c) - positive(d + e),
    ),
    "confounded": binary(
        uniform(10),
        lambda a, *_: 2 * a - 1,
        lambda a, *_: (1 + 20 * a * (1 - a) ** 3) / 4,
        lambda *_: 0.0,
    ),
    "smooth": binary(uniform(6), lambda *_: 0, lambda *_: 0.5, lambda a, b, *_: bump(a) * bump(b)),
    "dose": dose,
    "clustered": clustered,
    "purchases*": purchases,
    "subgroup*": binary(
        normal(10),
        lambda a, b, c, *_: np.abs(a) + b * c,
        lambda a, b, c, d, *_: logistic(a / 2 - (d > 0)),
        lambda a, b, c, d, *_: 1.5 * (a > 0) * (d < 0.5),
    ),
    "wave*": binary(
        uniform(8, -1),
        lambda a, b, c, *_: 3 * a + np.exp(c),
        lambda a, b, *_: logistic(a + b),
        lambda a, b, c, *_: np.sin(3 * a) / 2 + b * c,
    ),
}
GRF = """
library(grf)
for (path in commandArgs(TRUE)) {
  train <- read.csv(path); test <- read.csv(paste0(path, ".test"))
  x <- grep("^x", names(train))
  seconds <- system.time(forest <- causal_forest(train[x], train$y, train$w, num.trees = TREES,
    clusters = train$group, num.threads = THREADS, seed = 1))[["elapsed"]]
  found <- predict(forest, test[x], estimate.variance = TRUE, num.threads = THREADS)
  write.csv(cbind(found, seconds), paste0(path, ".out"), row.names = FALSE)
}
"""


def grf(pairs, n_trees, threads=THREADS):
    """Fit grf to each pair of training and test rows."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{index}" for index in range(len(pairs))]
        for path, pair in zip(paths, pairs, strict=True):
            for rows, suffix in zip(pair, ("", ".test"), strict=True):
                rows.cast({pl.Boolean: pl.Int8}).write_csv(path + suffix)
        script = Path(folder, "fit.R")
        script.write_text(GRF.replace("TREES", str(n_trees)).replace("THREADS", str(threads)))
        subprocess.run(["Rscript", script, *paths], check=True)
        return [pl.read_csv(f"{path}.out") for path in paths]


def sets_of(draw, args, count):
    rng = np.random.default_rng(args.seed)
    return [(draw(rng, 2000), draw(rng, 500)) for _ in range(count)]


def fit(train, **options):
    cluster = "group" if "group" in train.columns else None
    return rfv.fit(train.drop("truth"), "y", treatment="w", cluster=cluster, **options)


def held(estimate, error, truth):
    return np.mean(np.abs(np.asarray(estimate - truth)) <= 1.96 * np.asarray(error))


def truth(args):
    header("Design", "RMSE", "Effects held", "Average held", "Heterogeneity found")
    for name, draw in DESIGNS.items():
        mean, results = draw(np.random.default_rng(0), 10**6)["truth"].mean(), []
        for train, test in sets_of(draw, args, args.sets):
            forest = fit(train, n_estimators=20)
            found, summary = test.rf.predict_se(forest), forest.summary()
            average = train.rf.average_effect(forest)
            results.append(
                [
                    rmse(found["estimate"], test["truth"]),
                    held(found["estimate"], found["std_error"], test["truth"]),
                    average["conf_low"][0] <= mean <= average["conf_high"][0],
                    summary["heterogeneity_p_value"][0] < 0.05,
                ]
            )
        row(name, *np.mean(results, axis=0))


def constant(args):
    """The test of heterogeneity, where there is none."""
    header("Rows", "Features", "Treatment", "Heterogeneity found", "Average held")
    for n_rows, width, is_dose in (
        (300, 3, False),
        (600, 30, False),
        (600, 8, True),
        (5000, 8, False),
    ):
        rng, results = np.random.default_rng(args.seed), []
        for _ in range(args.sets):
            x = rng.normal(size=(n_rows, width))
            w = x[:, 0] + rng.logistic(size=n_rows)
            w = w if is_dose else w > 0
            train = table(x, x[:, 0] + x[:, 1] ** 2 + w + rng.normal(size=n_rows), w, 1)
            average = train.rf.average_effect(forest := fit(train, n_estimators=20))
            is_held = average["conf_low"][0] <= 1 <= average["conf_high"][0]
            results.append([forest.summary()["heterogeneity_p_value"][0] < 0.05, is_held])
        row(n_rows, width, "a dose" if is_dose else "binary", *np.mean(results, axis=0))


def peer(args):
    header("Design", "RMSE", "grf's", "Ratio", "grf held")
    ratios = []
    for name, draw in DESIGNS.items():
        pairs, results = sets_of(draw, args, args.sets // 10), []
        for (train, test), theirs in zip(pairs, grf(pairs, 1000), strict=True):
            ours, estimate = test.rf.predict(fit(train))["estimate"], theirs["predictions"]
            error, true = theirs["variance.estimates"].sqrt(), test["truth"]
            results.append([rmse(ours, true), rmse(estimate, true), held(estimate, error, true)])
        ours, theirs, share = np.mean(results, axis=0)
        ratios.append(ours / theirs)
        row(name, ours, theirs, ratios[-1], share)
    print(f"\nGeometric mean of the first eight: {np.exp(np.log(ratios[:8]).mean()):.3f}")


def published(args):
    header("Table", "Average effect", "Standard error")
    for name, options in ("nsw", {}), ("nsw", {"propensity": 185 / 445}), ("nhefs", {}):
        rows = pl.read_parquet(Path(args.data, f"{name}.parquet"))
        forest = rows.rf.fit(rows.columns[0], treatment=rows.columns[1], **options)
        row(f"{name} {options or ''}", *rows.rf.average_effect(forest).row(0)[:2])


def speed(args):
    header("Design", "Trees", "Ours", "grf", "Ratio")
    rng = np.random.default_rng(args.seed)
    for name in "A", "B", "D":
        noise = pl.DataFrame(rng.normal(size=(10_000, 14)), [f"x{j}" for j in range(7, 21)])
        train = noise.hstack(DESIGNS[name](rng, 10_000))
        for n_trees in 500, 2000:
            ours = timed(lambda: fit(train, n_estimators=n_trees, n_jobs=THREADS), 6)[0]
            theirs = grf([(train, train[:2])], n_trees)[0]["seconds"][0]
            row(name, n_trees, duration(ours), duration(theirs), f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    harness.run(
        __doc__,
        [truth, constant, peer, published, speed],
        data=(str, None, "a folder with nsw.parquet and nhefs.parquet"),
        sets=(int, 100, "training sets a design"),
        seed=(int, 0, "of the designs"),
    )
