"""Populations to draw training sets from: simulated ones, and real tables."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl


@dataclass(frozen=True)
class Design:
    """`draw(rng, n)` gives features, `y` and, where it is known, the true function `truth`."""

    name: str
    draw: Callable
    n_rows: int
    max_features: int | None = None


def table(features, truth, y):
    frame = pl.DataFrame(features, schema=[f"x{j + 1}" for j in range(features.shape[1])])
    return frame.with_columns(y=y, truth=truth)


def linear(rng, n):
    x = rng.normal(size=(n, 30))
    truth = 0.5 * x[:, 0] + 0.5 * x[:, 2]
    return table(x, truth, truth + rng.normal(size=n))


def friedman(rng, n, n_features=10):
    x = rng.random((n, n_features))
    truth = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    truth += 10 * x[:, 3] + 5 * x[:, 4]
    return table(x, truth, truth + rng.normal(size=n))


def skewed(rng, n):
    x = np.column_stack([rng.lognormal(0, 0.7, (n, 4)), rng.integers(0, 3, n), rng.random(n) < 0.1])
    truth = x[:, 0] * np.sqrt(x[:, 1]) + x[:, 4] + 3 * x[:, 5]
    return table(x, truth, truth * rng.gamma(8, 1 / 8, n))


def step(rng, n):
    x = rng.random((n, 5))
    truth = 2.0 * (x[:, 0] > 0.5) + 1.0 * (x[:, 1] > 0.3)
    return table(x, truth, truth + rng.normal(size=n))


def smooth(rng, n):
    x = rng.uniform(-1, 1, (n, 4))
    truth = np.sin(2 * x[:, 0]) + x[:, 1] ** 2
    return table(x, truth, truth + (0.2 + 0.4 * np.abs(x[:, 2])) * rng.normal(size=n))


def one_feature(rng, n):
    x = rng.normal(size=(n, 1))
    return table(x, x[:, 0], x[:, 0] + rng.normal(size=n))


SIMULATED = [
    Design("linear", linear, 600, 10),
    Design("friedman", friedman, 1000, 4),
    Design("skewed", skewed, 1000, 2),
    Design("step", step, 800, 3),
    Design("smooth", smooth, 800, 2),
]

# File name: the target, and the columns that would give it away.
TABLES = {
    "auto_mpg": ("mpg", []),
    "boston": ("medv", []),
    "california": ("median_house_value", []),
    "chickweight": ("weight", []),
    "diamonds": ("price", []),
    "flights": ("arr_delay", ["arr_time", "air_time"]),
    "penguins": ("body_mass_g", []),
    "titanic": ("survived", ["alive"]),
    "veteran": ("time", ["status"]),
}


def read_table(folder, name):
    """Read a public table, with its target as `y`."""
    target, leaks = TABLES[name]
    frame = pl.read_parquet(Path(folder) / f"{name}.parquet").drop(leaks).drop_nulls(target)
    frame = frame.rename({"y": "width", target: "y"}, strict=False)
    return frame.with_columns(pl.col("y").cast(pl.Float64))


def population(folder, name, n_rows=1000):
    """Treat a real table as the population."""
    frame = read_table(folder, name)
    return Design(name, lambda rng, n: frame[rng.integers(0, frame.height, n)], n_rows)


def clustered(rng, n, size=10):
    """A cluster shares two features and an effect twice as wide as the noise."""
    cluster = np.arange(n) // size
    x = np.column_stack([rng.normal(size=(n, 2))[cluster], rng.normal(size=(n, 3))])
    truth = x[:, 0] + x[:, 2]
    y = truth + 2 * rng.normal(size=n)[cluster] + rng.normal(size=n)
    return table(x, truth, y).with_columns(cluster=cluster)


def classes(rng, n, n_classes=2, n_features=6):
    x = rng.normal(size=(n, n_features))
    score = x[:, 0] + x[:, 1] * x[:, 2] / 2 + rng.logistic(size=n) / 2
    edges = np.linspace(-3, 3, n_classes + 1)[1:-1]
    return table(x, score, np.digitize(score, edges)).with_columns(pl.format("c{}", "y").alias("y"))


def hazards(rng, n, n_features=6):
    """Proportional hazards, with about 30% of the times censored. Follow-up ends at 3."""
    x = rng.normal(size=(n, n_features))
    rate = np.exp(0.7 * x[:, 0] - 0.5 * x[:, 1] + 0.3 * x[:, 2])
    time, censoring = rng.exponential(1 / rate), np.minimum(rng.exponential(3.3, n), 3)
    return table(x, rate, np.minimum(time, censoring)).with_columns(event=time <= censoring)


def features_of(frame):
    return [name for name in frame.columns if name not in ("y", "truth", "cluster", "event")]
