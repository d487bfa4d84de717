"""Survival curves, splits and measures against their definitions, and what is refused."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import connect, same

ORACLE = json.loads((Path(__file__).parent / "oracles" / "survival.json").read_text())
ROOT = {"max_depth": 0, "sampling": "none", "n_estimators": 1}
COMPETING = {"event": "status", "censored": 0, "entry": "entry"}


def censored(n, seed=0):
    """Whole days, so that many times are tied."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    time, censoring = rng.exponential(20 * np.exp(-x[:, 0])), rng.exponential(50, n)
    columns = {"days": np.minimum(time, censoring).round(), "event": time <= censoring}
    return pl.DataFrame(x, schema=["x0", "x1", "x2"], orient="row").with_columns(**columns)


def competing(n, seed=0):
    """x0 raises the first cause and lowers the second, so it leaves survival nearly alone."""
    rng, rows = np.random.default_rng([seed, 1]), censored(n, seed).drop("event")
    cause = 1 + (rng.random(n) > 1 / (1 + np.exp(-3 * rows["x0"].to_numpy())))
    days = np.ceil(rng.exponential(20 * np.exp(-rows["x1"].to_numpy() / 2)))
    entry = np.floor(days * rng.random(n) * (rng.random(n) < 0.4))
    return rows.with_columns(days=days, status=cause * (rng.random(n) < 0.8), entry=entry)


def arrays(rows):
    return rows["days"].to_numpy(), rows[
        "event" if "event" in rows.columns else "status"
    ].to_numpy()


def curve(rows, forest, times, **options):
    return rows.rf.predict(forest, times=times, **options)[:, -len(times) :].to_numpy()


@pytest.mark.parametrize("name", [name for name in ORACLE if "aalen" in name])
def test_a_tree_with_no_split_equals_the_oracles(name):
    rows = pl.DataFrame({key: ORACLE[key] for key in ("time", "entry", "cause", "weight")})
    rows, expected = rows.with_columns(x=0, failed=pl.col("cause") > 0), ORACLE[name]
    options = {"entry": "entry"} if "entry" in name else {}
    options |= {"weights": "weight"} if "weighted" in name else {}
    options |= {"event": "cause", "censored": 0} if "incidence" in expected else {"event": "failed"}
    forest, times = rows.rf.fit("time", "x", **options, **ROOT), expected["time"]
    survival = expected.get("survival") or expected["kaplan_meier"]
    assert_allclose(curve(rows[0], forest, times)[0], survival, atol=1e-9)
    for cause, incidence in enumerate(expected.get("incidence", []), 1):
        assert_allclose(curve(rows[0], forest, times, cause=cause)[0], incidence, atol=1e-9)
    if name == "aalen_johansen":
        lost = [rows[0].rf.predict(forest, cause=cause)["estimate"][0] for cause in (1, 2)]
        assert_allclose(lost, ORACLE["years_lost"], atol=1e-9)


@pytest.mark.parametrize("options", [ROOT, {"n_estimators": 2}], ids=["plain", "corrected"])
@pytest.mark.parametrize("horizon", [None, 12.5])
def test_the_restricted_mean_is_the_area_under_the_curve(options, horizon):
    rows = competing(90)
    forest = rows.rf.fit("days", horizon=horizon, **COMPETING, **options)
    halves = np.arange(2 * forest.summary()["horizon"][0]) / 2
    for pick in {}, {"cause": 2}:
        area = curve(rows[:3], forest, halves, **pick).sum(axis=1) / 2
        assert_allclose(rows[:3].rf.predict(forest, **pick)["estimate"], area)


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_a_split_has_the_best_log_rank_score(seed, with_causes, with_entry):
    rows = competing(40, seed).with_columns(pl.col("status").clip(0, 1 + with_causes))
    (times, causes), entries = (
        arrays(rows),
        rows["entry"].to_numpy() if with_entry else np.full(40, -1),
    )
    before, after = (
        np.array([reference.nelson_aalen(times, causes, t, entries=entries) for t in ends])
        for ends in (entries, times)
    )
    scores, x = ((causes[:, None] == [1, 2]) - after + before).T, rows[:, :3].to_numpy()
    options = COMPETING | ROOT | {"entry": "entry" if with_entry else None, "max_depth": 1}
    forest = rows.rf.fit("days", ["x0", "x1", "x2"], min_samples_leaf=3, **options)

    def fall(left):
        return sum(reference.fall(own, np.ones(40), left, "squared_error") for own in scores)

    best = max(fall(column <= cut) for column in x.T for cut in np.sort(column)[2:-3])
    assert_allclose(fall(reference.leaf_field(forest, rows, "node")[0] == 1), best, rtol=1e-4)


