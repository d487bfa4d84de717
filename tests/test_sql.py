import gc
from importlib.resources import files

import duckdb
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar.jobs.predictors import Predictor

from conftest import connect, mixed, numeric, same


@pytest.fixture
def con(forest, train, new):
    with connect(forest, train=train, listings=new) as connection:
        yield connection


def test_every_task_equals_polars_bit_for_bit(case):
    rows, new, forest, one = case
    con = connect(forest, train=rows, listings=new)
    pick = "".join(f', "{name}" := {value!r}' for name, value in one.items())
    for query, expected in {
        "FROM rf_predict('m', 'listings')": new.rf.predict(forest),
        "FROM rf_predict_se('m', 'listings', conf_level := 0.9, prefix := 'p ')": (
            new.rf.predict_se(forest, conf_level=0.9, prefix="p ")
        ),
        f"FROM rf_predict_se('m', 'listings', calibrate := false{pick})": new.rf.predict_se(
            forest, calibrate=False, **one
        ),
        "FROM rf_predict_se('m', 'train', oob := true)": rows.rf.predict_se(forest, oob=True),
        f"SELECT *, unnest(rf_predict_se('m', t{pick})) FROM listings t": new.rf.predict_se(
            forest, **one
        ),
        f"SELECT *, rf_predict('m', t{pick}) AS estimate FROM listings t": new.rf.predict(
            forest, **one
        ),
        "FROM rf_average('m', 'listings')": new.rf.average(forest),
        "FROM rf_average('m', 'listings', ['flag', 'colour'])": new.rf.average(
            forest, ["flag", "colour"]
        ),
        "FROM rf_importance('m', 'train', groups := {'g': ['x0', 'x1']})": rows.rf.importance(
            forest, groups={"g": ["x0", "x1"]}
        ),
        "FROM rf_importance_ci('m', 'train', n_resamples := 3, replicates := true)": (
            rows.rf.importance_ci(forest, n_resamples=3, replicates=True)
        ),
        "FROM rf_evaluate('m', 'listings')": new.rf.evaluate(forest),
        "FROM rf_summary('m')": forest.summary(),
        "FROM rf_nodes('m')": pl.DataFrame(forest.nodes),
        "FROM rf_inbag('m')": pl.DataFrame(forest.inbag),
    }.items():
        assert same(con.sql(query).pl(), expected), query


def test_intervals_and_quantiles(con, train, new, forest):
    assert same(
        con.sql("FROM rf_predict_interval('m', 'listings')").pl(), new.rf.predict_interval(forest)
    )
    assert same(
        con.sql("SELECT *, unnest(rf_predict_interval('m', t)) FROM listings t").pl(),
        new.rf.predict_interval(forest),
    )
    quantiles = con.sql("FROM rf_predict_quantiles('m', 'listings', 'train', [0.1, 0.9])").pl()
    assert same(quantiles, new.rf.predict_quantiles(forest, train, [0.1, 0.9]))


@pytest.mark.parametrize("threads", [1, 3])
def test_filters_and_threads_change_nothing_and_rows_are_scored_once(forest, threads, monkeypatch):
    rows = mixed(130_000, seed=5).with_row_index("id").with_columns(w=pl.col("x2").exp())
    expected, averages = (
        rows.filter(pl.col("x3") > 1).rf.predict_se(forest),
        rows.rf.average(forest, "colour", weights="w"),
    )
    con = connect(forest, big=rows).execute(f"SET threads = {threads}")
    assert same(con.sql("FROM rf_average('m', 'big', 'colour', weights := 'w')").pl(), averages)
    batches, score = [], Predictor.__call__
    monkeypatch.setattr(
        Predictor, "__call__", lambda self, batch: batches.append(batch) or score(self, batch)
    )
    found = con.sql(
        "FROM rf_predict_se('m', 'big') WHERE x3 > 1 AND conf_low > 0 AND std_error > 0"
    ).pl()
    assert same(found, expected.filter(pl.col("conf_low") > 0))
    assert sum(map(len, batches)) == len(expected)


def test_only_features_cross_into_python(con, monkeypatch):
    from polars_rfvar.engines.duckdb import functions

    seen, convert = [], functions.frame_of
    monkeypatch.setattr(
        functions,
        "frame_of",
        lambda rows, names: seen.append(rows.type.names) or convert(rows, names),
    )
    con.sql("FROM rf_predict('m', 'listings')").fetchall()
    assert seen and "y" not in seen[0]


