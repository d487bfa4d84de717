"""The coverage study: draw many training sets, and see how often 95% intervals hold.

    python benchmarks/study.py [SECTION ...] [--data FOLDER]

A point's true standard deviation is that of its estimates over the training sets. SE error is the
root mean square of std_error / true - 1. Coverage is of the mean of those estimates, and Truth of
the true function.
"""

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import harness
from designs import SIMULATED, Design, features_of
from harness import THREADS, header, row
from peers import in_r

N_POINTS = 300
MAIN = SIMULATED[:3]
COLUMNS = "Coverage", "SE error", "SE / true", "Unusable"


def forests(design, n_sets, **options):
    rng = np.random.default_rng(2)
    for seed in range(n_sets):
        train = design.draw(rng, design.n_rows)
        settings = {"max_features": design.max_features, "seed": seed} | options
        yield rfv.fit(train, "y", features_of(train), bias_correction=False, **settings)


def new_rows(design, n=N_POINTS):
    return design.draw(np.random.default_rng(1), n)


def stack(results, name):
    return np.array([result[name].to_numpy() for result in results])


def scores(results):
    estimate, std_error = stack(results, "estimate"), np.nan_to_num(stack(results, "std_error"))
    spread = estimate.std(axis=0, ddof=1)
    ratio = (std_error / np.where(spread > 0, spread, np.nan))[:, spread > 0]
    covered = np.abs(estimate - estimate.mean(axis=0)) <= 1.96 * std_error
    if "conf_low" in results[0].columns:
        covered = holds(results, estimate.mean(axis=0))
    return covered.mean(), np.sqrt(np.mean((ratio - 1) ** 2)), ratio.mean(), (std_error <= 0).mean()


def holds(results, values):
    return (stack(results, "conf_low") <= values) & (values <= stack(results, "conf_high"))


def study(design, n_sets, scoring=None, **options):
    points = new_rows(design)
    return [rfv.predict_se(points, f, **scoring or {}) for f in forests(design, n_sets, **options)]


def default(args):
    header("Design", "Rows", *COLUMNS)
    real = [
        designs.population(args.data, name, n_rows)
        for name in (["diamonds", "california"] if args.data else [])
        for n_rows in (300, 1000, 5000)
    ]
    for design in [*SIMULATED, Design("one feature", designs.one_feature, 300), *real]:
        row(design.name, design.n_rows, *scores(study(design, args.sets)))


def tasks(args):
    header("Output", *COLUMNS)
    for n_classes in 2, 3:
        design = Design("", lambda rng, n, k=n_classes: designs.classes(rng, n, k), 800)
        row(f"probability, {n_classes} classes", *scores(study(design, args.sets, {"label": "c1"})))
    design = Design("", designs.hazards, 800)
    median = new_rows(design, 20_000)["y"].median()
    for name, scoring in ("survival at the median time", {"time": median}), ("mean survival", {}):
        row(name, *scores(study(design, args.sets, scoring, event="event")))
    design = Design("", designs.clustered, 1000)
    row("100 clusters", *scores(study(design, args.sets, cluster="cluster")))
    row("100 clusters, without cluster=", *scores(study(design, args.sets)))
    row("KeRF", *scores(study(MAIN[1], args.sets, {"aggregate": "kerf"}, min_samples_leaf=5)))
    row("weights", *scores(study(MAIN[2], args.sets, weights="x1")))


def methods(args):
    header("Method", "Forest", *COLUMNS)
    jackknives = ["infinitesimal_jackknife", "jackknife", "balanced"]
    for options, names in [
        ({}, ["pooled", "matched"]),
        ({"group_size": 4}, ["pooled"]),
        ({"max_samples": 0.5}, ["pooled"]),
        ({"splitter": "random"}, ["pooled"]),
        ({"sampling": "bootstrap"}, jackknives),
        ({"sampling": "subsample"}, jackknives),
        ({"sampling": "little_bags"}, ["little_bags"]),
        ({"sampling": "little_bags", "honest": True}, ["little_bags"]),
        ({"sampling": "anchored"}, ["mentch_hooker"]),
    ]:
        found = {name: [] for name in names}
        for design in MAIN:
            fitted, points = list(forests(design, args.sets, **options)), new_rows(design)
            for name in names:
                found[name].append(scores([rfv.predict_se(points, f, method=name) for f in fitted]))
        forest = ", ".join(f"{name}={value}" for name, value in options.items()) or "default"
        for name in names:
            row(name, forest, *np.mean(found[name], axis=0))