@pytest.mark.parametrize("corrected", [False, True])
def test_the_states_sum_to_one_and_start_from_survival(corrected):
    rows, times = competing(400), [0, 0.9, 1, 4.5, 20, 70]
    forest = rows.rf.fit("days", n_estimators=20, bias_correction=corrected, **COMPETING)
    states = [curve(rows, forest, times, cause=cause) for cause in (None, 1, 2)]
    assert_allclose(sum(states), 1, atol=1e-12)
    assert (states[0][:, :2] == 1).all() and (np.diff(states[1]) >= 0).all()
    means = [
        rows.rf.average(forest, times=times, cause=c).select("^estimate.*$").to_numpy()
        for c in (None, 1, 2)
    ]
    assert_allclose(sum(means), 1, atol=1e-6)
    assert (means[0][:, :2] == 1).all()


@pytest.mark.parametrize("corrected", [False, True])
def test_quantiles_are_where_the_curve_gets_there(corrected):
    rows = competing(300)
    forest = rows.rf.fit("days", n_estimators=20, bias_correction=corrected, **COMPETING)
    times = rows.filter(pl.col("status") > 0)["days"].unique().sort().to_numpy()
    for cause in None, 2:
        chances = curve(rows, forest, times, cause=cause)
        reached = (chances if cause else 1 - chances) >= 0.5 - 1e-12
        found = rows.rf.predict_quantiles(forest, rows, 0.5, cause=cause)["quantile_0.5"]
        assert_allclose(found, np.where(reached.any(axis=1), times[reached.argmax(axis=1)], np.nan))
    assert 0 < found.null_count() < 300
    query = "FROM rf_predict_quantiles('m', 't', 't', 0.5, cause := 2)"
    con = connect(forest, t=rows)
    assert con.sql(query).pl()["quantile_0.5"].equals(found)
    assert rows.rf.predict_quantiles(forest, rows, 0.5, oob=True)["quantile_0.5"].median() > 5


def test_concordance_and_importance_respect_causes_and_entry():
    rows, new = competing(600), competing(70, 1)
    forest = rows.rf.fit("days", n_estimators=50, **COMPETING)
    lost = [-new.rf.predict(forest, cause=cause)["estimate"].to_numpy() for cause in (1, 2)]
    scores = [
        reference.c_index(*arrays(new), own, k, new["entry"].to_numpy())
        for k, own in enumerate(lost, 1)
    ]
    assert_allclose(new.rf.evaluate(forest)["c_index"], np.mean(scores))
    for kind in "permutation", "forest_permutation", "impurity":
        assert rows.rf.importance(forest, kind)["relative"][0] == 1


