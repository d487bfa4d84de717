"""Survival against its true value."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from conftest import numeric

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("corrected", [False, True], ids=["plain", "corrected"])


def fit(rows, corrected=True, **options):
    options = {"n_estimators": 4 if corrected else 200, "bias_correction": corrected} | options
    return rows.rf.fit("t", event="status", censored=0, **options)


def observed(rows, times, censoring, causes=1):
    return rows.drop("y").with_columns(
        t=np.minimum(times, censoring), status=causes * (times <= censoring)
    )


@BOTH
def test_tied_times(corrected):
    rows = observed(numeric(2000), np.random.default_rng(1).geometric(0.4, 2000), 5)
    found = numeric(300, 1).rf.average(fit(rows, corrected), times=[1, 3])
    shares = [(rows["t"] > time).mean() for time in (1, 3)]
    assert_allclose(found.select("^estimate.*$").row(0), shares, atol=0.015)


@BOTH
@pytest.mark.parametrize("entry", [None, "entry"])
def test_small_leaves_under_heavy_censoring_and_late_entry(corrected, entry):
    found = []
    for seed in range(8):
        rng = np.random.default_rng([seed, 2])
        rows = observed(numeric(1500, seed), rng.exponential(1, 1500), rng.uniform(0, 1.6, 1500))
        if entry:
            rows = rows.with_columns(entry=rng.uniform(-0.1, 0.6, 1500).clip(0)).filter(
                pl.col("entry") < pl.col("t")
            )
        forest = fit(rows, corrected, entry=entry, min_samples_leaf=None if entry else 3)
        found.append(numeric(100, 99).rf.predict(forest, time=1.2)["estimate"].mean())
    assert_allclose(np.mean(found), np.exp(-1.2), atol=0.025)


@BOTH
def test_a_group_that_all_leave_at_once_reaches_zero_and_the_rest_are_unknown_later(corrected):
    rows = numeric(600).with_columns(fixed=pl.int_range(600) % 2 == 0)
    rows = observed(
        rows, np.where(rows["fixed"], 12, np.random.default_rng(3).exponential(30, 600)), 24
    )
    forest = fit(rows, corrected, max_features=1.0)
    fixed, others = (
        rows.filter(fixed=own).rf.predict_se(forest, times=[11, 13, 24, 99])
        for own in (True, False)
    )
    assert fixed["estimate_11"].mean() > 0.98 and fixed["estimate_13"].mean() < 0.005
    assert fixed["estimate_99"].null_count() < 30
    assert_allclose(others["estimate_13"].mean(), np.exp(-13 / 30), atol=0.06)
    assert others["estimate_24"].null_count() == 0
    for result in (
        others,
        rows.rf.average(forest, times=[99]),
        rows.rf.contrast(forest, to={"x0": 0}, times=[99]),
    ):
        assert result.select("^.*_99$").count().row(0) == (0, 0, 0, 0)


@BOTH
def test_mean_stays_with_one_very_long_one(corrected):
    rows, stays = (
        numeric(900).with_columns(g=pl.int_range(900) % 3),
        np.random.default_rng(4).exponential(1, 900),
    )
    stays = np.append((stays * 3 ** rows["g"].to_numpy())[:-1], 900)
    rows = observed(rows, stays, np.inf)
    forest = fit(rows, corrected, max_features=1.0)
    means = rows.rf.predict(forest).group_by("g").agg(pl.mean("estimate", "t")).sort("g")
    assert_allclose(means["estimate"], means["t"], rtol=0.15)
    assert_allclose(rows.rf.average(forest, "g")["estimate"], means["t"], rtol=0.15)


def draw(n_rows, seed):
    """Two causes. The flag's effect on the first reverses over time."""
    rng = np.random.default_rng([seed, 5])
    rows = numeric(n_rows, seed).with_columns(w=rng.random(n_rows) < 0.5)
    rate, shape = np.exp(0.6 * np.tanh(rows["x0"].to_numpy())), np.where(rows["w"], 1.6, 0.8)
    times = (rng.exponential(1, n_rows) / rate) ** (1 / shape)
    chance = 1 / (1 + np.exp(-rows["x1"].to_numpy()))
    rows = observed(rows, times, rng.exponential(2.5, n_rows), 1 + (rng.random(n_rows) < chance))
    return rows, lambda t, own=shape: np.exp(-rate * t**own), chance


def held(result, truth):
    return ((result["conf_low"] <= truth) & (result["conf_high"] >= truth)).mean()


def test_points_groups_and_what_ifs_hold_the_truth():
    (new, survival, chance), found = draw(400, 999), []
    flag, sides = new["w"].to_numpy(), {"to": {"w": True}, "against": {"w": False}}
    for forest in (fit(draw(700, seed)[0], seed=seed) for seed in range(10)):
        for t in 0.3, 0.8, 1.5:
            truth, effect = survival(t), (survival(t, 1.6) - survival(t, 0.8)).mean()
            found.append(
                [
                    held(new.rf.predict_se(forest, time=t), truth),
                    held(new.rf.predict_se(forest, time=t, cause=2), (1 - truth) * chance),
                    held(
                        new.rf.average(forest, "w", time=t),
                        np.array([truth[~flag].mean(), truth[flag].mean()]),
                    ),
                    held(new.rf.contrast(forest, average=True, time=t, **sides), effect),
                ]
            )
    assert np.mean(found, axis=0).min() > 0.86 and np.mean(found, axis=0)[:2].max() < 0.995


def test_leaving_rows_out_does_not_tilt_concordance():
    tables = (
        observed(numeric(60, s), np.random.default_rng(s + 9).exponential(1, 60), 2)
        for s in range(10)
    )
    assert_allclose(np.mean([fit(rows).summary()["c_index"][0] for rows in tables]), 0.5, atol=0.04)


def test_one_groups_sure_exit_leaves_the_others_mean_alone():
    rows = numeric(800).with_columns(g=pl.int_range(800) % 2 == 0)
    rows = observed(
        rows, np.where(rows["g"], 12, np.random.default_rng(6).exponential(30, 800)), 40
    )
    others = rows.filter(g=False)
    assert_allclose(
        others.rf.average(fit(rows), time=13)["estimate"], (others["t"] > 13).mean(), atol=0.02
    )


@pytest.mark.parametrize("ratio", [30, 100])
def test_a_very_strong_effect_is_not_shrunk(ratio):
    rows = numeric(1000).with_columns(g=pl.int_range(1000) % 2 == 0)
    rows = observed(
        rows, np.random.default_rng(7).exponential(np.where(rows["g"], 1, ratio)), np.inf
    )
    found = rows.filter(g=False).rf.predict(fit(rows), time=3)["estimate"].mean()
    assert_allclose(found, np.exp(-3 / ratio), atol=0.025)


@BOTH
def test_one_last_event_does_not_end_every_curve(corrected):
    rng = np.random.default_rng(8)
    rows = observed(numeric(600), rng.exponential(5, 600), rng.uniform(0, 2, 600))
    rows = rows.with_columns(status=pl.max_horizontal("status", pl.col("t") == pl.col("t").max()))
    forest = fit(rows, corrected)
    assert_allclose(rows.rf.average(forest, time=1.9)["estimate"], np.exp(-1.9 / 5), atol=0.08)
    assert rows.rf.average(forest, time=1000)["estimate"].to_list() == [None]
    with pytest.raises(ValueError, match="past the last follow-up"):
        fit(rows, corrected, horizon=1000)
