"""Estimators against naive formulas, and against simulation."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import as_task, numeric

METHODS = [
    ("matched", {}, partial(reference.matched, size=2)),
    ("matched", {"group_size": 4}, partial(reference.matched, size=4)),
    ("little_bags", {"sampling": "little_bags"}, partial(reference.little_bags, size=2)),
    ("mentch_hooker", {"sampling": "anchored"}, partial(reference.mentch_hooker, size=10)),
    *(
        (name, {"sampling": sampling}, getattr(reference, name))
        for name in ("jackknife", "infinitesimal_jackknife", "balanced")
        for sampling in ("bootstrap", "subsample")
    ),
]


@pytest.mark.parametrize("n_rows", [40, 150])  # fewer rows than trees, and more
@pytest.mark.parametrize(("method", "options", "formula"), METHODS)
def test_uncalibrated_methods_are_the_published_formulas(method, options, formula, n_rows):
    forest, points = (
        numeric(n_rows).rf.fit("y", n_estimators=80, bias_correction=False, **options),
        numeric(8, seed=1),
    )
    counts = reference.inbag_counts(forest, n_rows)
    expected = np.array([formula(t, counts) for t in reference.leaf_field(forest, points).T])
    scored = points.rf.predict_se(forest, method=method, calibrate=False)
    assert_allclose(scored["variance"], expected, rtol=1e-9, atol=1e-12)
    assert scored["std_error"].is_null().to_list() == list(expected < 0)
    assert (points.rf.predict_se(forest, method=method)["std_error"] > 0).all()


@pytest.mark.parametrize(("method", "options", "formula"), METHODS)
def test_methods_apply_to_each_class(method, options, formula):
    rows, _ = as_task(numeric(100), "three classes")
    forest, points = (
        rows.rf.fit("y", n_estimators=80, min_samples_leaf=10, bias_correction=False, **options),
        rows.head(4),
    )
    shares = [
        [sum(c["share"] for c in leaf["classes"] if c["label"] == "class 1") for leaf in tree]
        for tree in reference.leaves_reached(forest, points)
    ]
    expected = [formula(t, reference.inbag_counts(forest, 100)) for t in np.array(shares, float).T]
    scored = points.rf.predict_se(forest, method=method, calibrate=False)
    assert_allclose(scored["variance_class 1"], expected, rtol=1e-9, atol=1e-12)
    assert_allclose(scored.select(pl.sum_horizontal("^estimate_.*$")).to_series(), 1)


def test_the_jackknife_leaves_out_whole_clusters():
    rows = numeric(120).with_columns(g=pl.int_range(120) // 4)
    forest = rows.rf.fit("y", cluster="g", sampling="bootstrap", n_estimators=50)
    counts = reference.inbag_counts(forest, 120)[:, ::4]
    expected = [reference.jackknife(t, counts) for t in reference.leaf_field(forest, rows[:5]).T]
    assert_allclose(rows[:5].rf.predict_se(forest, calibrate=False)["variance"], expected)


@pytest.mark.parametrize("aggregate", ["mean", "kerf"])
def test_weighted_trees_are_linearised(train, new, aggregate):
    forest = train.with_columns(w=pl.col("x2").exp()).rf.fit(
        "y", weights="w", min_samples_leaf=4, n_estimators=40, bias_correction=False
    )
    t, weight, size = (
        reference.leaf_field(forest, new[:6], name) for name in ("value", "weight", "size")
    )
    weight = weight * size if aggregate == "kerf" else weight
    estimate = (weight * t).sum(axis=0) / weight.sum(axis=0)
    linear = weight * (t - estimate) / weight.mean(axis=0)
    scored = new[:6].rf.predict_se(forest, calibrate=False, aggregate=aggregate)
    assert_allclose(scored["estimate"], estimate)
    assert_allclose(scored["variance"], [reference.matched(e, None, 2) for e in linear.T])


def test_out_of_bag_results_use_only_trees_that_missed_the_row(train):
    forest = train.rf.fit("y", n_estimators=6, bias_correction=False)
    t = np.ma.array(
        reference.leaf_field(forest, train), mask=reference.inbag_counts(forest, 400) > 0
    )
    scored = train.reverse().lazy().rf.predict_se(forest, oob=True).collect().reverse()
    assert_allclose(scored["estimate"], t.mean(axis=0))
    assert_allclose(forest.summary()["mse"], ((scored["estimate"] - train["y"]) ** 2).mean())


def simulate(score, draw=lambda seed: numeric(300, seed), n_sets=50, **options):
    """Return the coverage of the mean estimate, and the mean standard error over the true one."""
    results = [
        score(
            rfv.fit(draw(seed), "y", n_estimators=300, seed=seed, bias_correction=False, **options)
        )
        for seed in range(n_sets)
    ]
    estimate, error, low, high = (
        np.array([r[:, column] for r in results]) for column in range(-4, 0)
    )
    mean = estimate.mean(axis=0)
    return np.mean((low <= mean) & (mean <= high)), np.mean(error / estimate.std(axis=0, ddof=1))


POINTS = numeric(120, seed=999)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_samples": 0.5},
        {"sampling": "bootstrap"},
        {"sampling": "little_bags", "honest": True},
        {"max_depth": 0},
    ],
)
def test_default_intervals_cover(options):
    coverage, ratio = simulate(POINTS.rf.predict_se, **options)
    assert 0.91 < coverage < 0.99 and 0.85 < ratio < 1.25


@pytest.mark.slow
def test_clustered_intervals_cover_only_when_told_of_the_clusters():
    def draw(seed):
        clusters = numeric(60, seed).select("x0", "x1", effect=2 * pl.col("x2"), g=pl.int_range(60))
        return pl.concat([clusters] * 6).with_columns(
            y=pl.col("x0") + pl.col("effect") + numeric(360, seed + 500)["x3"]
        )

    assert 0.91 < simulate(POINTS.rf.predict_se, draw, features=["x0", "x1"], cluster="g")[0] < 0.98
    assert simulate(POINTS.rf.predict_se, draw, features=["x0", "x1"])[0] < 0.8


@pytest.mark.slow
def test_averages_and_contrasts_cover():
    groups, moved = (
        POINTS.with_columns(g=pl.int_range(120) // 30),
        POINTS.with_columns(pl.col("x0") + 0.5),
    )
    assert 0.91 < simulate(lambda forest: groups.rf.average(forest, "g"), n_sets=100)[0] < 0.98
    assert 0.91 < simulate(lambda forest: moved.rf.contrast(forest, POINTS))[0] < 0.98


def test_prediction_intervals_hold_new_outcomes_and_follow_the_noise():
    rows = numeric(8000).select(
        "x0", "x1", y=pl.col("x0") + pl.col("x2") * (1 + 3 * (pl.col("x1") > 0))
    )
    scored = rows[2000:].rf.predict_interval(
        rows[:2000].rf.fit("y", n_estimators=200, bias_correction=False), conf_level=0.9
    )
    by_noise = (
        scored.group_by(pl.col("x1") > 0)
        .agg(
            held=pl.col("y").is_between("pred_low", "pred_high").mean(),
            width=(pl.col("pred_high") - pl.col("pred_low")).mean(),
        )
        .sort("x1")
    )
    assert_allclose(by_noise["held"], 0.9, atol=0.03)
    assert by_noise["width"][1] > 3 * by_noise["width"][0]


def test_the_summary_says_how_many_trees_would_settle_the_errors():
    reports = pl.concat(
        numeric(300).rf.fit("y", n_estimators=n, bias_correction=False).summary()
        for n in (2, 29, 200, 2000)
    )
    assert reports["std_error_noise"].is_sorted(descending=True)
    assert reports["enough_trees"].to_list() == [False, False, False, True]
    assert 200 < reports["suggested_n_estimators"][2] < 2000


def test_intervals_cover_when_a_prediction_rests_on_few_rows():
    assert 0.91 < simulate(POINTS.rf.predict_se, features="x0")[0] < 0.98
