"""Time every verb and task through every interface, on a table of mixed columns.

    python benchmarks/verbs.py with_spark|local [--tasks all]

Each verb is timed on the first task that has it, and a few on every task. The forests have the
defaults, but for a plain one of 100 trees. The eager time is the baseline for the others.
"""

from contextlib import suppress
from datetime import date
from functools import cache

import duckdb
import numpy as np
import polars as pl

import polars_rfvar as rfv
from polars_rfvar import spark as rfs
from polars_rfvar.errors import InputError
from polars_rfvar.jobs.registry import VERBS

import harness
from harness import THREADS, duration, header, row, timed
from peers import local_spark

SMALL, LARGE = 200, 20_000  # training rows


def orders(n_rows, seed):
    """Skewed amounts, counts, a date, a flag, text of 6 and of 300 levels, and nulls."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(7).normal(size=300)
    shop, amounts = (rng.zipf(1.4, n_rows) - 1) % 300, rng.lognormal(size=(5, n_rows))
    days, flag = rng.integers(0, 900, n_rows), rng.random(n_rows) < 0.3
    score = np.log(amounts[0]) * (1 + flag) + np.sin(days / 58) + effects[shop] / 2
    return pl.DataFrame(
        {f"amount_{j}": values for j, values in enumerate(amounts)}
        | {"items": rng.poisson(3, n_rows), "flag": flag, "id": np.arange(n_rows)}
    ).with_columns(
        pl.when(pl.Series(rng.random(n_rows) < 0.7)).then("amount_4"),
        day=date(2024, 1, 1) + pl.duration(days=pl.Series(days)),
        shop=pl.format("shop {}", pl.Series(shop)),
        region=pl.Series(rng.choice(list("NESWCI"), n_rows)),
        y=score + np.minimum(amounts[1], 2) + rng.normal(size=n_rows),
    )


FEATURES = orders(1, 0).drop("id", "y").columns
ODD, Y = pl.col("id") % 2 == 1, pl.col("y")
# Name: the columns that make the task, and the options to fit it.
TASKS = {
    "regression": ({}, {}),
    "two classes": ({"y": Y > 1}, {}),
    "five classes": ({"y": pl.format("class {}", Y.round().clip(-1, 3).cast(int))}, {}),
    "two targets": ({"z": Y.abs()}, {"target": ["y", "z"]}),
    "survival": ({"y": (-Y / 2).exp(), "event": pl.col("id") % 4 > 0}, {"event": "event"}),
    "effects": ({"y": Y * (1 + ODD / 2), "treated": ODD}, {"treatment": "treated"}),
    "plain forest": ({}, {"bias_correction": False, "n_estimators": 100}),
}
FOR_EVERY_TASK = "fit", "predict_se", "importance_ci"
# Name: the new rows that go with the large forest, or None for its training rows; then options.
CALLS = {
    "fit": (None, {}),
    "fit_by": (None, {"by": "flag"}),
    "predict": (100_000, {}),
    "predict_se": (100_000, {}),
    "predict_interval": (100_000, {}),
    "predict_quantiles": (100_000, {"train": "train", "quantiles": [0.1, 0.9]}),
    "contrast": (100_000, {"to": {"items": 5}}),
    "novelty": (100_000, {}),
    "average": (100_000, {"by": "region"}),
    "evaluate": (100_000, {}),
    "compare": (20_000, {"other_forest": "other"}),
    "partial_dependence": (2000, {"feature": "amount_0"}),
    "explain": (2000, {"top_k": 3, "id": "id"}),
    "kernel": (2000, {"other": "train", "top_k": 10, "id": "id"}),
    "forest_weights": (200, {"train": "train", "id": "id"}),
    "covariance": (1000, {}),
    "importance": (None, {}),
    "importance_ci": (None, {}),
    "error_curve": (None, {}),
    "average_effect": (None, {}),
    "effect_projection": (None, {"features": ["amount_0"]}),
    "effect_ranking": (20_000, {}),
}
WITHOUT_A_FOREST = {
    "kerf": lambda t: t.rf.kerf(t, "y", depth=8, features=FEATURES[:4]),
    "kerf_errors": lambda t: t.rf.kerf_errors("y", features=FEATURES[:4]),
    "resample": lambda t: t.rf.resample(Y.median()),
}


def table(task, n_rows, seed):
    return orders(n_rows, seed).with_columns(**TASKS[task][0])


def fit_options(task):
    return {"target": "y", "features": FEATURES} | TASKS[task][1]


@cache
def fitted(task, n_rows, seed=0):
    return rfv.fit(table(task, n_rows, 0), **fit_options(task), seed=seed)


def finished(result):
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def in_sql(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"'{name}': {in_sql(own)}" for name, own in value.items()) + "}"
    return repr(value)


def actions(task, verb, n_train, n_rows, session):
    """Yield what runs the verb eagerly, lazily, as an expression, in SQL and on Spark."""
    train, options = table(task, n_train, 0), CALLS[verb][1]
    rows, is_fit = table(task, n_rows, 1) if n_rows else train, verb.startswith("fit")
    options = options | fit_options(task) if is_fit else options
    forests = {"m": fitted(task, n_train)}
    forests |= {"other": fitted(task, n_train, 1)} if verb == "compare" else {}
    named = {"train": train} | forests
    given = {n: named.get(v, v) if isinstance(v, str) else v for n, v in options.items()}
    given |= {} if is_fit else {"forest": forests["m"]}
    yield lambda: getattr(rfv, verb)(rows, **given)
    yield lambda: finished(getattr(rfv, verb)(rows.lazy(), **given))
    yield verb == "predict_se" and (lambda: rows.select(rfv.prediction(**given)))
    rfv.register(con := duckdb.connect(config={"threads": THREADS}), forests)
    con.execute("CREATE TABLE t AS FROM rows; CREATE TABLE train AS FROM train")
    call = "rf_fit('new', 't'" if is_fit else f"rf_{verb}('m', 't'"
    query = "".join(f', "{name}" := {in_sql(value)}' for name, value in options.items())
    in_duckdb = is_fit or "sql" in VERBS[verb].engines
    yield in_duckdb and (lambda: con.sql(f"FROM {call}{query})").to_arrow_table())
    if not (session and hasattr(rfs, verb)):
        yield None
        return
    (frame := session.createDataFrame(rows.to_arrow()).repartition(THREADS).cache()).count()

    def on_spark():
        result = getattr(rfs, verb)(frame, **given)
        return result.write.format("noop").mode("append").save() if hasattr(result, "rdd") else None

    yield on_spark


def lines(args, session):
    header("Verb", "Task", "Trained on", "Rows", "Eager", "Lazy", "Expression", "SQL", "Spark")
    for verb, (n_large, _) in CALLS.items():
        for task in TASKS:
            with suppress(InputError):  # the task has no such verb
                next(actions(task, verb, SMALL, n_large and 20, None))()  # it may compile
                for n_train, n_rows in (SMALL, n_large and 20), (LARGE, n_large):
                    each = actions(task, verb, n_train, n_rows, session)
                    times = [duration(timed(a, args.seconds, 9)[0]) if a else "" for a in each]
                    row(verb, task, f"{n_train:,}", f"{n_rows or n_train:,}", *times)
                if verb not in FOR_EVERY_TASK and args.tasks != "all":
                    break
    for verb, call in WITHOUT_A_FOREST.items():
        call(orders(SMALL, 0))
        for rows in orders(SMALL, 0), orders(2000, 0):
            each = (
                timed(lambda: finished(call(own)), args.seconds)[0] for own in (rows, rows.lazy())
            )
            row(verb, "regression", "", f"{len(rows):,}", *map(duration, each), "", "", "")


def local(args):
    lines(args, None)


def with_spark(args):
    with local_spark(heap="4g") as session:
        rfs.predict(
            session.createDataFrame(orders(9, 0).to_arrow()), fitted("regression", SMALL)
        ).collect()
        lines(args, session)


if __name__ == "__main__":
    tasks = str, "few", '"all" times every verb on every task'
    seconds = float, 0.4, "a call is repeated for this long, and its best time is kept"
    harness.run(__doc__, [with_spark, local], tasks=tasks, seconds=seconds)
