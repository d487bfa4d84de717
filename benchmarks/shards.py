"""Fits in shards: their time and memory on long tables, and what they lose against the truth."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import polars as pl

import polars_rfvar as rfv

import designs
import truths
from harness import THREADS, duration, header, rmse, row, run, timed
from peers import local_spark
from truth import held, one_output

MILLION = 1_000_000


def friedman(n_rows, seed):
    return designs.friedman(np.random.default_rng(seed), n_rows, 10)


def by_polars(files):
    return pl.scan_parquet(files).rf.fit("y", n_jobs=THREADS)


def by_duckdb(files):
    con = duckdb.connect(config={"threads": THREADS})
    forests = rfv.register(con)
    con.read_parquet(files).create_view("rows")
    con.execute(f"CALL rf_fit('m', 'rows', 'y', n_jobs := {THREADS})")
    return forests["m"]


def by_spark(files):
    from polars_rfvar import spark

    with local_spark() as session:
        return spark.fit(session.read.parquet(*files), "y", n_jobs=THREADS)


def measure(engine, files):
    """It runs in a new process, whose peak is then the fit's. For Spark, that is the driver."""
    rfv.fit(friedman(1000, 0).drop("truth"), "y")
    start = time.perf_counter()
    forest = engine(files)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    new, table = friedman(100_000, 1000), forest.to_arrow()
    scoring, found = timed(lambda: new.rf.predict_se(forest, n_jobs=THREADS))
    size = table.drop_columns(["inbag", "row_position"]).nbytes
    return [
        *(duration(seconds), f"{peak / 1e6:.2f} GB", f"{size / 1e6:.0f} MB", duration(scoring)),
        *(f"{rmse(found['estimate'], new['truth']):.4f}", held(found, new["truth"])),
    ]


def write(files):
    for seed, file in enumerate(files):
        friedman(MILLION, seed).drop("truth").write_parquet(file)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def long_tables(args):
    """Friedman 1 with 10 features, from Parquet, at the defaults. A million rows are one shard."""
    header("Engine", "Rows", "Fit", "Peak", "Size", "Scoring", "RMSE", "Truth held")
    engines = {"polars": by_polars, "duckdb": by_duckdb, "spark": by_spark}
    jobs = [(name, int(count)) for name, count in (job.split(":") for job in args.jobs.split(","))]
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{n}.parquet")) for n in range(max(n for _, n in jobs))]
        apart(write, files)
        for name, count in jobs:
            found = apart(measure, engines[name], files[:count])
            row(name, f"{count}M", *found)


def against_the_truth(args):
    """Each design's usual table is one shard of eight. Errors are over that of one shard."""
    header("Design", "RMSE", "Fitted whole", "Truth held", "Means of quarters held")
    table = []
    for design in (own for own in truths.HELD_OUT if own.n_rows <= 4000):
        found = []
        for seed in range(args.sets):
            rng, size = np.random.default_rng(seed), design.n_rows
            train, new = design.draw(rng, 8 * size).drop("truth"), design.draw(rng, 4000)
            new, one = new.with_columns(group=pl.col("x1").rank() // 1000.25), one_output(train)
            fits = [(train[:size], None), (train, None), (train, size + 10)]
            forests = [rows.rf.fit("y", n_estimators=2, shard_rows=most) for rows, most in fits]
            *others, points = (new.rf.predict_se(forest, **one) for forest in forests)
            errors = [rmse(own["estimate"], new["truth"]) for own in (*others, points)]
            means = new.group_by("group").agg(pl.mean("truth")).sort("group")["truth"]
            averages = new.rf.average(forests[-1], "group", **one)
            found.append([*errors, held(points, new["truth"]), held(averages, means)])
        single, whole, sharded, *coverage = np.mean(found, axis=0)
        table.append([sharded / single, whole / single, *coverage])
        row(design.name, *table[-1])
    row("mean", *np.mean(table, axis=0))


if __name__ == "__main__":
    jobs = "polars:1,polars:5,polars:20,duckdb:20,spark:10,spark:20"
    run(
        __doc__,
        [long_tables, against_the_truth],
        jobs=(str, jobs, "engines, each with its millions of rows"),
        sets=(int, 3, "tables drawn from each design"),
    )
