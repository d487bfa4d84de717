"""Forests of treatment effects, against the true effects."""

from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar.errors import RfvarError

import reference
from conftest import connect, numeric, same

FEATURES = ["x0", "x1", "x2", "x3"]


def study(n_rows, seed=0, slope=1.0, dose=False):
    """x0 confounds, and the effect is 1 + slope * x1."""
    rows, rng = numeric(n_rows, seed), np.random.default_rng(seed + 500)
    w = pl.col("x0") + rng.normal(size=n_rows) if dose else pl.col("x0") > rng.logistic(size=n_rows)
    effect = 1 + slope * pl.col("x1")
    return rows.with_columns(pl.col("y") + w * effect, w=w, effect=effect)


def fit(rows, **options):
    return rows.rf.fit("y", FEATURES, **{"treatment": "w", "n_estimators": 2} | options)


def holds(result, truth):
    return ((result["conf_low"] <= truth) & (result["conf_high"] >= truth)).to_numpy()


@pytest.fixture(scope="module")
def fitted():
    rows = study(1500).with_columns(side=pl.when(pl.col("x1") > 0).then(pl.lit("up")))
    return rows, fit(rows)


@pytest.mark.parametrize("dose", [False, True])
def test_effects_and_their_average_and_projection_are_held(dose):
    new, points, others, errors = study(200, 99).drop("w", "y"), [], [], []
    for seed in range(10):
        forest = fit(rows := study(1000, seed, dose=dose))
        points.append(holds(found := new.rf.predict_se(forest), new["effect"]))
        errors.append((found["estimate"] - new["effect"]).abs().mean())
        others += [*holds(rows.rf.average_effect(forest), 1)]
        others += [*holds(rows.rf.effect_projection(forest, ["x0", "x1"]), pl.Series([1, 0, 1]))]
        assert forest.summary()["heterogeneity_p_value"][0] < 1e-4
    assert np.mean(points) > 0.9 and np.mean(others) >= 0.875 and np.mean(errors) < 0.2


@pytest.mark.slow
def test_a_constant_effect_seldom_looks_otherwise():
    forests = (fit(study(400, seed, slope=0)) for seed in range(20))
    assert sum(forest.summary()["heterogeneity_p_value"][0] < 0.05 for forest in forests) <= 2


def test_the_arms_have_their_own_averages():
    rows = study(4000).with_columns(pl.col("y") + 2 * pl.col("w") * pl.col("x0"))
    forest, truth = fit(rows), rows["effect"] + 2 * rows["x0"]
    for among, arm in ("treated", rows["w"]), ("control", ~rows["w"]):
        found = rows.rf.average_effect(forest, among=among)
        assert holds(found, truth.filter(arm).mean()).all() and found["std_error"][0] < 0.15


def test_a_plain_forest_is_a_ratio_of_the_trees_means():
    rows, new = study(400), study(5, 1)
    forest = fit(rows, n_estimators=6, bias_correction=False)
    value, weight = (reference.leaf_field(forest, new, name) for name in ("value", "weight"))
    assert_allclose(new.rf.predict(forest)["estimate"], (value * weight).sum(0) / weight.sum(0))
    assert holds(rows.rf.average_effect(forest), 1).all()


def test_groups_match_the_summary_and_their_truths(fitted):
    rows, forest = fitted
    whole = rows.reverse().lazy().rf.average_effect(forest)
    assert whole.row(0)[:2] == forest.summary().select("^average_effect.*$").row(0)
    found = rows.rf.average_effect(forest, "side")
    assert found["side"].to_list() == ["up", None]
    assert holds(found, pl.Series([1.8, 0.2])).all()
    assert_allclose(
        np.average(found["estimate"], weights=[n := rows["side"].count(), 1500 - n]),
        whole["estimate"][0],
    )


def test_a_projection_on_levels_is_the_groups_differences(fitted):
    rows, forest = fitted
    rows = rows.with_columns(pl.col("side").fill_null("down"), far=pl.col("x1") * 1e-9 + 5)
    down, up = rows.rf.average_effect(forest, "side")["estimate"]
    found = rows.rf.effect_projection(forest, "side")
    assert found["term"].to_list() == ["(intercept)", "side=up"]
    assert_allclose(found["estimate"], [down, up - down])
    near, far = (rows.rf.effect_projection(forest, name).row(1)[1:3] for name in ("x1", "far"))
    assert_allclose(np.multiply(far, 1e-9), near, rtol=1e-5)


