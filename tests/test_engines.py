"""Each shape of job gives the same result in Polars, DuckDB and Spark."""

import datetime as dt

import duckdb
import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar import limits
from polars_rfvar.engines.duckdb import database

from conftest import connect, same, with_ids


def test_the_newer_verbs_equal_polars_in_sql(case):
    rows, new, forest, one = case
    rows, new = with_ids(rows), with_ids(new).with_columns(w=pl.col("x2").exp())
    con = connect(forest, train=rows, listings=new)
    pick = "".join(f', "{name}" := {value!r}' for name, value in one.items())
    moved = {"x0": pl.col("x0") + 1, "colour": "green"}
    to = "\"to\" := {'x0': x0 + 1, 'colour': 'green'}"
    for query, expected in {
        f"rf_contrast('m', 'listings', {to})": new.rf.contrast(forest, to=moved),
        f"rf_contrast('m', 'listings', against := {{'x1': NULL}}, prefix := 'd_'{pick})": (
            new.rf.contrast(forest, against={"x1": None}, prefix="d_", **one)
        ),
        f"rf_contrast('m', 'listings', {to}, \"by\" := 'colour', weights := 'w')": (
            new.rf.contrast(forest, to=moved, by="colour", weights="w")
        ),
        f"rf_contrast('m', 'listings', {to}, against := {{'flag': true}}, average := true)": (
            new.rf.contrast(forest, to=moved, against={"flag": True}, average=True)
        ),
        "rf_partial_dependence('m', 'listings', 'x1')": new.rf.partial_dependence(forest, "x1"),
        f"rf_partial_dependence('m', 'listings', 'flag', weights := 'w'{pick})": (
            new.rf.partial_dependence(forest, "flag", weights="w", **one)
        ),
        "rf_partial_dependence('m', 'listings', 'colour', grid := ['red', NULL, 'blue'])": (
            new.rf.partial_dependence(forest, "colour", grid=["red", None, "blue"])
        ),
        "rf_partial_dependence('m', 'listings', 'x0', grid := 3)": (
            new.rf.partial_dependence(forest, "x0", grid=3)
        ),
        "rf_partial_dependence('m', 'listings', ['X1', 'flag'], 'colour', grid := 2)": (
            new.rf.partial_dependence(forest, ["x1", "flag"], "colour", grid=2)
        ),
        "rf_partial_dependence('m', 'listings', ['x0', 'flag'], grid := {'X0': [0.5, 1]})": (
            new.rf.partial_dependence(forest, ["x0", "flag"], grid={"x0": [0.5, 1]})
        ),
        "rf_explain('m', 'listings', 3, id := 'id')": new.rf.explain(forest, 3, id="id"),
        "rf_novelty('m', 'listings')": new.rf.novelty(forest),
        "rf_error_curve('m', 'train')": rows.rf.error_curve(forest),
        "rf_kernel('m', 'listings', id := 'id')": new.rf.kernel(forest, id="id"),
        "rf_kernel('m', 'listings', 'train', id := 'ID', top_k := 2)": (
            new.rf.kernel(forest, rows.reverse(), id="id", top_k=2)
        ),
        "rf_forest_weights('m', 'listings', 'train', id := 'id')": (
            new.rf.forest_weights(forest, rows, id="id")
        ),
    }.items():
        assert same(con.sql(f"FROM {query}").pl(), expected), query


def test_a_grid_keeps_its_order_and_its_times_in_sql(train):
    day = (pl.col("x2") * 99).cast(pl.Int32).cast(pl.Date)
    rows = train.with_columns(day=day, at=day.cast(pl.Datetime("us", "UTC")))
    con = connect(forest := rows.rf.fit("y", n_estimators=2), t=rows)
    found = con.sql("FROM rf_partial_dependence('m', 't', 'x1', 'colour')").pl()
    assert same(found, rows.rf.partial_dependence(forest, "x1", "colour"))
    text = "{'day': [DATE '1970-02-01'], 'at': [TIMESTAMPTZ '1970-01-05 03:00:00+02']}"
    grid = {"day": [dt.date(1970, 2, 1)], "at": [dt.datetime(1970, 1, 5, 1, tzinfo=dt.UTC)]}
    found = con.sql(f"FROM rf_partial_dependence('m', 't', ['day', 'at'], grid := {text})").pl()
    assert found.rows() == rows.rf.partial_dependence(forest, list(grid), grid=grid).rows()


def test_to_and_against_are_the_two_frames(case):
    _, new, forest, _ = case
    high, low = {"x0": pl.col("x0") + 1, "colour": "red"}, {"flag": False}
    first, second = (
        new.with_columns(pl.col("x0") + 1, colour=pl.lit("red")),
        new.with_columns(**low),
    )
    added = pl.exclude(new.columns)
    for sides, (one, two) in [
        ({"to": high}, (first, new)),
        ({"against": low}, (new, second)),
        ({"to": high, "against": low}, (first, second)),
    ]:
        found = new.lazy().rf.contrast(forest, **sides).collect()
        assert same(found.select(new.columns), new)
        assert same(found.select(added), one.rf.contrast(forest, two).select(added))
    by_colour = first.with_columns(was=new["colour"]).rf.contrast(forest, new, by="was")
    assert same(new.rf.contrast(forest, to=high, by="colour"), by_colour.rename({"was": "colour"}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either other, or"),
        ({"to": {"x0": 1}, "other": ...}, "either other, or"),
        ({"to": {"X0": 1}}, "not one of the forest's features. Did you mean 'x0'"),
        ({"against": {"y": 1}}, "'y' is not one of"),
        ({"to": 3}, "to must map"),
        ({"to": {}}, "to must map"),
        ({"to": {"x0": "high"}}, "'x0' was a number"),
    ],
)
def test_a_contrast_that_makes_no_sense(new, forest, options, message):
    options = {name: new if value is ... else value for name, value in options.items()}
    with pytest.raises(rfv.errors.RfvarError, match=message):
        new.lazy().rf.contrast(forest, **options).collect()


