import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import reference


def censored(n, seed=0):
    """Whole days, so that many times are tied."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    time, censoring = rng.exponential(20 * np.exp(-x[:, 0])), rng.exponential(50, n)
    columns = {"days": np.minimum(time, censoring).round(), "event": time <= censoring}
    return pl.DataFrame(x, schema=["x0", "x1", "x2"], orient="row").with_columns(**columns)


def arrays(rows):
    return rows["days"].to_numpy(), rows["event"].to_numpy()


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_tree_with_no_split_is_nelson_aalen(weights):
    rows = censored(200).with_columns(w=pl.col("x1").exp())
    forest = rows.rf.fit(
        "days", "x0", event="event", weights=weights, max_depth=0, sampling="none", n_estimators=1
    )
    days = np.arange(forest.summary()["horizon"][0])
    curve = np.exp(
        [
            -reference.nelson_aalen(*arrays(rows), day, weights and rows["w"].to_numpy())
            for day in days
        ]
    )
    assert_allclose(rows[0].select("x0").rf.predict(forest, times=days).row(0)[1:], curve)
    assert_allclose(rows[0].rf.predict(forest)["estimate"], curve.sum())


@given(st.integers(0, 10**6))
def test_a_split_has_the_best_log_rank_score(seed):
    rows = censored(40, seed)
    times, events = arrays(rows)
    scores = events - np.array([reference.nelson_aalen(times, events, time) for time in times])
    forest = rows.rf.fit(
        "days", event="event", max_depth=1, sampling="none", n_estimators=1, min_samples_leaf=3
    )
    left = reference.leaf_field(forest, rows, "node")[0] == 1
    best = reference.best_fall(rows[:, :3].to_numpy(), scores, np.ones(40), "squared_error", 3)
    assert_allclose(reference.fall(scores, np.ones(40), left, "squared_error"), best, rtol=1e-4)


def test_curves_never_rise_and_lie_inside_their_intervals():
    forest, times = (
        censored(100).rf.fit("days", event="event", min_samples_leaf=2),
        [0, 0.5, 3, 10, 30, 1000],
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
