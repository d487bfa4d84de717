"""The scikit-learn estimators give the verbs' numbers, and behave as scikit-learn expects."""

import pickle
import subprocess
import sys
from dataclasses import fields
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import polars_rfvar as rfv
from polars_rfvar.errors import DataWarning, InputError, InputTypeError
from polars_rfvar.model.settings import ForestOptions
from polars_rfvar.sklearn import ForestClassifier, ForestRegressor

from conftest import as_task, numeric

QUICK = {"n_estimators": 10, "bias_correction": False}
CONTAINERS = {
    "polars": lambda X: X,
    "lazy": pl.DataFrame.lazy,
    "arrow": pl.DataFrame.to_arrow,
    "batch": lambda X: X.rechunk().to_arrow().to_batches()[0],
    "pandas": lambda X: X.to_pandas().set_axis(range(len(X), 0, -1)),
    "categories": lambda X: X.to_pandas().astype({"colour": "category"}),
    "nullable": lambda X: X.to_pandas().convert_dtypes(),
    "objects": lambda X: X.to_pandas().astype(object),
    "numbered": lambda X: X.to_pandas().set_axis(range(X.width, 0, -1), axis=1),
    "array": lambda X: X.to_pandas().to_numpy(),
    "lists": lambda X: X.to_pandas().to_numpy().tolist(),
}


def assert_same_errors(model, X, expected):
    assert_array_equal(
        model.predict(X, return_std=True), expected["estimate", "std_error"].to_numpy().T
    )


def test_the_defaults_are_those_of_fit(train, new, forest):
    model = ForestRegressor(n_estimators=100).fit(train.drop("y"), train["y"])
    expected = rfv.predict_se(new, forest)
    assert_same_errors(model, new.drop("y"), expected)
    assert_array_equal(model.predict(new.drop("y")), expected["estimate"])
    assert model.forest_.to_arrow()["checksum"] == forest.to_arrow()["checksum"]


@pytest.mark.parametrize("name", CONTAINERS)
def test_text_and_nulls_give_one_forest_in_any_container(train, new, name):
    gapped = pl.when(pl.col("x2") < 1).then("colour")
    train, new, contain = train.with_columns(gapped), new.with_columns(gapped), CONTAINERS[name]
    model = ForestRegressor(**QUICK).fit(contain(train.drop("y")), train["y"].to_numpy())
    expected = rfv.predict_se(new, rfv.fit(train, "y", **QUICK))
    assert_same_errors(model, contain(new.drop("y")), expected)
    assert_same_errors(model, contain(new.drop("y")[:1]), expected[:1])
    assert model.n_features_in_ == 6
    names = [] if name in ("numbered", "array", "lists") else train.drop("y").columns
    assert list(getattr(model, "feature_names_in_", [])) == names


def test_options_and_weights_reach_the_forest(train, new):
    options = QUICK | {"max_depth": 4, "monotone": {"x0": 1}, "n_jobs": 1}
    weights = np.arange(len(train)) % 3
    model = ForestRegressor(**options, random_state=7).fit(train.drop("y"), train["y"], weights)
    forest = rfv.fit(train.with_columns(w=weights), "y", weights="w", seed=7, **options)
    assert_same_errors(model, new.drop("y"), rfv.predict_se(new, forest))


def test_several_targets_keep_their_order_and_names(train, new):
    rows, X = as_task(train, "several targets")[0], new.drop("y")
    expected = rfv.predict_se(new, rfv.fit(rows, ["z", "y"], **QUICK))
    for y, names in (rows["z", "y"], ["z", "y"]), (rows["z", "y"].to_numpy(), ["y0", "y1"]):
        model = ForestRegressor(**QUICK).fit(train.drop("y"), y)
        estimate, std_error = model.predict(X, return_std=True)
        assert_array_equal(estimate, expected["estimate_z", "estimate_y"])
        assert_array_equal(std_error, expected["std_error_z", "std_error_y"])
        assert model.forest_.target == names