def test_the_brier_score_counts_a_row_from_its_entry():
    forest = competing(200).rf.fit("days", **COMPETING, **ROOT)
    new = competing(200, 1).filter(pl.col("status") > 0).with_columns(entry=0.0)
    times = np.quantile(new["days"], 0.9) * (np.arange(16) + 0.5) / 16
    states = np.array([curve(new, forest, times, cause=cause) for cause in (None, 1, 2)])
    exits, causes = arrays(new)
    truth = np.where(exits[:, None] > times, 0, causes[:, None]) == np.arange(3)[:, None, None]
    expected = np.square(truth - states).sum(axis=0).mean() / 2
    assert_allclose(new.rf.evaluate(forest)["integrated_brier_score"], expected)
    late = new.filter(pl.col("days") > times[4]).with_columns(entry=times[4])
    times = np.quantile(late["days"], 0.9) * (np.arange(16) + 0.5) / 16
    times, (exits, causes) = (
        np.append(late["entry"][0], times[times > late["entry"][0]]),
        arrays(late),
    )
    states = np.array([curve(late, forest, times, cause=cause) for cause in (None, 1, 2)])
    given = (states[:, :, 1:] - states[:, :, :1] * (np.arange(3) > 0)[:, None, None]) / states[
        0, :, :1
    ]
    truth = np.where(exits[:, None] > times[1:], 0, causes[:, None]) == np.arange(3)[:, None, None]
    expected = np.square(truth - given).sum(axis=0).mean() / 2
    assert_allclose(late.rf.evaluate(forest)["integrated_brier_score"], expected, rtol=0.01)


def test_labels_and_durations_give_what_numbers_give():
    rows, new = competing(200), competing(20, 1)
    names, day = {0: "open", 1: "lapsed", 2: "sold"}, timedelta(days=1)
    typed = rows.with_columns(pl.col("status").replace_strict(names), pl.col("days", "entry") * day)
    first = rows.rf.fit("days", n_estimators=4, horizon=30, **COMPETING)
    second = typed.rf.fit(
        "days", n_estimators=4, horizon=30 * day, **COMPETING | {"censored": "open"}
    )
    second = rfv.Forest.from_arrow(second.to_arrow())
    assert same(new.rf.predict_se(first), new.rf.predict_se(second))
    expected = new.rf.predict_se(first, times=[7, 9], cause=2)
    assert same(new.rf.predict_se(second, times=[7 * day, 9 * day], cause="sold"), expected)
    con = connect(first, t=typed, new=new)
    con.execute(
        "CALL rf_fit('s', 't', 'days', event := 'status', censored := 'open', "
        "entry := 'entry', horizon := 30, n_estimators := 4)"
    )
    assert same(
        con.sql("FROM rf_predict_se('s', 'new', times := [7, 9], cause := 'sold')").pl(), expected
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"entry": pl.col("days") + 1}, {}, "entry 'entry' must come before the exit"),
        ({"entry": pl.col("entry") * timedelta(1)}, {}, "all be numbers, or all be Durations"),
        ({"status": pl.col("status").clip(1)}, {"censored": None}, "holds 2. Pass censored="),
        ({}, {"censored": "no"}, "censored='no' cannot be a value"),
        ({"status": pl.int_range(50)}, {}, "causes in 'status'"),
        (
            {"status": pl.col("status") * (pl.col("days") < 9)},
            {"horizon": 1e4},
            "past the last follow-up",
        ),
        ({}, {"horizon": 0}, "horizon must be a time above 0"),
        ({}, {"horizon": timedelta(3)}, "is a duration"),
        ({}, {"event": None}, "is for a survival forest"),
    ],
)
def test_a_bad_history_is_named(change, options, message):
    with pytest.raises(rfv.errors.RfvarError, match=message):
        competing(50).with_columns(**change).rf.fit("days", **COMPETING | options)


def test_an_unknown_cause_is_named():
    rows = competing(50)
    forest = rows.rf.fit("days", n_estimators=2, **COMPETING)
    with pytest.raises(ValueError, match=r"Unknown cause 3\. The causes are 1, 2"):
        rows.rf.predict(forest, cause=3, time=1)
    with pytest.raises(ValueError, match="'status' holds the unknown cause 3"):
        rows.with_columns(status=3).rf.evaluate(forest)


