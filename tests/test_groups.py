"""Each row reaches its own group's forest, whatever the key, and small groups spoil nothing."""

import pickle
from datetime import date, datetime

import duckdb
import polars as pl
import pytest

import polars_rfvar as rfv

from conftest import mixed, numeric

PLAIN = {"n_estimators": 2, "bias_correction": False}
SECOND = pl.int_range(40, eager=True) % 2
REPEATED_HOUR = (1729989000 * 10**6 + SECOND * 3600 * 10**6).cast(pl.Datetime("us", "UTC"))
KEYS = {
    "a repeated hour": REPEATED_HOUR.dt.convert_time_zone("Europe/Oslo"),
    "nanoseconds": (10**18 + SECOND).cast(pl.Datetime("ns")),
    "zoned nanoseconds": (10**18 + SECOND).cast(pl.Datetime("ns", "Asia/Tokyo")),
    "durations": (SECOND * 10**6).cast(pl.Duration("us")),
    "dates": SECOND.cast(pl.Date),
    "decimals": SECOND.cast(pl.Decimal(5, 2)),
}


def keyed(keys):
    return numeric(40).with_columns(k=keys, y=SECOND.cast(float))


def routes_right(rows, forests):
    return rows.rf.predict(forests)["estimate"].equals(rows["y"])


@pytest.mark.parametrize("kind", KEYS)
def test_keys_that_are_nearly_alike_stay_apart(kind, forest):
    rows = keyed(KEYS[kind])
    forests = rows.rf.fit_by("k", "y", **PLAIN)
    assert [rows.rf.predict(forests[key])["estimate"][0] for key in forests] == [0, 1]
    con, stored = duckdb.connect(), forests.to_arrow()
    con.execute("SET TimeZone = 'PST'")
    con.register("stored", stored)
    through = rfv.GroupedForests.from_arrow(con.sql("FROM stored"))
    assert all(
        routes_right(rows, own) for own in (forests, through, pickle.loads(pickle.dumps(forests)))
    )
    assert mixed(40).with_columns(k=KEYS[kind]).rf.average(forest, "k")["k"].equals(KEYS[kind][:2])


def test_a_key_of_another_type_matches_by_value_or_is_refused():
    rows = keyed(KEYS["dates"])
    forests = rows.rf.fit_by("k", "y", **PLAIN)
    assert routes_right(rows.cast({"k": pl.Datetime("ns")}), forests)
    assert forests[datetime(1970, 1, 2)] is forests[date(1970, 1, 2)]
    for dtype in pl.String, pl.Int32, pl.Datetime("us", "UTC"):
        with pytest.raises(TypeError, match="key 'k' had dtype Date"):
            rows.cast({"k": dtype}).rf.predict(forests)


def test_small_groups_are_named_once_and_the_rest_work():
    rows = numeric(214).with_columns(g=pl.Series(["big"] * 200 + ["few"] * 12 + ["one", "two"]))
    with pytest.warns(
        rfv.errors.DataWarning, match="'one', 'two' have too little to fit on"
    ) as caught:
        forests = rows.rf.fit_by("g", "y", n_estimators=4)
    assert len(caught) == 1 and list(forests) == ["big", "few"]
    with pytest.warns(rfv.errors.DataWarning, match="'few' are too small for this"):
        scored = rows[:212].rf.predict_interval(forests)
    assert scored["pred_low"].is_null().equals(scored["g"] == "few", check_names=False)
    with pytest.raises(rfv.errors.TooFewRowsError, match="In the group g='one'"):
        rows[212:].rf.fit_by("g", "y")


def test_text_is_judged_on_the_whole_table():
    rows = numeric(300).with_columns(
        g=pl.int_range(300) // 20, dose=pl.format("{}.5 mg", pl.int_range(300) % 20)
    )
    assert len(rows.rf.fit_by("g", "y", **PLAIN)) == 15


def test_many_groups_give_one_warning_of_each_kind():
    rows = mixed(1000).with_columns(g=pl.int_range(1000) // 20)
    with pytest.warns(UserWarning, match="143 rows with a missing 'y'") as caught:
        forests = rows.with_columns(pl.when(pl.int_range(1000) % 7 > 0).then("y")).rf.fit_by(
            "g", "y", **PLAIN
        )
    assert len(caught) == 1
    with pytest.warns(
        rfv.errors.UnseenWarning, match="g=0 and 49 more: 'colour'.*'pink'"
    ) as caught:
        rows.with_columns(colour=pl.lit("pink")).rf.predict(forests)
    assert len(caught) == 1
