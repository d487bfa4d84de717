"""Regression on several targets. What every task must do is tested through `case`."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import connect, mixed, numeric, same

BOTH = ["a", "b"]


def two(n_rows, seed=0):
    """`a` follows x0 and `b` follows x2, on a far larger scale."""
    rows, noise = mixed(n_rows, seed).drop("y"), numeric(n_rows, seed + 50)
    return rows.with_columns(
        a=2 * pl.col("x0") + noise["x0"], b=1e6 * (2 * pl.col("x2") + noise["x1"])
    )


@pytest.fixture(scope="module")
def forest():
    return two(400).rf.fit(BOTH, n_estimators=100)


def test_outputs_are_suffixed_and_label_picks_one(forest):
    new = two(20, 1)
    scored = new.rf.predict_se(forest)
    stems = ["estimate", "std_error", "conf_low", "conf_high"]
    assert scored.columns == new.columns + [f"{stem}_{name}" for name in BOTH for stem in stems]
    assert (forest.target, forest.task, forest.classes) == (BOTH, "regression", [])
    for verb in new.rf.predict_se, new.rf.average:
        picked = verb(forest, label="b").select(stems)
        assert picked.rows() == verb(forest).select(f"{stem}_b" for stem in stems).rows()
    ranges = new.rf.predict_interval(forest).rf.predict_quantiles(forest, two(400), 0.5)
    picked = new.rf.predict_interval(forest, label="b").rf.predict_quantiles(
        forest, two(400), 0.5, label="b"
    )
    assert (
        picked["pred_low", "quantile_0.5"].rows() == ranges["pred_low_b", "quantile_0.5_b"].rows()
    )
    assert_allclose(np.diag(new.rf.covariance(forest, label="b")), scored["std_error_b"] ** 2)


@given(st.integers(0, 999), st.integers(8, 48), st.integers(1, 4), st.booleans())
def test_a_split_has_the_most_standardised_gain(seed, n_rows, n_targets, weighted):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(n_rows, 3)), rng.uniform(0.2, 1, n_rows) ** weighted
    y = rng.standard_t(3, (n_rows, n_targets)) * 10.0 ** rng.integers(-6, 6, n_targets)
    names = [f"y{j}" for j in range(n_targets)]
    rows = pl.DataFrame(np.column_stack([x, w, y]), [*"pqrw", *names], orient="row")
    forest = rows.rf.fit(names, weights="w", n_estimators=1, max_depth=1, sampling="none")
    z = y - np.average(y, axis=0, weights=w)
    z /= np.sqrt(np.average(z**2, axis=0, weights=w))

    def gain(left):
        return sum(((w[side] @ z[side]) ** 2).sum() / w[side].sum() for side in (left, ~left))

    root, *leaves = forest.nodes.to_pylist()
    left = x[:, "pqr".index(root["feature"])] <= root["threshold"]
    best = max(gain(column <= cut) for column in x.T for cut in np.sort(column)[:-1])
    assert_allclose(gain(left), best, rtol=1e-4)
    for leaf, side in zip(leaves, (left, ~left), strict=True):
        assert_allclose(leaf["values"], np.average(y[side], axis=0, weights=w[side]))
    impurity = rows.rf.importance(forest, "impurity")["estimate"].sum()
    assert_allclose(impurity, gain(left) / w.mean() / n_targets)


def test_variances_are_the_published_formula_for_each_target(forest):
    new = two(5, 1)
    trees = np.array(
        [[leaf["values"] for leaf in t] for t in reference.leaves_reached(forest, new)]
    )
    scored = new.rf.predict_se(forest, calibrate=False)
    for index, name in enumerate(BOTH):
        assert_allclose(scored[f"estimate_{name}"], trees[:, :, index].mean(axis=0))
        expected = [reference.matched(t, None, 2) for t in trees[:, :, index].T]
        assert_allclose(scored[f"variance_{name}"], expected)


@pytest.mark.parametrize("options", [{}, {"bias_correction": False}])
def test_each_target_follows_its_own_units(options):
    rows, new = two(300), two(50, 1)
    moved = rows.with_columns(b=pl.col("b") / 3.7e9 + 12).reverse()
    first, second = (r.rf.fit(BOTH, n_estimators=40, **options) for r in (rows, moved))
    one, other = new.rf.predict_se(first), new.rf.predict_se(second)
    assert_allclose(other["estimate_b"], one["estimate_b"] / 3.7e9 + 12)
    assert_allclose(other["std_error_b"], one["std_error_b"] / 3.7e9, rtol=1e-5)
    assert_allclose(other["std_error_a"], one["std_error_a"], rtol=1e-5)
    assert_allclose(rows.rf.importance(first)["estimate"], moved.rf.importance(second)["estimate"])


@pytest.mark.parametrize(
    "kind", ["permutation", "forest_permutation", "conditional", "impurity", "corrected_impurity"]
)
def test_neither_target_dominates_importance(forest, kind):
    found = dict(two(400).rf.importance(forest, kind).select("term", "relative").iter_rows())
    assert min(found.pop("x0"), found.pop("x2")) > 0.7 and max(found.values()) < 0.25


def test_a_copy_of_a_target_changes_no_estimate_much_and_an_id_earns_nothing():
    rows = numeric(600).with_columns(z=-3 * pl.col("y"), id=pl.format("r{}", pl.int_range(600)))
    both, alone = rows.rf.fit(["y", "z"]), rows.drop("z").rf.fit("y")
    assert_allclose(both.summary()["rmse_y"], alone.summary()["rmse"], rtol=0.02)
    assert_allclose(
        rows.rf.importance(both)["estimate"][0],
        rows.rf.importance(alone)["estimate"][0] / rows["y"].var(),
        rtol=0.1,
    )
    assert rows.rf.importance(both, "impurity", normalize=True)["estimate"][-1] < 0.01


def test_a_category_that_matters_to_one_target_is_found():
    rows = two(600).with_columns(b=pl.col("b") + 6e6 * pl.col("colour").is_in(["red", "blue"]))
    curve = rows.rf.partial_dependence(rows.rf.fit(BOTH), "colour", grid=["grey", "red"])
    assert 5e6 < curve["estimate_b"].diff()[1] < 7e6 and abs(curve["estimate_a"].diff()[1]) < 0.3


def test_plain_ranges_quantiles_and_weights():
    train, new = two(400), two(2000, 1)
    forest = train.rf.fit(BOTH, n_estimators=100, bias_correction=False)
    scored = new.rf.predict_interval(forest, conf_level=0.9).rf.predict_quantiles(
        forest, train, [0.503, 0.107]
    )
    weights = new[:1].rf.forest_weights(forest, train)
    for name in BOTH:
        assert (
            0.86
            < scored[name]
            .is_between(scored[f"pred_low_{name}"], scored[f"pred_high_{name}"])
            .mean()
            < 0.94
        )
        behind = train[name][weights["train_row"]]
        assert_allclose((behind * weights["weight"]).sum(), scored[f"estimate_{name}"][0])
        for level in 0.107, 0.503:
            expected = np.quantile(behind, level, weights=weights["weight"], method="inverted_cdf")
            assert scored[f"quantile_{level}_{name}"][0] == expected


def test_a_row_needs_every_target_and_a_constant_one_is_harmless():
    rows = two(200).with_columns(pl.when(pl.int_range(200) >= 7).then("b"), c=5)
    with pytest.warns(rfv.errors.DataWarning, match="7 rows with a missing 'b'"):
        forest = rows.rf.fit([*BOTH, "c"], n_estimators=20)
    scored = rows.rf.predict_se(forest, oob=True)
    assert scored.select("estimate_c", "std_error_c").unique().rows() == [(5, 0)]
    assert forest.summary()["r_squared_a"][0] > 0.5


def test_sql_fits_them():
    con = connect(two(9).rf.fit("a", n_estimators=2), t=two(200))
    fitted = con.sql(
        "SELECT target, features FROM rf_fit('m', 't', ['A', 'b'], ['x0', 'x2'], n_estimators := 9)"
    )
    assert fitted.fetchall() == [("a, b", ["x0", "x2"])]
    expected = two(200).rf.predict_interval(two(200).rf.fit(BOTH, ["x0", "x2"], n_estimators=9))
    assert same(con.sql("FROM rf_predict_interval('m', 't')").pl(), expected)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([], {}, "must be a column's name"),
        (["a", "a"], {}, "repeat a column"),
        (["a", "c"], {}, "lacks the target column 'c'"),
        (["a", "colour"], {}, "'colour' has dtype String.*needs numbers"),
        (BOTH, {"features": ["x0", "b"]}, "'b' is the target"),
        (BOTH, {"event": "flag"}, "for regression"),
        (BOTH, {"task": "classification"}, "for regression"),
    ],
)
def test_targets_that_cannot_be_fitted(target, options, message):
    with pytest.raises(rfv.errors.RfvarError, match=message):
        two(30).rf.fit(target, **options)
