"""`monotone=` holds for the final estimate."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polars_rfvar as rfv

from conftest import as_task, connect, mixed, numeric, same

OPTIONS = {
    "bias_correction": st.booleans(),
    "honest": st.booleans(),
    "weights": st.just("w"),
    "cluster": st.just("g"),
    "sampling": st.just("bootstrap"),
    "splitter": st.just("random"),
}
WAYS = st.sampled_from([-1, 1])


def steps_along(rows, forest, feature, **options):
    grid = pl.DataFrame({feature: np.linspace(-4, 4, 150)})
    crossed = rows.drop(feature).join(grid, how="cross", maintain_order="left_right")
    return np.diff(
        crossed.rf.predict(forest, **options)["estimate"].to_numpy().reshape(len(rows), -1)
    )


@settings(max_examples=40)
@given(
    st.sampled_from(["regression", "two classes"]),
    st.fixed_dictionaries({"x1": WAYS}, optional={"x0": WAYS, "x2": WAYS}),
    st.fixed_dictionaries({}, optional=OPTIONS),
    st.integers(20, 400),
    st.floats(-3, 3),
)
def test_the_estimate_never_turns_back(task, ways, options, n_rows, crossing):
    x0, x1 = pl.col("x0"), pl.col("x1").fill_null(2)
    rows = mixed(n_rows, n_rows).with_columns(
        pl.col("y") + crossing * (x0 * x1 + (3 * x1).sin() * pl.col("flag")),
        w=pl.col("x0").exp(),
        g=pl.int_range(n_rows) // 2,
    )
    features = ["x0", "x1", "x2", "colour", "flag"]
    forest = as_task(rows, task)[0].rf.fit("y", features, monotone=ways, n_estimators=10, **options)
    forest = rfv.Forest.from_arrow(forest.to_arrow())
    new = mixed(12, 1).with_columns(pl.when(pl.col("x3") > -0.5).then(pl.col("x0", "x2", "colour")))
    label = {"label": True} if forest.classes else {}
    for feature, way in ways.items():
        assert (way * steps_along(new, forest, feature, **label)).min() >= 0
    curve = new.rf.partial_dependence(forest, "x1", grid=np.linspace(-3, 3, 7), **label)
    assert (ways["x1"] * curve["estimate"].diff()).min() >= -1e-12


@pytest.mark.parametrize("labels", [("a", "b"), ("b", "a")])
@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_the_direction_is_of_the_second_class(train, new, labels, criterion):
    rows = train.with_columns(y=pl.Series(labels).gather((train["y"] > 0).cast(int)))
    way = 1 if labels[1] == "b" else -1
    forest = rows.rf.fit("y", monotone={"x0": way}, criterion=criterion, n_estimators=20)
    for options in {}, {"method": "matched"}:
        ends = [new.with_columns(x0=x).rf.predict_se(forest, label="b", **options) for x in (-2, 2)]
        assert way * (ends[1]["estimate"] - ends[0]["estimate"]).mean() > 0.6


def test_a_true_direction_costs_no_accuracy_where_features_interact():
    truth = 3 * (pl.col("x0") / 2).exp() * (1 + pl.col("x1").tanh())
    rows, new = numeric(1500).with_columns(y=truth + pl.col("x3")).drop("x3"), numeric(1000, 1)
    free, bound = (
        new.rf.predict(rows.rf.fit("y", n_estimators=2, monotone=ways))
        .select((pl.col("estimate") - truth).abs().mean())
        .item()
        for ways in (None, {"x0": 1, "x1": 1})
    )
    assert bound < 1.25 * free


def test_a_missing_value_may_lie_above_or_below_the_rest():
    for shift in -9, 9:
        rows = mixed(400).with_columns(pl.col("y") + shift * pl.col("x1").is_null())
        for corrected in True, False:
            forest = rows.rf.fit(
                "y", monotone={"x1": 1}, n_estimators=20, bias_correction=corrected
            )
            found = rows.rf.contrast(forest, to={"x1": None}, against={"x1": 0}, average=True)
            assert abs(found["estimate"][0] - shift) < 1.5


def test_sql_takes_a_struct(train, forest):
    con = connect(forest, t=train)
    con.execute("FROM rf_fit('up', 't', 'y', monotone := {'X2': -1}, n_estimators := 4)").fetchall()
    expected = train.rf.predict(train.rf.fit("y", monotone={"x2": -1}, n_estimators=4))
    assert same(con.sql("FROM rf_predict('up', 't')").pl(), expected)


@pytest.mark.parametrize(
    ("task", "ways", "message"),
    [
        ("regression", {"X0": 1}, "Did you mean 'x0'"),
        ("regression", {"x0": 2}, "from -1 to 1"),
        ("regression", ["x0"], "must map features"),
        ("regression", {"colour": 1}, "category 'colour' has none"),
        ("three classes", {"x0": 1}, "needs two classes"),
        ("survival", {"x0": 1}, "monotone is for"),
        ("several targets", {"x0": 1}, "monotone is for"),
    ],
)
def test_what_has_no_direction_is_refused(train, task, ways, message):
    rows, options = as_task(train, task)
    with pytest.raises(rfv.errors.RfvarError, match=message):
        rows.rf.fit(**{"target": "y"} | options, monotone=ways)


def test_refits_keep_the_direction_and_kerf_is_refused(train):
    forest = train.rf.fit("y", monotone={"x0": -1}, n_estimators=20, bias_correction=False)
    found = train.rf.importance_ci(forest, n_resamples=4, replicates=True)
    assert found["replicates"][0].max() < 0.1
    assert train.rf.importance(forest, "corrected_impurity").height == 6
    with pytest.raises(ValueError, match="undo"):
        train.rf.predict(forest, aggregate="kerf")
