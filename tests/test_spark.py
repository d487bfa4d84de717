"""Runs where the spark extra is installed, which needs Java."""

import os
import pickle
import random
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar import limits

from conftest import as_task, mixed, roles_of, same, with_ids

sql = pytest.importorskip("pyspark.sql")
if not (shutil.which("java") or os.environ.get("JAVA_HOME") or os.environ.get("CI")):
    pytest.skip("Spark needs Java", allow_module_level=True)
from polars_rfvar import spark as rfs  # noqa: E402
from polars_rfvar.engines import spark as engine  # noqa: E402

pytestmark = pytest.mark.slow
SOME_TASKS = pytest.mark.parametrize(
    "case",
    ["three classes", "competing risks", "several targets", "treatment effect"],
    indirect=True,
)


LOCAL = {
    "spark.master": "local[2]",
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.shuffle.partitions": "2",
}


@contextmanager
def connect_server():
    """In a process of its own, so that the client has no Java to fall back on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = LOCAL | {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    script = (
        "import sys; from pyspark.sql import SparkSession as S; "
        f"s = S.builder.config(map={settings}).getOrCreate(); print('ready', flush=True); "
        "sys.stdin.read(); s.stop()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as server:
        assert "ready\n" in iter(server.stdout.readline, "")
        yield f"sc://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def spark(request):
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    with ExitStack() as stack:
        builder = sql.SparkSession.Builder()
        if is_remote := request.config.getoption("--spark-connect"):
            session = builder.remote(stack.enter_context(connect_server())).getOrCreate()
        else:
            session = builder.config(map=LOCAL).getOrCreate()
        stack.callback(session.stop)
        assert ("connect" in type(session).__module__) == is_remote
        yield session


def local(frame):
    return pl.DataFrame(frame.toArrow())


def test_scoring_equals_polars(spark, case):
    _, new, forest, _ = case
    rows = new.with_columns(pl.lit(1).alias("a.b `c`"))
    scored = rfs.predict_se(
        spark.createDataFrame(rows.to_arrow()), forest, conf_level=0.9, prefix="rf."
    )
    assert same(local(scored), rows.rf.predict_se(forest, conf_level=0.9, prefix="rf."))


def test_plain_trees_travel_only_when_they_are_read(spark, new, forest):
    frame = spark.createDataFrame(new.to_arrow())
    for options in {}, {"method": "pooled"}:
        found = local(rfs.predict_se(frame, forest, **options))
        assert same(found, new.rf.predict_se(forest, **options))
    parcels = engine._parcels[forest]
    assert len(pickle.dumps(parcels[False])) < len(pickle.dumps(parcels[True]))


@SOME_TASKS
def test_fits_and_refits_equal_the_local_ones(spark, case):
    rows, new, forest, _ = case
    frame, options = spark.createDataFrame(rows.to_arrow()).repartition(3), roles_of(rows)
    fitted = rfs.fit(frame, forest.target, n_estimators=60, **options)
    assert same(new.rf.predict_se(fitted), new.rf.predict_se(forest))
    assert same(
        rfs.importance_ci(frame, fitted, n_resamples=5),
        rows.rf.importance_ci(forest, n_resamples=5),
    )


@SOME_TASKS
def test_every_other_verb_equals_polars(spark, case):
    rows, new, forest, one = case
    rows, new = with_ids(rows), with_ids(new).with_columns(w=pl.col("x2").exp())
    train, frame = (spark.createDataFrame(part.to_arrow()).coalesce(2) for part in (rows, new))
    column = sql.functions.col
    sides = {"to": {"x0": column("x0") + 1}, "against": {"colour": "red", "x1": None}}
    in_polars = sides | {"to": {"x0": pl.col("x0") + 1}}
    for found, expected in [
        (local(rfs.contrast(frame, forest, **sides)), new.rf.contrast(forest, **in_polars)),
        (
            rfs.contrast(frame, forest, by=["flag", "colour"], weights="w", **sides, **one),
            new.rf.contrast(forest, by=["flag", "colour"], weights="w", **in_polars, **one),
        ),
        (rfs.partial_dependence(frame, forest, "x1"), new.rf.partial_dependence(forest, "x1")),
        (
            local(rfs.forest_weights(frame, forest, train, id="id", top_k=3)),
            new.rf.forest_weights(forest, rows, id="id", top_k=3),
        ),
        (local(rfs.explain(frame, forest, 2, id="id")), new.rf.explain(forest, 2, id="id")),
        (rfs.error_curve(train, forest), rows.rf.error_curve(forest)),
    ]:
        assert same(found, expected)


def test_references_totals_and_whole_tables(spark, train, new, forest, plain):
    rows = with_ids(new)
    frame = spark.createDataFrame(rows.to_arrow()).coalesce(2)
    for name, arguments, options in [
        ("average", [], {}),
        ("average", ["x1"], {}),
        ("partial_dependence", ["colour"], {"grid": ["red", None]}),
        ("kernel", [], {"id": "id"}),
        ("predict_quantiles", [train, [0.1, 0.9]], {}),
        ("evaluate", [], {}),
        ("novelty", [], {}),
        ("compare", [plain], {"n_resamples": 20}),
        ("partial_dependence", [["x1", "flag"], "colour"], {"grid": {"x1": [0.5, None]}}),
        ("importance", [], {}),
    ]:
        found = getattr(rfs, name)(frame, forest, *arguments, **options)
        expected = getattr(rows.rf, name)(forest, *arguments, **options)
        assert same(found if isinstance(found, pl.DataFrame) else local(found), expected), name
    for by in None, "colour":
        assert same(rfs.average(frame.limit(0), forest, by), rows[:0].rf.average(forest, by))


def test_effects_equal_polars(spark, train, new):
    (rows, options), test = as_task(train, "treatment effect"), as_task(new, "treatment effect")[0]
    forest = rows.rf.fit("y", n_estimators=2, **options)
    for name, own, arguments in [
        ("average_effect", rows, ["flag"]),
        ("effect_projection", rows, [["x0", "colour"]]),
        ("effect_ranking", test, []),
    ]:
        found = getattr(rfs, name)(spark.createDataFrame(own.to_arrow()), forest, *arguments)
        assert same(found, getattr(rfv, name)(own, forest, *arguments))


def test_what_needs_an_order_of_rows_is_refused(spark, new, forest):
    frame = spark.createDataFrame(new.to_arrow())
    for call, message in [
        (lambda: rfs.kernel(frame, forest), "with id"),
        (lambda: rfs.contrast(frame, forest, frame), "Use to= and against="),
        (lambda: rfs.contrast(frame, forest, to={"X0": 1}, by="flag"), "Did you mean 'x0'"),
        (lambda: rfs.predict(frame, forest, oob=True), "every row at once"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("task", ["regression", "three classes", "competing risks"])
def test_shards_equal_the_local_ones_and_no_row_is_collected(spark, new, task, monkeypatch):
    rows, options = as_task(mixed(700), task)
    rows = rows.with_columns(g=pl.int_range(pl.len()) // 2, w=pl.int_range(pl.len()) % 5)
    options |= {"n_estimators": 12, "shard_rows": 300, "features": ["x0", "x1", "colour"]}
    if task == "regression":
        options |= {"cluster": "g", "weights": "w"}
    elif task == "three classes":  # many rows have the same features
        options |= {"features": ["flag", "colour"]}
    monkeypatch.setattr(limits, "SPARK_COLLECTED_CELLS", 0)
    frame = spark.createDataFrame(rows.to_arrow()).repartition(3)
    fitted, forest = rfs.fit(frame, "y", **options), rows.rf.fit("y", **options)
    assert fitted.nodes.equals(forest.nodes) and same(fitted.summary(), forest.summary())
    opened = rfv.Forest.from_arrow(fitted.to_arrow())
    assert same(new.rf.average(opened), new.rf.average(forest))
    assert opened.inbag.num_rows == forest.inbag.num_rows
    assert same(rfs.importance(frame, fitted), rows.rf.importance(opened))


def test_a_table_that_changes_between_passes_is_refused(spark):
    noise = sql.functions.udf(lambda: random.random(), "double").asNondeterministic()
    frame = spark.range(200).select("id", noise().alias("y"))
    with pytest.raises(rfv.errors.InputError, match="other rows when it was read again"):
        rfs.fit(frame, "y", n_estimators=2, shard_rows=150)


def test_groups_are_fitted_on_executors_with_the_same_warnings(spark, train, new, monkeypatch):
    key = pl.when(pl.int_range(pl.len()) == 0).then(pl.lit("lone")).otherwise("colour")
    rows = train.with_columns(key.alias("a.b")).drop("colour")
    monkeypatch.setattr(limits, "SPARK_COLLECTED_CELLS", 0)
    with pytest.warns(UserWarning, match="'lone' have too little to fit on"):
        fitted = rfs.fit_by(spark.createDataFrame(rows.to_arrow()), "a.b", "y", n_estimators=4)
    with pytest.warns(UserWarning, match="'lone' have too little to fit on"):
        forests = rows.rf.fit_by("a.b", "y", n_estimators=4)
    new = new.rename({"colour": "a.b"})
    assert list(fitted) == list(forests)
    found = local(rfs.predict_se(spark.createDataFrame(new.to_arrow()), fitted))
    assert same(found, new.rf.predict_se(forests))


def test_errors_on_executors_are_ours_and_the_driver_holds_only_so_much(
    spark, train, forest, monkeypatch
):
    frame = spark.createDataFrame(train.to_arrow())
    with pytest.raises(rfv.errors.TooFewRowsError, match="only one class"):
        rfs.fit(frame.filter("flag"), "flag")
    with pytest.raises(rfv.errors.InputError, match="a negative value"):
        rfs.fit(frame, "y", weights="x0", shard_rows=100)
    with pytest.raises(rfv.errors.InputError, match="empty"):
        rfs.fit(frame.limit(0), "y")
    monkeypatch.setattr(limits, "SPARK_COLLECTED_CELLS", 700)
    with pytest.raises(rfv.errors.LimitError, match="limit is 100 for 7 columns"):
        rfs.evaluate(frame, forest)


def test_odd_columns_cases_and_zones_change_nothing(spark, train, new, tmp_path):
    rows = train.with_columns(
        at=pl.datetime(2024, 3, 1, time_zone="UTC") + pl.duration(hours=pl.col("y") * 9)
    )
    forest, frame = rows.rf.fit("x0", n_estimators=4), spark.createDataFrame(rows.to_arrow())
    odd = frame.withColumnRenamed("x1", "X1").selectExpr(
        "*", "1 AS twin", "2 AS twin", "INTERVAL 1 MONTH AS gap"
    )
    spark.conf.set("spark.sql.session.timeZone", "+05:30")
    try:
        found = local(rfs.predict(odd, forest).select("estimate"))["estimate"]
        refitted = rfs.fit(odd.withColumnRenamed("X1", "x1"), "x0", forest.features, n_estimators=4)
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert found.equals(rows.rf.predict(forest)["estimate"]) and found.equals(
        rows.rf.predict(refitted)["estimate"]
    )


def test_folders_that_spark_wrote_load_and_partitions_are_pruned(
    spark, train, forest, tmp_path, capsys
):
    at = pl.datetime(2024, 3, 1, time_zone="Europe/Oslo") + pl.duration(
        days=pl.col("flag").cast(int)
    )
    rows = train.with_columns(at=at)
    forests = rows.rf.fit_by("at", "y", n_estimators=2, bias_correction=False)
    for name, own in ("one", forest), ("each", forests):
        spark.createDataFrame(own.to_arrow()).repartition(3).write.parquet(str(tmp_path / name))
    assert same(rows.rf.predict(rfv.load(tmp_path / "one")), rows.rf.predict(forest))
    assert same(rows.rf.predict(rfv.load_grouped(tmp_path / "each")), rows.rf.predict(forests))
    spark.createDataFrame(train.to_arrow()).write.partitionBy("colour").parquet(str(tmp_path / "t"))
    scored = rfs.predict(spark.read.parquet(str(tmp_path / "t")), forest).filter("colour = 'red'")
    scored.explain()
    assert re.search(r"PartitionFilters: \[[^\]]*red", capsys.readouterr().out)


def test_sets_of_classes_equal_polars(spark, train, new):
    forest = as_task(train, "three classes")[0].rf.fit("y", n_estimators=2)
    found = local(rfs.predict_interval(spark.createDataFrame(new.to_arrow()), forest))
    assert found["pred_set"].to_list() == new.rf.predict_interval(forest)["pred_set"].to_list()
