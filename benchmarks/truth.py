"""Judge the defaults against the true value, beside BART and CatBoost."""

from functools import partial

import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import truths
from designs import features_of
from harness import THREADS, duration, header, rmse, row, run, timed
from peers import catboost


def sets_of(design, n_sets):
    for seed in range(n_sets):
        rng = np.random.default_rng([seed, design.n_rows])
        yield seed, design.draw(rng, design.n_rows), design.draw(rng, 1000)


def fit(train, seed, **options):
    return rfv.fit(train, "y", features_of(train), seed=seed, n_jobs=THREADS, **options)


def one_output(train):
    return {"label": True} if train["y"].dtype == pl.Boolean else {}


def ours(train, new, seed, **options):
    scored = new.rf.predict_se(fit(train, seed, **options), **one_output(train))
    return scored["estimate", "conf_low", "conf_high"].to_numpy().T


def bart(train, new, seed):
    """stochtree, with 10 warm-start sweeps, 100 of burn-in and 400 draws. One thread is fastest."""
    from scipy.special import ndtr
    from stochtree import BARTModel, OutcomeModel

    both = pl.concat([train, new]).select(features_of(train)).fill_nan(None)
    gapped = [column.name for column in both if column.has_nulls()]
    both = both.with_columns(pl.col(gapped).is_null().name.suffix("?"), pl.col(gapped).fill_null(0))
    x = both.to_dummies(pl.selectors.categorical()).to_numpy().astype(float)
    general, model = {"random_seed": seed, "num_threads": 1}, BARTModel()
    if one_output(train):
        general |= {
            "outcome_model": OutcomeModel("binary", "probit"),
            "sample_sigma2_global": False,
        }
    rows = {
        "X_train": x[: len(train)],
        "y_train": train["y"].cast(float).to_numpy(),
        "X_test": x[len(train) :],
    }
    model.sample(**rows, num_gfr=10, num_burnin=100, num_mcmc=400, general_params=general)
    draws = ndtr(model.y_hat_test) if one_output(train) else model.y_hat_test
    return draws.mean(axis=1), *np.quantile(draws, [0.025, 0.975], axis=1)


def judge(method, design, n_sets):
    """Return the RMSE, the interval score and how often the truth is held."""
    found = []
    for seed, train, new in sets_of(design, n_sets):
        (estimate, low, high), truth = method(train, new, seed), new["truth"].to_numpy()
        missed = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
        found.append(
            [rmse(estimate, truth), np.mean(high - low + 40 * missed), np.mean(missed == 0)]
        )
    return np.mean(found, axis=0)


def points(args):
    """Errors are over BART's."""
    for half in truths.TUNED, truths.HELD_OUT:
        header(
            "Design", "Rows", "RMSE", "Interval score", "Truth held", "By BART", "By a plain forest"
        )
        table = []
        for design in half:
            methods = ours, bart, partial(ours, bias_correction=False)
            own, peer, plain = (judge(method, design, args.sets) for method in methods)
            table.append([*(own / peer)[:2], own[2], peer[2], plain[2]])
            row(design.name, design.n_rows, *table[-1])
        columns = np.array(table).T
        row("mean", "", *np.exp(np.log(columns[:2]).mean(axis=1)), *columns[2:].mean(axis=1))


def held(result, truth):
    return ((result["conf_low"] <= truth) & (result["conf_high"] >= truth)).mean()


def what_ifs(args):
    """The efficient error is that of a difference of means after the true function is removed."""
    header("What-if", "Truth", "Mean estimate", "Held", "For a row", "Standard error", "Efficient")
    for design in truths.WHAT_IFS:
        found, sides = [], {"to": {"w": True}, "against": {"w": False}}
        for seed, train, new in sets_of(design, 20 * args.sets):
            contrast = partial(new.rf.contrast, fit(train, seed), **sides, **one_output(train))
            mean, truth = contrast(average=True), new["truth"]
            found.append(
                [
                    truth.mean(),
                    mean["estimate"][0],
                    held(mean, truth.mean()),
                    held(contrast(), truth),
                    mean["std_error"][0],
                ]
            )
        efficient = 2 / design.n_rows**0.5 if design.name in ("randomised", "weak") else ""
        row(design.name, *np.mean(found, axis=0), efficient)


