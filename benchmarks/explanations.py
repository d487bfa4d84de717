"""Whether importance, contributions, novelty and comparisons hold their levels, and their speed."""

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import harness
from harness import THREADS, duration, header, row, timed
from truths import correlated, flip, logistic, normal, uniform


def frame_of(x, y):
    return designs.table(x, x[:, 0], y).drop("truth")


def beside_noise(rng, n_rows, n_noise=10, correlation=0.8):
    """Three real features, and then noise features that are alike."""
    x = rng.normal(size=(n_rows, 3 + n_noise))
    x[:, 3:] = correlation**0.5 * rng.normal(size=(n_rows, 1)) + (1 - correlation) ** 0.5 * x[:, 3:]
    return x, x[:, 0] + 0.4 * x[:, 1] + 0.25 * x[:, 2]


def null_design(outcome, n_rows=500, **noise):
    def draw(rng):
        x, signal = beside_noise(rng, n_rows, **noise)
        return frame_of(x, outcome(rng, signal)), {}

    return draw


def plus_normal(rng, signal):
    return signal + rng.normal(size=len(signal))


def rough_noise(rng):
    frame, _ = null_design(plus_normal)(rng)
    return frame.with_columns(
        *(pl.when(pl.Series(rng.random(500) < 0.5)).then(name) for name in ("x4", "x5", "x6")),
        *(
            pl.format("c{}", (pl.col(n) * 15).round()).cast(pl.Categorical).alias(n)
            for n in ("x7", "x8", "x9")
        ),
        pl.col("x10", "x11") > 1.5,
    ), {}


def interactions(rng):
    x, _ = beside_noise(rng, 2000)
    return frame_of(x, plus_normal(rng, 2 * np.sign(x[:, 0] * x[:, 1]) * (x[:, 2] > 0))), {}


def clustered(rng):
    group, (x, _) = np.arange(800) // 10, beside_noise(rng, 800)
    x[:, 3:] = beside_noise(rng, 80)[0][group, 3:]
    y = plus_normal(rng, x[:, :3] @ [1, 0.4, 0.25]) + rng.normal(size=80)[group]
    return frame_of(x, y).with_columns(group=group), {"cluster": "group"}


def censored(rng):
    x, signal = beside_noise(rng, 500)
    times, ends = rng.exponential(np.exp(-signal)), rng.exponential(2, 500)
    return frame_of(x, np.minimum(times, ends)).with_columns(event=times < ends), {"event": "event"}


def weighted(rng):
    frame, _ = null_design(plus_normal)(rng)
    return frame.with_columns(w=rng.lognormal(size=500)), {"weights": "w"}


NULLS = {
    "correlated noise": null_design(plus_normal),
    "correlation 0.98": null_design(plus_normal, correlation=0.98),
    "independent noise": null_design(plus_normal, correlation=0),
    "100 rows": null_design(plus_normal, 100),
    "5,000 rows": null_design(plus_normal, 5000),
    "pure noise": null_design(lambda rng, signal: plus_normal(rng, 0 * signal)),
    "skewed target": null_design(lambda rng, signal: np.exp(plus_normal(rng, signal))),
    "class of 3%": null_design(lambda rng, signal: flip(rng, logistic(signal - 4)), 1000),
    "three classes": null_design(
        lambda rng, signal: np.array(list("abc"))[np.digitize(plus_normal(rng, signal), [0, 2])]
    ),
    "nulls and categories": rough_noise,
    "interactions": interactions,
    "clusters": clustered,
    "weights": weighted,
    "survival": censored,
}


def importance(args):
    header("Design", "Noise flagged", "x3 found", "SE / spread")
    for name, draw in NULLS.items():
        rng = np.random.default_rng(args.seed)
        results = [
            frame.rf.importance_ci("y", n_estimators=20, **options)
            for frame, options in (draw(rng) for _ in range(args.sets))
        ]
        p, estimate, error = (
            np.array([r[column] for r in results])
            for column in ("p_value", "estimate", "std_error")
        )
        ratio = np.sqrt((error[:, :2] ** 2).mean(axis=0)) / (estimate[:, :2].std(axis=0) + 1e-300)
        row(name, (p[:, 3:] < 0.05).mean(), (p[:, 2] < 0.05).mean(), ratio.mean())
        if name == "correlated noise":
            held = np.abs(estimate[:, :3] - 2 * np.square([1, 0.4, 0.25])) < 1.96 * error[:, :3]
    print("\nThe true importances of x1 to x3 were held:", held.mean(axis=0))


