"""Tables on which a plain forest's estimate or interval is wrong, and the default's is not."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

from conftest import mixed, numeric

pytestmark = pytest.mark.slow


def fit(rows, **options):
    return rfv.fit(rows, "y", n_estimators=4, **options)


def inside(scored, low="pred_low", high="pred_high", name="y"):
    return scored.select(pl.col(name).is_between(low, high).mean()).item()


def test_common_levels_are_learnt_among_many_rare_ones():
    rng = np.random.default_rng(1)
    shop = np.where(rng.random(3000) < 0.5, rng.integers(0, 10, 3000), 10 + np.arange(3000))
    rows = numeric(3000).with_columns(shop=pl.format("s{}", pl.Series(shop)))
    rows = rows.with_columns(pl.col("y") + np.where(shop < 10, shop / 6 - 0.75, 0))
    forest = fit(rows)
    assert_allclose(
        rows[:99].rf.partial_dependence(forest, "shop", grid=["s0", "s9"])["estimate"].diff()[1],
        1.5,
        atol=0.3,
    )
    ends = (
        rows[:99].with_columns(shop=pl.lit(s)).rf.predict(forest)["estimate"] for s in ("s9", "s0")
    )
    assert_allclose(np.subtract(*ends).mean(), 1.5, atol=0.4)


def test_three_hundred_real_levels_count_and_an_id_does_not():
    rng = np.random.default_rng(2)
    level, effects = rng.integers(0, 300, 1000), 2 * rng.normal(size=300)
    rows = numeric(1000).with_columns(g=pl.format("g{}", pl.Series(level)))
    assert fit(rows.with_columns(pl.col("y") + effects[level])).summary()["rmse"][0] < 1.45
    named = fit(numeric(1000).with_columns(id=pl.format("r{}", pl.int_range(1000))))
    assert named.summary()["rmse"][0] < 1.01 * fit(numeric(1000)).summary()["rmse"][0]


def test_rare_events_are_calibrated_and_never_certain():
    rows = numeric(9000).with_columns(chance=1 / (1 + (3 - 0.7 * pl.col("x0")).exp()))
    rows = rows.with_columns(y=rows["chance"] > np.random.default_rng(3).random(9000))
    scored = rows[3000:].rf.predict_se(fit(rows[:3000].drop("chance")), label=True)
    top = scored.top_k(600, by="estimate")
    assert_allclose(top["estimate"].mean(), top["chance"].mean(), rtol=0.25)
    assert scored["conf_low"].min() > 0 and scored["conf_high"].max() < 1


@pytest.mark.parametrize(
    "y", [pl.col("x0") > 0, pl.format("c{}", pl.col("x0").clip(-1, 1).round())], ids=str
)
def test_classes_that_are_told_apart_are_still_not_certain(y):
    forest = fit(numeric(200).with_columns(y=y))
    scored = (numeric(200, 1) * 3).rf.predict_se(forest)
    chances = scored.select("^(estimate|conf).*$").to_numpy()
    assert chances.min() > 0 and chances.max() < 1
    assert_allclose(scored.select("^estimate.*$").sum_horizontal(), 1)


def test_the_mean_of_a_skewed_target_is_kept():
    ratios = []
    for seed in range(6):
        rows = numeric(1000, seed).with_columns(
            y=(pl.col("y") - 1.5 * pl.col("x0") - pl.col("x1")).exp()
        )
        ratios.append(numeric(2000, 99).rf.predict(fit(rows))["estimate"].mean() / rows["y"].mean())
    assert_allclose(np.mean(ratios), 1, atol=0.03)


@pytest.mark.parametrize(
    ("y", "floor", "ceiling"),
    [
        ((pl.col("y") / 2).exp().floor(), 0, np.inf),
        ((pl.col("y") > 0).cast(int), 0, 1),
        (pl.col("y").clip(-9, 2), -np.inf, 2),
    ],
    ids=["counts", "0 and 1", "capped"],
)
def test_bounds_respect_what_the_target_cannot_pass(y, floor, ceiling):
    rows, new = numeric(600).with_columns(y=y), numeric(500, 1).drop("y")
    forest = fit(rows)
    for scored in (
        new.rf.predict_se(forest).drop("std_error"),
        new.rf.predict_interval(forest),
        new.rf.predict_quantiles(forest, rows, [0.01, 0.99]),
        new.filter(pl.col("x0").abs() > 2)
        .with_columns(g=pl.col("x0") > 0)
        .rf.average(forest, "g")
        .drop("g", "std_error"),
    ):
        values = scored.drop(new.columns, strict=False).to_numpy()
        assert floor <= values.min() and values.max() <= ceiling


def test_quantiles_hold_their_share_of_new_and_of_training_rows():
    spread = pl.col("x0") + pl.col("x2") * (1 + 2 * (pl.col("x1") > 0))
    train, new = (numeric(2000, seed).select("x0", "x1", y=spread) for seed in (0, 1))
    forest, ends = fit(train), ("quantile_0.05", "quantile_0.95")
    for rows, oob in (new, False), (train, True):
        scored = rows.rf.predict_quantiles(forest, train, [0.05, 0.95], oob=oob)
        for half in scored.with_columns(g=pl.col("x1") > 0).partition_by("g"):
            assert_allclose(inside(half, *ends), 0.9, atol=0.035)


def test_plain_quantiles_out_of_bag_leave_the_row_out():
    train = numeric(500)
    forest = train.rf.fit("y", n_estimators=60, bias_correction=False)
    seen, missed = (
        train.rf.predict_quantiles(forest, train, 0.5, oob=oob) for oob in (False, True)
    )
    assert (seen["quantile_0.5"] == train["y"]).mean() > 0.3
    assert not (missed["quantile_0.5"] == train["y"]).any()


def test_a_very_rare_flag_is_found():
    rows = numeric(60_000, n_features=2).with_columns(flag=pl.int_range(60_000) < 10)
    rows = rows.with_columns(pl.col("y") + 50 * pl.col("flag"))
    forest, flagged = fit(rows), rows[:10]
    assert_allclose(flagged.rf.predict(forest)["estimate"], flagged["y"], atol=5)
    assert_allclose(
        flagged.rf.contrast(forest, against={"flag": False}, average=True)["estimate"], 50, atol=2
    )


@pytest.mark.filterwarnings("ignore:.*'pink'")
@pytest.mark.parametrize(("name", "value"), [("x0", None), ("colour", None), ("colour", "pink")])
def test_an_unknown_value_is_averaged_over(name, value):
    train, new = (
        mixed(1500, s).with_columns(pl.col("y") + 4 * (pl.col("colour") == "red")) for s in (0, 1)
    )
    forest, hidden = fit(train), new.with_columns(pl.lit(value, new[name].dtype).alias(name))
    known, unknown = (rows.rf.predict_se(forest) for rows in (new, hidden))
    assert_allclose(unknown["estimate"].mean(), known["estimate"].mean(), atol=0.25)
    assert inside(unknown.with_columns(y=known["estimate"]), "conf_low", "conf_high") > 0.92
    assert inside(hidden.rf.predict_interval(forest)) > 0.93


def test_intervals_widen_outside_the_range_of_a_feature_that_matters():
    days = pl.date_range(dt.date(2021, 1, 1), dt.date(2023, 6, 19), eager=True)
    rows = numeric(900).select("x3", day=days, y=pl.int_range(900) / 50 + pl.col("x2"))
    forest = fit(rows[:600])
    scored = rows[600:].rf.predict_interval(forest)
    widths = scored["pred_high"] - scored["pred_low"]
    assert inside(scored) > 0.9 and widths[-30:].mean() > 1.5 * widths[:30].mean()
    usual, odd = (rows[:600].with_columns(x3=x).rf.predict_interval(forest) for x in (0.0, 4.5))
    assert_allclose(*((r["pred_high"] - r["pred_low"]).mean() for r in (usual, odd)), rtol=0.15)


@pytest.mark.parametrize("sigma", [1, 2, 3, None])
def test_unequal_weights_give_right_ranges_or_a_refusal(sigma):
    found, new = [], numeric(1000, 99)
    for seed in range(6):
        w = np.random.default_rng(seed + 50).lognormal(0, sigma or 0, 1000)
        w[0] *= 1 if sigma else 1e5
        try:
            found.append(
                inside(
                    new.rf.predict_interval(fit(numeric(1000, seed).with_columns(w=w), weights="w"))
                )
            )
        except rfv.errors.InputError as error:
            assert sigma != 1 and "effective rows" in str(error)
    assert not found or (np.mean(found) > 0.93 and min(found) > 0.88)


def test_unequal_weights_refuse_quantiles_that_they_cannot_support():
    rows = numeric(1000).with_columns(w=(3 * pl.col("x3")).exp())
    with pytest.raises(rfv.errors.InputError, match="effective rows"):
        rows.rf.predict_quantiles(fit(rows, weights="w"), rows, [0.05, 0.95])


def test_errors_outside_the_range_add_up_in_a_difference():
    forest, row = fit(numeric(500)), numeric(1)
    for to, against, truth in (
        ({"x0": 8}, {"x0": -8}, 32),
        ({"x0": 6}, {"x1": 9}, 3 + row["x1"][0] - 2 * row["x0"][0]),
    ):
        found = row.rf.contrast(forest, to=to, against=against).with_columns(y=truth)
        assert inside(found, "conf_low", "conf_high") == 1 and found["std_error"][0] > 5


@pytest.mark.parametrize(
    "far", [pl.int_range(600) < 1, pl.int_range(600) < 300], ids=["one", "half"]
)
def test_a_gap_inside_the_range_is_as_unknown_as_the_outside(far):
    def line(x):
        return numeric(600).select(x=x, y=8 * x + pl.col("x2") / 2)

    unit = pl.int_range(600).shuffle(1) / 600
    assert inside(line(unit + 1).rf.predict_interval(fit(line(unit + 3 * far)))) > 0.9


def test_a_few_nulls_do_not_settle_what_a_null_means():
    rows, new = (numeric(600, seed).with_columns(pl.col("y") + 9 * pl.col("x0")) for seed in (0, 1))
    forest = fit(rows.with_columns(pl.when(pl.int_range(600) > 1).then("x0")))
    assert inside(new.with_columns(x0=None).rf.predict_interval(forest)) > 0.92


@pytest.mark.parametrize("y", [pl.col("y"), pl.col("y") > 0], ids=str)
def test_copies_of_rows_do_not_leak(y):
    rows, new = (numeric(n, n).with_columns(y=y) for n in (500, 2000))
    once, twice = (new.rf.evaluate(fit(pl.concat([rows] * k))).row(0)[2] for k in (1, 2))
    assert twice < 1.04 * once
    doubled = pl.concat([rows] * 2)
    assert_allclose(fit(doubled).summary()[0, -6], fit(rows).summary()[0, -6], rtol=0.1)


def test_an_effect_in_a_subgroup_is_held_though_no_pair_is_found():
    found, sides = [], {"to": {"w": True}, "against": {"w": False}}
    for seed in range(20):
        rows = numeric(800, seed).with_columns(w=pl.col("x2") > 0, g=pl.col("x3") > 0.7)
        rows = rows.with_columns(pl.col("y") + 0.45 * (pl.col("w") & pl.col("g"))).drop("x2", "x3")
        found.append(rows.filter("g").rf.contrast(fit(rows), average=True, **sides))
    assert inside(pl.concat(found).with_columns(y=0.45), "conf_low", "conf_high") >= 0.85


@pytest.mark.filterwarnings("ignore:.*another form")
def test_the_last_of_many_equal_steps_is_no_ceiling():
    rows = numeric(500).select("x0", year=2010 + pl.int_range(500) % 10).with_columns(y="year")
    assert rows.with_columns(year=2025).rf.predict_interval(fit(rows))["pred_high"].min() > 2025


def test_a_wild_target_is_named():
    with pytest.warns(rfv.errors.DataWarning, match="One value of 'y', 9999"):
        fit(numeric(200).with_columns(pl.col("y").shift(fill_value=9999)))


def test_leaving_a_row_out_does_not_tilt_the_classes():
    tables = (numeric(24, seed, 100).with_columns(y=pl.int_range(24) < 12) for seed in range(15))
    assert_allclose(np.mean([fit(rows).summary()["auc"][0] for rows in tables]), 0.5, atol=0.1)