@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.integers(0, 2), st.integers(0, 3)), min_size=4, max_size=60
    ),
    st.booleans(),
    st.booleans(),
)
def test_any_small_history_gives_curves(cells, with_entry, corrected):
    rows = pl.DataFrame([(2, 1, 0), *cells], ["days", "status", "x"], orient="row")
    rows = rows.with_columns(pl.col("days") + with_entry, entry=pl.col("days") * pl.col("x") // 3)
    options = COMPETING | {"entry": "entry" if with_entry else None, "bias_correction": corrected}
    forest = rfv.Forest.from_arrow(rows.rf.fit("days", "x", n_estimators=6, **options).to_arrow())
    for pick in {}, {"times": [0, 1, 2]}, {"time": 2, "cause": 1}:
        for result in rows.rf.predict_se(forest, **pick), rows.rf.average(forest, "x", **pick):
            low, middle, high = (
                result.select(f"^{n}.*$").to_numpy() for n in ("conf_low", "estimate", "conf_high")
            )
            assert (low >= 0).all() and (low <= middle).all() and (middle <= high).all()


def test_curves_never_rise_and_lie_inside_their_intervals():
    forest, times = (
        censored(100).rf.fit("days", event="event", min_samples_leaf=2),
        [0, 0.5, 3, 10, 30, 50],
    )
    scored = censored(50, seed=1).rf.predict_se(forest, times=times[::-1])
    low, curve, high = (
        scored.select(f"{n}_{t}" for t in times).to_numpy()
        for n in ("conf_low", "estimate", "conf_high")
    )
    assert (np.diff(curve) <= 0).all()
    assert ((low >= 0) & (low <= curve) & (curve <= high) & (high <= 1)).all()
    assert (
        censored(50, seed=1)
        .rf.predict_se(forest, time=10)["std_error"]
        .equals(scored["std_error_10"])
    )


def test_measures_against_their_definitions():
    forest, rows = (
        censored(300).rf.fit("days", event="event", n_estimators=50),
        censored(80, seed=1),
    )
    (times, events), found = arrays(rows), rows.rf.evaluate(forest)
    assert_allclose(
        found["c_index"],
        reference.c_index(times, events, rows.rf.predict(forest)["estimate"].to_numpy()),
    )

    def uncensored(until):  # Kaplan-Meier, with events before censorings at a tie
        steps = [
            (~events & (times == t)).sum() / ((times > t) | (~events & (times == t))).sum()
            for t in np.unique(times[~events])
            if t <= until
        ]
        return np.prod(1 - np.array(steps))

    scores = []
    for at in np.quantile(times, 0.9) * (np.arange(16) + 0.5) / 16:
        curve = rows.rf.predict(forest, time=at)["estimate"]
        for time, event, chance in zip(times, events, curve, strict=True):
            scores.append(
                (1 - chance) ** 2 / uncensored(at)
                if time > at
                else event * chance**2 / uncensored(time - 0.5)
            )
    assert_allclose(found["integrated_brier_score"], np.mean(scores))


def test_size_follows_the_events_and_not_leaves_times_times():
    rows = censored(4000).with_columns(pl.col("days") + pl.col("x2").abs())
    table = pl.DataFrame(rows.rf.fit("days", event="event", n_estimators=4).to_arrow())
    assert (table["step_key"].list.len() <= table["size"].list.sum()).all()


def test_an_event_among_a_few_early_entrants_is_named():
    rows = competing(200).with_columns(pl.col("days", "entry") + 50)
    rows = rows.with_columns(
        pl.col("days").shift(fill_value=45), pl.col("entry").shift(fill_value=40), status=1
    )
    with pytest.warns(rfv.errors.DataWarning, match="event at 45 had only 1 at risk"):
        rows.rf.fit("days", **COMPETING, **ROOT)


def test_a_group_that_never_had_a_cause_gets_nulls_for_it():
    rows = competing(200).with_columns(g=pl.col("x2") > 0)
    rows = rows.with_columns(pl.col("status").clip(0, 1 + pl.col("g")))
    forests = rows.rf.fit_by("g", "days", **COMPETING, **ROOT)
    assert rows.rf.predict(forests, cause=2, time=5)["estimate"].is_not_null().equals(rows["g"])
    with pytest.raises(ValueError, match="Unknown cause 3"):
        rows.rf.predict(forests, cause=3, time=5)