@pytest.mark.parametrize(
    "labels", [[True, False], ["b", "a"], [10, 2, -1], [10.0, 2.0, 1.0], ["z", "B", "a"]], ids=str
)
def test_chances_follow_the_sorted_classes(train, new, labels):
    codes = (train["y"].rank("ordinal") - 1) * len(labels) // len(train)
    rows = train.with_columns(y=pl.Series(labels).gather(codes))
    model = ForestClassifier(**QUICK).fit(rows.drop("y"), rows["y"].to_list())
    forest = rfv.fit(rows, "y", task="classification", **QUICK)
    assert model.classes_.tolist() == sorted(labels)
    for label, chances in zip(sorted(labels), model.predict_proba(new.drop("y")).T, strict=True):
        assert_array_equal(chances, rfv.predict(new, forest, label=label)["estimate"])
    predicted = model.predict(new.drop("y"))
    assert_array_equal(predicted, rfv.predict(new, forest)["predicted_class"])
    assert predicted.dtype == model.classes_.dtype


def test_ordered_classes_are_sorted_as_the_metrics_assume(train):
    y = (train["y"] > 0).replace_strict({False: "low", True: "high"})
    for ordered in y.cast(pl.Enum(["low", "high"])), pd.Categorical(y, ["low", "high"], True):
        model = ForestClassifier(**QUICK).fit(train.drop("y"), ordered)
        assert model.classes_.tolist() == ["high", "low"]
        assert model.predict_proba(train.drop("y"))[train["y"] > 2, 0].mean() > 0.8


def test_rows_with_no_target_or_weight_are_left_out(train):
    X, y = train.drop("y"), [np.nan, "rare", *np.where(train["y"][2:] > 0, "up", "down")]
    with pytest.warns(DataWarning, match="1 rows with a missing 'y'"):
        model = ForestClassifier(**QUICK).fit(X, y, np.arange(len(X)) != 1)
    assert model.classes_.tolist() == ["down", "up"]
    without = ForestClassifier(**QUICK).fit(X[2:], y[2:])
    assert_array_equal(model.predict_proba(X), without.predict_proba(X))


def test_no_name_of_a_feature_can_clash(train):
    X, y, weights = train.drop("y"), train["y"], np.arange(len(train)) % 3
    names = ["y", "y_", "sample_weight", "estimate", "_std_error", "^.*$"]
    renamed = pl.DataFrame(dict(zip(names, X, strict=True)))
    model = ForestRegressor(**QUICK).fit(renamed, y, weights)
    assert (model.forest_.features, model.forest_.target) == (names, "y__")
    usual = ForestRegressor(**QUICK).fit(X, y, weights)
    assert_array_equal(model.predict(renamed, return_std=True), usual.predict(X, return_std=True))


def test_numbered_categories_are_labels(train):
    codes = train["colour"].rank("dense").cast(int) * 5
    model = ForestRegressor(**QUICK).fit(pd.DataFrame({"c": pd.Categorical(codes)}), train["y"])
    labelled = pl.DataFrame({"c": codes.cast(str).cast(pl.Categorical), "y": train["y"]})
    expected = rfv.predict_se(labelled, rfv.fit(labelled, "y", **QUICK))
    assert_same_errors(model, pd.DataFrame({"c": pd.Categorical(codes.cast(float))}), expected)


def test_the_parameters_are_the_declared_options():
    declared = {option.name: option.default for option in fields(ForestOptions)}
    declared |= {"random_state": declared.pop("seed"), "monotone": None, "n_jobs": None}
    assert ForestRegressor().get_params() == ForestClassifier().get_params() == declared
    assert repr(ForestRegressor(max_depth=3)) == "ForestRegressor(max_depth=3)"
    with pytest.raises(TypeError, match="seed"):
        ForestRegressor(seed=1)


def test_random_state_is_a_seed_or_gives_one(train):
    def predicted(state):
        model = ForestRegressor(**QUICK, random_state=state).fit(train.drop("y"), train["y"])
        return model.predict(train.drop("y")).tolist()

    shared = np.random.RandomState(1)
    assert predicted(np.random.RandomState(1)) == predicted(shared) != predicted(shared)
    assert predicted(None) != predicted(None)
    assert predicted(np.int64(3)) == predicted(3) != predicted(4)


