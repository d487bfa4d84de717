"""Importance, its intervals, and the measures of error."""

from typing import get_args

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar.attribution import committee
from polars_rfvar.attribution.measures import Kind, out_of_bag
from polars_rfvar.fitting.training import require_training_rows
from polars_rfvar.inference.resampling import Plan
from polars_rfvar.model.samples import Samples
from polars_rfvar.parallel import SERIAL

import reference
from conftest import as_task, numeric, same


def by_term(result, column="estimate"):
    return dict(zip(result["term"], result[column], strict=True))


@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_finds_the_signal_and_leaves_the_forest_alone(case, kind):
    rows, new, forest, _ = case
    before = new.rf.predict_se(forest)
    result = rows.rf.importance(forest, kind)
    assert by_term(result, "relative")["x0"] == 1
    assert same(
        rows.reverse().rf.importance(rfv.Forest.from_arrow(forest.to_arrow()), kind, n_jobs=1),
        result,
    )
    intervals = rows.rf.importance_ci(forest, kind=kind, n_resamples=8)
    assert (
        intervals["estimate"].equals(result["estimate"])
        and by_term(intervals, "conf_low")["x0"] > 0
    )
    assert same(new.rf.predict_se(forest), before)


@pytest.mark.parametrize("task", ["regression", "two classes", "three classes", "survival"])
def test_with_two_rows_a_shuffle_is_a_swap(train, new, task):
    (rows, options), pair = as_task(train, task), as_task(new.sort("x0")[[140, 10]], task)[0]
    pair = pair.with_columns(event=True) if options else pair
    forest, swapped = (
        rows.rf.fit("y", n_estimators=30, bias_correction=False, **options),
        pair.with_columns(pl.col("x0", "colour").reverse()),
    )

    def losses(frame):
        if task == "regression":
            return ((reference.leaf_field(forest, frame) - frame["y"].to_numpy()) ** 2).mean(axis=1)
        if task == "survival":
            times, events = frame["y"].to_numpy(), frame["event"].to_numpy()
            return np.array(
                [
                    1 - reference.c_index(times, events, t)
                    for t in reference.leaf_field(forest, frame)
                ]
            )
        labels = frame["y"].cast(pl.String)
        brier = [
            [
                1 + sum(c["share"] * (c["share"] - 2 * (c["label"] == y)) for c in leaf["classes"])
                for leaf, y in zip(tree, labels, strict=True)
            ]
            for tree in reference.leaves_reached(forest, frame)
        ]
        return np.mean(brier, axis=1) / (2 if task == "two classes" else 1)

    rises, groups = losses(swapped) - losses(pair), {"both": ["x0", "colour"]}
    assert_allclose(
        by_term(pair.rf.importance(forest, "permutation", groups))["both"], rises.mean()
    )
    assert_allclose(
        by_term(pair.rf.importance(forest, groups=groups, scale=True))["both"],
        rises.mean() / rises.std(ddof=1),
    )
    measure = {"regression": "mse", "survival": "c_index"}.get(task, "brier_score")
    change = abs(swapped.rf.evaluate(forest)[measure][0] - pair.rf.evaluate(forest)[measure][0])
    assert_allclose(
        by_term(pair.rf.importance(forest, "forest_permutation", groups))["both"], change
    )


def test_permutation_matches_a_naive_shuffle_of_out_of_bag_rows():
    rows = numeric(300).with_columns(w=pl.when(pl.col("x0").abs() > 1).then(5).otherwise(1))
    forest, rng = (
        rows.rf.fit("y", weights="w", n_estimators=60, bias_correction=False),
        np.random.default_rng(0),
    )
    weight = rows["w"].to_numpy() * (reference.inbag_counts(forest, 300) == 0)

    def loss(frame):
        return np.average(
            (reference.leaf_field(forest, frame) - rows["y"].to_numpy()) ** 2,
            axis=1,
            weights=weight,
        ).mean()

    naive = np.mean(
        [loss(rows.with_columns(x0=rng.permutation(rows["x0"]))) for _ in range(12)]
    ) - loss(rows)
    assert_allclose(by_term(rows.rf.importance(forest, "permutation"))["x0"], naive, rtol=0.06)


@pytest.mark.parametrize(
    ("task", "criterion"),
    [
        ("regression", "squared_error"),
        ("two classes", "gini"),
        ("three classes", "gini"),
        ("three classes", "entropy"),
    ],
)
def test_impurities_add_up_to_what_a_full_tree_removes(train, task, criterion):
    rows, _ = as_task(train, task)
    forest = rows.rf.fit("y", n_estimators=3, sampling="none", criterion=criterion)
    whole = reference.impurity(rows["y"].to_numpy(), np.ones(400), criterion)
    assert_allclose(rows.rf.importance(forest, "impurity")["estimate"].sum(), whole)
    assert_allclose(rows.rf.importance(forest, "impurity", normalize=True)["estimate"].sum(), 1)


