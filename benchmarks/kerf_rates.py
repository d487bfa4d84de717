"""The error of both KeRFs against training size, beside Scornet's rates.

    python benchmarks/kerf_rates.py

The rates are upper bounds on mean squared error, up to a constant and a factor (log n)². Each is
drawn through the error at the smallest size.
"""

import numpy as np
import polars as pl

import polars_rfvar as rfv

import harness
from harness import header, row

N_FEATURES, SIZES, N_SETS = 2, (100, 400, 1600, 6400), 5
EXPONENTS = {
    "centered": -1 / (3 + N_FEATURES * np.log(2)),
    "uniform": -2 / (6 + 3 * N_FEATURES * np.log(2)),
}


def draw(n, seed):
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame({"a": rng.random(n), "b": rng.random(n)})
    frame = frame.with_columns(truth=(3 * pl.col("a")).sin() + pl.col("b") ** 2)
    return frame.with_columns(y=pl.col("truth") + 0.3 * rng.normal(size=n))


def error(n, kernel):
    points = draw(500, 999)
    fits = (
        rfv.kerf(points, draw(n, seed), "y", kernel, features=["a", "b"]) for seed in range(N_SETS)
    )
    return np.mean([((fit["estimate"] - fit["truth"]) ** 2).mean() for fit in fits])


def rates(args):
    header("Rows", "Centred", "Its bound's rate", "Uniform", "Its bound's rate")
    errors = {kernel: [error(n, kernel) for n in SIZES] for kernel in EXPONENTS}
    for index, n in enumerate(SIZES):
        pairs = (
            (errors[k][index], errors[k][0] * (n / SIZES[0]) ** e) for k, e in EXPONENTS.items()
        )
        row(f"{n:,}", *(f"{value:.4f}" for pair in pairs for value in pair))
    slopes = ((np.polyfit(np.log(SIZES), np.log(errors[k]), 1)[0], e) for k, e in EXPONENTS.items())
    row("Exponent", *(value for pair in slopes for value in pair))


if __name__ == "__main__":
    harness.run(__doc__, [rates])
