"""The eight guarantees in docs/reference.md."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import as_task, mixed, numeric, roles_of, same

FOUR = ["estimate", "std_error", "conf_low", "conf_high"]


def test_a_row_does_not_depend_on_its_batch(case):
    _, new, forest, _ = case
    whole = new.rf.predict_se(forest)
    order = np.random.default_rng(0).permutation(len(new))
    assert same(new[order].rf.predict_se(forest), whole[order])
    for size in 1, 7, 21:
        assert same(pl.concat(part.rf.predict_se(forest) for part in new.iter_slices(size)), whole)
    assert same(new.head(0).rf.predict_se(forest), whole.head(0))
    assert same(new.lazy().rf.predict_se(forest).collect(), whole)
    assert same(new.with_columns(rfv.prediction(forest)).unnest("prediction"), whole)
    assert same(new.rf.predict(forest), whole.select(new.rf.predict(forest).columns))


def test_many_blocks_and_threads_give_the_same_bits(forest):
    rows = mixed(40_000, seed=2)
    serial = rows.rf.predict_se(forest, n_jobs=1)
    assert same(rows.rf.predict_se(forest, n_jobs=3), serial)
    assert same(rows[-5:].rf.predict_se(forest), serial[-5:])


def test_methods_that_use_blas_agree_across_batches(train, new):
    forest = train.rf.fit("y", sampling="bootstrap", n_estimators=100)
    parts = pl.concat(part.rf.predict_se(forest) for part in new.iter_slices(7))
    assert_allclose(parts["std_error"], new.rf.predict_se(forest)["std_error"], rtol=1e-9)


@pytest.mark.parametrize("task", ["regression", "three classes", "survival"])
@pytest.mark.parametrize("sampling", ["matched", "bootstrap", "little_bags", "anchored"])
def test_the_thread_count_does_not_change_the_forest(train, task, sampling):
    rows, options = as_task(train, task)
    fits = [
        rows.rf.fit("y", n_estimators=101, sampling=sampling, n_jobs=n, **options)
        for n in (1, 2, 3)
    ]
    assert (
        fits[0].to_arrow()["checksum"]
        == fits[1].to_arrow()["checksum"]
        == fits[2].to_arrow()["checksum"]
    )


def test_the_order_of_training_rows_does_not_change_the_trees(case):
    rows, new, _, _ = case
    tied = rows.head(50).with_columns(pl.col("^(y|entry)$").reverse())
    rows, options = pl.concat([rows, tied]), roles_of(rows)
    first, second = (r.rf.fit("y", n_estimators=20, **options) for r in (rows, rows.reverse()))
    assert same(new.rf.predict_se(first), new.rf.predict_se(second))


def test_the_seed_governs_resamples_and_shuffles(train, forest):
    runs = [train.rf.importance_ci(forest, n_resamples=4, n_jobs=n) for n in (1, 2)]
    assert same(*runs)
    assert not same(runs[0], train.rf.importance_ci(forest, n_resamples=4, seed=5))


def test_neighbouring_seeds_share_no_sample(train):
    drawn = [pl.DataFrame(train.rf.fit("y", n_estimators=20, seed=s).inbag) for s in (1, 2)]
    samples = [set(map(tuple, d.group_by("tree").agg("row")["row"].to_list())) for d in drawn]
    assert len(samples[0] | samples[1]) == 40


@pytest.mark.parametrize("n_trees", [2, 29, 200])
@pytest.mark.parametrize("sampling", ["matched", "bootstrap", "subsample", "little_bags"])
def test_standard_errors_are_finite_and_positive(n_trees, sampling):
    forest = numeric(300).rf.fit("y", n_estimators=n_trees, sampling=sampling, min_samples_leaf=8)
    points = numeric(30, seed=1)
    errors = points.rf.predict_se(forest)["std_error"].to_numpy()
    trees_differ = np.ptp(reference.leaf_field(forest, points), axis=0) > 0
    assert np.isfinite(errors).all() and (errors[trees_differ] > 0).all()


def test_a_standard_error_is_zero_only_where_the_trees_agree():
    constant = numeric(100).with_columns(y=0.1)
    scored = constant.rf.predict_se(constant.rf.fit("y", n_estimators=50))
    assert set(scored["estimate"]) == {0.1} and set(scored["std_error"]) == {0}
    spiked = constant.with_columns(y=pl.when(pl.col("x0").rank() > 98).then(5).otherwise(0.1))
    scored = spiked.rf.predict_se(spiked.rf.fit("y", n_estimators=50, bias_correction=False))
    assert (scored["std_error"] > 0).equals(scored["estimate"] != 0.1)


def test_probability_intervals_stay_in_range_and_mirror(train):
    rows = train.with_columns(y=pl.col("x0") > 0)
    scored = rows.rf.predict_se(rows.rf.fit("y", n_estimators=100))
    low, estimate, high = (scored[f"{name}_true"] for name in ("conf_low", "estimate", "conf_high"))
    assert ((low >= 0) & (low <= estimate) & (estimate <= high) & (high <= 1)).all()
    assert scored["std_error_true"].equals(scored["std_error_false"])
    assert_allclose(scored["conf_low_false"], 1 - high, atol=1e-9)


def test_renaming_classes_changes_nothing(train, new):
    rows, _ = as_task(train, "three classes")
    swapped = rows.with_columns(pl.col("y").replace({"class 0": "class 2", "class 2": "class 0"}))
    first = new.rf.predict_se(rows.rf.fit("y", n_estimators=30), label="class 0")
    assert same(first, new.rf.predict_se(swapped.rf.fit("y", n_estimators=30), label="class 2"))


@pytest.mark.parametrize(
    ("scale", "offset"), [(2**20, 0), (2**-20, 0), (1, 1e9), (10, -3), (1e-120, 0), (1e120, 0)]
)
def test_results_follow_units_and_ignore_offsets(train, new, scale, offset):
    rows = train.with_columns((pl.col("y") * 64).round() / 64)  # so that adding 1e9 is exact
    moved = rows.with_columns(pl.col("y") * scale + offset)
    fits = [frame.rf.fit("y", n_estimators=60) for frame in (rows, moved)]
    plain, scaled = (new.rf.predict_se(forest) for forest in fits)
    assert_allclose((scaled["estimate"] - offset) / scale, plain["estimate"], atol=1e-6)
    assert_allclose(scaled["std_error"] / scale, plain["std_error"], rtol=1e-5)
    plain, scaled = (
        r.rf.importance_ci(f, n_resamples=3) for r, f in zip((rows, moved), fits, strict=True)
    )
    assert_allclose(scaled[FOUR].to_numpy() / scale**2, plain[FOUR], rtol=1e-5, atol=1e-9)


def test_columns_match_by_name_and_extras_pass_through(new, forest):
    shuffled = new.select(reversed(new.columns)).with_columns(extra=pl.concat_list("x0"))
    scored = shuffled.rf.predict_se(forest)
    assert scored.columns == [*shuffled.columns, *FOUR]
    assert same(scored[FOUR], new.rf.predict_se(forest)[FOUR])


@pytest.mark.parametrize(
    "dtype", [pl.Categorical, pl.Enum(["red", "grey", "green", "blue", "pink"])]
)
def test_categories_match_by_label(train, new, forest, dtype):
    red = new.filter(colour="red")
    expected = red.rf.predict_se(forest)[FOUR]
    assert same(red.cast({"colour": dtype}).rf.predict_se(forest)[FOUR], expected)
    assert same(
        red.rf.predict_se(train.cast({"colour": dtype}).rf.fit("y", n_estimators=100))[FOUR],
        expected,
    )


KINDS = {
    "Int8": lambda i: pl.Series([i], dtype=pl.Int8),
    "UInt64": lambda i: pl.Series([2**63 + i], dtype=pl.UInt64),
    "Int128": lambda i: pl.Series([2**100 + i], dtype=pl.Int128),
    "Float16": lambda i: pl.Series([i / 4]).cast(pl.Float16),
    "Decimal": lambda i: pl.Series([Decimal(i) / 100], dtype=pl.Decimal(10, 2)),
    "Boolean": lambda i: pl.Series([i >= 5]),
    "Date": lambda i: pl.Series([date(2020, 1, 1 + i)]),
    "Datetime": lambda i: pl.Series([datetime(2020, 1, 1, 0, 0, 0, i)]),
    "Duration": lambda i: pl.Series([timedelta(seconds=i)]),
    "Time": lambda i: pl.Series([time(i)]),
    "String": lambda i: pl.Series(["fjbhdagcie"[i]]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_feature_type_is_learned_with_its_nulls(kind):
    values = pl.concat([KINDS[kind](i) for i in range(10)]).extend_constant(None, 1)
    rows = pl.DataFrame({"x": values, "y": [0.0] * 5 + [1.0] * 5 + [7.0]})
    forest = pl.concat([rows] * 40).rf.fit("y", n_estimators=20)
    assert_allclose(rows.rf.predict(forest)["estimate"], rows["y"])


@pytest.mark.parametrize("like", [-5.0, 5.0])
def test_a_split_learns_where_missing_values_go(like):
    x = np.random.default_rng(0).normal(size=600)
    rows = pl.DataFrame({"x": [*x, *[None] * 100], "y": [*(5 * np.sign(x)), *[like] * 100]})
    forest = rows.rf.fit("y", max_depth=1, n_estimators=20)
    assert_allclose(
        pl.DataFrame({"x": [None, np.nan]}).rf.predict(forest)["estimate"], like, atol=0.3
    )


def test_an_unseen_label_counts_as_missing_with_one_warning(new, forest):
    rows = (
        new.head(1).drop("colour").join(pl.DataFrame({"colour": ["Red ", "", None]}), how="cross")
    )
    with pytest.warns(UserWarning, match="'colour'.*'Red ', ''.*meant to be 'red'") as caught:
        assert rows.rf.predict_se(forest)[FOUR].n_unique() == 1
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"'colour'.*'Red '"):
        rows.rf.predict(forest, unseen="error")


def test_rows_with_a_missing_target_are_left_out_and_counted(train, new, forest):
    gaps = new.head(3).with_columns(y=pl.Series([None, np.nan, None]), colour=pl.lit("red"))
    rows = pl.concat([gaps, train])
    with pytest.warns(UserWarning, match="3 rows with a missing 'y'") as caught:
        fitted = rows.rf.fit("y", n_estimators=100)
    assert len(caught) == 1
    assert fitted.summary().select("n_rows", "n_missing_target").row(0) == (400, 3)
    assert same(new.rf.predict_se(fitted), new.rf.predict_se(forest))
    assert pl.DataFrame(fitted.inbag)["row"].min() == 3
    expected = pl.concat([gaps.rf.predict(forest), train.rf.predict(forest, oob=True)])
    assert same(rows.rf.predict(fitted, oob=True), expected)