def test_a_fit_equals_polars_and_is_the_same_after_a_join(con, new, forest):
    con.execute("CREATE TABLE colours AS SELECT DISTINCT colour FROM train")
    con.execute("CREATE VIEW joined AS FROM train JOIN colours USING (colour) ORDER BY random()")
    for name, source in ("a", "train"), ("b", "joined"):
        con.execute(f"CALL rf_fit('{name}', '{source}', 'Y', n_estimators := 100)")
    forests = rfv.register(con)
    assert forests["a"].to_arrow()["checksum"] == forests["b"].to_arrow()["checksum"]
    assert same(new.rf.predict_se(forests["a"]), new.rf.predict_se(forest))
    assert con.sql("SELECT name FROM rf_models()").fetchall() == [("a",), ("b",), ("m",)]


def test_a_fit_sees_uncommitted_rows_and_is_not_pruned_or_explained(con):
    con.execute("BEGIN; INSERT INTO train FROM listings")
    con.sql(
        "SELECT count(*) FROM "
        "rf_fit('a', 'train', 'colour', features := ['x0', 'y'], n_estimators := 4)"
    ).fetchall()
    con.execute("EXPLAIN FROM rf_fit('b', 'train', 'y'); ROLLBACK")
    assert con.sql(
        "SELECT name, features, n_rows FROM rf_models() WHERE name != 'm'"
    ).fetchall() == [("a", ["x0", "y"], 550)]
    assert set(con.sql("SELECT rf_predict_class('a', t) FROM listings t").pl().to_series()) <= {
        "red",
        "green",
        "blue",
        "grey",
    }


def bound(con, query, value):
    """In DuckDB 1, `sql(params=)` can deadlock on a Python function."""
    con.execute(f"CREATE OR REPLACE TEMP TABLE found AS {query}", [value])
    return con.table("found").pl()


def test_every_kind_of_source(con, new, forest, tmp_path):
    new.write_parquet(path := tmp_path / "it's new.v2.parquet")
    con.register("frame", new)
    con.execute(
        'CREATE VIEW "a ""view"" 名" AS FROM listings; CREATE TEMP TABLE passing AS FROM listings'
    )
    for source in "frame", "cte", "main.listings", "passing", 'a "view" 名', str(path):
        found = bound(con, "WITH cte AS (FROM listings) FROM rf_predict('m', ?)", source)
        assert same(found, new.rf.predict(forest))


def test_names_stay_names(train):
    names = {
        "x0": 'a"; DROP TABLE t; --',
        "x1": "model",
        "x2": "É é",
        "x3": "it's",
        "flag": "tbl",
        "y": "label",
    }
    rows = train.rename(names).with_columns(
        label=pl.when(pl.col("label") > 0).then(pl.lit('x" AS y --')).otherwise(pl.lit("'名'"))
    )
    forest = rows.rf.fit("label", n_estimators=4)
    con = connect(forest, t=rows)
    con.execute("CALL rf_fit(?, 't', 'label', n_estimators := 4)", ["o'k\""])
    assert same(bound(con, "FROM rf_predict(?, 't')", "o'k\""), rows.rf.predict(forest))
    assert same(
        bound(con, "FROM rf_average('m', 't', ?)", names["x0"]),
        rows.rf.average(forest, names["x0"]),
    )


@pytest.mark.parametrize("lossless", [False, True])
def test_duckdb_types(lossless):
    con = duckdb.connect(config={"arrow_lossless_conversion": lossless})
    rfv.register(con)
    for value in (
        "i::HUGEINT",
        "i::DECIMAL(9, 2)",
        "i > 0",
        "(i + 0.5)::DECIMAL(37, 36)",  # the type in which Booleans travel
        "to_days(i)",
        "to_timestamp(i)",
        "DATE '2020-01-01' + i",
        "['b', 'a'][i + 1]::ENUM('a', 'b')",
        "md5(i::TEXT)::UUID",
    ):
        con.execute(
            f"CREATE OR REPLACE TABLE t AS SELECT {value} AS x, i AS y "
            "FROM (SELECT range::INT % 2 AS i FROM range(60))"
        )
        con.execute("CALL rf_fit('m', 't', 'y', n_estimators := 4)")
        worst = con.sql("SELECT max(abs(estimate - y)) FROM rf_predict('m', 't')").fetchall()
        assert worst[0][0] < 1e-9, value


def test_a_scalar_takes_its_forest_from_each_row(con, train, new):
    forests = train.rf.fit_by("colour", "y", n_estimators=4)
    rfv.register(con, forests)
    found = (
        con.sql(
            "SELECT rf_predict(nullif(colour, 'red'), t) "
            "FROM (FROM listings, (SELECT INTERVAL 1 DAY)) t"
        )
        .pl()
        .to_series()
    )
    assert found.equals(
        new.rf.predict(forests)
        .select(pl.when(pl.col("colour") != "red").then("estimate"))
        .to_series()
    )


