"""Survival forests against the true curves, beside ranger, grf and randomForestSRC."""

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import peers
from harness import THREADS, duration, header, row, run, timed
from truth import held


def weibull(log_rate, shape=lambda *_: 1.0, censoring=lambda *_: 3.0, tick=0.0, late=False):
    """Return what draws rows, and what gives their true survival. `w` is a randomised flag."""

    def survival(rows, time):
        x = rows["w", "x1", "x2", "x3"].to_numpy().T
        time = np.floor(time / tick + 1e-9) * tick if tick else time
        return np.exp(-np.exp(log_rate(*x)) * time ** shape(*x))

    def draw(rng, n):
        rows = designs.table(rng.normal(size=(n, 6)), 0, 0).drop("truth")
        rows = rows.with_columns(w=rng.random(n) < 0.5)
        x = rows["w", "x1", "x2", "x3"].to_numpy().T
        time = (rng.exponential(1, n) / np.exp(log_rate(*x))) ** (1 / shape(*x))
        end = rng.exponential(censoring(*x), n)
        time, end = (np.ceil(t / tick) * tick if tick else t for t in (time, end))
        rows = rows.with_columns(y=np.minimum(time, end), event=time <= end)
        if not late:
            return rows
        return rows.with_columns(entry=rng.uniform(-0.2, 1, n).clip(0)).filter(
            pl.col("entry") < pl.col("y")
        )

    return draw, survival


def linear(w, a, b, c):
    return 0.7 * a - 0.5 * b + 0.4 * w


DESIGNS = {
    "proportional": (800, weibull(linear)),
    "crossing": (
        1000,
        weibull(lambda w, a, b, c: 0.5 * a, lambda w, a, b, c: 0.7 + w + 0.3 * (b > 0)),
    ),
    "tied": (1000, weibull(lambda w, a, b, c: np.sin(2 * a) + 0.3 * w - 0.4 * (b > 0), tick=0.4)),
    "70% censored": (1200, weibull(linear, censoring=lambda *_: 0.27)),
    "censored by risk": (
        600,
        weibull(
            lambda w, a, b, c: a * b / 2 + c / 2 - w / 2,
            censoring=lambda w, a, b, c: 1.5 * np.exp(-c),
        ),
    ),
    "threshold": (
        3000,
        weibull(lambda w, a, b, c: 1.2 * ((a > 0) & (b + c > 0)) - w * (a < 0), lambda *_: 1.5),
    ),
    "small": (200, weibull(linear)),
    "delayed entry": (2000, weibull(linear, late=True)),
}


def sets_of(name, n_sets):
    n_rows, (draw, _) = DESIGNS[name]
    for seed in range(n_sets):
        rng = np.random.default_rng([seed, n_rows])
        yield seed, draw(rng, n_rows), draw(rng, 1000)


def fit(train, seed=0, **options):
    entry = "entry" if "entry" in train.columns else None
    return rfv.fit(train, "y", event="event", entry=entry, seed=seed, n_jobs=THREADS, **options)


def coverage(args):
    """At the quartiles of the event times. Groups are the halves of x1, by the flag."""
    header("Design", "Rows", "Censored", "Points", "Groups", "What-if", "Points, plain forest")
    table = []
    for name, (_, (_, survival)) in DESIGNS.items():
        found = []
        for seed, train, new in sets_of(name, 4 * args.sets):
            forest, plain = fit(train, seed), fit(train, seed, bias_correction=False)
            new = new.with_columns(group=2 * (pl.col("x1") > 0) + pl.col("w"))
            on, off = (new.with_columns(w=flag) for flag in (True, False))
            for time in np.quantile(new.filter("event")["y"], [0.25, 0.5, 0.75], method="lower"):
                truth, effect = survival(new, time), survival(on, time) - survival(off, time)
                groups = np.bincount(new["group"], truth) / np.bincount(new["group"])
                found.append(
                    [
                        held(new.rf.predict_se(forest, time=time), truth),
                        held(new.rf.average(forest, "group", time=time), groups),
                        held(on.rf.contrast(forest, off, average=True, time=time), effect.mean()),
                        held(new.rf.predict_se(plain, time=time), truth),
                    ]
                )
        table.append(np.mean(found, axis=0))
        row(name, len(train), 1 - train["event"].mean(), *table[-1])
    row("mean", "", "", *np.mean(table, axis=0))