def means(args):
    """Groups by the quarters of x1, and by the halves of x1 and x2 together."""
    for half in truths.TUNED, truths.HELD_OUT:
        header("Design", "Quarters of x1", "Halves of x1 and x2", "Every row")
        table = []
        for design in half:
            found = []
            for seed, train, new in sets_of(design, 4 * args.sets):
                forest, x1, x2 = (
                    fit(train, seed),
                    *(pl.col(x).rank() / (pl.len() + 1) for x in ("x1", "x2")),
                )
                groups = (4 * x1).floor(), 2 * x1.round() + x2.round(), pl.lit(0)
                for rows in (new.with_columns(group=group) for group in groups):
                    truth = rows.group_by("group").agg(pl.mean("truth")).sort("group")["truth"]
                    found.append(held(rows.rf.average(forest, "group", **one_output(train)), truth))
            table.append(np.reshape(found, (-1, 3)).mean(axis=0))
            row(design.name, *table[-1])
        row("mean", *np.mean(table, axis=0))


def splits_of(folder, n_sets):
    """Yield each table's name and its splits. Large ones are cut to 40,000 rows, and split once."""
    tables = {name: designs.read_table(folder, name) for name in designs.TABLES}
    for name, target in ("nsw", "re78"), ("nhefs", "wt82_71"):
        tables[name] = pl.read_parquet(f"{folder}/{name}.parquet").rename({target: "y"})
    tables["titanic"] = tables["titanic"].cast({"y": pl.Boolean})
    tables["penguin species"] = tables["penguins"].rename({"y": "mass", "species": "y"})
    tables["diamond cut"] = (
        tables["diamonds"].rename({"y": "price", "cut": "y"}).sample(8000, seed=0)
    )
    for name, rows in tables.items():
        shuffled = (
            rows.sample(min(len(rows), 40_000), shuffle=True, seed=seed)
            for seed in range(1 if len(rows) > 5000 else 2 * n_sets)
        )
        yield name, [(part[: len(part) * 3 // 4], part[len(part) * 3 // 4 :]) for part in shuffled]


def tables(args):
    """Test RMSE or log loss, and how often `predict_interval` holds a new outcome."""
    header("Table", "Over CatBoost's", "Over the plain forest's", "New outcomes held")
    ratios = []
    for name, splits in splits_of(args.data, args.sets):
        found = []
        for train, new in splits:
            forests = [
                rfv.fit(train, "y", n_jobs=THREADS, bias_correction=on) for on in (None, False)
            ]
            scored, is_number = new.rf.predict_interval(forests[0]), forests[0].task == "regression"
            inside = (
                pl.col("y").is_between("pred_low", "pred_high")
                if is_number
                else pl.col("pred_set").list.contains(pl.col("y"))
            )
            errors = [new.rf.evaluate(f)["rmse" if is_number else "log_loss"][0] for f in forests]
            found.append([*errors, catboost(train, new)[0], scored.select(inside.mean()).item()])
        own, plain, peer, inside = np.mean(found, axis=0)
        ratios.append([own / peer, own / plain])
        row(name, *ratios[-1], inside)
    row("geometric mean", *np.exp(np.log(ratios).mean(axis=0)), "")


def cost(args):
    """Seconds on the clock."""
    header("Design", "Rows", "Our fit", "Peer", "Its fit", "Ratio")
    for design in truths.TUNED + truths.HELD_OUT:
        if design.n_rows == 1000:
            _, train, new = next(sets_of(design, 1))
            own, peer = timed(lambda: fit(train, 0))[0], timed(lambda: bart(train, new[:1], 0))[0]
            row(design.name, 1000, duration(own), "BART", duration(peer), own / peer)


if __name__ == "__main__":
    run(
        __doc__,
        [points, what_ifs, means, tables, cost],
        sets=(int, 5, "training sets for each design; more are used for means"),
        data=(str, "data", "a folder of the public tables, as Parquet files"),
    )