def test_read_only_databases_cursors_and_a_second_register(forest, train, new, tmp_path):
    path, query = str(tmp_path / "db.duckdb"), "FROM rf_predict('m', 'listings')"
    connect(forest, path, listings=new).close()
    with duckdb.connect(path, read_only=True) as con:
        assert not con.sql("FROM duckdb_functions() WHERE function_name LIKE 'rf_%'").fetchall()
        rfv.register(con, {"m": train.rf.fit("y", n_estimators=2)})
        con.sql(query).fetchall()
        rfv.register(cursor := con.cursor(), {"m": forest})
        assert same(con.sql(query).pl(), new.rf.predict(forest)) and same(
            cursor.sql(query).pl(), new.rf.predict(forest)
        )
    assert not rfv.register(duckdb.connect())


def test_functions_outlive_the_connection_that_added_them(forest, new, tmp_path):
    first = connect(forest, str(tmp_path / "db.duckdb"), listings=new)
    second = duckdb.connect(str(tmp_path / "db.duckdb"))
    rfv.register(second)
    first.close()
    del first
    gc.collect()
    assert same(second.sql("FROM rf_predict('m', 'listings')").pl(), new.rf.predict(forest))


def test_register_after_a_rollback(forest):
    con = duckdb.connect().execute("BEGIN")
    rfv.register(con)
    rfv.register(con.execute("ROLLBACK"), {"m": forest})
    assert con.sql("SELECT name FROM rf_models()").fetchall() == [("m",)]


def test_forests_share_a_table_or_a_file(con, new, forest, tmp_path):
    con.execute("CALL rf_fit('other', 'train', 'colour', n_estimators := 4)")
    con.execute(
        "CREATE TABLE models AS "
        "FROM (FROM rf_export('m') UNION ALL FROM rf_export('other')) ORDER BY random()"
    )
    con.execute(
        f"COPY models TO '{tmp_path}/all.parquet'; CALL rf_save('m', '{tmp_path}/one.parquet')"
    )
    for source in (
        "'models', name := 'm'",
        f"'{tmp_path}/all.parquet', name := 'm'",
        f"'{tmp_path}/one.parquet'",
    ):
        con.execute(f"CALL rf_load('copy', {source})")
        assert same(
            con.sql("FROM rf_predict_se('copy', 'listings')").pl(), new.rf.predict_se(forest)
        )
    with pytest.raises(duckdb.Error, match="Pick one of"):
        con.execute("CALL rf_load('copy', 'models')")


def test_limits_on_file_access_hold(con, forest, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    forest.save(tmp_path / "outside.parquet")
    (allowed / "link.parquet").symlink_to(tmp_path / "outside.parquet")
    con.execute(f"SET allowed_directories = ['{allowed}']; SET enable_external_access = false")
    con.execute(
        f"CALL rf_save('m', '{allowed}/m.parquet'); CALL rf_load('copy', '{allowed}/m.parquet')"
    )
    for path in (
        tmp_path / "outside.parquet",
        allowed / "../new.parquet",
        allowed / "link.parquet",
        (tmp_path / "new.parquet").as_uri(),
    ):
        for verb in "rf_save", "rf_load":
            with pytest.raises(duckdb.Error, match="Permission"):
                con.execute(f"CALL {verb}('m', '{path}')")
    assert not (tmp_path / "new.parquet").exists()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM rf_predict('M', 'listings')", "no forest named 'M'. Did you mean 'm'"),
        (
            "WITH t AS (SELECT * RENAME (x0 AS \"x0 \") FROM listings) FROM rf_predict('m', 't')",
            "Did you mean 'x0 '",
        ),
        (
            "WITH t AS (SELECT *, 1 AS Estimate FROM listings) FROM rf_predict('m', 't')",
            "already has",
        ),
        ("WITH t AS (FROM train LIMIT 0) FROM rf_fit('a', 't', 'y')", "empty"),
        ("FROM rf_fit('a', 'train', 'price')", "lacks the target column 'price'"),
        ("FROM rf_predict_se('m', 'listings', conf_level := 95)", "conf_level"),
        ("FROM rf_average('m', 'listings', weights := 'zz')", "lacks the weights column 'zz'"),
        ("CALL rf_save('m', 'model')", "End the name in .parquet"),
        ("SELECT rf_predict('m', x0) FROM listings", "Expected a whole row"),
        ("FROM rf_importance_ci('m', 'listings')", "fingerprint"),
    ],
)
def test_errors_name_their_cause(con, query, message):
    with pytest.raises(duckdb.Error, match=message):
        con.sql(query).fetchall()