def test_ids_stand_for_positions(train, new, forest):
    rows, others = with_ids(new), with_ids(train)
    plain = rows.rf.forest_weights(forest, others)
    expected = plain.with_columns(
        row=rows["id"][plain["row"]], train_row=others["id"][plain["train_row"]]
    )
    found = rows.rf.forest_weights(forest, others, id="id")
    assert same(found.sort("row", "train_row"), expected.sort("row", "train_row"))


@pytest.mark.parametrize(
    "value",
    [
        "i::HUGEINT",
        "i / 7",
        "(i / 4)::DECIMAL(9, 2)",
        "to_days(i)",
        "to_timestamp(i)",
        "DATE '2020-01-01' + i",
        "TIMESTAMP '2020-01-01' + to_microseconds(i)",
        "md5(i::TEXT)::UUID",
        "'it''s ' || i",
    ],
)
def test_grids_and_ids_keep_their_sql_type(value):
    con = duckdb.connect()
    rfv.register(con)
    con.execute(
        f"CREATE TABLE t AS SELECT {value} AS x, i AS y "
        "FROM (SELECT range::INT % 3 AS i FROM range(60))"
    )
    con.execute("CALL rf_fit('m', 't', 'y', n_estimators := 4, bias_correction := false)")
    for query in [
        "SELECT x, estimate FROM rf_partial_dependence('m', 't', 'x')",
        "SELECT other_row, y FROM rf_kernel('m', 't', id := 'x') JOIN t ON x = \"row\"",
    ]:
        assert con.sql(query).types[0] == con.table("t").types[0]
        assert con.sql(f"({query} EXCEPT FROM t) UNION (FROM t EXCEPT {query})").fetchall() == []


def test_a_listed_grid_of_dates_in_sql():
    days = pl.DataFrame({"y": range(60)}).with_columns(day=pl.col("y").cast(pl.Date))
    forest = days.rf.fit("y", n_estimators=10)
    query = "FROM rf_partial_dependence('m', 't', 'day', grid := [DATE '1970-02-01'])"
    expected = days.rf.partial_dependence(forest, "day", grid=[dt.date(1970, 2, 1)])
    con = connect(forest, t=days)
    assert same(con.sql(query).pl(), expected)


def test_two_references_in_one_query_do_not_mix(train, new, forest):
    rows = with_ids(new)
    con = connect(forest, a=rows[:50], b=rows[50:], c=rows[:9])
    parts = [f"FROM rf_kernel('m', 'c', '{other}', id := 'id')" for other in "ab"]
    expected = pl.concat(rows[:9].rf.kernel(forest, o, id="id") for o in (rows[:50], rows[50:]))
    assert same(con.sql(" UNION ALL ".join(parts)).pl(), expected)


def test_many_references_at_once_and_too_many(new, forest, monkeypatch):
    con = connect(forest, t=with_ids(new))
    curves = " UNION ALL ".join(["FROM rf_partial_dependence('m', 't', 'x0', grid := 2)"] * 12)
    assert len(con.sql(curves).fetchall()) == 24
    monkeypatch.setattr(limits, "SQL_HELD_BYTES", 0)
    con.sql(curves.split("UNION")[0]).fetchall()
    assert len(database._users[con]._informed) == 8


def test_a_view_of_one_verb_is_a_source_for_another(new, forest):
    con = connect(forest, t=new).execute(
        "CREATE VIEW v AS FROM rf_predict('m', 't', prefix := 'p')"
    )
    scored = new.rf.predict(forest, prefix="p")
    assert same(con.sql("FROM rf_average('m', 'v')").pl(), new.rf.average(forest))
    assert same(con.sql("FROM rf_evaluate('m', 'v')").pl(), new.rf.evaluate(forest))
    assert con.sql("FROM rf_fit('a', 'v', 'y', n_estimators := 2)").pl()["n_rows"][0] == len(scored)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("rf_kernel('m', 't')", "no position here.*with id"),
        ("rf_kernel('m', 't', id := 'key')", "key.* not found"),
        ("rf_forest_weights('m', 't', NULL, id := 'id')", "train cannot be NULL"),
        ("rf_forest_weights('m', 't', 't', id := 'id')", "fingerprint"),
        ("rf_predict('m', 't', true)", "by name"),
        ("rf_predict('m', NULL)", "name must be text"),
        ("rf_contrast('m', 't')", "either other, or"),
        ("rf_contrast('m', 't', against := 3)", "against must map"),
        ("rf_contrast('m', 't', against := {'x0_': 1})", "Did you mean 'x0'"),
        ("rf_partial_dependence('m', 't', 'y')", "not one of the forest's features"),
        ("rf_partial_dependence('m', 't', 'x0', grid := [])", "grid cannot be NULL or empty"),
    ],
)
def test_a_misused_verb_in_sql(new, forest, query, message):
    con = connect(forest, t=with_ids(new))
    with pytest.raises(duckdb.Error, match=message):
        con.sql(f"FROM {query}").fetchall()
