"""Lazy frames, and a forest for each group."""

import pickle

import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar.jobs.predictors import Predictor

from conftest import mixed, same


@pytest.fixture(scope="module")
def forests(train):
    return train.rf.fit_by("colour", "y", n_estimators=20)


def test_a_lazy_query_streams_with_pushdown(forest, tmp_path, monkeypatch):
    rows = mixed(30_000, seed=4).with_row_index("id").with_columns(unused=pl.lit("text"))
    rows.write_parquet(tmp_path / "in.parquet", row_group_size=2000)
    expected = rows.filter("flag").rf.predict_se(forest).select("id", "conf_low")
    batches, score = [], Predictor.__call__
    monkeypatch.setattr(
        Predictor, "__call__", lambda self, batch: batches.append(batch) or score(self, batch)
    )
    query = (
        pl.scan_parquet(tmp_path / "in.parquet")
        .rf.predict_se(forest)
        .filter("flag")
        .select("id", "conf_low")
    )
    assert not batches and "PROJECT 7/9 COLUMNS" in query.explain()
    query.sink_parquet(tmp_path / "out.parquet")
    assert same(pl.read_parquet(tmp_path / "out.parquet"), expected)
    assert len(batches) > 1 and sum(map(len, batches)) == len(expected)


def test_features_take_selectors(train):
    assert train.rf.fit("y", [pl.selectors.numeric(), "flag"], n_estimators=2).features == [
        "x0",
        "x1",
        "x2",
        "x3",
        "flag",
    ]


def test_each_row_goes_to_its_groups_forest(train, new, forests):
    own = train.filter(colour="red").drop("colour").rf.fit("y", n_estimators=20)
    scored = new.rf.predict_se(forests)
    assert same(scored.filter(colour="red"), new.filter(colour="red").rf.predict_se(own))
    assert same(new.lazy().rf.predict_se(forests).collect(), scored)
    assert same(new.head(0).rf.predict_se(forests), scored.head(0))
    assert same(
        train.rf.predict(forests, oob=True).filter(colour="red"),
        train.filter(colour="red").rf.predict(own, oob=True),
    )
    assert (
        list(forests) == forests.summary()["colour"].to_list() == ["blue", "green", "grey", "red"]
    )


def test_grouped_forests_are_stored_whole(train, new, tmp_path):
    forests = train.cast({"colour": pl.Categorical}).rf.fit_by(
        ["colour", "flag"], "y", n_estimators=4
    )
    forests.save(tmp_path / "all.parquet")
    for copy in rfv.load_grouped(tmp_path / "all.parquet"), pickle.loads(pickle.dumps(forests)):
        assert same(new.rf.predict(copy), new.rf.predict(forests))
    with pytest.raises(ValueError, match="group is lost"):
        rfv.GroupedForests.from_arrow(
            forests.to_arrow()[len(next(iter(forests.values())).to_arrow()) :]
        )


def test_an_unknown_group_gets_nulls_or_an_error(new, forests):
    rows = new.head(2).with_columns(colour=pl.Series(["pink", "red"]))
    with pytest.warns(UserWarning, match="'pink'"):
        assert rows.rf.predict(forests)["estimate"].is_null().to_list() == [True, False]
    with pytest.raises(ValueError, match="'pink'"):
        rows.rf.predict(forests, unseen="error")


def test_nan_and_null_are_groups_like_any_other(train):
    rows = train.with_columns(g=pl.Series([float("nan"), None, 1.0, 1.0] * 100))
    assert rows.rf.predict(rows.rf.fit_by("g", "y", n_estimators=2))["estimate"].null_count() == 0
