"""Test error at our defaults, beside scikit-learn's and ranger's, on public tables.

python benchmarks/accuracy.py --data FOLDER
"""

import numpy as np
import polars as pl

import polars_rfvar as rfv

import harness
from designs import TABLES, read_table
from harness import THREADS, header, rmse, row
from peers import as_matrices, in_r

RANGER = """
library(ranger)
result <- do.call(rbind, lapply(unique(rows$split), function(s) {
  part <- rows[rows$split == s, names(rows) != "split"]
  train <- part[part$test == 0, names(part) != "test"]
  test <- part[part$test == 1, ]
  fit <- ranger(y ~ ., train, seed = 1, verbose = FALSE)
  data.frame(rmse = sqrt(mean((predict(fit, test)$predictions - test$y)^2)))
}))
"""


def splits(frame, most_rows):
    """Hold out a quarter, more often for small tables."""
    for seed in range(20 if frame.height < 5000 else 2):
        shuffled = frame.sample(min(frame.height, most_rows), shuffle=True, seed=seed)
        yield shuffled[len(shuffled) // 4 :], shuffled[: len(shuffled) // 4]


def peer_errors(parts):
    from sklearn.ensemble import RandomForestRegressor

    errors, rows = [], []
    for split, (train, test) in enumerate(parts):
        x, x_test = as_matrices([train, test], pl.exclude("y"))
        peer = RandomForestRegressor(n_jobs=THREADS, random_state=0).fit(x, train["y"])
        errors.append(rmse(peer.predict(x_test), test["y"]))
        for is_test, (matrix, frame) in enumerate([(x, train), (x_test, test)]):
            coded = pl.DataFrame(matrix, orient="row").fill_nan(None)
            rows.append(coded.with_columns(y=frame["y"], split=split, test=is_test))
    return np.mean(errors), in_r(RANGER, rows=pl.concat(rows))["rmse"].mean()


def our_error(parts, **options):
    errors = [
        rfv.evaluate(test, rfv.fit(train, "y", bias_correction=False, **options))["rmse"][0]
        for train, test in parts
    ]
    return np.mean(errors)


def tables(args):
    header("Table", "Rows", "Ours", "scikit-learn", "ranger", "Ours / the better")
    ratios = []
    for name in TABLES:
        parts = list(splits(read_table(args.data, name), args.rows))
        ours, peers = our_error(parts), peer_errors(parts)
        ratios.append(ours / min(peers))
        errors = (f"{error:.5g}" for error in (ours, *peers))
        row(name, f"{sum(map(len, parts[0])):,}", *errors, ratios[-1])
    row("Geometric mean", "", "", "", "", np.exp(np.mean(np.log(ratios))))


RANGER_SURVIVAL = """
library(ranger)
error <- function(seed) ranger(survival::Surv(time, status) ~ ., rows, seed = seed)$prediction.error
result <- data.frame(c_index = 1 - mean(sapply(1:5, error)))
"""
SRC_BOSTON = """
fit <- randomForestSRC::rfsrc(y ~ ., rows, ntree = 1000, mtry = 13, nodesize = 5)
result <- data.frame(mse = fit$err.rate[1000])
"""


def known_results(args):
    veteran = pl.read_parquet(f"{args.data}/veteran.parquet")
    fits = pl.concat(
        rfv.fit(veteran, "time", event="status", seed=s, bias_correction=False).summary()
        for s in range(5)
    )
    header("Out of bag", "Ours", "Peer")
    row(
        "veteran, C-index",
        fits["c_index"].mean(),
        f"ranger {in_r(RANGER_SURVIVAL, rows=veteran).item():.3f}",
    )
    boston = read_table(args.data, "boston")
    # randomForestSRC's nodesize of 5 splits nodes of 10 or more rows.
    forest = rfv.fit(
        boston, "y", max_features=13, min_samples_split=10, n_estimators=1000, sampling="subsample"
    )
    top = rfv.importance(boston, forest, "permutation").sort("estimate", descending=True)["term"][
        :2
    ]
    theirs = in_r(SRC_BOSTON, rows=boston).item()
    row(
        f"Boston, MSE; on top: {', '.join(top)}",
        forest.summary()["mse"][0],
        f"randomForestSRC {theirs:.3f}",
    )


if __name__ == "__main__":
    data, rows = (str, None, "a folder of Parquet tables"), (int, 100_000, "the most rows a table")
    harness.run(__doc__, [tables, known_results], data=data, rows=rows)
