"""Saving, loading, and refusing damaged forests."""

import io
import json
import pickle
import signal
import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polars_rfvar as rfv
from polars_rfvar.storage import arrow

from conftest import as_task, mixed, numeric, same

ROWS = mixed(60)


@pytest.fixture(scope="module")
def small():
    return as_task(ROWS, "three classes")[0].rf.fit("y", n_estimators=4, honest=True)


@pytest.fixture(scope="module")
def saved(small, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "small [1].parquet"
    small.save(path)
    return path


def test_a_forest_survives_every_round_trip(case, tmp_path):
    rows, new, forest, _ = case
    path = tmp_path / "model.parquet"
    forest.save(path)
    for copy in [
        rfv.load(path),
        rfv.load(path.as_uri()),
        pickle.loads(pickle.dumps(forest)),
        rfv.Forest.from_arrow(pl.read_parquet(path).reverse().with_columns(name=pl.lit("extra"))),
        rfv.Forest.from_arrow(
            duckdb.sql("FROM read_parquet(?) ORDER BY hash(tree)", params=[str(path)])
        ),
    ]:
        assert same(new.rf.predict_se(copy), new.rf.predict_se(forest))
        assert same(rows.rf.predict_se(copy, oob=True), rows.rf.predict_se(forest, oob=True))
        assert same(copy.summary(), forest.summary())
        assert copy.nodes.equals(forest.nodes) and copy.inbag.equals(forest.inbag)


def test_a_forest_cannot_be_changed(forest):
    with pytest.raises(AttributeError):
        forest.n_estimators = 3
    forest.features.clear()
    assert forest.features


def test_names_stay_text_in_the_notebook_view():
    forest = numeric(30).rename({"y": "<script>"}).rf.fit("<script>", n_estimators=2)
    assert "<script>" not in forest._repr_html_() and "&lt;script&gt;" in forest._repr_html_()


def test_smaller_samples_and_huge_leaves_make_small_files(tmp_path):
    def size(rows, **options):
        rows.rf.fit("y", n_estimators=40, **options).save(tmp_path / "f.parquet")
        return (tmp_path / "f.parquet").stat().st_size

    rows, lumped = (
        numeric(5000),
        numeric(5000).with_columns(pl.exclude("y") * (pl.int_range(5000) < 500)),
    )
    assert max(size(rows, max_samples=0.05), size(lumped)) < size(rows, max_samples=0.5) / 4


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_a_damaged_file_is_refused_or_harmless(small, saved, place, bit, truncate):
    content = bytearray(saved.read_bytes())
    position = int(place * len(content))
    content[position] ^= 1 << bit
    damaged = saved.with_name("damaged.parquet")
    damaged.write_bytes(content[:position] if truncate else content)
    try:
        loaded = rfv.load(damaged)
    except ValueError as error:
        assert "forest" in str(error)
    else:
        assert not truncate and loaded.to_arrow()["checksum"] == small.to_arrow()["checksum"]


def edited(forest, column, change):
    rows = forest.to_arrow().to_pylist()
    rows[0][column] = change(rows[0][column])
    return pa.Table.from_pylist(rows, arrow.SCHEMA)


def load_unchecked(table):
    """Load as if whoever made the table had also computed its checksum."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow.Checksum, "finish", lambda *_: table["checksum"][0].as_py())
        return rfv.Forest.from_arrow(table)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("left", lambda v: [0, *v[1:]], "cycle"),
        ("right", lambda v: [10**6, *v[1:]], "child out of range"),
        ("feature", lambda v: [99, *v[1:]], "feature is out of range"),
        ("step_key", lambda v: [3.0, *v[1:]], "step_key is out of range"),
        ("n_steps", lambda v: [2**31 - 1, *v[1:]], "wrong length"),
        ("size", lambda v: v[1:], "wrong length"),
        ("threshold", lambda v: [None, *v[1:]], "nulls"),
        ("inbag", lambda v: v[1:], "inbag has the wrong length"),
        ("tree", lambda v: -1, "different trees"),
        (
            "header",
            lambda v: v.replace('"n_estimators":4', '"n_estimators":4000000000'),
            "n_estimators",
        ),
        ("header", lambda v: "[" * 100_000, "not JSON"),
        ("format_version", lambda v: 3, "version 3.*Upgrade"),
    ],
)
def test_a_well_formed_lie_is_refused(small, column, change, message):
    with pytest.raises(ValueError, match=message):
        load_unchecked(edited(small, column, change))


def use_or_refuse(table):
    rows = as_task(ROWS, "three classes")[0]
    try:
        forest = load_unchecked(table)
        scored = rows.rf.predict_se(forest, unseen="error")
        (
            rows.rf.importance(forest, oob=True),
            rows.rf.forest_weights(forest, rows),
            forest.nodes,
            forest.inbag,
        )
    except (ValueError, TypeError) as error:
        assert len(str(error)) > 20
    else:
        assert scored.select(pl.col("^estimate_.*$").is_between(0, 1).all()).to_numpy().all()


@settings(max_examples=200)
@given(
    st.sampled_from(
        [f.name for f in arrow.SCHEMA if pa.types.is_list(f.type) and f.name != "missing_left"]
    ),
    st.integers(0, 99),
    st.sampled_from([-(2**24), -1, 0, 1, 2, 5, 31, 32, 2**24]),
)
def test_any_changed_number_is_safe(small, column, place, value):
    use_or_refuse(
        edited(
            small,
            column,
            lambda v: [*v[: place % (len(v) or 1)], value, *v[place % (len(v) or 1) + 1 :]],
        )
    )


@settings(max_examples=200)
@given(st.data(), st.sampled_from([None, -1, 0, 3, 10**30, 0.5, "x", [], {}, True]))
def test_any_changed_header_field_is_safe(small, data, value):
    def change(text):
        node = header = json.loads(text)
        while True:
            key = data.draw(
                st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
            )
            if not node[key] or not isinstance(node[key], dict | list):
                node[key] = value
                return json.dumps(header)
            node = node[key]

    use_or_refuse(edited(small, "header", change))


def test_a_changed_value_fails_the_checksum(forest):
    with pytest.raises(ValueError, match="checksum"):
        rfv.Forest.from_arrow(edited(forest, "value", lambda v: [np.nextafter(v[0], 9), *v[1:]]))


def test_other_tables_are_refused(train, forest, small, tmp_path):
    train.write_parquet(tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="no format_version"):
        rfv.load(tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="several forests"):
        rfv.Forest.from_arrow(pa.concat_tables([forest.to_arrow(), small.to_arrow()]))
    with pytest.raises(ValueError, match=f"{len(forest.to_arrow())} different trees"):
        rfv.Forest.from_arrow(forest.to_arrow()[:-1])


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("killed", [False, True])
def test_a_failed_save_leaves_the_old_file(small, saved, tmp_path, killed):
    path = tmp_path / "model.parquet"
    path.write_bytes(b"the old model")
    script = f"""
import resource, signal, polars_rfvar
forest = polars_rfvar.load({str(saved)!r})
forest.to_arrow()
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # as if the disk filled up
forest.save({str(path)!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == -signal.SIGXFSZ if killed else "File too large" in done.stderr
    assert path.read_bytes() == b"the old model"
    assert killed or list(tmp_path.iterdir()) == [path]


def test_object_stores_go_through_polars(forest, new, monkeypatch):
    store, write, read = {}, pl.DataFrame.write_parquet, pl.read_parquet

    def upload(frame, uri, storage_options):
        write(frame, store.setdefault((uri, storage_options["key"]), io.BytesIO()))

    monkeypatch.setattr(pl.DataFrame, "write_parquet", upload)
    monkeypatch.setattr(
        pl,
        "read_parquet",
        lambda uri, storage_options, glob: read(store[uri, storage_options["key"]].getvalue()),
    )
    forest.save("s3://bucket/model.parquet", storage_options={"key": "k"})
    assert same(
        new.rf.predict_se(rfv.load("s3://bucket/model.parquet", storage_options={"key": "k"})),
        new.rf.predict_se(forest),
    )


def test_the_file_has_a_row_a_tree(saved):
    assert pq.read_metadata(saved).num_rows == 4