def test_corrected_impurity_does_not_favour_many_values():
    plain, corrected = [], []
    for seed in range(20):
        rows = numeric(200, seed).select("x0", few=pl.col("x1") > 0, y="x2")
        forest = rows.rf.fit("y", n_estimators=30, seed=seed, bias_correction=False)
        plain.append(rows.rf.importance(forest, "impurity")["estimate"])
        corrected.append(rows.rf.importance(forest, "corrected_impurity")["estimate"])
    assert np.mean(plain, axis=0)[0] > 3 * np.mean(plain, axis=0)[1]
    assert np.abs(np.mean(corrected, axis=0)).max() < 0.05 * np.mean(plain, axis=0)[0]


def test_conditional_importance_discounts_a_mere_companion():
    rows = numeric(1500).with_columns(echo=pl.col("x0") + 0.3 * pl.col("x3")).drop("x3")
    forest = rows.rf.fit("y", n_estimators=100, max_features=1, bias_correction=False)
    plain, conditional = (
        by_term(rows.rf.importance(forest, kind)) for kind in ("permutation", "conditional")
    )
    assert conditional["echo"] < 0.2 * plain["echo"]
    assert_allclose(conditional["x1"], plain["x1"], rtol=0.1)


def test_noise_scores_near_zero_with_nulls_or_many_levels():
    rows = numeric(1000).with_columns(
        pl.when(pl.col("x3") > 0).then("x2"), x3=pl.format("c{}", pl.int_range(1000) % 200)
    )
    scores = by_term(
        rows.rf.importance(rows.rf.fit("y", n_estimators=100, bias_correction=False)), "relative"
    )
    assert abs(scores["x2"]) < 0.01 and abs(scores["x3"]) < 0.01


def test_the_floor_of_forest_permutation_follows_the_units(train):
    results = [
        (r := train.with_columns(pl.col("y") * s)).rf.importance(
            r.rf.fit("y", n_estimators=40, bias_correction=False), "forest_permutation"
        )
        for s in (1, 1e-9)
    ]
    assert_allclose(results[1]["estimate"] * 1e18, results[0]["estimate"])
    assert results[0]["estimate"].min() == 0


