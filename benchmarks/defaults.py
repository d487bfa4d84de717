"""Time the default beside CatBoost's, on two threads, in one run.

python benchmarks/defaults.py [SECTION ...] [--data FOLDER]
"""

import tempfile
from pathlib import Path

import polars_rfvar as rfv

import designs
import harness
import peers
from harness import THREADS, duration, header, row, timed
from speed import friedman


def splits(folder, n_splits):
    """Yield each table's name and its splits. Real ones are whole, with a quarter held out."""
    yield "Friedman 1", [(friedman(100_000), friedman(100_000, seed=1))]
    for name in ["california", "diamonds", "flights"] if folder else []:
        rows = designs.read_table(folder, name)
        seeds, cut = range(n_splits if len(rows) < 100_000 else 1), len(rows) * 3 // 4
        shuffled = (rows.sample(fraction=1, shuffle=True, seed=seed) for seed in seeds)
        yield name, [(own[:cut], own[cut:]) for own in shuffled]


def beside_catboost(args):
    header(
        "Table",
        "Size",
        "Our fit",
        "CatBoost's",
        "Ratio",
        "Test RMSE over CatBoost's",
        "File",
        "load",
        "predict_se, 100,000 rows",
    )
    for name, parts in splits(args.data, args.splits):
        ours, theirs, ratios = 0, 0, []
        for train, new in parts:
            seconds, forest = timed(lambda: rfv.fit(train, "y", n_jobs=THREADS), most=1)
            error, peer_seconds = peers.catboost(train, new)
            ours, theirs = ours + seconds / len(parts), theirs + peer_seconds / len(parts)
            ratios.append(new.rf.evaluate(forest)["rmse"][0] / error)
        with tempfile.TemporaryDirectory() as folder:
            forest.save(path := Path(folder) / "forest.parquet")
            size, loading = path.stat().st_size, timed(lambda: rfv.load(path))[0]
        many = new.sample(100_000, with_replacement=True, seed=0)
        scoring = timed(lambda: many.rf.predict_se(forest, n_jobs=THREADS))[0]
        times, errors = map(duration, (ours, theirs)), ", ".join(f"{r:.3f}" for r in ratios)
        after = f"{size / 1e6:.0f} MB", duration(loading), duration(scoring)
        row(
            name,
            f"{len(train):,} x {train.width - 1}",
            *times,
            f"{ours / theirs:.2f}",
            errors,
            *after,
        )


def scaling(args):
    header("Friedman 1, rows x 20", "Fit", "Over the line above")
    before = None
    for n_rows in 1000, 10_000, 100_000, 1_000_000:
        train = friedman(n_rows)
        seconds = timed(lambda: rfv.fit(train, "y", n_jobs=THREADS))[0]
        row(f"{n_rows:,}", duration(seconds), f"{seconds / before:.1f}x" if before else "")
        before = seconds


if __name__ == "__main__":
    (small := friedman(500)).rf.predict_se(small.rf.fit("y"))
    data = str, None, "a folder of Parquet tables"
    harness.run(__doc__, [beside_catboost, scaling], data=data, splits=(int, 3, "of a real table"))
