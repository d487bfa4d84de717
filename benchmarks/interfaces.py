"""Time SQL beside eager Polars, and measure threads, start-up and memory.

python benchmarks/interfaces.py [SECTION ...]
"""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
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


def beside_eager(name, rows, forest, verb, option=""):
    rfv.register(con := duckdb.connect(config={"threads": THREADS}), {"m": forest})
    con.execute("CREATE TABLE t AS FROM rows")
    query = f"SELECT sum(estimate + conf_low) FROM rf_{verb}('m', 't'{option and f', {option!r}'})"
    times = [
        (
            timed(lambda: getattr(rfv, verb)(rows, forest, *filter(None, [option])), 0.5)[0],
            timed(lambda: con.sql(query).fetchall(), 0.5)[0],
        )
        for _ in range(1 if len(rows) > 100_000 else 3)
    ]
    eager, sql = np.min(times, axis=0)
    row(name, f"{len(rows):,}", duration(eager), duration(sql), f"{eager / sql:.0%}")


def sql(args):
    header("predict_se", "Rows", "Eager", "SQL", "Speed of SQL")
    forests = {
        "the default": rfv.fit(friedman(100_000), "y"),
        "500 plain trees of 1,400 leaves": fitted()[1],
        "500 plain trees of 9,800 leaves": rfv.fit(friedman(50_000), "y", bias_correction=False),
    }
    for name, forest in forests.items():
        for size in 100_000, 1_000_000:
            beside_eager(name, friedman(size, seed=1), forest, "predict_se")


def sql_extremes(args):
    header("With 500 plain trees", "Rows", "Eager", "SQL", "Speed of SQL")
    rows, rng = friedman(100_000, seed=1), np.random.default_rng(0)
    for n_groups in 2000, 20_000:
        grouped = rows.with_columns(g=rng.integers(0, n_groups, len(rows)))
        beside_eager(f"average, {n_groups:,} groups", grouped, fitted()[1], "average", "g")
    wide = rfv.fit(friedman(300, 3000), "y", bias_correction=False)
    beside_eager("predict_se, 3,000 features", friedman(10_000, 3000, 1), wide, "predict_se")
    labelled = friedman(200_000, 5).with_columns(key=pl.format("key_{}", pl.int_range(pl.len())))
    forest = rfv.fit(labelled, "y", max_samples=0.02, bias_correction=False)
    beside_eager("predict_se, 200,000 levels", labelled[:100_000], forest, "predict_se")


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
forest = pl.read_parquet('{n}.parquet').rf.fit('y', bias_correction={corrected})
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
    rfv.fit(friedman(300), "y").save(HERE / "small.parquet")
    fitted()[1].save(HERE / "forest.parquet")
    score = "pl.read_parquet('300.parquet').rf.predict_se(rfv.load('small.parquet'))"
    row("loads a small forest and scores", *in_new_process(score))
    first = "rows = pl.read_parquet('300.parquet')\n"
    first += "rows.rf.predict_se(rows.rf.fit('y'))"
    no_cache = "import os, tempfile; os.environ['NUMBA_CACHE_DIR'] = tempfile.mkdtemp(dir='.')"
    row("compiles, fits and scores", *in_new_process(first, no_cache))
    jackknife = (
        "rows = pl.read_parquet('20000.parquet')\n"
        "forest = rows.rf.fit('y', sampling='bootstrap', min_samples_leaf=5)\n"
        "rows.rf.predict_se(forest, method='infinitesimal_jackknife')"
    )
    row("fits 20,000 rows and scores them by the IJ", *in_new_process(jackknife))
    for size, corrected in (100_000, True), (1_000_000, True), (1_000_000, False):
        script = LARGE_FIT.format(n=size, corrected=corrected)
        row(f"fits {size:,} x 20{', plain' * (not corrected)}, and saves", *in_new_process(script))
    row("loads that forest", *in_new_process("rfv.load('large.parquet')"))
    labels = pl.format("class {}", pl.int_range(pl.len()) % 1000)
    friedman(60_000).with_columns(y=labels).write_parquet(HERE / "classes.parquet")
    script = "pl.read_parquet('classes.parquet').rf.fit('y', n_estimators=2)"
    row("fits two trees to 60,000 rows of 1,000 classes", *in_new_process(script))
    for millions in 2, 10:
        pl.scan_parquet([HERE / "1000000.parquet"] * millions).sink_parquet(HERE / "input.parquet")
        script = "pl.scan_parquet('input.parquet').rf.predict_se(rfv.load('forest.parquet'))"
        script += ".sink_parquet('scored.parquet')"
        row(f"scores {millions} million rows, Parquet to Parquet", *in_new_process(script))


if __name__ == "__main__":
    harness.run(__doc__, [sql, sql_extremes, threads, processes])
