"""Runs where the spark extra is installed, which needs Java."""

import os
import shutil
import sys

import polars as pl
import pytest

from polars_rfvar import limits

from conftest import same

sql = pytest.importorskip("pyspark.sql")
if not (shutil.which("java") or os.environ.get("JAVA_HOME") or os.environ.get("CI")):
    pytest.skip("Spark needs Java", allow_module_level=True)
from polars_rfvar import spark as rfs  # noqa: E402


@pytest.fixture(scope="module")
def spark():
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    builder = sql.SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    session = (
        builder.config("spark.driver.host", "127.0.0.1")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .getOrCreate()
    )
    yield session
    session.stop()


def local(frame):
    return pl.DataFrame(frame.toArrow())


def test_scoring_equals_polars(spark, case):
    _, new, forest, _ = case
    rows = new.with_columns(pl.lit(1).alias("a.b `c`"))
    scored = rfs.predict_se(
        spark.createDataFrame(rows.to_arrow()), forest, conf_level=0.9, prefix="rf."
    )
    assert same(local(scored), rows.rf.predict_se(forest, conf_level=0.9, prefix="rf."))


def test_a_forest_is_broadcast_once(spark, new, forest, monkeypatch):
    frame = spark.createDataFrame(new.to_arrow())
    assert same(local(rfs.predict(frame, forest)), new.rf.predict(forest))
    sent, broadcast = [], spark.sparkContext.broadcast
    monkeypatch.setattr(
        spark.sparkContext, "broadcast", lambda value: sent.append(value) or broadcast(value)
    )
    assert same(local(rfs.predict_interval(frame, forest)), new.rf.predict_interval(forest))
    assert forest not in sent


def test_fits_and_refits_equal_the_local_ones(spark, case):
    rows, new, forest, _ = case
    frame, options = (
        spark.createDataFrame(rows.to_arrow()).repartition(3),
        {"event": "event"} if forest.task == "survival" else {},
    )
    fitted = rfs.fit(frame, "y", n_estimators=60, **options)
    assert same(new.rf.predict_se(fitted), new.rf.predict_se(forest))
    assert same(
        rfs.importance_ci(frame, fitted, n_resamples=5),
        rows.rf.importance_ci(forest, n_resamples=5),
    )


def test_too_large_a_training_table_is_refused(spark, train, monkeypatch):
    monkeypatch.setattr(limits, "SPARK_TRAINING_CELLS", 700)
    with pytest.raises(ValueError, match="limit is 100 for 7 columns"):
        rfs.fit(spark.createDataFrame(train.to_arrow()), "y")