def additive(name, n_rows, features, parts, noise=lambda rng, x: rng.normal(size=len(x))):
    def terms(x):
        return np.array([part(column) for part, column in zip(parts, x.T, strict=False)]).T

    return name, n_rows, features, terms, noise


ADDITIVE = [
    additive("linear", 600, normal(5), [lambda a: 2 * a, lambda b: -b, lambda c: c / 4]),
    additive("curved", 1000, uniform(8, -2), [np.square, lambda b: np.sin(3 * b), np.abs]),
    additive("steps", 2000, normal(6), [lambda a: 2 * (a > 0), np.floor, lambda c: c / 2]),
    additive("small", 150, normal(4), [lambda a: a, np.tanh]),
    additive("large", 10_000, normal(10), [np.sin, np.square, lambda c: c, np.abs]),
    additive("strong", 1000, uniform(5), [lambda a: 30 * a, lambda b: 20 * (b - 0.5) ** 2]),
    additive(
        "uneven noise",
        1500,
        uniform(5, -1),
        [np.exp, lambda b: 2 * b**3],
        lambda rng, x: np.exp(x[:, 2]) * rng.normal(size=len(x)),
    ),
    additive("log odds", 2000, normal(5), [lambda a: a, np.cos, lambda c: -c / 2], None),
]