@pytest.mark.parametrize("method", ["delete_d", "subsample", "double_bootstrap", "bootstrap"])
def test_refits_survive_rare_classes_and_levels_with_clusters_and_weights(train, method):
    first = pl.int_range(400) == 0
    rows = (
        as_task(train, "three classes")[0]
        .with_columns(
            pl.when(first).then(pl.lit("rare")).otherwise(name).alias(name)
            for name in ("y", "colour")
        )
        .with_columns(g=pl.int_range(400) // 5, w=pl.col("x3").exp())
    )
    result = rows.rf.importance_ci(
        "y",
        method=method,
        cluster="g",
        weights="w",
        n_estimators=20,
        n_resamples=12,
        interval="quantile",
        replicates=True,
    )
    assert result.null_count().sum_horizontal()[0] == 0 and by_term(result, "p_value")["x0"] < 0.01


def test_the_double_bootstrap_scores_a_share_of_0_164():
    rows = numeric(5000)
    model = rows.rf.fit("y", n_estimators=2, sampling="bootstrap")._model
    data, plan, shares = (
        require_training_rows(model, rows, lambda own, _: own.data, "", SERIAL)[0],
        Plan("double_bootstrap", 5000, None, 20, 0, 0),
        [],
    )
    for index in range(20):
        scored = out_of_bag(
            data.take(plan.draw(index).rows),
            Samples.draw(model.settings, 5000, slice(0, 2)),
            copies_count=False,
        )
        shares.append(scored(slice(0, 2)).mean())
    assert_allclose(np.mean(shares), 0.1636, atol=0.003)


@pytest.mark.slow
def test_default_intervals_cover_and_seldom_flag_noise():
    tables = (numeric(300, seed, 20).with_columns(pl.col("y") - pl.col("x0")) for seed in range(60))
    results = [
        rows.rf.importance_ci("y", n_estimators=100, n_resamples=20, bias_correction=False)
        for rows in tables
    ]
    estimate, error, low = (
        np.array([r[name] for r in results]) for name in ("estimate", "std_error", "conf_low")
    )
    assert np.mean(np.abs(estimate - estimate.mean(axis=0))[:, :2] < 1.96 * error[:, :2]) > 0.9
    assert 0.85 < np.mean(error[:, :2] / estimate[:, :2].std(axis=0)) < 1.4
    assert np.mean(low[:, 2:] > 0) < 0.05


def test_the_default_is_the_rise_in_the_loss_of_the_whole_estimate(case):
    rows, new, forest, _ = case
    assert same(rows.rf.importance(forest), rows.rf.importance(forest, "forest_permutation"))
    assert same(
        rows.rf.importance(forest, scale=True),
        rows.rf.importance(forest, "permutation", scale=True),
    )
    if forest.task not in ("regression", "classification") or forest.target != "y":
        return
    pair, measure = new.sort("x0")[[140, 10]], "brier_score" if forest.classes else "mse"
    losses = [
        r.rf.evaluate(forest)[measure][0] for r in (pair, pair.with_columns(pl.col("x0").reverse()))
    ]
    assert_allclose(by_term(pair.rf.importance(forest))["x0"], losses[1] - losses[0])


def beside_noise(n_rows, seed):
    """Three real features, and ten of noise that correlate 0.8 with each other."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 13))
    x[:, 3:] = 0.8**0.5 * rng.normal(size=(n_rows, 1)) + 0.2**0.5 * x[:, 3:]
    return pl.DataFrame(x, schema=[f"x{j}" for j in range(13)], orient="row").with_columns(
        y=x[:, :3] @ [1, 0.4, 0.25] + rng.normal(size=n_rows)
    )


@pytest.mark.slow
def test_the_default_holds_the_true_importance_finds_a_weak_feature_and_spares_noise():
    tables = (beside_noise(500, seed) for seed in range(24))
    results = [rows.rf.importance_ci("y", n_estimators=2, n_resamples=30) for rows in tables]
    p, low, high = (np.array([r[n] for r in results]) for n in ("p_value", "conf_low", "conf_high"))
    truth = 2 * np.square([1, 0.4, 0.25])
    assert np.mean(p[:, 3:] < 0.05) <= 0.05 and np.mean(p[:, 2] < 0.05) >= 0.75
    assert 0.85 < np.mean((low[:, :3] < truth) & (truth < high[:, :3])) < 1


def test_noise_that_boosted_trees_lean_on_is_not_flagged():
    signal = 2 * (pl.col("x0") * pl.col("x1")).sign() * (pl.col("x2") > 0)
    rows = beside_noise(2000, 0).with_columns(y=signal + np.random.default_rng(1).normal(size=2000))
    found = rows.rf.importance_ci("y", n_estimators=2, n_resamples=20)
    assert found["estimate"][3:].min() > 0
    assert found["p_value"][:3].max() < 0.01 and found["p_value"][3:].min() > 0.05


def test_terms_may_be_refitted_a_few_at_a_time(train, forest, monkeypatch):
    whole = train.rf.importance_ci(forest, n_resamples=40)
    monkeypatch.setattr(committee, "_CELLS_A_BLOCK", 8000)
    parts = train.rf.importance_ci(forest, n_resamples=40)
    assert parts["estimate"].equals(whole["estimate"])
    assert_allclose(parts["std_error"], whole["std_error"], rtol=0.2)


def test_regression_measures(new, forest):
    y, errors = new["y"].to_numpy(), (new["y"] - new.rf.predict(forest)["estimate"]).to_numpy()
    mse = np.mean(errors**2)
    expected = [
        150,
        1 - mse / y.var(),
        mse**0.5,
        mse,
        np.abs(errors).mean(),
        np.abs(errors / y).mean(),
    ]
    assert_allclose(new.rf.evaluate(forest).row(0), expected)
    assert new.with_columns(y=0.0).rf.evaluate(forest).select("r_squared", "mape").row(0) == (
        None,
        None,
    )


@pytest.mark.parametrize("task", ["two classes", "three classes"])
def test_classification_measures(train, new, task):
    forest, rows = (
        as_task(train, task)[0].rf.fit(
            "y", min_samples_leaf=9, n_estimators=50, bias_correction=False
        ),
        as_task(new, task)[0],
    )
    scored = rows.rf.predict(forest)
    shares, truth = (
        scored.select("^estimate_.*$").to_numpy(),
        rows["y"].to_numpy()[:, None] == forest.classes,
    )
    aucs = [
        np.mean(np.sign(s[t][:, None] - s[~t]) + 1) / 2
        for s, t in zip(shares.T, truth.T, strict=True)
    ]
    brier = ((shares - truth) ** 2).sum(axis=1).mean() / (2 if task == "two classes" else 1)
    expected = [
        150,
        (scored["predicted_class"] != rows["y"]).mean(),
        -np.log(shares[truth]).mean(),
        brier,
        np.mean(aucs),
    ]
    assert_allclose(rows.rf.evaluate(forest).row(0), expected)


def test_summary_evaluate_and_the_error_curve_agree_on_names(plain_case):
    rows, new, forest, _ = plain_case
    assert set(new.rf.evaluate(forest).columns) <= set(forest.summary().columns)
    last = rows.rf.error_curve(forest)[-1]
    assert same(last, forest.summary().select(last.columns))


def test_rows_that_are_never_out_of_bag_are_counted(train):
    forest = train.rf.fit("y", n_estimators=3, sampling="bootstrap")
    never = (reference.inbag_counts(forest, 400) > 0).all(axis=0).sum()
    assert (
        forest.summary()["n_never_oob"][0]
        == never
        == train.rf.predict(forest, oob=True)["estimate"].null_count()
    )


def test_evaluating_on_training_rows_warns(train, forest):
    with pytest.warns(UserWarning, match="training rows"):
        train.rf.evaluate(forest)


def test_training_rows_are_noticed_even_where_rows_repeat_by_chance():
    rows = numeric(1200).select((pl.col("x0", "x1") * 7).round(), pl.col("y") > 0)
    forest = rows[:600].rf.fit("y", n_estimators=10, bias_correction=False)
    with pytest.raises(ValueError, match="repeats training rows"):
        rows[1:600].rf.importance(forest)
    assert len(rows[600:].rf.importance(forest)) == 2