IN_R = {
    "ranger": """f <- ranger::ranger(survival::Surv(y, event) ~ ., train, num.trees = TREES)""",
    "grf": "f <- grf::survival_forest(x, train$y, train$event, num.trees = TREES, num.threads = 2)",
    "randomForestSRC": """f <- randomForestSRC::rfsrc(Surv(y, event) ~ ., train, ntree = TREES)""",
}
CURVES = {
    "ranger": "s <- predict(f, new)$survival; at <- f$unique.death.times",
    "grf": "s <- predict(f, new[names(x)])$predictions; at <- f$failure.times",
    "randomForestSRC": "s <- predict(f, new[names(x)])$survival; at <- f$time.interest",
}
TREES = {"ranger": 500, "grf": 1000, "randomForestSRC": 500}
START = "x <- train[setdiff(names(train), c('y', 'event'))]"


def as_numbers(rows):
    return rows.to_dummies(pl.selectors.by_dtype(pl.String, pl.Enum, pl.Categorical)).cast(
        pl.Float64
    )


def peer_curves(peer, train, new, times):
    script = f"{START}; {IN_R[peer].replace('TREES', str(TREES[peer]))}; {CURVES[peer]}\n"
    script += "result <- cbind(1, s)[, 1 + findInterval(times$t + 1e-9, at)]"
    both = as_numbers(pl.concat([train, new]))
    frames = {
        "train": both[: len(train)],
        "new": both[len(train) :],
        "times": pl.DataFrame({"t": times}),
    }
    return peers.in_r(script, **frames).to_numpy()


def graf(new, times, curves):
    """The integrated Brier score, with Kaplan-Meier weights for censoring."""
    new = new.with_row_index().sort("y", ~pl.col("event"))
    exits, failed, curves = new["y"].to_numpy(), new["event"].to_numpy(), curves[new["index"]]
    uncensored = np.append(1, np.cumprod(1 - ~failed / np.arange(len(new), 0, -1)))
    alive = (1 - curves) ** 2 / uncensored[np.searchsorted(exits, times, "right")]
    return np.where(
        exits[:, None] > times, alive, curves**2 * (failed / uncensored[:-1])[:, None]
    ).mean()


def brier(args):
    """On new rows, over the best of the three peers' defaults."""
    header("Design", "Ours", "Plain forest", *IN_R, "Ours / the best")
    veteran = pl.read_parquet(f"{args.data}/veteran.parquet").rename(
        {"time": "y", "status": "event"}
    )
    shuffled = (
        veteran.cast({"event": pl.Boolean}).sample(fraction=1, shuffle=True, seed=s)
        for s in range(2 * args.sets)
    )
    splits = {name: list(sets_of(name, max(args.sets // 2, 1))) for name in list(DESIGNS)[:4]}
    for name, sets in (splits | {"veteran": [(0, s[:103], s[103:]) for s in shuffled]}).items():
        found = []
        for seed, train, new in sets:
            times = np.quantile(new["y"], 0.9) * (np.arange(16) + 0.5) / 16
            own = (fit(train, seed, bias_correction=on) for on in (True, False))
            curves = [new.rf.predict(f, times=times)[:, -16:].to_numpy() for f in own]
            curves += [peer_curves(peer, train, new, times) for peer in IN_R]
            found.append([graf(new, times, own) for own in curves])
        scores = np.mean(found, axis=0)
        row(name, *(f"{score:.4f}" for score in scores), scores[0] / scores[2:].min())


def speed(args):
    """10,000 x 20, in whole days. Peers grow a tenth of their default trees, and are scaled up."""
    train = designs.hazards(np.random.default_rng(0), 10_000, 20).drop("truth")
    train = train.with_columns((pl.col("y") * 365).ceil())
    default, plain = (timed(lambda: fit(train, bias_correction=on))[0] for on in (True, False))
    header(
        "Peer",
        "Its default fit",
        f"Over our default, {duration(default)}",
        f"Over our plain forest, {duration(plain)}",
    )
    for peer, script in IN_R.items():
        work = script.replace("TREES", str(TREES[peer] // 10))
        theirs = (
            10
            * peers.in_r(
                f"{START}; result <- data.frame(s = seconds({work}))", train=as_numbers(train)
            ).item()
        )
        row(peer, duration(theirs), f"{theirs / default:.0f}x", f"{theirs / plain:.0f}x")


if __name__ == "__main__":
    run(
        __doc__,
        [coverage, brier, speed],
        sets=(int, 5, "it scales the training sets of each design"),
        data=(str, "data", "a folder of the public tables, as Parquet files"),
    )
