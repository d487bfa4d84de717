"""The paired difference between two forests."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

from conftest import as_task, connect, mixed, numeric, roles_of, same

PLAIN = {"n_estimators": 60, "bias_correction": False}


def test_it_is_the_difference_of_each_measure(case):
    rows, new, forest, _ = case
    features = None if "treated" in rows.columns else ["x0", "x2"]  # for the same centring
    other = rows.rf.fit(forest.target, features, **PLAIN, **roles_of(rows))
    found = new.rf.compare(forest, other, n_resamples=10)
    first, second = (new.rf.evaluate(own).drop("n_rows") for own in (forest, other))
    assert found["term"].to_list() == first.columns and (found["std_error"] > 0).all()
    assert_allclose(found["estimate"], (first - second).row(0), atol=1e-12)
    assert same(new.reverse().lazy().rf.compare(forest, other, n_resamples=10), found)
    first, second = (own.summary().select(first.columns) for own in (forest, other))
    out_of_bag = rows.rf.compare(forest, other, n_resamples=10)["estimate"]
    assert_allclose(out_of_bag, (first - second).row(0), atol=1e-12)
    assert rows.rf.compare(forest, forest, n_resamples=3)[:, 1:].unpivot()["value"].eq(0).all()


@pytest.mark.parametrize("size", [1, 10])
def test_the_error_is_that_of_paired_rows_or_clusters(new, forest, plain, size):
    rows = pl.concat([new.with_row_index("g")] * size)
    one, two = ((new.rf.predict(own)["estimate"] - new["y"]) ** 2 for own in (forest, plain))
    found = rows.rf.compare(forest, plain, cluster="g").filter(term="mse")
    assert_allclose(found["std_error"][0], (one - two).std() / 150**0.5, rtol=0.12)


def test_a_forests_own_clusters_and_weights_are_used(train, new):
    extra = {"g": pl.int_range(pl.len()) // 5, "w": pl.col("x2").exp()}
    rows, test = train.with_columns(**extra), new.with_columns(**extra)
    first, second = (
        rows.rf.fit("y", ["x0"], **PLAIN),
        rows.rf.fit("y", cluster="g", weights="w", **PLAIN),
    )
    found = test.rf.compare(first, second, n_resamples=20)
    assert same(found, test.rf.compare(first, second, cluster="g", n_resamples=20))
    one, two = ((test.rf.predict(own)["estimate"] - test["y"]) ** 2 for own in (first, second))
    assert_allclose(
        found.filter(term="mse")["estimate"][0], np.average(one - two, weights=test["w"])
    )
    with pytest.warns(UserWarning, match="no column 'g'"):
        test.drop("g").rf.compare(first, second, n_resamples=2)


@pytest.mark.slow
def test_intervals_hold_the_two_forests_true_difference():
    large, held = numeric(10_000, 999), []
    for seed in range(50):
        rows = numeric(200, seed)
        pair = [rows.rf.fit("y", min_samples_leaf=leaf, **PLAIN) for leaf in (1, 8)]
        truth = np.subtract(*(large.rf.evaluate(own)["mse"][0] for own in pair))
        for frame in rows, numeric(200, 100 + seed):
            found = frame.rf.compare(*pair, n_resamples=40).row(2, named=True)
            held.append((found["estimate"] - truth) / found["std_error"])
    assert np.mean(np.abs(held) < 1.96) >= 0.9 and 0.75 < np.std(held) < 1.15


def test_survival_is_measured_to_the_earlier_horizon(train, new):
    (rows, options), test = as_task(train, "survival"), as_task(new, "survival")[0]
    short, long = (rows.rf.fit("y", horizon=end, **options, **PLAIN) for end in (0.5, 2))
    assert test.rf.compare(short, long, n_resamples=2)["estimate"][1] == 0


def test_a_test_set_of_the_training_size_may_end_sooner(train):
    (rows, options), test = as_task(train, "survival"), as_task(mixed(400, 5), "survival")[0]
    forest, test = (
        rows.rf.fit("y", **options, **PLAIN),
        test.with_columns(pl.col("y") / 9, event=pl.col("y") < 2),
    )
    assert test.rf.compare(forest, forest, n_resamples=2).height == 2


def test_forests_that_always_agreed_may_still_differ(train, new):
    rows, test = (part.with_columns(y=pl.col("x3") > 2) for part in (train, new[:40]))
    pair = (rows.rf.fit("y", [name], min_samples_leaf=40, **PLAIN) for name in ("x0", "x2"))
    assert test.rf.compare(*pair, n_resamples=5).row(0)[:3] == ("error_rate", 0, 1 / 40)


def test_sql_names_the_other_forest(train, forest, plain):
    con = connect(forest, t=train)
    for other in plain, forest:
        rfv.register(con, {"other": other})
        found = con.sql("FROM rf_compare('m', 't', 'other', n_resamples := 9)").pl()
        assert same(found, train.rf.compare(forest, other, n_resamples=9))


def test_unfair_comparisons_are_refused(train, forest, plain):
    classifier = as_task(train, "two classes")[0].rf.fit("y", **PLAIN)
    with pytest.raises(ValueError, match="same outcome"):
        train.rf.compare(forest, classifier)
    with pytest.raises(ValueError, match="repeats training rows"):
        train[1:].rf.compare(forest, plain)