def portable(name, forest, tmp_path, rows=None):
    forest.save(tmp_path / "model.parquet")
    con = duckdb.connect().execute(
        f"SET VARIABLE model = '{tmp_path}/model.parquet'; SET VARIABLE input = 'rows'"
    )
    con.register("rows", numeric(1) if rows is None else rows)
    return con.sql(files("polars_rfvar.sql").joinpath(name).read_text()).pl()


@pytest.mark.parametrize("y", [pl.col("y"), pl.col("y").clip(-1, 2), pl.col("y") > 0], ids=str)
@pytest.mark.parametrize("options", [{}, {"honest": True}, {"bias_correction": False}])
def test_the_portable_query_predicts_with_duckdb_alone(train, new, tmp_path, options, y):
    forest = train.with_columns(y).rf.fit("y", n_estimators=10, **options)
    rows = new[:40].with_columns(
        pl.col("x0").replace(new["x0"][:3], [float("nan")]),
        pl.when(pl.int_range(40) % 9 > 0).then("colour"),
    )
    found = portable("portable_predict.sql", forest, tmp_path, rows)["estimate"]
    assert_allclose(found, rows.rf.predict(forest)[:, -1], atol=1e-12)
    with pytest.raises(duckdb.Error, match="lacks the column x0"):
        portable("portable_predict.sql", forest, tmp_path, rows.drop("x0"))


def test_the_portable_query_counts_splits(forest, tmp_path):
    expected = pl.DataFrame(forest.nodes).filter(stage=0)["feature"].drop_nulls().value_counts()
    assert dict(portable("portable_split_counts.sql", forest, tmp_path)[:, :2].iter_rows()) == dict(
        expected.iter_rows()
    )


def test_very_many_features():
    rows = numeric(40, n_features=350).with_columns(flag=pl.col("x0") > 0, note=pl.lit("text"))
    forest = rows.rf.fit("y", pl.exclude("note"), n_estimators=4, bias_correction=False)
    con = connect(forest, t=rows, short=rows.rename({"x7": "x7 "}), clash=rows.rf.predict(forest))
    assert same(con.sql("FROM rf_predict_se('m', 't')").pl(), rows.rf.predict_se(forest))
    moved = con.sql("""FROM rf_contrast('m', 't', "to" := {'x0': x0 + 1})""").pl()
    assert same(moved, rows.rf.contrast(forest, to={"x0": pl.col("x0") + 1}))
    for table, message in ("short", "lacks the feature column 'x7'"), ("clash", "already has"):
        with pytest.raises(duckdb.Error, match=message):
            con.sql(f"FROM rf_predict('m', '{table}')").pl()


@pytest.mark.parametrize("width", [4, 350])
def test_a_column_that_arrow_cannot_open_is_left_alone(width):
    rows = numeric(20, n_features=width)
    con = connect(forest := rows.rf.fit("y", n_estimators=2, bias_correction=False), t=rows)
    con.execute("CREATE TABLE odd AS SELECT *, union_value(a := 1) AS u FROM t")
    for query in (
        "SELECT estimate FROM rf_predict('m', 'odd')",
        "SELECT rf_predict('m', odd) FROM odd",
    ):
        assert con.sql(query).pl().to_series().equals(rows.rf.predict(forest)["estimate"])


@pytest.mark.skipif(duckdb.__version__ < "2", reason="its outer rows share a CTE, and are refused")
def test_a_mean_in_a_correlated_subquery(con, forest, new):
    means = new.rf.average(forest, "colour")
    own = "SELECT estimate FROM rf_average('m', 'listings', 'colour') m WHERE m.colour = t.colour"
    found = con.sql(f"SELECT DISTINCT colour, ({own}) AS estimate FROM listings t ORDER BY 1").pl()
    assert same(found, means["colour", "estimate"])
    part = (
        "WITH part AS (FROM listings WHERE colour = t.colour) SELECT estimate FROM {}('m', 'part')"
    )
    query = f"SELECT DISTINCT colour, ({part}) AS estimate FROM listings t ORDER BY 1"
    assert same(con.sql(query.format("rf_average")).pl(), found)
    with pytest.raises(duckdb.Error, match="again for each outer row"):
        con.sql(
            query.format("rf_importance").replace("estimate FROM rf", "max(estimate) FROM rf")
        ).pl()
