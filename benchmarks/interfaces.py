"""Time every verb through every interface, and measure start-up, scaling and memory.

python benchmarks/interfaces.py [SECTION ...]
"""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import duckdb
import polars as pl

import polars_rfvar as rfv

import harness
from harness import THREADS, duration, header, row, timed
from speed import friedman

FOLDER = tempfile.TemporaryDirectory()
HERE = Path(FOLDER.name)


@cache
def fitted():
    train = friedman(20_000)
    return train, rfv.fit(train, "y", max_features=6, min_samples_leaf=5, bias_correction=False)


def connect(**tables):
    con = duckdb.connect(config={"threads": THREADS})
    rfv.register(con, {"m": fitted()[1]})
    for name, frame in tables.items():
        con.register("source", frame)
        con.execute(f"CREATE TABLE {name} AS FROM source")
    return con


def finished(result):
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def verbs(args):
    header("Verb", "Rows", "Eager", "Lazy", "Expression", "SQL")
    train, forest = fitted()
    moved = pl.col("x1") + 0.1
    few, many = (1, 100_000), (1000,)
    for name, sizes, call, sql in [
        ("predict", few, lambda t: t.rf.predict(forest), "rf_predict('m', 't')"),
        (
            "predict_se",
            few,
            lambda t: t.rf.predict_se(forest),
            "rf_predict_se('m', 't')",
        ),
        (
            "predict_interval",
            few,
            lambda t: t.rf.predict_interval(forest),
            "rf_predict_interval('m', 't')",
        ),
        (
            "predict_quantiles",
            few,
            lambda t: t.rf.predict_quantiles(forest, train, [0.1, 0.9]),
            "rf_predict_quantiles('m', 't', 'train', [0.1, 0.9])",
        ),
        ("average", few, lambda t: t.rf.average(forest), "rf_average('m', 't')"),
        ("evaluate", few, lambda t: t.rf.evaluate(forest), "rf_evaluate('m', 't')"),
        ("contrast", few, lambda t: t.rf.contrast(forest, t.with_columns(moved)), None),
        ("partial_dependence", many, lambda t: t.rf.partial_dependence(forest, "x1"), None),
        ("covariance", many, lambda t: t.rf.covariance(forest), None),
        ("kernel", many, lambda t: t.rf.kernel(forest, train, top_k=10), None),
        ("forest_weights", many, lambda t: t.rf.forest_weights(forest, train), None),
        ("kerf", many, lambda t: t.rf.kerf(train, "y", depth=10, features=train.columns[:5]), None),
        ("resample", many, lambda t: t.rf.resample(pl.col("y").median()), None),
        (
            "fit",
            (300, 20_000),
            lambda t: t.rf.fit("y", bias_correction=False),
            "rf_fit('new', 't', 'y', bias_correction := false)",
        ),
        ("importance", (20_000,), lambda t: t.rf.importance(forest), "rf_importance('m', 't')"),
        (
            "importance_ci",
            (20_000,),
            lambda t: t.rf.importance_ci(forest),
            "rf_importance_ci('m', 't')",
        ),
        ("error_curve", (20_000,), lambda t: t.rf.error_curve(forest), None),
    ]:
        for size in sizes:
            rows = train if size == len(train) else friedman(size, seed=1)
            con = connect(t=rows, train=train)
            actions = [
                lambda: call(rows),
                lambda: finished(call(rows.lazy())),
                name == "predict_se" and (lambda: rows.select(rfv.prediction(forest))),
                sql and (lambda: con.sql(f"FROM {sql}").to_arrow_table()),
            ]
            times = [duration(timed(action, 1.5, 20)[0]) if action else "" for action in actions]
            row(name, f"{size:,}", *times)


def filters(args):
    header("predict_se, 1,000,000 rows", "Eager", "SQL", "SQL keeping 1%")
    rows = friedman(1_000_000, seed=1)
    con, query = connect(t=rows), "SELECT sum(conf_low) FROM rf_predict_se('m', 't') WHERE x20 < {}"
    forests = {"1,400": fitted()[1], "9,800": rfv.fit(friedman(50_000), "y", bias_correction=False)}
    for leaves, forest in forests.items():
        rfv.register(con, {"m": forest})
        in_sql = [
            timed(lambda: con.sql(query.format(share)).fetchall(), 6)[0] for share in (1, 0.01)
        ]
        eager = timed(lambda: rows.rf.predict_se(forest), 6)[0]
        row(f"about {leaves} leaves a tree", *map(duration, (eager, *in_sql)))


