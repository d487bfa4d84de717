"""Tables as they come out of files, spreadsheets and SQL."""

import io
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

from conftest import mixed, numeric, same


def estimates(rows, forest):
    return rows.rf.predict_se(forest).select("estimate", "std_error")


@pytest.fixture(scope="module")
def dated():
    days = np.arange(300)
    rows = pl.DataFrame(
        {"n": days % 17, "day": [date(2020, 1, 1) + timedelta(int(d)) for d in days]}
    )
    return rows.with_columns(y=pl.col("n") + days / 10)


@pytest.mark.parametrize(
    "change",
    [
        *(
            pl.col("n").cast(dtype)
            for dtype in (pl.Float64, pl.Float32, pl.Decimal(9, 2), pl.UInt8, pl.Int128)
        ),
        *(pl.col("day").cast(pl.Datetime(unit)) for unit in ("ms", "us", "ns")),
    ],
)
def test_another_dtype_gives_the_clean_result(dated, change):
    clean, changed = dated.rf.fit("y", n_estimators=20), dated.with_columns(change)
    assert same(estimates(changed, clean), estimates(dated, clean))
    assert same(estimates(dated, changed.rf.fit("y", n_estimators=20)), estimates(dated, clean))
    assert same(changed.rf.importance(clean, oob=True), dated.rf.importance(clean))


def test_time_zones_are_instants_and_a_missing_one_is_ambiguous(dated):
    aware = dated.with_columns(pl.col("day").cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo"))
    forest, by_date = aware.rf.fit("y", n_estimators=20), dated.rf.fit("y", n_estimators=20)
    assert same(
        estimates(aware.with_columns(pl.col("day").dt.convert_time_zone("UTC")), forest),
        estimates(aware, forest),
    )
    assert same(estimates(dated, forest), estimates(aware, forest))
    assert same(estimates(aware, by_date), estimates(dated, by_date))
    with pytest.raises(TypeError, match=r"'day' had time zone Asia/Tokyo.*replace_time_zone"):
        dated.cast({"day": pl.Datetime}).rf.predict(forest)


@pytest.mark.parametrize(
    "dtype", [pl.Null, pl.String, pl.Float64, pl.Boolean, pl.Date, pl.List(pl.Int8)]
)
def test_an_all_null_column_of_any_dtype_is_missing(train, new, forest, dtype):
    def blanked(x1, colour):
        return new.with_columns(x1=pl.lit(None, x1), colour=pl.lit(None, colour))

    assert same(
        estimates(blanked(dtype, dtype), forest), estimates(blanked(pl.Float64, pl.String), forest)
    )
    fitted = train.with_columns(z=pl.lit(None, dtype)).rf.fit("y", n_estimators=4)
    assert same(
        estimates(new.with_columns(z=1), fitted), estimates(new.with_columns(z=pl.lit("a")), fitted)
    )


def test_blank_rows_change_nothing(train, new):
    rows = train.with_columns(w=pl.col("x2").exp(), g=pl.int_range(400) // 2)
    options = {"weights": "w", "cluster": "g", "n_estimators": 20}
    with pytest.warns(UserWarning, match="2 rows"):
        forest = pl.concat([rows.clear(1), rows, rows.clear(1)]).rf.fit("y", **options)
    assert same(estimates(new, forest), estimates(new, rows.rf.fit("y", **options)))


@pytest.mark.parametrize("role", ["x0", "y"])
@pytest.mark.parametrize(
    ("spell", "looks"),
    [
        (lambda i: f"{i},5", "numbers, such as '0,5'"),
        (lambda i: f" {i}", "numbers, such as ' 0'"),
        (lambda i: "NA" if i % 9 == 1 else str(i), "numbers, such as 'NA'"),
        (lambda i: "-" if i == 1 else str(i % 4), "numbers"),
        (lambda i: f"${i},000.50", "numbers"),
        (lambda i: f"{i} %", "numbers"),
        (lambda i: f"{i % 28 + 1}/02/2024", "dates"),
        (lambda i: f"2024-01-{i % 28 + 1:02}T10:00:00Z", "dates"),
        (lambda i: f"{i % 28 + 1} March 2024", "dates"),
        (lambda i: f"Mar {i % 28 + 1}, 2024", "dates"),
    ],
)
def test_numbers_and_dates_that_arrived_as_text_are_refused(role, spell, looks):
    rows = numeric(100).with_columns(pl.Series(role, list(map(spell, range(100)))))
    with pytest.raises(ValueError, match=f"'{role}' is text that looks like {looks}"):
        rows.rf.fit("y")
    assert rows.cast({role: pl.Categorical}).rf.fit("y", n_estimators=2).n_estimators == 2


def test_plain_digits_may_be_labels():
    digits = pl.int_range(100).cast(pl.String)
    assert numeric(100).with_columns(y=digits.str.head(1)).rf.fit("y", n_estimators=2).classes[
        :2
    ] == ["0", "1"]
    with pytest.warns(UserWarning, match="'zip' is text.*used as labels"):
        numeric(100).with_columns(zip=digits).rf.fit("y", n_estimators=2)
    with pytest.raises(ValueError, match="'y' is text"):
        numeric(100).with_columns(y=digits).rf.fit("y")


def test_labels_that_nearly_match_are_named(train):
    rows = train.with_columns(
        pl.when(pl.int_range(400) == 0).then(pl.lit("Red ")).otherwise("colour").alias("colour")
    )
    with pytest.warns(UserWarning, match="'Red ', 'red'"):
        rows.rf.fit("y", n_estimators=2)
    with pytest.raises(ValueError, match="Did you mean 'green'"):
        train.rf.predict(train.rf.fit("colour", n_estimators=2), label="Green")


def test_a_wrong_separator_is_suspected(train):
    with pytest.raises(ValueError, match="separator"):
        pl.read_csv(io.StringIO(train.write_csv(separator=";"))).rf.fit("y")


@pytest.mark.parametrize(
    "values",
    [
        [-np.inf, -1.7e308, 0.0, 1.7e308, np.inf],
        [0.0, 5e-324, 1e-323, 1e-300],
        [1.0, np.nextafter(1, 2), np.nextafter(np.nextafter(1, 2), 2)],
        [2**62, 2**62 + 1, 2**62 + 2],
    ],
)
def test_extreme_and_nearly_equal_values_are_told_apart(values):
    rows = pl.DataFrame({"x": values, "y": np.arange(len(values), dtype=float)})
    forest = pl.concat([rows] * 50).rf.fit("y", n_estimators=6)
    assert_allclose(
        rows.rf.predict(rfv.Forest.from_arrow(forest.to_arrow()))["estimate"], rows["y"], atol=1e-12
    )


@pytest.mark.filterwarnings("ignore:.*another form")
def test_one_wild_target_does_not_blur_the_rest():
    rows = numeric(1000).with_columns(y=pl.when(pl.int_range(1000) == 0).then(1e15).otherwise("x0"))
    scored = rows.rf.predict(rows.rf.fit("y", n_estimators=1, sampling="none"))[1:]
    assert_allclose(scored["estimate"], scored["y"], atol=1e-6)


def test_constant_and_duplicate_columns_share_fairly():
    rows = numeric(400).with_columns(twin="x0", constant=1)
    scores = rows.rf.importance(rows.rf.fit("y", n_estimators=300), "impurity")["estimate"]
    assert scores[-1] == 0 and 0.8 < scores[0] / scores[-2] < 1.25


def test_names_are_never_patterns(train, new, forest):
    names = {
        "x0": "^x.*$",
        "x1": "*",
        "x2": "estimate",
        "x3": 'a "b".c',
        "colour": "^c$",
        "y": "^y$",
    }
    fitted, rows = train.rename(names).lazy().rf.fit("^y$", n_estimators=100), new.rename(names)
    scored = rows.lazy().rf.predict_se(fitted, prefix="rf_").collect()
    assert scored["rf_std_error"].equals(new.rf.predict_se(forest)["std_error"])
    assert (
        rows.lazy()
        .rf.average(fitted, "^c$")["estimate"]
        .equals(new.rf.average(forest, "colour")["estimate"])
    )
    assert rows.rf.partial_dependence(fitted, "*")["estimate"].equals(
        new.rf.partial_dependence(forest, "x1")["estimate"]
    )
    assert len(train.rename(names).rf.importance(fitted, groups={"g": ["*", "^c$"]})) == 5


def test_chunks_and_slices_change_nothing(train, new, forest):
    def ragged(frame):
        return pl.concat([mixed(3, 9), *frame.iter_slices(13)], rechunk=False)[3:]

    assert same(
        estimates(ragged(new), ragged(train).rf.fit("y", n_estimators=100)), estimates(new, forest)
    )


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["3", "1", "2"]), pl.Int8, pl.Float32])
def test_the_predicted_class_has_the_targets_dtype(dtype):
    rows = pl.DataFrame({"x": [1, 2, 3] * 30}).with_columns(
        y=pl.col("x").cast(pl.String).cast(dtype)
    )
    forest = rfv.Forest.from_arrow(
        rows.rf.fit("y", task="classification", n_estimators=4).to_arrow()
    )
    assert (
        rows.lazy()
        .rf.predict(forest)
        .collect()["predicted_class"]
        .equals(rows["y"], check_dtypes=True)
    )