@pytest.mark.parametrize("name", ["polars", "pandas", "arrow"])
def test_searches_pipelines_clones_and_pickles(train, name):
    X, y, folds = CONTAINERS[name](train.drop("y")), train["y"].to_numpy(), KFold(2)
    pipeline = make_pipeline(FunctionTransformer(), ForestRegressor(**QUICK))
    search = GridSearchCV(pipeline, {"forestregressor__max_depth": np.array([1, 6])}, cv=folds)
    best = search.fit(X, y).best_estimator_
    assert best[-1].max_depth == 6
    expected = rfv.predict_se(train, rfv.fit(train, "y", max_depth=6, **QUICK))
    for model in best, clone(best).fit(X, y), pickle.loads(pickle.dumps(best)):
        assert_same_errors(model, X, expected)
    rows = as_task(train, "two classes")[0]
    scores = cross_val_score(
        ForestClassifier(**QUICK), X, y > 0, cv=folds, scoring="neg_brier_score"
    )
    for score, (seen, held_out) in zip(scores, folds.split(y), strict=True):
        measured = rfv.evaluate(rows[held_out], rfv.fit(rows[seen], "y", **QUICK))
        assert -score == pytest.approx(measured["brier_score"].item())


def test_importances_follow_the_columns_and_select_features():
    rows = numeric(300).select("x3", "x1", "x2", "x0", "y")
    X, y = rows.drop("y").to_numpy(), rows["y"].to_numpy()
    expected = rfv.importance(rows, rfv.fit(rows, "y", **QUICK), "impurity", normalize=True)
    selector = SelectFromModel(ForestRegressor(**QUICK), threshold="median").fit(X, y)
    assert_array_equal(selector.estimator_.feature_importances_, expected["estimate"])
    assert selector.get_support().tolist() == [False, True, False, True]
    stump = ForestRegressor(**QUICK, max_depth=0).fit(X, y)
    assert stump.feature_importances_.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": pd.DataFrame({"a": [1, "b", 2.5]})}, InputTypeError, "'a' cannot be read"),
        ({"X": [[date.min], [2], [3]]}, InputTypeError, "'x0' .* mixes times and numbers"),
        ({"X": [[1, "b"], [2, 3], [3, "c"]]}, InputTypeError, "'x1' cannot be read"),
        ({"X": pd.DataFrame({"a": [[1], [2], [3]]})}, InputTypeError, "'a' has dtype List"),
        ({"X": pd.DataFrame(np.eye(3), columns=["a", 1, 2])}, TypeError, "string names"),
        ({"X": pd.DataFrame(np.eye(3), columns=["a", "a", "b"])}, ValueError, "'a'"),
        ({"X": pd.Series([1, 2, 3])}, ValueError, "2-dimensional"),
        ({"y": ["a", "b", "c"]}, InputTypeError, "regression needs numbers"),
        ({"y": [1, 2]}, ValueError, "inconsistent numbers of samples"),
        ({"y": 1}, InputError, "y must be one column or several"),
        ({"sample_weight": [1, -1, 1]}, InputError, "'sample_weight' have a negative"),
        ({"sample_weight": np.eye(3)}, InputError, "sample_weight must be one column"),
    ],
)
def test_bad_input_is_named(change, error, message):
    model = ForestRegressor(**QUICK)
    with pytest.raises(error, match=message):
        model.fit(**{"X": np.eye(3), "y": [1, 2, 3]} | change)
    with pytest.raises(NotFittedError):
        model.predict(np.eye(3))


@pytest.mark.parametrize("name", ["n_estimators", "random_state", "n_jobs"])
def test_a_bad_parameter_is_named_by_fit(name):
    model = clone(ForestRegressor(**{name: -5}))
    with pytest.raises(InputError, match=f"{name} must be a whole number"):
        model.fit(np.eye(3), [1, 2, 3])


@pytest.mark.parametrize("name", ["polars", "pandas", "arrow"])
def test_columns_in_another_order_are_refused(train, name):
    model = ForestRegressor(**QUICK).fit(CONTAINERS[name](train["x0", "x1"]), train["y"])
    with pytest.raises(ValueError, match="same order"):
        model.predict(CONTAINERS[name](train["x1", "x0"]))


def test_without_scikit_learn_only_this_module_is_refused():
    script = "import sys; sys.modules['sklearn'] = None; import polars_rfvar.sklearn"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith('run: pip install ".[sklearn]"\n')


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Trees draw rows, so two copies of a row are "
    "not one row of weight 2."
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ForestRegressor, ForestClassifier])
def test_scikit_learns_own_checks(kind):
    model = kind(n_estimators=20)
    results = estimator_checks.check_estimator(
        model, expected_failed_checks=EXPECTED_FAILURES, on_skip=None
    )
    failed = {result["check_name"] for result in results if result["status"] == "xfail"}
    assert failed == EXPECTED_FAILURES.keys()
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, model)