def test_what_drives_the_effect_is_found_and_not_what_drives_the_outcome(fitted):
    rows, forest = fitted
    found = rows.rf.importance_ci(forest, n_resamples=20)
    assert (found["p_value"] < 0.05).to_list() == [False, True, False, False]
    curve = rows.rf.partial_dependence(forest, "x1", grid=[-1.0, 1.0])
    assert holds(curve, pl.Series([0, 2])).all()
    terms = rows[:50].rf.explain(forest).filter(term="x1")
    assert holds(terms, rows["x1"][:50]).mean() > 0.9


def test_a_ranking_holds_its_true_gains(fitted):
    rows, forest = fitted
    scores, new = [], study(2000, 1).with_columns(same=1)
    for seed in range(1, 21):
        found = study(600, seed).rf.effect_ranking(
            forest, priority="x1", shares=[0.5], n_resamples=40
        )
        # For a normal effect: the mean of -z log(1 - Φ), 1 / (2 √π), and √(2 / π).
        scores.append(
            (found["estimate"] - pl.Series([0.9032, 0.2821, 0.7979])) / found["std_error"]
        )
    assert abs(np.mean(scores)) < 0.5 and 0.7 < np.std(scores) < 1.3
    own = new.rf.effect_ranking(forest)
    assert own["term"].to_list() == ["autoc", "qini", *["toc"] * 10] and own["p_value"][0] < 1e-6
    assert same(new.reverse().rf.effect_ranking(forest), own)
    assert new.rf.effect_ranking(forest, priority="same")["p_value"].eq(1).all()
    for seen in rows, rows[:700], pl.concat([rows[:200], study(2000, 1)], how="diagonal"):
        with pytest.raises(ValueError, match="did not see"):
            seen.rf.effect_ranking(forest)


def test_clusters_widen_the_average_and_weights_move_it():
    rows = pl.concat([study(300).with_row_index("g")] * 4).with_columns(
        pl.col("x3") + pl.int_range(1200) * 1e-9
    )
    alone, copied = study(300), rows.rf.average_effect(fit(rows, cluster="g"))
    assert 0.75 < copied["std_error"][0] / alone.rf.average_effect(fit(alone))["std_error"][0] < 1.4
    rows = study(3000).with_columns(count=pl.col("x1").mul(0.5).exp())
    found = rows.rf.average_effect(fit(rows, weights="count"))
    assert holds(found, 1.5).all() and not holds(found, 1).any()


