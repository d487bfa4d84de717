"""Memory follows the job, and a job that the machine cannot hold is refused."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import polars as pl
import psutil
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar import limits
from polars_rfvar.engines.duckdb import tally
from polars_rfvar.errors import LimitError
from polars_rfvar.forest.public import model_of
from polars_rfvar.model import growing

from conftest import connect, numeric, same


def peak_of(action):
    """Return the most bytes that Python and NumPy held during a second call, and its result."""
    action()
    tracemalloc.start()
    try:
        result = action()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def with_classes(n_rows, n_classes, seed=0):
    ranks = pl.col("y").rank("ordinal") - 1
    return numeric(n_rows, seed).with_columns(y=pl.format("c{}", ranks * n_classes // n_rows))


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**8))


def test_loading_holds_under_twice_the_trees(tmp_path):
    rows = numeric(10_000, n_features=10)
    rows.rf.fit("y", n_estimators=200, bias_correction=False).save(path := tmp_path / "f.parquet")
    peak, forest = peak_of(lambda: rfv.load(path))
    assert peak < 2 * model_of(forest).stages[0].nbytes


@pytest.mark.slow
def test_a_fit_holds_no_matrix_of_rows_by_classes():
    rows = with_classes(60_000, 1000)
    peak, _ = peak_of(lambda: rows.rf.fit("y", n_estimators=2, n_jobs=1))
    assert peak < 60_000 * 1000 * 8 / 3


def test_many_classes_have_the_measures_of_their_dense_estimates(monkeypatch):
    rows, new = with_classes(900, 60), with_classes(300, 60, 1)

    def measures():
        forest = rows.rf.fit("y", n_estimators=4, bias_correction=False)
        names = ["error_rate", "log_loss", "brier_score", "auc"]
        found = forest.summary().select(*names, "n_never_oob").row(0)
        found += tuple(rows.rf.compare(forest, forest, n_resamples=2)["estimate"])
        return found + new.rf.evaluate(forest).row(0) + rows.rf.error_curve(forest).row(-1)

    sparse = measures()
    monkeypatch.setattr(limits, "CORRECTED_CLASSES", 100)
    assert_allclose(sparse, measures(), rtol=1e-12)


def test_a_forest_past_memory_is_refused_after_its_first_trees(small_machine, monkeypatch):
    runs, grow = [], growing._grow_run
    monkeypatch.setattr(growing, "_grow_run", lambda *given: runs.append(1) or grow(*given))
    with pytest.raises(
        LimitError, match=r"about 3\.\d GB to hold 100,000 such trees.* has 0\.1 GB"
    ):
        numeric(2000).rf.fit("y", n_estimators=100_000, bias_correction=False, n_jobs=1)
    assert len(runs) == 1


def test_other_jobs_past_memory_are_refused(small_machine, plain, new):
    long = new[np.arange(400_000) % len(new)].with_row_index("id")
    for job in (
        lambda: pl.concat([long] * 3).rf.fit("y", shard_rows=10**7),
        lambda: long.rf.average(plain, "id"),
        lambda: long.rf.explain(plain),
        lambda: new.rf.kernel(plain, long),
    ):
        with pytest.raises(LimitError, match=r"It would take about \d+\.\d GB"):
            job()


def test_a_correction_has_fewer_plain_trees_on_a_long_table():
    options = {"max_depth": 0}
    assert [numeric(n).rf.fit("y", **options).n_estimators for n in (12_499, 25_000, 50_000)] == [
        500,
        200,
        100,
    ]
    assert numeric(25_000).rf.fit("y", bias_correction=False, **options).n_estimators == 500


def test_sql_totals_many_groups_over_several_batches(plain, monkeypatch, new):
    rows = new[np.arange(9000) % len(new)].with_columns(g=pl.int_range(9000) ** 2 % 1999)
    con, query = connect(plain, t=rows), "FROM rf_average('m', 't', 'g')"
    monkeypatch.setattr(tally, "_ROWS_A_BATCH", 3000)
    assert same(con.sql(query).pl(), rows.rf.average(plain, "g"))
    monkeypatch.setattr(limits, "GROUP_CELLS", 50_000)
    with pytest.raises(Exception, match="Too many groups times trees"):
        con.sql(query).pl()
