"""Averages, contrasts, partial dependence, covariance and resampling."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import mixed, numeric, same


def test_a_plain_average_is_the_mean_prediction(plain_case):
    _, new, forest, one = plain_case
    rows = new.with_columns(w=pl.col("x2").exp())
    scored = rows.rf.predict(forest, **one).group_by("colour", "flag")
    expected = scored.agg(
        pl.col("estimate").mean(), weighted=pl.col("estimate").dot("w") / pl.col("w").sum()
    ).sort("colour", "flag")
    assert_allclose(
        rows.rf.average(forest, ["colour", "flag"], **one)["estimate"],
        expected["estimate"],
        atol=1e-12,
    )
    assert_allclose(
        rows.rf.average(forest, ["colour", "flag"], weights="w", **one)["estimate"],
        expected["weighted"],
        atol=1e-12,
    )


def test_sums_take_their_variance_from_each_trees_sum(new, forest):
    other = new.with_columns(pl.col("x0") + 1)
    t, moved = reference.leaf_field(forest, new), reference.leaf_field(forest, other)
    for result, by_tree in [
        (new.rf.average(forest, calibrate=False), t.mean(axis=1, keepdims=True)),
        (other.rf.contrast(forest, new, calibrate=False), moved - t),
        (
            other.rf.contrast(forest, new, average=True, calibrate=False),
            (moved - t).mean(axis=1, keepdims=True),
        ),
    ]:
        assert_allclose(result["estimate"], by_tree.mean(axis=0), atol=1e-12)
        assert_allclose(
            result["variance"], [reference.matched(e, None, 2) for e in by_tree.T], atol=1e-12
        )


def test_averages_ignore_order_batches_and_laziness(forest):
    rows = mixed(70_000, seed=3).with_columns(
        g=pl.when(pl.col("x3") < 1).then(pl.col("x2").round())
    )
    eager = rows.rf.average(forest, "g")
    assert eager["g"].null_count() == 1 and eager["g"].n_unique() == len(eager)
    assert same(rows.reverse().lazy().rf.average(forest, "g", n_jobs=1), eager)
    assert same(rows.head(0).rf.average(forest, "g"), eager.head(0))
    assert rows.head(0).rf.average(forest)["estimate"].to_list() == [None]


def test_a_plain_contrast_is_the_difference_of_predictions(plain_case):
    _, new, forest, one = plain_case
    other = new.with_columns(colour=pl.lit("green"))
    result = new.rf.contrast(forest, other, **one)
    assert_allclose(
        result["estimate"],
        new.rf.predict(forest, **one)["estimate"] - other.rf.predict(forest, **one)["estimate"],
        atol=1e-12,
    )
    assert set(result.filter(colour="green")["std_error"]) == {0}
    assert same(new.lazy().rf.contrast(forest, other.lazy(), **one).collect(), result)
    assert_allclose(
        new.rf.contrast(forest, other, by="flag", **one)["estimate"],
        result.group_by("flag").agg(pl.mean("estimate")).sort("flag")["estimate"],
    )


def test_partial_dependence_averages_over_the_rows(case):
    _, new, forest, one = case
    result = new.rf.partial_dependence(forest, "x0", grid=[-1, 0.5], **one)
    assert same(result[1].drop("x0"), new.with_columns(x0=0.5).rf.average(forest, **one))
    assert new.rf.partial_dependence(forest, "colour")["colour"].to_list() == [
        "blue",
        "green",
        "grey",
        "red",
    ]
    assert len(new.lazy().rf.partial_dependence(forest, "x1", grid=7)) == 7


def test_the_covariance_is_consistent_with_the_other_verbs(case):
    _, new, forest, one = case
    matrix = new.rf.covariance(forest, **one).to_numpy()
    assert_allclose(
        matrix.diagonal(), new.rf.predict_se(forest, **one)["std_error"] ** 2, atol=1e-15
    )
    assert_allclose(matrix[:9, :9], new[:9].rf.covariance(forest, **one), atol=1e-12)
    assert np.linalg.eigvalsh(matrix).min() > -1e-10


def test_the_covariance_implies_the_variance_of_a_mean():
    points = numeric(100, seed=999)
    forests = [
        numeric(300, seed).rf.fit("y", n_estimators=200, bias_correction=False)
        for seed in range(60)
    ]
    true = np.var([points.rf.predict(forest)["estimate"].mean() for forest in forests], ddof=1)
    assert (
        0.6
        < np.mean([points.rf.covariance(forest).to_numpy().mean() for forest in forests]) / true
        < 1.6
    )


def test_the_jackknife_of_a_mean_is_exact(train):
    result = train.rf.resample(pl.col("y").mean(), "jackknife")
    assert result["term"].to_list() == ["y"]
    assert_allclose(result["std_error"] ** 2, train["y"].var() / 400, rtol=1e-10)


@pytest.mark.parametrize("method", ["bootstrap", "delete_d", "jackknife"])
def test_resampling_clusters_undoes_copied_rows(method):
    rows = numeric(100).with_row_index("g")
    result = pl.concat([rows] * 5).rf.resample(
        lambda part: part["y"].mean(), method, cluster="g", n_resamples=600
    )
    assert_allclose(result["std_error"], rows["y"].std() / 10, rtol=0.08)


def test_a_statistic_may_refit_a_forest_and_name_its_terms(train, new):
    def predictions(part):
        return dict(
            zip(
                "ab",
                new[:2].rf.predict(rfv.fit(part, "y", n_estimators=20, bias_correction=False))[
                    "estimate"
                ],
                strict=True,
            )
        )

    result = train.rf.resample(
        predictions, "delete_d", n_resamples=10, replicates=True, interval="quantile"
    )
    assert result["estimate"].to_list() == list(predictions(train).values())
    assert (result["std_error"] > 0).all() and set(result["replicates"].list.len()) == {10}


def test_dependence_on_two_features_by_group_is_an_average_at_each_point(case):
    _, new, forest, one = case
    grid = {"x0": [-1.0, 0.5], "colour": ["red", None]}
    found = new.lazy().rf.partial_dependence(forest, list(grid), "flag", grid=grid, **one)
    assert found.columns[:3] == ["flag", "x0", "colour"] and found.height == 8
    for (x0, colour), part in found.group_by("x0", "colour"):
        rows = new.with_columns(x0=x0, colour=pl.lit(colour, pl.String))
        assert same(part.drop("x0", "colour"), rows.rf.average(forest, "flag", **one))


def test_the_default_grid_ends_with_the_null_level(new, forest):
    rows = new.with_columns(pl.when(pl.col("colour") != "red").then("colour"))
    assert rows.rf.partial_dependence(forest, "colour")["colour"].to_list() == [
        "blue",
        "green",
        "grey",
        None,
    ]
    for own in rows, rows.with_columns(pl.col("x1").fill_null(np.nan)):
        assert own.rf.partial_dependence(forest, "x1")["x1"].is_null().arg_true().to_list() == [20]
    assert rows.rf.partial_dependence(forest, ["x0", "x2"]).null_count().row(0)[:2] == (0, 0)


def test_the_default_grid_spans_a_feature_that_is_mostly_zero():
    rng = np.random.default_rng(0)
    refund = (rng.random(3000) < 0.015) * rng.uniform(100, 1000, 3000)
    rows = pl.DataFrame({"refund": refund, "y": 5 * (refund > 0) + rng.normal(size=3000)})
    curve = rows.rf.partial_dependence(rows.rf.fit("y", n_estimators=2), "refund")
    assert curve["refund"].is_sorted() and curve["refund"].n_unique() == 20
    assert curve["refund"][0] == 0 and curve["refund"][-1] > 900
    assert abs(curve["estimate"][1:].mean() - curve["estimate"][0] - 5) < 0.5


@pytest.mark.parametrize(
    ("feature", "options", "message"),
    [
        (["x0", "x1", "x2"], {}, "one feature or two"),
        (["x0", "x0"], {}, "one feature or two"),
        (["x0", "x1"], {"grid": [1, 2]}, "grid names each"),
        (["x0", "x1"], {"grid": {"x2": 3}}, "key of grid"),
        (["x0", "x2"], {"grid": 150}, "points in the grid"),
        ("flag", {"by": "flag"}, "cannot be in by"),
    ],
)
def test_a_grid_that_makes_no_sense(new, forest, feature, options, message):
    with pytest.raises(rfv.errors.RfvarError, match=message):
        new.rf.partial_dependence(forest, feature, **options)
