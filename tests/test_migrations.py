"""Forests of every released format open, and the format has room to grow."""

import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_rfvar as rfv
from polars_rfvar.storage import arrow
from polars_rfvar.storage.migrations import FORMAT_VERSION

import reference
from conftest import connect, same

FIXTURES = Path(__file__).parent / "fixtures"


def version_1(name):
    """Return the stored table, its training rows, and what release 0.1.0 gave for them."""
    expected = pl.read_parquet(FIXTURES / f"version_1_{name}_scored.parquet")
    rows = expected.select(pl.exclude("^(new|oob)_.*$"))
    return pq.read_table(FIXTURES / f"version_1_{name}.parquet"), rows, expected


def score(rows, forest):
    return rows.rf.predict_se(forest, prefix="new_").rf.predict(forest, oob=True, prefix="oob_")


@pytest.mark.parametrize("name", ["regression", "classes", "survival", "groups"])
def test_version_1_opens_and_saves_as_the_current_version(name):
    _, rows, expected = version_1(name)
    forest = (rfv.load_grouped if name == "groups" else rfv.load)(
        FIXTURES / f"version_1_{name}.parquet"
    )
    if name != "survival":  # which is put right
        assert_frame_equal(score(rows, forest), expected, rel_tol=1e-9)
    again = forest.to_arrow()
    assert set(again["format_version"].to_pylist()) == {FORMAT_VERSION}
    assert same(score(rows, type(forest).from_arrow(again)), score(rows, forest))


def test_a_stored_forest_still_finds_its_shards():
    expected = pl.read_parquet(FIXTURES / "version_2_shards_scored.parquet")
    forest = rfv.load(FIXTURES / "version_2_shards.parquet")
    rows = expected.select(pl.exclude("^(new|oob)_.*$"))
    assert_frame_equal(score(rows, forest), expected, rel_tol=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("regression", {"weights": "w"}),
        ("classes", {"cluster": "g", "sampling": "bootstrap", "honest": True}),
        ("survival", {"event": "event", "min_samples_leaf": 3}),
    ],
)
def test_the_same_fit_still_grows_the_trees_of_version_1(name, options):
    table, rows, _ = version_1(name)
    old = rfv.Forest.from_arrow(table)
    new = rows.rf.fit("y", old.features, n_estimators=8, bias_correction=False, **options)
    first_stage = pl.DataFrame(old.nodes).filter(stage=0)
    if name == "survival":  # a new leaf borrows its hazard where nobody in it is at risk
        assert same(*(n.drop("value", "curve") for n in (pl.DataFrame(new.nodes), first_stage)))
        return
    assert_frame_equal(pl.DataFrame(new.nodes), first_stage, rel_tol=1e-12)
    if name != "regression":  # which has a second stage
        assert_frame_equal(new.summary(), old.summary(), rel_tol=1e-6)
    refits = (rows.rf.importance_ci(forest, n_resamples=3) for forest in (old, new))
    assert_frame_equal(*refits, rel_tol=1e-9)


def test_survival_curves_of_version_1_become_kaplan_meier():
    table, rows, _ = version_1("survival")
    forest, exits, events = (
        rfv.Forest.from_arrow(table),
        rows["y"].to_numpy(),
        rows["event"].to_numpy(),
    )
    leaves, drawn = (
        reference.leaf_field(forest, rows, "node"),
        reference.inbag_counts(forest, len(rows)),
    )
    times = np.append(0, np.unique(exits[events]))
    curves = np.mean(
        [
            [
                reference.product_limit(exits, events, t, weights=counts * (own == own[0]))[0]
                for t in times
            ]
            for own, counts in zip(leaves, drawn, strict=True)
        ],
        axis=0,
    )
    assert_allclose(
        rows[0].select(forest.features).rf.predict(forest, times=times).row(0)[-len(times) :],
        curves,
        atol=1e-12,
    )
    assert_allclose(rows[0].rf.predict(forest)["estimate"], curves[:-1] @ np.diff(times))


def test_old_and_new_forests_share_a_table(forest, new):
    table, rows, expected = version_1("regression")
    con = connect(forest, old=table, listings=new, t=rows)
    con.execute("CREATE TABLE models AS SELECT 'old' AS name, * FROM old")
    con.execute("INSERT INTO models FROM rf_export('m')")
    con.execute("CALL rf_load('old', 'models'); CALL rf_load('m', 'models')")
    assert same(con.sql("FROM rf_predict('m', 'listings')").pl(), new.rf.predict(forest))
    found = con.sql("FROM rf_predict_se('old', 't', prefix := 'new_')").pl()
    assert_frame_equal(found, expected.select(found.columns), rel_tol=1e-9)


def test_a_damaged_file_of_version_1_is_still_refused():
    rows = version_1("regression")[0].to_pylist()
    rows[3]["value"][0] += 1
    with pytest.raises(rfv.errors.StoredForestError, match="checksum"):
        rfv.Forest.from_arrow(pa.Table.from_pylist(rows, arrow.SCHEMA))


def test_pickles_of_version_1_find_their_classes():
    for name in "Forest", "GroupedForests":
        assert pickle.loads(f"cpolars_rfvar.forest.public\n{name}\n.".encode()) is getattr(
            rfv, name
        )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"honest"', '"monotone"'),
        ('"unit"', '"floor"'),
        ('"regression"', '"causal"'),
        ('"noise"', '"slope"'),
    ],
)
def test_a_forest_from_a_later_release_asks_for_an_upgrade(forest, old, new, monkeypatch):
    write_header = arrow.write_header
    monkeypatch.setattr(
        arrow, "write_header", lambda *given: write_header(*given).replace(old, new)
    )
    with pytest.raises(rfv.errors.StoredForestError, match=f"{new[1:-1]}.*Upgrade"):
        rfv.Forest.from_arrow(forest.to_arrow())


def test_a_forest_that_predates_an_option_and_a_statistic_opens(forest, new, monkeypatch):
    def older_header(model, lists):
        header = json.loads(write_header(model, lists))
        del header["settings"]["honest"]
        return json.dumps(header)

    write_header, newer = arrow.write_header, ["n_steps", "step_key", "step_value"]
    with monkeypatch.context() as patch:
        patch.setattr(arrow, "write_header", older_header)
        patch.setattr(arrow, "LISTS", {n: t for n, t in arrow.LISTS.items() if n not in newer})
        patch.setattr(arrow, "SCHEMA", pa.schema(f for f in arrow.SCHEMA if f.name not in newer))
        table = forest.to_arrow()
    assert same(new.rf.predict_se(rfv.Forest.from_arrow(table)), new.rf.predict_se(forest))