def test_a_few_clusters_that_were_treated_whole_are_no_lack_of_overlap():
    rows = numeric(2000).with_columns(g=pl.int_range(2000) // 100)
    rows = rows.with_columns(
        x2=pl.col("g") * 1.0, w=pl.col("g").is_in([4, 6, 7, 9, 12, 13, 15, 16])
    )
    assert fit(rows, cluster="g", propensity=0.4).summary()["overlap"][0] == 1


def test_a_known_propensity_is_used_as_a_number_or_a_column():
    rows = study(800).with_columns(chance=1 / (1 + (-pl.col("x0")).exp()), half=0.5)
    forest = rows.drop("effect", "half").rf.fit(
        "y", treatment="w", propensity="chance", n_estimators=2
    )
    assert forest.features == FEATURES
    assert holds(rows.rf.average_effect(forest), rows["effect"].mean()).all()
    assert forest.summary()["propensity_min"][0] == rows["chance"].min()
    first, second = (rows.rf.average_effect(fit(rows, propensity=own)) for own in (0.5, "half"))
    assert same(first, second)


def test_a_boolean_outcome_has_a_difference_of_chances():
    rows, rng = study(3000), np.random.default_rng(1)
    rows = rows.with_columns(
        y=0.3 + 0.2 * (pl.col("x0") > 0) + 0.25 * pl.col("w") > rng.random(3000)
    )
    forest = fit(rows)
    assert holds(rows.rf.average_effect(forest), 0.25).all()
    far = rows[:5].with_columns(x0=1e6).rf.predict_se(forest)
    assert far["conf_low"].min() >= -1 and far["conf_high"].max() <= 1


@settings(max_examples=6)
@given(st.sampled_from([1e-30, -7.0, 1e40]), st.sampled_from([1e-20, 3.0, 1e9]), st.booleans())
def test_results_follow_both_units(of_outcome, of_treatment, dose):
    rows = study(300, dose=dose)
    other = rows.with_columns((pl.col("y") + 5) * of_outcome, (pl.col("w") + 2) * of_treatment)

    def results(frame):
        forest = fit(frame)
        parts = (
            frame[:9].rf.predict_se(forest),
            frame.rf.average_effect(forest),
            frame.rf.effect_projection(forest, "x1"),
        )
        return np.vstack([part.select("estimate", "std_error") for part in parts])

    factor = of_outcome / of_treatment
    assert_allclose(results(other) / [factor, abs(factor)], results(rows), rtol=1e-6, atol=1e-7)


def test_rows_that_could_get_only_one_treatment_get_no_confident_number():
    rows = study(3000).with_columns(never=pl.col("x2") > 0.5)
    rows = rows.with_columns(
        pl.col("y") - (pl.col("never") & pl.col("w")) * pl.col("effect"),
        pl.col("w") & ~pl.col("never"),
    )
    forest = fit(rows)
    summary = forest.summary()
    assert summary["average_effect"][0] is None and 0.6 < summary["overlap"][0] < 0.8
    for call in rows.rf.average_effect, lambda own: rows.rf.effect_projection(own, "x1"):
        with pytest.raises(ValueError, match="all but determine"):
            call(forest)
    for among in "treated", "overlap":
        assert holds(rows.rf.average_effect(forest, among=among), 1).all()
    with pytest.warns(UserWarning, match="'never' = True get nulls"):
        groups = rows.rf.average_effect(forest, "never")
    assert groups["estimate"].is_null().to_list() == [False, True]
    errors = rows.rf.predict_se(forest).group_by("never").agg(pl.median("std_error")).sort("never")
    assert errors["std_error"][1] > 4 * errors["std_error"][0]


def test_a_small_arm_with_no_event_is_no_finding():
    rows = numeric(1000).with_columns(
        w=pl.int_range(1000) % 20 == 0, y=pl.int_range(1000) % 50 == 1
    )
    for outcome in pl.col("y"), pl.col("y") * pl.col("x3").exp():
        forest = fit(own := rows.with_columns(outcome))
        for among in "all", "treated", "control", "overlap":
            assert own.rf.average_effect(forest, among=among)["p_value"][0] > 0.2
        assert own.rf.effect_projection(forest, "x0")["p_value"].min() > 0.2
        assert holds(own.rf.predict_se(forest), 0).all()


@pytest.mark.parametrize("known", [False, True])
def test_an_edge_that_was_never_treated_is_noticed(known):
    rows, rng = numeric(1000), np.random.default_rng(1)
    rows = rows.with_columns(e=pl.when(pl.col("x2") > 1).then(1e-4).otherwise(0.5))
    rows = rows.with_columns(w=pl.col("e") > rng.random(1000))
    forest = fit(rows, propensity="e" if known else None)
    assert 0.8 < forest.summary()["overlap"][0] < 0.9
    errors = rows.rf.predict_se(forest).group_by("e").agg(pl.median("std_error")).sort("e")
    assert errors["std_error"][0] > 3 * errors["std_error"][1]


@pytest.mark.parametrize("dose", [False, True])
def test_a_level_with_one_treatment_has_no_effect_of_its_own(dose):
    rows = study(1000, dose=dose).with_columns(fixed=pl.col("x2") > 1.7)
    rows = rows.with_columns(w=pl.when("fixed").then(1).otherwise(pl.col("w").cast(float)))
    forest = fit(rows)
    with pytest.warns(UserWarning, match="'fixed' = True get nulls"):
        assert rows.rf.average_effect(forest, "fixed", "overlap")["estimate"][1] is None
    with pytest.raises(ValueError, match=r"fixed=True.*one arm has 0"):
        rows.rf.effect_projection(forest, "fixed", among="overlap")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w": True}, {}, "in every row"),
        ({"w": pl.int_range(300) < 3}, {}, "at least 5"),
        ({"w": pl.col("x0") > 0}, {}, "all but determine"),
        ({"w": pl.col("x0") * 2}, {}, "all but determine"),
        ({"w": pl.col("w").cast(pl.String)}, {}, "is text"),
        ({"y": pl.col("w").cast(pl.String)}, {}, "is text"),
        ({"w": pl.col("x0") / 0}, {}, "treatment 'w' has an infinite"),
        ({}, {"propensity": 1}, "strictly between"),
        ({"e": pl.col("x0").clip(0, 1)}, {"propensity": "e"}, "strictly between"),
        ({}, {"propensity": 0.1}, "does not match"),
        ({}, {"propensity": [0.5]}, "number or a column"),
        ({}, {"treatment": None, "propensity": 0.5}, "Name the treatment"),
        ({}, {"treatment": "x0"}, "cannot be in features"),
        ({}, {"task": "classification"}, "takes no task"),
        ({}, {"monotone": {"x0": 1}}, "monotone is for"),
    ],
)
def test_what_cannot_give_an_effect_is_refused(change, options, message):
    with pytest.raises(RfvarError, match=message):
        fit(study(300).with_columns(**change), **options)