def trees(args):
    header("Trees", *COLUMNS)
    for count in 100, 500, 2000:
        found = [scores(study(design, args.sets, n_estimators=count)) for design in MAIN]
        row(count, *np.mean(found, axis=0))


R_PEERS = """
library(ranger); library(grf)
x <- setdiff(names(points), "y")
result <- do.call(rbind, lapply(split(sets, sets$set), function(train) {{
  fit <- ranger(x = train[x], y = train$y, mtry = {mtry}, keep.inbag = TRUE)
  one <- function(peer, estimate, se) data.frame(peer, set = train$set[1], estimate, std_error = se)
  jack <- predict(fit, points, type = "se", se.method = "jack")
  ij <- predict(fit, points, type = "se", se.method = "infjack")
  bags <- regression_forest(train[x], train$y, num.trees = 500, mtry = {mtry}, num.threads = 2)
  bags <- predict(bags, points[x], estimate.variance = TRUE)
  rbind(one("ranger jackknife", jack$predictions, jack$se), one("ranger IJ", ij$predictions, ij$se),
        one("grf", bags$predictions, sqrt(bags$variance.estimates)))
}}))
"""


def forestci_result(train, points, max_features):
    import forestci
    from sklearn.ensemble import RandomForestRegressor

    x, new = train.drop("y").to_numpy(), points.drop("y").to_numpy()
    peer = RandomForestRegressor(500, max_features=max_features, min_samples_leaf=5, n_jobs=THREADS)
    variance = forestci.random_forest_error(peer.fit(x, train["y"]), x.shape, new)
    return pl.DataFrame({"estimate": peer.predict(new), "std_error": np.sqrt(variance)})


def peers(args):
    header("Package", *(f"SE error, {design.name}" for design in MAIN), "Coverage", "Unusable")
    found = {}
    for design in MAIN:
        rng, points = np.random.default_rng(2), new_rows(design).drop("truth")
        sets = [design.draw(rng, design.n_rows).drop("truth") for _ in range(args.sets)]
        numbered = pl.concat(train.with_columns(set=index) for index, train in enumerate(sets))
        in_all = in_r(R_PEERS.format(mtry=design.max_features), sets=numbered, points=points)
        results = {"polars_rfvar": study(design, args.sets)}
        results |= {
            name: part.partition_by("set")
            for (name,), part in in_all.group_by("peer", maintain_order=True)
        }
        results["forestci"] = [
            forestci_result(train, points, design.max_features) for train in sets
        ]
        for name, result in results.items():
            found.setdefault(name, []).append(scores(result))
    for name, values in found.items():
        row(name, *np.array(values)[:, 1], *np.mean(values, axis=0)[[0, 3]])


