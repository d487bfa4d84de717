"""No setting, cursor or refit changes a result in SQL, and nothing of ours stays in a database."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date
from importlib.resources import files

import duckdb
import polars as pl
import pytest

import polars_rfvar as rfv

from conftest import connect, mixed, numeric, same

SETTINGS = [
    "default_order = 'desc'",
    "default_null_order = 'nulls_first'",
    "TimeZone = 'PST'",
    "TimeZone = 'Etc/GMT+8'",
    "TimeZone = 'Asia/Kolkata'",
    "default_collation = 'nocase.noaccent'",
    "arrow_output_version = '1.5'; SET arrow_output_list_view = true",
    "arrow_output_version = '1.5'; SET produce_arrow_string_view = true",
    "arrow_large_buffer_size = true",
    "arrow_lossless_conversion = true",
    "preserve_insertion_order = false; SET threads = 4",
    "threads = 1",
    "integer_division = true",
]


@pytest.fixture(scope="module")
def dated():
    hours = pl.duration(hours=(pl.col("y") * 20).cast(int))
    rows = mixed(300).with_columns(at=pl.datetime(2024, 3, 30, time_zone="UTC") + hours)
    keys = pl.Series(["a", "A", "á", "NULL", None, "B"] * 50)
    rows = rows.with_columns(g=keys, id=pl.int_range(300), w=pl.col("x3").abs())
    train = rows.with_columns(pl.col("at").dt.date())
    return rows, train.rf.fit("x0", ["x1", "colour", "at"], n_estimators=6)


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_setting_changes_a_result(dated, setting):
    rows, forest = dated
    con = connect(forest, t=rows)
    con.execute(f"SET {setting}")
    con.execute("CREATE TABLE kept AS FROM rf_export('m'); CALL rf_load('m', 'kept')")
    con.execute("CALL rf_fit('n', 't', 'x0', ['x1', 'colour', 'at'], n_estimators := 6)")
    own = rows.rf.fit("x0", ["x1", "colour", "at"], n_estimators=6)
    for query, expected in {
        "SELECT estimate FROM rf_predict('m', 't') ORDER BY id ASC": rows.rf.predict(forest)[
            :, -1:
        ],
        "SELECT rf_predict('m', t) FROM t ORDER BY id ASC": rows.rf.predict(forest)[:, -1:],
        "SELECT estimate FROM rf_predict('n', 't', oob := true) ORDER BY id ASC": rows.rf.predict(
            own, oob=True
        )[:, -1:],
        "FROM rf_average('m', 't', ['g', 'flag'], weights := 'w')": rows.rf.average(
            forest, ["g", "flag"], weights="w"
        ),
        "FROM rf_partial_dependence('m', 't', 'x1', grid := [2, -1])": rows.rf.partial_dependence(
            forest, "x1", grid=[2.0, -1]
        ),
        "FROM rf_importance('n', 't')": rows.rf.importance(own),
    }.items():
        assert con.sql(query).fetchall() == expected.rows(), query


@pytest.mark.parametrize("setting", ["default_order = 'desc'", "default_collation = 'nocase'"])
def test_nor_does_one_change_the_portable_query(setting, tmp_path):
    rows = numeric(200).with_columns(
        g=pl.Series(["a", "A", "b", "c", "d"] * 40).cast(pl.Categorical)
    )
    rows = rows.with_columns(pl.col("y") + 5 * (pl.col("g") == "a"))
    forest, con = rows.rf.fit("y", n_estimators=4, bias_correction=False), duckdb.connect()
    forest.save(tmp_path / "m.parquet")
    con.execute(
        f"SET {setting}; SET VARIABLE input = 'rows'; SET VARIABLE model = '{tmp_path}/m.parquet'"
    )
    found = con.sql(files("polars_rfvar.sql").joinpath("portable_predict.sql").read_text()).pl()
    assert (found["estimate"] - rows.rf.predict(forest)["estimate"]).abs().max() < 1e-9


def test_an_export_holds_nothing_of_ours(forest, new, tmp_path):
    connect(forest, t=new).execute(f"EXPORT DATABASE '{tmp_path}'")
    assert "rf_" not in (tmp_path / "schema.sql").read_text().replace(str(tmp_path), "")
    restored = duckdb.connect()
    restored.execute(f"IMPORT DATABASE '{tmp_path}'")
    assert len(restored.table("t")) == len(new)


def test_cursors_register_from_several_threads(forest, new):
    con = duckdb.connect()
    con.execute("CREATE TABLE t AS FROM new")

    def score(cursor):
        rfv.register(cursor, {"m": forest})
        return cursor.sql("FROM rf_predict('m', 't')").pl()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(score, [con.cursor() for _ in range(4)]))
    assert all(same(result, new.rf.predict(forest)) for result in results)


def constant(value):
    return (
        numeric(20).with_columns(y=value).rf.fit("y", "x0", n_estimators=2, bias_correction=False)
    )


@pytest.mark.parametrize(
    "query", ["SELECT estimate FROM rf_predict('m', 't')", "SELECT rf_predict('m', t) FROM t"]
)
def test_a_query_keeps_the_forest_that_it_began_with(query):
    con = connect(constant(1.0))
    con.execute("SET threads = 1; CREATE TABLE t AS SELECT range::DOUBLE AS x0 FROM range(600000)")
    batches = con.sql(query).arrow(2048)
    first = batches.read_next_batch()
    rfv.register(con.cursor(), {"m": constant(2.0)})
    assert set(pl.concat(map(pl.DataFrame, [first, *batches])).to_series()) == {1}
    assert con.execute(f"{query} LIMIT 1").fetchall() == [(2,)]


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize(
    "query", ["SELECT rf_predict('m', {'x0': 1})", "SELECT max(estimate) FROM rf_predict('m', 't')"]
)
def test_a_prepared_query_gets_the_current_forest(query, in_transaction):
    con = connect(constant(1.0), t=numeric(20).with_columns(y=3.0))
    con.execute(f"PREPARE p AS {query}; {'BEGIN' * in_transaction}")
    assert con.execute("EXECUTE p").fetchall() == [(1,)]
    rfv.register(con, {"m": constant(2.0)})
    assert con.execute("EXECUTE p").fetchall() == [(2,)]
    con.execute("CALL rf_fit('m', 't', 'y', 'x0', n_estimators := 2)")
    assert con.execute("EXECUTE p").fetchall() == [(3,)]


def test_names_ignore_case_and_an_absent_key_is_named(train, forest):
    con = connect(forest, t=train.with_columns(__rf=1))
    assert con.sql("FROM rf_predict('m', 't')").columns[-2:] == ["__rf", "estimate"]
    for query, expected in {
        "rf_importance('m', 't', groups := {'g': ['X0', 'COLOUR']})": train.rf.importance(
            forest, groups={"g": ["x0", "colour"]}
        ),
        "rf_partial_dependence('m', 't', 'COLOUR')": train.rf.partial_dependence(forest, "colour"),
        "rf_contrast('m', 't', \"to\" := {'X0': 1}, \"by\" := 'FLAG')": train.rf.contrast(
            forest, to={"x0": 1}, by="flag"
        ),
    }.items():
        assert con.sql(f"FROM {query}").fetchall() == expected.rows()
    with pytest.raises(duckdb.Error, match="lacks the by column 'color'"):
        con.sql("FROM rf_average('m', 't', 'color')").fetchall()


def test_keys_keep_their_types(forest, new):
    con = connect(forest, rows=new)
    for key in (
        "colour::ENUM('red', 'grey', 'green', 'blue')",
        "[flag]",
        "if(flag, 0.0::DOUBLE, -0.0::DOUBLE)",
        f"DATE '{date.min}' + flag::INT",
    ):
        con.execute(f"CREATE OR REPLACE TABLE t AS SELECT *, {key} AS k FROM rows")
        found, expected = (
            con.sql("SELECT k FROM rf_average('m', 't', 'k')"),
            con.sql("SELECT DISTINCT k FROM t ORDER BY k"),
        )
        assert found.types == expected.types and found.fetchall() == expected.fetchall()
