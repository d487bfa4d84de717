"""pandas and Arrow tables, a forest's options and its notebook view, and groups in SQL."""

import json
from datetime import timedelta
from xml.etree import ElementTree

import duckdb
import pandas as pd
import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar import plots
from polars_rfvar.engines.duckdb import database

from conftest import as_task, connect, mixed, same


@pytest.mark.parametrize("convert", [pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_other_tables_give_what_polars_does(convert, train, new, forest):
    rows, fresh, moved = map(convert, (train, new, new.with_columns(x0=0.0)))
    assert rfv.fit(rows, "y", n_estimators=100).nodes.equals(forest.nodes)
    assert same(rfv.predict_se(fresh, forest), new.rf.predict_se(forest))
    assert same(rfv.importance(rows, forest), train.rf.importance(forest))
    assert same(rfv.average(fresh, forest, "colour"), new.rf.average(forest, "colour"))
    assert same(rfv.forest_weights(fresh, forest, rows), new.rf.forest_weights(forest, train))
    assert same(rfv.contrast(fresh, forest, moved), new.rf.contrast(forest, against={"x0": 0.0}))
    assert same(rfv.kerf(fresh, rows, "y", features="x0"), new.rf.kerf(train, "y", features="x0"))
    result = train.rf.importance(forest)
    assert plots.importance(convert(result)).to_dict() == plots.importance(result).to_dict()


def test_pandas_own_kinds_of_column_and_index_change_nothing(train, forest):
    rows = train.to_pandas().astype({"colour": "category", "x1": "Float64", "flag": "boolean"})
    fitted = rfv.fit(rows.set_index(rows.index[::-1] * 3), "y", n_estimators=100)
    assert fitted.nodes.equals(forest.nodes)


def test_pandas_categories_are_labels_and_unreadable_tables_are_named(train):
    rows = train.to_pandas().assign(band=lambda own: pd.cut(own.x0, 3), y=lambda own: own.flag * 7)
    forest = rfv.fit(rows.astype({"y": "category"}), "y", ["band"], n_estimators=2)
    assert forest.classes == ["0", "7"]
    for table, message in (
        (rows.assign(x0=[1, "a"] * 200), "one type"),
        (rows.y, "not pandas.Series"),
    ):
        with pytest.raises(rfv.errors.InputTypeError, match=message):
            rfv.fit(table, "y")


def refitted(rows, forest):
    return rows.rf.fit(forest.target, **json.loads(json.dumps(forest.options)))


def test_options_give_the_same_forest_again(case):
    rows, _, forest, _ = case
    assert refitted(rows, forest).to_arrow()["checksum"].equals(forest.to_arrow()["checksum"])
    assert None not in map(forest.options.get, ["max_features", "min_samples_leaf", "shard_rows"])


@pytest.mark.parametrize(
    "options",
    [
        {"splitter": "centered", "features": ["x0", "x1"]},
        {"sampling": "bootstrap", "max_samples": 77, "max_features": "sqrt", "honest": True},
        {"monotone": {"x0": 1}, "weights": "w", "cluster": "g", "seed": 3, "shard_rows": 150},
        {"min_samples_leaf": 7, "max_depth": 3, "splitter": "random", "bias_correction": True},
        {"target": "days", "event": "flag", "horizon": timedelta(days=2)},
    ],
)
def test_unusual_options_do_too(train, options):
    row = pl.int_range(pl.len())
    rows = train.with_columns(w=1 + row % 3, g=row // 2, days=pl.duration(hours=1 + row % 99))
    forest = rows.rf.fit(**{"target": "y", "n_estimators": 12} | options)
    assert refitted(rows, forest).to_arrow()["checksum"].equals(forest.to_arrow()["checksum"])


def cells(forest):
    view = ElementTree.fromstring(forest._repr_html_())
    tables = {table[0].text: table.iter("tr") for table in view.iter("table")}
    return {
        caption.split(",")[0]: {row[0].text: "".join(row[1].itertext()) for row in rows}
        for caption, rows in tables.items()
    }


def test_the_notebook_view_has_the_measures_and_the_top_features(forest, plain):
    for own in forest, plain:
        shown = cells(own)
        assert shown["Out of bag"]["rmse"] == f"{own.summary()['rmse'][0]:.4g}"
        assert next(iter(shown["Top features"].items())) == ("x0", " 1.00")


def test_every_task_has_a_view(case, plain_case):
    assert all(len(cells(own[2])) == 3 for own in (case, plain_case))


def test_names_in_the_view_stay_text(train):
    rows = train.rename({"x0": "<script>&", "y": "<b>"}).with_columns(key=pl.lit("<i>"))
    forests = rows.rf.fit_by("key", "<b>", n_estimators=2)
    assert "<script>&" in cells(forests["<i>"])["Top features"]
    assert "<i>" not in forests._repr_html_()


def test_sql_fits_scores_and_stores_a_forest_for_each_group(forest, train, new, tmp_path):
    con, path = connect(forest, t=train, fresh=new), str(tmp_path / "g.parquet")
    fit = """FROM rf_fit('g', 't', 'y', n_estimators := 4, "by" := ['Colour', 'flag'])"""
    listed = con.sql(fit).pl().select("n_rows", "by").row(0)
    assert listed == (400, ["colour", "flag"])
    forests = train.rf.fit_by(["colour", "flag"], "y", n_estimators=4)
    con.execute(f"CALL rf_save('g', '{path}'); CALL rf_load('copy', '{path}')")
    rfv.register(con, {"given": forests})
    expected = new.rf.predict_se(forests)
    for name in "g", "copy", "given":
        assert same(con.sql(f"FROM rf_predict_se('{name}', 'fresh')").pl(), expected)
    scalars = con.sql("SELECT rf_predict('g', f) FROM fresh f").pl().to_series()
    assert scalars.to_list() == expected["estimate"].to_list()
    assert con.sql("FROM rf_summary('g')").pl()["rmse"].equals(forests.summary()["rmse"])
    with pytest.raises(duckdb.Error, match="needs a single forest"):
        con.sql("FROM rf_importance('g', 't')").fetchall()


def test_a_dropped_forest_is_gone_and_its_name_is_free(forest, plain, new):
    con = connect(forest, t=new)
    forests = rfv.register(con)
    assert con.execute("CALL rf_drop('m')").fetchall()[0][0] == "m" and not forests
    for query in "CALL rf_drop('m')", "FROM rf_predict('m', 't')":
        with pytest.raises(duckdb.Error, match="no forest named 'm'"):
            con.execute(query).fetchall()
    rfv.register(con, {"m": plain})
    assert same(con.sql("FROM rf_predict('m', 't')").pl(), new.rf.predict(plain))


def test_the_rows_of_a_failed_query_expire(forest, monkeypatch):
    con = connect(forest, t=as_task(mixed(5000), "regression")[0].with_row_index())
    failing = "SELECT * REPLACE (if(index < 4500, y, error('late')) AS y) FROM t"
    with pytest.raises(duckdb.Error, match="late"):
        con.execute(f"WITH bad AS ({failing}) FROM rf_evaluate('m', 'bad')").fetchall()
    (own,) = (found for user, found in database._users.items() if user is con)
    assert len(own._intakes) == 1
    monkeypatch.setattr(database, "_IDLE_SECONDS", 0)
    assert con.sql("FROM rf_evaluate('m', 't')").pl()["n_rows"][0] == 5000 and not own._intakes