def test_questions_that_make_no_sense(fitted, train, plain):
    rows, forest = fitted
    rows = rows.with_columns(twice=pl.col("x1") * 2, once=pl.int_range(1500) == 0)
    for call, message in [
        (lambda: train.rf.average_effect(plain), "is for treatment effects, not regression"),
        (lambda: rows[1:].rf.average_effect(forest), "fingerprint"),
        (lambda: rows.rf.average_effect(forest, "w"), "each arm"),
        (lambda: rows.rf.predict_interval(forest), "predict_interval is for"),
        (lambda: rows.rf.effect_projection(forest, "side"), "missing values"),
        (lambda: rows.rf.effect_projection(forest, ["x1", "twice"]), "'twice' is constant, or"),
        (lambda: rows.rf.effect_projection(forest, "once"), "alone decides"),
        (lambda: rows.rf.effect_projection(forest, "y"), "is the target"),
        (lambda: study(99, 1).filter("w").rf.effect_ranking(forest), "each arm"),
        (lambda: study(99, 1).with_columns(w=2).rf.effect_ranking(forest), "training did not"),
    ]:
        with pytest.raises(RfvarError, match=message):
            call()


def test_sql_equals_polars(fitted):
    (rows, forest), new = fitted, study(300, 1)
    con = connect(forest, t=rows, new=new)
    con.execute(
        f"CALL rf_fit('e', 't', 'Y', {FEATURES}, treatment := 'W', n_estimators := 2)"
    ).fetchall()
    for query, expected in {
        "rf_average_effect('e', 't')": rows.rf.average_effect(forest),
        "rf_average_effect('m', 't', 'SIDE', 'treated')": rows.rf.average_effect(
            forest, "side", "treated"
        ).rename({"side": "SIDE"}),
        "rf_effect_projection('m', 't', ['x1', 'effect'][:1])": rows.rf.effect_projection(
            forest, "x1"
        ),
        "rf_effect_ranking('m', 'new', shares := [0.2])": new.rf.effect_ranking(
            forest, shares=[0.2]
        ),
    }.items():
        assert same(con.sql(f"FROM {query}").pl(), expected), query


@pytest.mark.parametrize("corrected", [True, False])
def test_a_saved_forest_keeps_its_centring_and_duckdb_alone_scores_it(tmp_path, corrected):
    rows = study(200, dose=True)
    (forest := fit(rows, bias_correction=corrected)).save(path := tmp_path / "m.parquet")
    assert same(rows.rf.average_effect(rfv.load(path)), rows.rf.average_effect(forest))
    con = duckdb.connect()
    con.register("few", rows[:3])
    con.execute("SET VARIABLE model = ?", [str(path)]).execute("SET VARIABLE input = 'few'")
    found = con.sql((Path(__file__).parents[1] / "sql/portable_predict.sql").read_text()).pl()
    assert_allclose(found["estimate"], rows[:3].rf.predict(forest)["estimate"])