def contributions(args):
    header("Design", "Real features held", "Noise features held", "Baseline held", "SE / RMSE")
    for name, n_rows, features, terms, noise in ADDITIVE:
        rng, held, errors, misses = np.random.default_rng(args.seed), [], [], []
        means = terms(features(rng, 10**6)).mean(axis=0)
        for _ in range(args.sets // 2):
            x, new = features(rng, n_rows), features(rng, 64)
            sums, truth = terms(x).sum(axis=1), terms(new) - means
            y, base, pick = sums + (noise or (lambda *_: 0))(rng, x), means.sum(), {}
            if noise is None:
                y, pick, moved = flip(rng, logistic(sums)), {"label": True}, truth.sum(axis=1)
                truth *= ((logistic(base + moved) - logistic(base)) / moved)[:, None]
                base = logistic(base)
            forest = frame_of(x, y).rf.fit("y", n_estimators=20)
            found = frame_of(new, new[:, 0]).rf.explain(forest, **pick)
            truth = np.pad(truth, [(0, 0), (1, new.shape[1] - len(means))])
            truth[:, 0] = base
            estimate, error, low, high = found[:, 3:].to_numpy().T.reshape(4, *truth.shape)
            held.append((low <= truth) & (truth <= high))
            errors.append(error[:, 1 : 1 + len(means)])
            misses.append((estimate - truth)[:, 1 : 1 + len(means)])
        held, ratio = np.array(held), np.sqrt(np.square(errors).mean() / np.square(misses).mean())
        real = 1 + len(means)
        row(name, held[..., 1:real].mean(), held[..., real:].mean(), held[..., 0].mean(), ratio)


def odd_columns(rng, n):
    x = rng.normal(size=(n, 3))
    return pl.DataFrame(
        {
            "x1": x[:, 0],
            "skewed": np.exp(2 * x[:, 1]),
            "count": rng.poisson(np.exp(x[:, 0])),
            "refund": (rng.random(n) < 0.03) * rng.uniform(100, 1000, n),
            "gaps": np.where(x[:, 2] > 1, np.nan, x[:, 0] + x[:, 2]),
            "shop": pl.Series(rng.geometric(0.05, n).astype(str)).cast(pl.Categorical),
            "id": pl.Series(rng.integers(0, 2**40, n).astype(str)).cast(pl.Categorical),
            "y": x[:, 0],
        }
    )


def features_of(draw):
    return lambda rng, n: frame_of(x := draw(rng, n), x[:, 0] + rng.normal(size=n))


def novelty(args):
    header("Features", "Rows", "Mean", "Above 0.95", "Most off uniform", "Far out, least")
    for name, n_rows, draw in [
        ("5 normal", 100, features_of(normal(5))),
        ("5 normal", 1000, features_of(normal(5))),
        ("10 uniform", 20_000, features_of(uniform(10))),
        ("10 correlated", 500, features_of(correlated(10))),
        ("200 correlated", 300, features_of(correlated(200))),
        ("7 odd columns", 300, odd_columns),
        ("7 odd columns", 20_000, odd_columns),
    ]:
        rng, fresh, far = np.random.default_rng(args.seed), [], []
        for _ in range(args.sets // 6):
            train, new = draw(rng, n_rows), draw(rng, 1000)
            forest = rfv.fit(train, "y", n_estimators=2, bias_correction=False)
            fresh.append(new.rf.novelty(forest)["novelty"])
            beyond = 2 * train["x1"].max() - train["x1"].min()
            far.append(new.with_columns(x1=beyond).rf.novelty(forest)["novelty"].min())
        shares = np.sort(fresh, axis=None)
        off = np.abs(shares - np.linspace(0, 1, len(shares))).max()
        row(name, n_rows, shares.mean(), (shares > 0.95).mean(), off, min(far))


def comparisons(args):
    """The truth is the two fitted forests' difference on a very large test set."""
    header("Design", "Measure", "Held on a test set", "Held out of bag")
    plain = {"bias_correction": False}
    choices = {}, {"features": pl.exclude("x3", "group")}, plain, plain | {"min_samples_leaf": 20}
    for name in "correlated noise", "three classes", "clusters", "survival":
        rng, held = np.random.default_rng(args.seed), []
        large = pl.concat(NULLS[name](rng)[0] for _ in range(30))
        for _ in range(args.sets):
            (train, options), test = NULLS[name](rng), NULLS[name](rng)[0]
            forests = [train.rf.fit("y", n_estimators=100, **options, **own) for own in choices]
            truths = [large.rf.evaluate(forest).row(0)[1:] for forest in forests]
            for one, two in (0, 1), (0, 2), (2, 3):
                for rows in test, train:
                    found = rows.rf.compare(forests[one], forests[two], n_resamples=100)
                    low, high = found.select("conf_low", "conf_high").to_numpy().T
                    truth = np.subtract(truths[one], truths[two])
                    held.append((low <= truth) & (truth <= high))
        shares = np.reshape(held, (-1, 2, len(found))).mean(axis=0)
        for term, own in zip(found["term"], shares.T, strict=True):
            row(name, term, *own)


def speed(args):
    import shap
    from sklearn.ensemble import RandomForestRegressor

    header("Rows", "Forest", "Leaves", "shap's leaves", "A row", "shap, a row", "Ratio")
    for n_rows in 1000, 10_000:
        frame = designs.friedman(np.random.default_rng(0), n_rows).drop("truth")
        x, y = frame.drop("y").to_numpy(), frame["y"].to_numpy()
        peer = RandomForestRegressor(500, max_features=0.5, max_samples=0.6, n_jobs=THREADS).fit(
            x, y
        )
        explainer = shap.TreeExplainer(peer)
        leaves = sum(t.get_n_leaves() for t in peer.estimators_)
        theirs = timed(lambda: explainer.shap_values(x[:8], check_additivity=False))[0] / 8
        for name, options in ("plain", {"bias_correction": False}), ("default", {}):
            forest = frame.rf.fit("y", **options)
            nodes = pl.DataFrame(forest.nodes).filter("is_leaf", pl.col("stage") >= (not options))
            ours = timed(lambda: frame[:256].rf.explain(forest, n_jobs=1))[0] / 256
            sizes = f"{nodes.height:,}", f"{leaves:,}"
            row(n_rows, name, *sizes, duration(ours), duration(theirs), f"{theirs / ours:.0f}x")


if __name__ == "__main__":
    sets, seed = (int, 60, "training sets a design"), (int, 0, "of the designs")
    harness.run(
        __doc__, [importance, contributions, novelty, comparisons, speed], sets=sets, seed=seed
    )
