"""Audit the constants of `polars_rfvar/inference/constants.py` on plain forests."""

from unittest.mock import patch

import numpy as np
import polars as pl

import polars_rfvar as rfv
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.inference import constants
from polars_rfvar.model.reading import read_forest

import designs
from designs import Design, features_of
from harness import header, row, run

TUNED = [*designs.SIMULATED, Design("one feature", designs.one_feature, 300)]


def product(rng, n):
    x = rng.normal(size=(n, 8))
    return designs.table(x, x[:, 0] * x[:, 1], x[:, 0] * x[:, 1] + rng.standard_t(5, n))


def ridge(rng, n):
    x = rng.normal(size=(n, 12)) + rng.normal(size=(n, 1))
    truth = 3 * np.tanh(x[:, :4].mean(axis=1))
    return designs.table(x, truth, truth + rng.normal(size=n))


def counts(rng, n):
    x = rng.random((n, 3))
    truth = np.exp(2 * x[:, 0] - x[:, 1])
    return designs.table(x, truth, rng.poisson(truth).astype(float))


HELD_OUT = [
    Design("product", product, 700),
    Design("ridge", ridge, 400),
    Design("counts", counts, 1500),
]


def fits(design, n_sets):
    for seed in range(n_sets):
        rows = design.draw(np.random.default_rng(seed), design.n_rows)
        yield rfv.fit(
            rows,
            "y",
            features_of(rows),
            max_features=design.max_features,
            seed=seed,
            bias_correction=False,
        )


def points_of(design):
    """300 fixed rows, and the same with `x1` raised by half a standard deviation."""
    points = design.draw(np.random.default_rng(10**6), 300)
    return points, points.with_columns(pl.col("x1") + pl.col("x1").std() / 2)


def members(forest, frame):
    """Each tree's prediction, as (trees, rows)."""
    model, estimand = forest._model, forest._model.task.estimand
    codes = model.grid.encode(FeatureReader(model.roles.features).read(frame), slice(None))
    found = read_forest(model, codes, estimand, keep_trees=True)
    return (found.estimate + found.deviations)[:, :, 0] * estimand.units[0] + estimand.centres[0]


def ratio(trees):
    """The variance of an infinite forest over that among trees, from (sets, trees, columns)."""
    among = trees.var(axis=1).mean()
    return trees.mean(axis=1).var(axis=0, ddof=1).mean() / among - 1 / trees.shape[1]


def priors(args):
    """Measure what the priors stand for."""
    header("Design", "Ratio", "Stray", "Contrast multiple", "Average multiple")
    found = []
    for design in TUNED + HELD_OUT:
        (points, moved), forests = points_of(design), list(fits(design, args.sets))
        here, there = (np.array([members(f, rows) for f in forests]) for rows in (points, moved))
        said = np.mean([points.rf.predict_se(f)["std_error"] ** 2 for f in forests], axis=0)
        # Alternate sets err independently, so their covariance has no simulation error in it.
        halves = [
            np.log(here[start::2].mean(axis=1).var(axis=0, ddof=1) / said) for start in (0, 1)
        ]
        stray = max(np.cov(halves)[0, 1], 0) ** 0.5
        means = here.reshape(*here.shape[:2], -1, 30).mean(axis=3)
        found.append(
            [ratio(here), stray, ratio(there - here) / ratio(here), ratio(means) / ratio(here)]
        )
        row(design.name, *found[-1])
    row("median", *np.median(found, axis=0))
    row(
        "standard deviation of the logarithm", np.log(np.array(found)[:, 0]).std(ddof=1), "", "", ""
    )


def coverage(some, n_sets):
    """How often intervals hold the mean estimate: for points, what-ifs and means of 30 rows."""
    held = []
    for design in some:
        points, moved = points_of(design)
        groups = points.with_columns(g=pl.int_range(300) // 30)
        results = [
            [points.rf.predict_se(f), moved.rf.contrast(f, points), groups.rf.average(f, "g")]
            for f in fits(design, n_sets)
        ]
        for verb in zip(*results, strict=True):
            estimate, _, low, high = np.array([result[:, -4:] for result in verb]).transpose(
                2, 0, 1
            )
            held.append(np.mean((low <= estimate.mean(axis=0)) & (estimate.mean(axis=0) <= high)))
    return np.reshape(held, (-1, 3)).mean(axis=0)


# Each constant that default intervals use, with a lower and a higher value.
CHANGES = {
    "TYPICAL_RATIO": (0.025, 0.1),
    "PRIOR_WIDTH": (0.3, 1.2),
    "FEW_ROWS": (0, 30),
    "LEAST_ALLOWANCE": (1.0, 1.1),
    "MOST_ALLOWANCE": (1.5, 3.0),
    "SPREAD_SHARE": (0.05, 0.2),
    "POOLED_STRAY": (0.1, 0.4),
    "CONTRAST_MULTIPLE": (0.85, 3.4),
    "AVERAGE_MULTIPLE": (4.5, 18.0),
    "SUM_ALLOWANCE": (1.0, 1.2),
    "BOUND_SLACK": (1.0, 1.5),
}


def changes(args):
    """Coverage with each constant moved down and up."""
    header(
        "Constant", "Value", "Points", "What-ifs", "Means", "Held out: points", "What-ifs", "Means"
    )
    row("as they are", "", *coverage(TUNED, args.sets), *coverage(HELD_OUT, args.sets))
    for name, values in CHANGES.items():
        for value in values:
            with patch.object(constants, name, value):
                row(name, f"{value:g}", *coverage(TUNED, args.sets), *coverage(HELD_OUT, args.sets))


if __name__ == "__main__":
    run(__doc__, [priors, changes], sets=(int, 40, "training sets for each design"))
