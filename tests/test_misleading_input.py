"""Input that would give a wrong number without a word."""

import io
import math
import pickle
import unicodedata

import duckdb
import numpy as np
import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar.inference.intervals import one_sided_p_values

from conftest import connect, numeric, same

PLAIN = {"n_estimators": 4, "bias_correction": False}


def with_text(spell):
    return numeric(120).with_columns(v=pl.Series([spell(i * 7 % 120) for i in range(120)]))


@pytest.mark.parametrize(
    "spell",
    [
        lambda i: f"{i / 2} m2",
        lambda i: f"EUR {i * 1.25:.2f}",
        lambda i: f"{i * 1.25:.2f} {chr(65 + i % 10)}UR",
        lambda i: f"{i * 10.5:,.1f} {['kg', 'g'][i % 2]}",
        lambda i: f"₹{i * 1000:,}",
        lambda i: "<3.1" if i < 40 else str(i / 10),
        lambda i: f"{2010 + i // 12}-{i % 12 + 1:02}",
        lambda i: f"{['March', 'June', 'Oct'][i % 3]} {1980 + i // 3}",
        lambda i: f"{i % 28 + 1}.{i % 12 + 1}.2021",
        lambda i: f"Tue, {i % 28 + 1} Mar 2021 {i % 24}:05",
    ],
)
def test_numbers_or_dates_in_a_template_are_refused(spell):
    with pytest.raises(ValueError, match="'v' is text that looks like"):
        with_text(spell).rf.fit("y", **PLAIN)


@pytest.mark.parametrize(
    "spell",
    [
        lambda i: f"{i} km",
        lambda i: f"Rs{i * 1.25:.2f}",
        lambda i: f"#{1000 + i}",
        lambda i: f"10.0.{i % 7}.{i}",
        lambda i: f"+44 20 5267 {8000 + i}",
        lambda i: f"{40 + i % 50}-{33 + i % 60}-25",
        lambda i: f"EUR {i}",
        lambda i: f"{100 + i}-555-{7000 + i}",
        lambda i: f"{2000 + i // 4} Q{i % 4 + 1}",
    ],
)
def test_what_may_be_labels_fits_with_a_warning(spell):
    with pytest.warns(rfv.errors.DataWarning, match="'v' is text.*used as labels"):
        assert "v" in with_text(spell).rf.fit("y", **PLAIN).features


@pytest.mark.parametrize(
    "spell",
    [
        lambda i: f"SKU-{i:05}",
        lambda i: f"{chr(65 + i % 20)}{i // 10}.{i % 10}",
        lambda i: f"chr{i % 9}:{504707 + i}",
        lambda i: f"20{19 + i % 3}-{20 + i % 3}",
        lambda i: ["0", "1", "2", "3+"][i % 4],
        lambda i: f"{i % 5} rooms",
        lambda i: f"{hash((i, 1)) % 2**40:x}z{i}",
    ],
)
def test_labels_with_digits_fit_in_silence(spell):
    assert "v" in with_text(spell).rf.fit("y", **PLAIN).features


@pytest.mark.parametrize("role", ["x0", "y", "scored"])
def test_the_bad_cell_is_quoted_with_advice_for_any_engine(role):
    name, clean = role.replace("scored", "x0"), numeric(60).select(pl.all().round(2))
    rows = clean.with_columns(pl.col(name).cast(str).shift(-1, fill_value="N/A"))
    con = connect(clean.rf.fit("y", **PLAIN), t=rows)
    with pytest.raises(duckdb.Error, match=f"'{name}'.*such as 'N/A'") as caught:
        con.execute(
            "FROM rf_predict('m', 't')" if role == "scored" else "CALL rf_fit('n', 't', 'y')"
        ).fetchall()
    assert "pl." not in str(caught.value).split("At:")[0]