def effects(args):
    header("Coverage of", *(design.name for design in MAIN), "clustered")
    found = {}
    for design in [*MAIN, Design("clustered", designs.clustered, 1000)]:
        points = new_rows(design, 3000).with_columns(place=pl.int_range(3000))
        by_x1 = points.head(300).sort("x1").with_columns(place=pl.int_range(300))
        few = points.head(300)
        changed = points.head(300).with_columns(pl.col("x1") + points["x1"].std() / 2)
        options = {"cluster": "cluster"} if design.name == "clustered" else {}
        fitted = list(forests(design, 2 * args.sets, **options))
        for name, verb in {
            "mean of 30 rows": lambda f, rows=few: rfv.average(
                rows.with_columns(pl.col("place") // 30), f, "place"
            ),
            "mean of 30 similar rows": lambda f, rows=by_x1: rfv.average(
                rows.with_columns(pl.col("place") // 30), f, "place"
            ),
            "mean of 300 rows": lambda f, rows=points: rfv.average(
                rows.with_columns(pl.col("place") // 300), f, "place"
            ),
            "what-if, a row": lambda f, rows=few, other=changed: rfv.contrast(other, f, rows),
            "what-if, mean of 300": lambda f, rows=few, other=changed: rfv.contrast(
                other, f, rows, average=True
            ),
        }.items():
            found.setdefault(name, []).append(scores([verb(forest) for forest in fitted])[0])
    for name, values in found.items():
        row(name, *values)


def outcomes(args):
    header("Data", "New outcomes held", "In the fifth with the highest estimates")

    def report(name, pairs):
        held = pl.col("y").is_between("pred_low", "pred_high")
        scored = pl.concat(rfv.predict_interval(test, forest) for forest, test in pairs)
        level = pl.col("truth" if "truth" in scored.columns else "estimate")
        row(
            name,
            *scored.select(held.mean(), top=held.filter(level > level.quantile(0.8)).mean()).row(0),
        )

    report("skewed", ((forest, new_rows(MAIN[2], 3000)) for forest in forests(MAIN[2], args.sets)))
    for name in (
        ["auto_mpg", "boston", "california", "diamonds", "flights", "penguins"] if args.data else []
    ):
        frame = designs.read_table(args.data, name)
        shuffles = (
            frame.sample(min(len(frame), 50_000), shuffle=True, seed=seed)
            for seed in range(20 if len(frame) < 5000 else 1)
        )
        report(
            name,
            (
                (rfv.fit(s[len(s) // 4 :], "y", bias_correction=False), s[: len(s) // 4])
                for s in shuffles
            ),
        )


def importance_set(rng, noise):
    x = rng.normal(size=(300, 20))
    frame = designs.table(x, x[:, 0], x[:, 0] + x[:, 2] + rng.normal(size=300)).drop("truth")
    others = [name for name in frame.columns if name not in ("x1", "x3", "y")]
    if noise == "half null":
        return frame.with_columns(
            pl.when(pl.Series(rng.random(300) < 0.5)).then(name) for name in others
        )
    if noise == "200 categories":
        return frame.with_columns(
            pl.format("c{}", pl.Series(rng.integers(0, 200, 300))).alias(name) for name in others
        )
    return frame


def importance_row(n_sets, noise, **options):
    rng = np.random.default_rng(3)
    results = [
        rfv.importance_ci(
            importance_set(rng, noise),
            "y",
            kind="permutation",
            seed=seed,
            bias_correction=False,
            **options,
        )
        for seed in range(n_sets)
    ]
    coverage, _, ratio, _ = scores([result[[0, 2]] for result in results])
    flagged = np.mean(np.delete(stack(results, "conf_low"), [0, 2], axis=1) > 0)
    row(
        noise,
        ", ".join(f"{k}={v}" for k, v in options.items()) or "default",
        coverage,
        ratio,
        flagged,
    )


def importance(args):
    header("Noise features", "Options", "Coverage", "SE / true", "Noise flagged")
    for noise in "normal", "half null", "200 categories":
        importance_row(2 * args.sets, noise)


def importance_methods(args):
    header("Noise features", "Options", "Coverage", "SE / true", "Noise flagged")
    for options in [
        *({"subsample_size": size} for size in (30, 75, 110, 150, 225)),
        *({"method": method} for method in ("subsample", "double_bootstrap", "bootstrap")),
    ]:
        importance_row(args.sets, "normal", n_estimators=200, n_resamples=30, **options)


if __name__ == "__main__":
    sections = [
        default,
        tasks,
        methods,
        trees,
        effects,
        outcomes,
        importance,
        importance_methods,
        peers,
    ]
    data, sets = (str, None, "a folder of Parquet tables"), (int, 100, "training sets a design")
    harness.run(__doc__, sections, data=data, sets=sets)
