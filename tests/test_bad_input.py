"""Every mistake gets an error that names its cause."""

import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar import limits

from conftest import numeric

ROWS = numeric(40)


def first_is(name, value):
    return ROWS.with_columns(pl.Series(name, [value] + [1.0] * 39, pl.Float64))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (ROWS.head(0), {}, "empty"),
        (ROWS.head(1), {}, "at least 2 rows"),
        (ROWS.rename({"y": " Y"}), {}, "target column 'y'. Did you mean ' Y'"),
        (ROWS.select("y"), {}, "no feature"),
        (ROWS.to_dict(), {}, "Polars DataFrame"),
        (first_is("y", float("inf")), {}, "'y' has an infinite"),
        (first_is("y", 1e200), {}, "'y' has a value past"),
        (ROWS.with_columns(y=None), {}, "missing in every row"),
        (ROWS.with_columns(y=pl.lit("a")), {}, "only one class"),
        (ROWS.with_columns(y=pl.lit("a")), {"task": "regression"}, "needs numbers"),
        (ROWS.with_columns(y=pl.date(2020, 1, 1)), {}, "'y' has dtype Date"),
        (ROWS.with_columns(z=pl.concat_list("x0")), {}, "'z' has dtype List"),
        (ROWS.with_columns(z=pl.struct("x0")), {}, "'z' has dtype Struct"),
        (ROWS.with_columns(z=pl.lit(b"a")), {}, "'z' has dtype Binary"),
        (ROWS, {"features": ["x0", "X1"]}, "'X1'. Did you mean 'x1'"),
        (ROWS, {"features": ["x0", "y"]}, "is the target"),
        (ROWS, {"features": pl.col("x0") + 1}, "names and selectors"),
        (first_is("w", None), {"weights": "w"}, "'w' have a null"),
        (first_is("w", float("nan")), {"weights": "w"}, "'w' have a null or NaN"),
        (first_is("w", float("inf")), {"weights": "w"}, "'w' have an infinite"),
        (first_is("w", -1), {"weights": "w"}, "'w' have a negative"),
        (ROWS.with_columns(w=0), {"weights": "w"}, "all zero"),
        (ROWS, {"weights": "y"}, "both the target and the weights"),
        (first_is("g", None), {"cluster": "g"}, "'g' has missing"),
        (ROWS.with_columns(g=1), {"cluster": "g"}, "at least 2 clusters"),
        (ROWS.with_columns(e=1), {"event": "e"}, "'y' has a negative"),
        (
            first_is("e", 2).with_columns(pl.col("y").abs()),
            {"event": "e"},
            "'e' must be Boolean or 0/1",
        ),
        (ROWS.with_columns(pl.col("y").abs(), e=False), {"event": "e"}, "no event"),
        (ROWS, {"task": "survival"}, "event="),
        (ROWS.with_columns(z=pl.lit("a")), {"splitter": "centered"}, "category 'z'"),
        (ROWS, {"bias_correction": True, "splitter": "centered"}, "ignores the data"),
        (ROWS, {"splitter": "uniform", "max_depth": 40}, "max_depth"),
        (ROWS, {"splitter": "uniform", "max_depth": 14, "n_estimators": 99_000}, "possible leaves"),
        (ROWS, {"splitter": "centered", "max_depth": 20, "n_estimators": 2}, "would be empty"),
        (numeric(1200), {"task": "classification"}, "classes in 'y'"),
    ],
)
def test_a_table_that_cannot_be_fitted(frame, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rfv.fit(frame, "y", **options)


@pytest.mark.parametrize(
    ("option", "values"),
    {
        "n_estimators": [0, 1.5, "5", True, 10**9],
        "max_features": [0, 5, 1.5, "log", -0.1, float("nan")],
        "min_samples_leaf": [0, 0.5, 2**40],
        "min_samples_split": [1],
        "max_depth": [-1, 2.5],
        "criterion": ["gini", "mse"],
        "splitter": ["centred"],
        "n_splits": [2],
        "sampling": ["Matched", None],
        "max_samples": [0, 0.6, 21, 41, "half"],
        "group_size": [1],
        "honest": ["yes"],
        "task": ["regress"],
        "seed": [-1, 0.5, None],
        "n_jobs": [0, -3],
        "progress": ["no"],
    }.items(),
)
def test_a_nonsense_option_of_fit(option, values):
    for value in values:
        with pytest.raises(ValueError, match=option):
            rfv.fit(ROWS, "y", **{option: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, f: t.drop("x0").rf.predict(f), "lacks the feature column 'x0'"),
        (lambda t, f: t.lazy().rename({"x0": "X0 "}).rf.predict(f), "Did you mean 'X0 '"),
        (lambda t, f: t.cast({"x0": pl.String}).rf.predict(f), "'x0' was a number"),
        (lambda t, f: t.with_columns(colour=1).rf.predict(f), "'colour' was a category"),
        (lambda t, f: t.with_columns(std_error=1).rf.predict_se(f), "'std_error'.*prefix="),
        (lambda t, f: t.rf.predict("forest"), "Expected a Forest"),
        (lambda t, f: t.rf.predict(f, label="a"), "for classifiers"),
        (lambda t, f: t.rf.predict(f, time=3), "survival forest"),
        (lambda t, f: t.rf.predict(f, aggregate="median"), "aggregate"),
        (lambda t, f: t.rf.predict(f, unseen="drop"), "unseen"),
        (lambda t, f: t.rf.predict_se(f, conf_level=95), "conf_level"),
        (lambda t, f: t.rf.predict_se(f, method="jackknife"), "Refit with sampling='bootstrap'"),
        (
            lambda t, f: t.rf.predict_se(t.rf.fit("y", n_estimators=1, bias_correction=False)),
            "at least 2 trees",
        ),
        (lambda t, f: t.rf.predict_se(t.rf.fit("y", n_estimators=2, sampling="none")), "sampling="),
        (lambda t, f: t.rf.predict_interval(f, conf_level=0.9999), "residuals can support"),
        (lambda t, f: t[1:].rf.predict(f, oob=True), "fingerprint"),
        (lambda t, f: t.with_columns(pl.col("x3") * 2).rf.predict(f, oob=True), "fingerprint"),
        (lambda t, f: t.with_columns(pl.col("y").reverse()).rf.importance_ci(f), "fingerprint"),
        (lambda t, f: t[50:].rf.importance(f), "repeats training rows"),
        (lambda t, f: t.rf.importance(f, "gain"), "kind"),
        (lambda t, f: t.rf.importance(f, groups={"g": ["x9"]}), "group 'g'"),
        (lambda t, f: t.rf.importance(f, groups={"x0": ["x1"]}), "a feature's name"),
        (lambda t, f: t.rf.importance_ci(f, n_resamples=1), "n_resamples"),
        (lambda t, f: t.rf.importance_ci(f, subsample_size=1.0), "subsample_size"),
        (lambda t, f: t.rf.importance_ci(f, n_estimators=5), "no option 'n_estimators'"),
        (lambda t, f: t.rf.importance_ci("y", n_estimator=5), "Did you mean 'n_estimators'"),
        (lambda t, f: t.rf.average(f, "nothing"), "'nothing'"),
        (lambda t, f: t.rf.average(f, level=0.9), "level"),
        (lambda t, f: t.rf.contrast(f, t[1:]), "400 and 399"),
        (lambda t, f: t.rf.partial_dependence(f, "Colour"), "Did you mean 'colour'"),
        (lambda t, f: pl.concat([t] * 30).rf.covariance(f), "limit is 10,000"),
        (lambda t, f: t.rf.predict_quantiles(f, t, [50]), "quantiles"),
        (lambda t, f: t.rf.resample(lambda rows: "text"), "must give numbers"),
    ],
)
def test_a_misused_verb(train, forest, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(train, forest)


def test_too_many_rows_are_refused_before_they_are_read():
    rows = pl.LazyFrame().select(y=pl.repeat(True, limits.ROWS + 1)).with_columns(x=1)
    with pytest.raises(ValueError, match="Too many training rows"):
        rfv.fit(rows, "y", shard_rows=10**8)


def test_too_many_pairs_are_refused(train, forest, monkeypatch):
    monkeypatch.setattr(limits, "PAIRS", 1000)
    with pytest.raises(ValueError, match=r"Too many pairs.*top_k"):
        train.rf.kernel(forest)