def test_unicode_forms_and_nameless_columns_are_named():
    rows = with_text(lambda i: unicodedata.normalize(["NFC", "NFD"][i % 2], "Malmö"))
    with pytest.warns(UserWarning, match="'v' has labels that differ only.*Unicode"):
        rows.rf.fit("y", **PLAIN)
    trailing = pl.read_csv(io.StringIO(numeric(30).write_csv().replace("\n", ",\n")))
    for frame, message in (
        (trailing, "trailing separator"),
        (numeric(30).with_row_index(""), "row numbers"),
    ):
        with pytest.warns(UserWarning, match=message):
            frame.rf.fit("y", **PLAIN)


@pytest.mark.parametrize(
    ("y", "leak"),
    [
        (pl.col("y"), pl.col("y")),
        (pl.format("c{}", pl.int_range(3000) % 30), pl.int_range(3000) * 7 % 30),
        (pl.col("y") > 0, (pl.col("y") > 0) ^ (pl.int_range(3000) < 9)),
        (pl.col("y").exp(), -pl.col("y").round(1)),
        (pl.col("y"), pl.when(pl.col("x3") > -1).then(pl.col("y") * 12)),
        (pl.col("y") > 0, pl.when(pl.col("y") > 0).then(pl.lit("yes")).otherwise(pl.lit("no"))),
        (
            pl.format("c{}", pl.col("y").clip(-2, 2).round().cast(int)),
            pl.col("y").clip(-2, 2).round() * 3 % 5,
        ),
    ],
)
def test_a_copy_of_the_target_is_named(y, leak):
    with pytest.warns(rfv.errors.DataWarning, match="'v' seems to be the target 'y'"):
        numeric(3000).with_columns(y=y, v=leak).rf.fit("y", **PLAIN)


def test_a_merely_strong_feature_is_not():
    rows = numeric(300).with_columns(v=pl.col("y") + pl.col("x3") / 20, high=pl.col("y") > 0)
    assert rows.rf.fit("y", **PLAIN).summary()["r_squared"][0] > 0.9


def test_a_bootstrap_of_an_out_of_bag_measure_names_the_method_to_use(train, forest):
    def error(part):
        return part.rf.fit("y", **PLAIN).summary()["rmse"][0]

    with pytest.raises(ValueError, match="method='delete_d'"):
        train.rf.resample(error, n_resamples=2)
    assert train.rf.resample(error, "delete_d", n_resamples=3)["std_error"][0] > 0
    assert (
        train.rf.resample(lambda _: forest.summary()["rmse"][0], n_resamples=2)["std_error"][0] == 0
    )


def test_a_contrast_of_a_misspelt_feature_is_refused(new, forest):
    with pytest.raises(ValueError, match=r"differ only in 'color'.*mean 'colour'"):
        new.with_columns(color=pl.lit("red")).rf.contrast(forest, new)
    with pytest.raises(ValueError, match="'color' is not one of"):
        new.rf.contrast(forest, against={"color": "red"})
    assert set(new.rf.contrast(forest, new)["estimate"]) == {0}


def test_a_far_tail_is_not_zero():
    assert math.isclose(
        one_sided_p_values(np.array([14.0]), np.ones(1))[0], 7.7935e-45, rel_tol=1e-4
    )


def test_a_lazy_filter_protects_a_later_strict_one(new, forest):
    rows = new.with_columns(pl.col("colour").replace("red", "pink"))
    high = rfv.prediction(forest, unseen="error").struct.field("estimate") > 0
    eager, lazy = (r.filter(pl.col("colour") != "pink").filter(high) for r in (rows, rows.lazy()))
    assert same(lazy.collect(), eager)


def test_a_scored_lazy_frame_can_be_sent(train, new, forest):
    for own in forest, train.rf.fit_by("flag", "y", **PLAIN):
        scored = new.lazy().rf.predict_se(own)
        expected = scored.collect()
        assert same(pickle.loads(pickle.dumps(scored)).collect(), expected)
        assert same(pl.LazyFrame.deserialize(io.BytesIO(scored.serialize())).collect(), expected)


def test_more_steps_than_can_be_stored_are_refused_before_the_work():
    rows = numeric(60_000, n_features=2).with_columns(pl.col("y").exp(), event=True)
    with pytest.raises(rfv.errors.LimitError, match="values in them"):
        rows.rf.fit("y", event="event", n_estimators=100_000)
