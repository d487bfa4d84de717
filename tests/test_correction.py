"""The corrected forest: when it is on, what it is made of, and what still works on it."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar.storage import arrow

import reference
from conftest import as_task, connect, mixed, numeric, same


def is_corrected(forest):
    return "correction" in forest.summary().columns


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"max_samples": 0.3, "min_samples_leaf": 5, "max_depth": 3}, True),
        ({"sampling": "bootstrap", "bias_correction": True}, True),
        ({"sampling": "none", "bias_correction": True}, True),
        ({"bias_correction": False}, False),
        ({"sampling": "bootstrap"}, False),
        ({"splitter": "random"}, False),
        ({"honest": True}, False),
        ({"max_samples": 0.5}, False),
    ],
)
def test_it_is_on_unless_a_published_forest_is_asked_for(options, expected):
    forest = numeric(80).rf.fit("y", n_estimators=4, **options)
    assert is_corrected(forest) == expected


def test_very_many_classes_get_a_plain_forest():
    rows = numeric(300).with_columns(y=pl.format("c{}", pl.int_range(300) % 51))
    assert not is_corrected(rows.rf.fit("y", n_estimators=2))
    with pytest.raises(ValueError, match="classes for bias_correction"):
        rows.rf.fit("y", bias_correction=True)


def test_the_summary_says_what_was_chosen_and_measures_the_estimate(train, forest):
    summary, scored = forest.summary(), train.rf.predict(forest, oob=True)
    assert summary["correction"][0].startswith("10 members: ")
    assert_allclose(summary["mse"], (scored["estimate"] - train["y"]).pow(2).mean(), rtol=1e-6)


def test_published_estimators_describe_the_plain_trees(train, new, forest, plain):
    for call in (
        lambda f: new.rf.predict_se(f, calibrate=False),
        lambda f: new.rf.predict_se(f, method="matched"),
        lambda f: new.rf.predict(f, aggregate="kerf"),
        lambda f: new.rf.average(f, calibrate=False),
        lambda f: new.rf.forest_weights(f, train),
        lambda f: new.rf.kernel(f),
        lambda f: train.rf.error_curve(f),
    ):
        assert same(call(forest), call(plain))


@pytest.mark.parametrize("task", ["regression", "two classes"])
def test_the_estimate_is_the_members_mean_sum_of_stages(task):
    rows = mixed(500).with_columns(
        pl.col("y") + pl.col("x2") * (pl.col("x3") + (pl.col("colour") == "red")) * 2
    )
    forest, new = as_task(rows, task)[0].rf.fit("y", n_estimators=2), mixed(6, 1)
    header = json.loads(forest.to_arrow()["header"][0].as_py())
    stages = range(1, 1 + header["correction"]["n_stages"][0])
    total = sum(reference.leaf_field(forest, new, stage=stage) for stage in stages).mean(axis=0)
    expected = (
        header["roles"]["task"]["centre"] + total
        if task == "regression"
        else 1 / (1 + np.exp(-total))
    )
    assert_allclose(new.rf.predict(forest)[:, -1], expected)


@pytest.mark.parametrize(
    "effect",
    [
        pl.col("x2") * pl.col("x3"),
        pl.col("x2").cos() * pl.col("x3") * 2,
        pl.col("x2") * (pl.col("colour") == "red") * 2,
        (pl.col("flag") - 0.5) * pl.col("colour").is_in(["red", "blue"]) * 3,
        pl.col("x1").is_null() * pl.col("x3") * 2,
    ],
    ids=str,
)
def test_a_pair_of_features_is_learnt_nearly_whole(effect):
    train, new = (mixed(1000, seed).with_columns(pl.col("y") + effect) for seed in (0, 1))
    without = mixed(1000, 1).rf.evaluate(mixed(1000).rf.fit("y", n_estimators=2))["mse"][0]
    assert new.rf.evaluate(train.rf.fit("y", n_estimators=2))["mse"][0] < without + 0.08


def test_a_mean_of_differences_is_a_difference_of_means(case):
    _, new, forest, one = case
    green = new.with_columns(colour=pl.lit("green"))
    mean = new.rf.contrast(forest, against={"colour": "green"}, average=True, **one)["estimate"]
    each = new.rf.contrast(forest, green, **one)
    assert_allclose(
        mean, np.subtract(*(r.rf.average(forest, **one)["estimate"] for r in (new, green)))
    )
    assert_allclose(mean, each["estimate"].mean(), atol=each["std_error"].mean())
    assert set(each.filter(colour="green")["std_error"]) == {0}


@pytest.mark.parametrize("task", ["two classes", "three classes"])
def test_a_set_holds_the_likeliest_classes(task, train, new):
    forest = as_task(train, task)[0].rf.fit("y", n_estimators=2)
    scored = new.rf.predict_interval(forest, conf_level=0.99)
    assert scored.columns[-2:] == ["predicted_class", "pred_set"]
    assert scored["pred_set"].list.first().equals(scored["predicted_class"])
    narrow = new.rf.predict_interval(forest, conf_level=0.5)["pred_set"].list.len()
    assert set(narrow) == {1} and scored["pred_set"].list.len().max() > 1
    assert_allclose(new.rf.average(forest).select("^estimate.*$").sum_horizontal(), 1)
    con = connect(forest, t=new)
    found = con.sql("FROM rf_predict_interval('m', 't', conf_level := 0.99)")
    assert found.pl()["pred_set"].to_list() == scored["pred_set"].to_list()
    with pytest.raises(ValueError, match="bias_correction=True"):
        new.rf.predict_interval(as_task(train, task)[0].rf.fit("y", honest=True, n_estimators=4))


CELLS = st.sampled_from([0.0, 1.0, 1.0, -2.5, 1e-300, 1e300, -1.7e308, np.inf, -np.inf, None])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["a", "b", None])), min_size=4, max_size=40),
    st.sampled_from(["regression", "two classes", "three classes", "several targets"]),
)
def test_any_small_table_gives_ordered_finite_intervals(cells, task):
    features = pl.DataFrame(cells, {"a": float, "b": float, "c": str}, orient="row")
    rows = numeric(len(cells)).with_columns(y=(pl.int_range(pl.len()) % 3 - 1) * 2.5)
    rows, options = as_task(rows, task)
    rows = rows.drop("^x.*$").hstack(features).with_columns(d=pl.int_range(pl.len()))
    forest = rows.rf.fit(**{"target": "y"} | options, n_estimators=4)
    new = pl.concat([rows, rows.with_columns(pl.col("a", "b").reverse(), d=pl.col("d") * 10**15)])
    scored = new.rf.predict_se(forest)
    assert same(new.rf.predict_se(rfv.Forest.from_arrow(forest.to_arrow())), scored)
    for result in scored, new.rf.average(forest), new.rf.contrast(forest, to={"a": 3.0}):
        low, middle, high = (
            result.select(f"^{n}.*$").to_numpy() for n in ("conf_low", "estimate", "conf_high")
        )
        assert np.isfinite([low, high]).all() and (low <= middle).all() and (middle <= high).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c["spans"].pop(),
        lambda c: c["spans"][0]["knots"].reverse(),
        lambda c: c["spans"][0]["stand_ins"].pop(),
        lambda c: c["spans"][4].update(stand_ins=[99.0] * 16),
        lambda c: c["outputs"][0]["means"]["adjustment"].pop(),
        lambda c: c["outputs"][0]["means"].update(factor="AAAA"),
        lambda c: c["outputs"][0]["points"].update(to_noise=-1),
        lambda c: c["n_stages"].pop(),
        lambda c: c.update(n_members=7),
    ],
)
def test_a_damaged_correction_is_refused(forest, change, monkeypatch):
    def damaged(*given):
        header = json.loads(write_header(*given))
        change(header["correction"])
        return json.dumps(header)

    write_header = arrow.write_header
    monkeypatch.setattr(arrow, "write_header", damaged)
    with pytest.raises(rfv.errors.StoredForestError):
        rfv.Forest.from_arrow(forest.to_arrow())
