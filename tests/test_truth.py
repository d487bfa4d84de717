"""The default is judged against the true value, on designs that did not set its constants."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar.correction.errors import TruthEstimator

from conftest import numeric

pytestmark = pytest.mark.slow

A, B, C = pl.col("x0"), pl.col("x1"), pl.col("x2")
SIGNAL = 1.5 * A.tanh() + (B > 0.3) * C / 2 + (A + B + C).sin() / 2


def logistic(x):
    return 1 / (1 + (-x).exp())


def draw(task, n_rows, seed, signal=SIGNAL):
    """Return features, `y`, and `truth`: the true value of the output that `PICKS` names."""
    rng = np.random.default_rng([seed, 1])
    rows = numeric(n_rows, seed).with_columns(w=rng.random(n_rows) < 0.5)
    noise, chance = pl.Series(rng.normal(size=n_rows)), pl.Series(rng.random(n_rows))
    if task == "two classes":
        return rows.with_columns(truth=logistic(signal), y=chance < logistic(signal))
    if task == "three classes":
        first, second = logistic(signal - 1), logistic(signal + 1)
        y = pl.when(chance < first).then(0).when(chance < second).then(1).otherwise(2)
        return rows.with_columns(truth=first, y=pl.format("class {}", y))
    rows = rows.with_columns(truth=signal, y=signal + noise)
    return rows.with_columns(z=100 * (C + noise.reverse())) if task == "several targets" else rows


PICKS = {
    "regression": {},
    "two classes": {"label": True},
    "three classes": {"label": "class 0"},
    "several targets": {"label": "y"},
}


def fit(rows, **options):
    target = ["y", "z"] if "z" in rows.columns else "y"
    return rfv.fit(rows.drop("truth"), target, n_estimators=4, **options)


def held(result, truth):
    return ((result["conf_low"] <= truth) & (truth <= result["conf_high"])).mean()


@cache
def forests(task):
    return [fit(draw(task, 600, seed), seed=seed) for seed in range(10)]


def coverage(task):
    new = draw(task, 300, 999)
    return np.mean([held(new.rf.predict_se(f, **PICKS[task]), new["truth"]) for f in forests(task)])


@pytest.mark.parametrize("task", PICKS)
def test_intervals_hold_the_truth(task):
    assert 0.85 < coverage(task) < 0.98


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("task", PICKS)
def test_that_test_would_notice_wrong_errors(task, factor, monkeypatch):
    of_points = TruthEstimator.of_points
    monkeypatch.setattr(TruthEstimator, "of_points", lambda *given: of_points(*given) * factor**2)
    assert not 0.85 < coverage(task) < 0.98


@pytest.mark.parametrize("task", PICKS)
def test_it_is_nearer_the_truth_than_the_plain_forest(task):
    rows, new = draw(task, 600, 0), draw(task, 300, 999)
    plain = rfv.fit(rows.drop("truth"), forests(task)[0].target, bias_correction=False)
    own, other = (
        (new.rf.predict(forest, **PICKS[task])["estimate"] - new["truth"]).pow(2).mean()
        for forest in (forests(task)[0], plain)
    )
    assert own < other


@pytest.mark.parametrize("task", PICKS)
def test_group_means_hold_the_truth(task):
    new = draw(task, 1000, 999).with_columns(group=A.clip(-1, 1).round() + 3 * (B > 0))
    truth = new.group_by("group").agg(pl.mean("truth")).sort("group")["truth"]
    found = [held(new.rf.average(f, "group", **PICKS[task]), truth) for f in forests(task)]
    assert np.mean(found) > 0.86


@pytest.mark.parametrize("task", PICKS)
def test_out_of_bag_intervals_hold_the_truth(task):
    sets = ((draw(task, 600, seed), forest) for seed, forest in enumerate(forests(task)))
    found = [held(r.rf.predict_se(f, oob=True, **PICKS[task]), r["truth"]) for r, f in sets]
    assert 0.85 < np.mean(found) < 0.99


@pytest.mark.parametrize("task", ["regression", "two classes"])
def test_a_weak_effect_is_not_shrunk_and_is_nearly_efficient(task):
    sides, found = {"to": {"w": True}, "against": {"w": False}}, []
    on, off = (draw(task, 500, 999, SIGNAL + effect)["truth"] for effect in (0.2, 0))
    for seed in range(30):
        forest = fit(draw(task, 500, seed, SIGNAL + 0.2 * pl.col("w")), seed=seed)
        found.append(draw(task, 500, 999).rf.contrast(forest, average=True, **sides, **PICKS[task]))
    found, truth = pl.concat(found), (on - off).mean()
    efficient = 2 * ((1 if task == "regression" else (off * (1 - off)).mean()) / 500) ** 0.5
    assert held(found, truth) > 0.86
    assert abs(found["estimate"].mean() - truth) < 3 * efficient / 30**0.5
    assert 0.9 < found["std_error"].mean() / efficient < 1.5


def test_copies_within_a_cluster_earn_no_confidence():
    new, found = draw("regression", 300, 999), []
    for seed in range(6):
        rows = draw("regression", 300, seed).with_row_index("g")
        pair = fit(rows.drop("g")), fit(pl.concat([rows] * 5), cluster="g")
        scored = [new.rf.predict_se(forest) for forest in pair]
        errors = [new.rf.average(forest)["std_error"][0] for forest in pair]
        found.append([held(scored[1], new["truth"]), errors[1] / errors[0]])
    assert np.mean(found, axis=0)[0] > 0.85
    assert_allclose(np.mean(found, axis=0)[1], 1, atol=0.25)


def test_weights_choose_the_population():
    rows = numeric(1200).with_columns(keen=pl.int_range(1200) % 2 == 0)
    rows = rows.with_columns(y=pl.col("y") + 2 * pl.col("keen"), w=1 + 3 * pl.col("keen"))
    forest, new = rows.drop("keen").rf.fit("y", weights="w", n_estimators=4), numeric(300, 1)
    truth = 2 * new["x0"] + new["x1"] + 1.6
    assert held(new.rf.predict_se(forest), truth) > 0.85
    assert abs(new.rf.average(forest)["estimate"][0] - truth.mean()) < 0.15


@pytest.mark.parametrize("task", PICKS)
def test_new_outcomes_are_held(task):
    new, y = draw(task, 2000, 999), pl.col("y")
    if "classes" in task:
        inside, pick = pl.col("pred_set").list.contains(y), {}
    else:
        inside, pick = y.is_between("pred_low", "pred_high"), PICKS[task]
    found = [new.rf.predict_interval(f, **pick).select(inside.mean()).item() for f in forests(task)]
    assert 0.935 < np.mean(found) < 0.965