@pytest.mark.parametrize(
    "labels", [["0", "1", "NA"], ["yes", "no", ""], [f"{i} kg" for i in range(60)]]
)
def test_a_text_target_that_is_not_classes_is_refused(labels):
    rows = numeric(60).with_columns(y=pl.Series(labels * (60 // len(labels))))
    with pytest.raises(ValueError, match=r"target 'y'.*task='classification'"):
        rows.rf.fit("y")
    assert len(rows.rf.fit("y", task="classification", n_estimators=2).classes) == len(labels)


def test_an_empty_name_is_a_name(train, new, forest):
    rows, points = train.rename({"colour": ""}), new.rename({"colour": ""})
    fitted = rows.rf.fit("y", n_estimators=100)
    assert same(estimates(points, fitted), estimates(new, forest))
    assert points.lazy().rf.predict(fitted).collect().equals(points.rf.predict(fitted))
    assert points.rf.average(fitted, "").columns[0] == rows.rf.importance(fitted)["term"][4] == ""


def test_averages_stay_exact_beside_a_fill_value():
    rows = numeric(300).with_columns(
        y=pl.when(pl.col("x0").rank() == 300).then(1e20).otherwise("y")
    )
    forest, low = (
        rows.rf.fit("y", n_estimators=20, max_features=1.0, bias_correction=False),
        rows.filter(pl.col("x0") < -1, pl.col("x1").abs() < 0.5),
    )
    assert_allclose(low.rf.average(forest)["estimate"], low.rf.predict(forest)["estimate"].mean())


@pytest.mark.parametrize("options", [{"honest": True}, {"event": "event"}])
def test_default_leaves_let_a_tiny_table_split(options):
    rows = numeric(25).with_columns(pl.col("y").exp(), event=True)
    assert rows.rf.predict(rows.rf.fit("y", n_estimators=10, **options))["estimate"].n_unique() > 3