def threads(args):
    header("Job", "One thread", "Two", "Gain")
    rows, options = friedman(100_000), {"max_features": 6, "min_samples_leaf": 5}
    for name, job in {
        "fit": lambda n: rfv.fit(
            rows, "y", n_estimators=100, n_jobs=n, bias_correction=False, **options
        ),
        "predict_se": lambda n: rfv.predict_se(rows, fitted()[1], n_jobs=n),
    }.items():
        one, two = (timed(lambda n=n: job(n), 5)[0] for n in (1, 2))
        row(name, duration(one), duration(two), f"{one / two:.2f}x")


def in_new_process(script, setup=""):
    """Return a script's wall time and peak memory, and what it printed."""
    peak = "print([line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0])"
    code = "\n".join([setup, "import polars as pl, polars_rfvar as rfv", script, peak])
    options = {"cwd": HERE, "check": True, "stdout": subprocess.PIPE, "text": True}
    seconds, done = timed(lambda: subprocess.run([sys.executable, "-c", code], **options))
    *printed, kilobytes = done.stdout.splitlines()
    return duration(seconds), f"{int(kilobytes) / 1024:,.0f} MB", " ".join(printed)


LARGE_FIT = """
import os, time
forest = pl.read_parquet('{n}.parquet').rf.fit('y', bias_correction=False)
forest.save('large.parquet')
row, times = pl.read_parquet('{n}.parquet', n_rows=100), []
for index in range(100):
    start = time.perf_counter()
    row[index].rf.predict_se(forest)
    times.append(time.perf_counter() - start)
print(f"file {{os.path.getsize('large.parquet') / 1e6:.0f}} MB;")
print(f"one row {{sorted(times)[50] * 1e3:.2f}} ms")
"""


def processes(args):
    """Needs Linux, for peak memory."""
    header("A new process", "Time", "Peak memory", "")
    for size in 300, 20_000, 100_000, 1_000_000:
        friedman(size).write_parquet(HERE / f"{size}.parquet")
    rfv.fit(friedman(300), "y", bias_correction=False).save(HERE / "small.parquet")
    fitted()[1].save(HERE / "forest.parquet")
    score = "pl.read_parquet('300.parquet').rf.predict_se(rfv.load('small.parquet'))"
    row("loads a small forest and scores", *in_new_process(score))
    first = "rows = pl.read_parquet('300.parquet')\n"
    first += "rows.rf.predict_se(rows.rf.fit('y', bias_correction=False))"
    no_cache = "import os, tempfile; os.environ['NUMBA_CACHE_DIR'] = tempfile.mkdtemp(dir='.')"
    row("compiles, fits and scores", *in_new_process(first, no_cache))
    jackknife = (
        "rows = pl.read_parquet('20000.parquet')\n"
        "forest = rows.rf.fit('y', sampling='bootstrap', min_samples_leaf=5)\n"
        "rows.rf.predict_se(forest, method='infinitesimal_jackknife')"
    )
    row("fits 20,000 rows and scores them by the IJ", *in_new_process(jackknife))
    for size in 100_000, 1_000_000:
        row(
            f"fits {size:,} x 20, and saves",
            *in_new_process(LARGE_FIT.format(n=size)),
        )
    for millions in 2, 10, 20:
        pl.scan_parquet([HERE / "1000000.parquet"] * millions).sink_parquet(HERE / "input.parquet")
        script = "pl.scan_parquet('input.parquet').rf.predict_se(rfv.load('forest.parquet'))"
        script += ".sink_parquet('scored.parquet')"
        row(f"scores {millions} million rows, Parquet to Parquet", *in_new_process(script))


if __name__ == "__main__":
    harness.run(__doc__, [verbs, filters, threads, processes])
