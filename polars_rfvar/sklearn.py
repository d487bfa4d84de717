"""Forests as scikit-learn estimators. They need the `sklearn` extra.

They take `fit`'s forest options, `monotone` and `n_jobs`, with `random_state` in place of `seed`.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import field, fields, make_dataclass
from typing import Any, Literal, Self, overload

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

import polars_rfvar as rfv
from polars_rfvar import checks, extras
from polars_rfvar.arrays import Floats
from polars_rfvar.data import frames
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.model.settings import SEEDS, ForestOptions
from polars_rfvar.verbs.fitting import Fit

extras.require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

__all__ = ["ForestClassifier", "ForestRegressor"]

_OPTIONS = {
    "random_state" if name == "seed" else name: Fit.__dataclass_fields__[name]
    for name in (*(declared.name for declared in fields(ForestOptions)), "monotone", "n_jobs")
}
# It only stores its values, as `clone` and `set_params` expect. `fit` checks them.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [
        (name, Any if name == "random_state" else declared.type, field(default=declared.default))
        for name, declared in _OPTIONS.items()
    ],
    kw_only=True,
    eq=False,
    repr=False,
)


class _Estimator(_Parameters, BaseEstimator):
    forest_: rfv.Forest

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's share of the plain trees' fall in impurity."""
        check_is_fitted(self)
        shares = rfv.importance(pl.DataFrame(), self.forest_, "impurity", normalize=True)
        return shares["estimate"].fill_null(0).to_numpy(writable=True)

    def _features(self, X: Any, y: Any = "no_validation", *, reset: bool) -> pl.DataFrame:
        """Hold `X` to scikit-learn's rules for names and shapes, but keep its columns' types."""
        X = header = _table(X, least_rows=2 if reset else 0)
        if isinstance(X, pl.DataFrame):  # scikit-learn 1.7 finds no names in a Polars 2 frame
            header = pa.table([pa.nulls(0)] * X.width, X.columns)
        validate_data(self, header, y, reset=reset, skip_check_array=True)
        names = list(getattr(self, "feature_names_in_", _numbered("x", X.shape[1])))
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"X has several columns named {checks.listed(repeated)}. Rename them.")
        return pl.DataFrame(_columns(X, names))

    def _fit(self, X: pl.DataFrame, y: list[pl.Series], weights: Any, task: Any) -> rfv.Forest:
        options = {declared.name: getattr(self, name) for name, declared in _OPTIONS.items()}
        options["seed"] = _seed(self.random_state)
        rows = _beside(X, y)
        target = rows.columns[X.width :] if len(y) > 1 else rows.columns[-1]
        if weights is not None:
            if (weights := _array(weights)).ndim != 1:
                raise InputError(f"sample_weight must be one column, not of shape {weights.shape}.")
            rows = _beside(rows, [_column("sample_weight", weights)])
            options["weights"] = rows.columns[-1]
        return rfv.fit(rows, target, X.columns, task=task, progress=False, **options)

    def _scored(self, verb: Callable[..., pl.DataFrame], X: Any, *stems: str) -> list[NDArray[Any]]:
        """Return an array for each stem, of the verb's columns that start with it."""
        check_is_fitted(self)
        rows = self._features(X, reset=False)
        prefix = "_" * max(map(len, rows.columns))  # so that no result is named like a feature
        scored = verb(rows, self.forest_, prefix=prefix, n_jobs=self.n_jobs, progress=False)
        parts = (scored.select(pl.selectors.starts_with(prefix + stem)) for stem in stems)
        arrays = (part.to_numpy(order="c", writable=True) for part in parts)
        return [array[:, 0] if array.shape[1] == 1 else array for array in arrays]


class ForestRegressor(RegressorMixin, _Estimator):
    """A forest for one numeric target or several. `help(polars_rfvar.fit)` explains its parameters.

    `X` is an array, or a pandas, Polars or Arrow frame. Text, dates and nulls need no encoding.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit `forest_`. Rows with a missing target or a weight of 0 are left out."""
        rows = self._features(X, y, reset=True)
        self.forest_ = self._fit(rows, _targets(y), sample_weight, "regression")
        return self

    @overload
    def predict(self, X: Any, return_std: Literal[False] = False) -> Floats: ...
    @overload
    def predict(self, X: Any, return_std: Literal[True]) -> tuple[Floats, Floats]: ...
    def predict(self, X: Any, return_std: bool = False) -> Floats | tuple[Floats, ...]:
        """Return the estimates and, with `return_std`, their standard errors.

        The errors are `predict_se`'s: for the true mean at a row, and not for a new outcome.
        """
        if return_std:
            return tuple(self._scored(rfv.predict_se, X, "estimate", "std_error"))
        return self._scored(rfv.predict, X, "estimate")[0]


class ForestClassifier(ClassifierMixin, _Estimator):
    """A forest for two classes or more. `help(polars_rfvar.fit)` explains its parameters.

    `X` is an array, or a pandas, Polars or Arrow frame. Text, dates and nulls need no encoding.
    """

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit `forest_`. Rows with a missing class or a weight of 0 are left out."""
        rows = self._features(X, y, reset=True)
        column_or_1d(_array(y), warn=True)
        (target,) = _targets(y)
        labels = target.drop_nulls().to_numpy()
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        self.forest_ = self._fit(rows, [target], sample_weight, "classification")
        self.classes_ = np.array(self.forest_.classes, labels.dtype)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's likeliest class."""
        return self._scored(rfv.predict, X, "predicted_class")[0]

    def predict_proba(self, X: Any) -> Floats:
        """Return each row's chance of each of `classes_`."""
        return self._scored(rfv.predict, X, "estimate")[0]


def _seed(random_state: Any) -> int:
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1))
    return SEEDS("random_state", random_state)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}{index}" for index in range(count)]


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _beside(rows: pl.DataFrame, columns: list[pl.Series]) -> pl.DataFrame:
    """Append columns, and rename any that would replace another."""
    check_consistent_length(rows, *columns)
    for column in columns:
        rows = rows.hstack([column.alias(_unused(column.name, rows.columns))])
    return rows


def _array(values: Any) -> NDArray[Any]:
    """Left alone, NumPy turns the numbers and NaNs of a list that has any text into text."""
    array = np.asarray(values)
    return np.asarray(values, object) if array.dtype.kind == "U" else array


def _table(X: Any, least_rows: int) -> Any:
    """Return an eager frame, or else a 2-D array."""
    if isinstance(X, pl.DataFrame | pl.LazyFrame):
        return frames.eager(X)
    if isinstance(X, pa.Table | pa.RecordBatch):
        return pa.table(X)
    if hasattr(X, "iloc") and X.ndim == 2:  # pandas need not be installed
        return X
    X = _array(X) if isinstance(X, list | tuple) else X
    return check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=least_rows)


def _columns(X: Any, names: list[str]) -> list[pl.Series]:
    if isinstance(X, pl.DataFrame):
        return [column.alias(name) for column, name in zip(X, names, strict=True)]
    if isinstance(X, pa.Table):
        return frames.from_arrow(X.rename_columns(names)).get_columns()
    cells = getattr(X, "iloc", X)
    return [_column(name, cells[:, index]) for index, name in enumerate(names)]


def _column(name: str, values: Any) -> pl.Series:
    """Read a column of NumPy's or pandas'. NaN, None and NA are all missing."""
    values = frames.with_text_categories(values)
    try:
        column = pa.array(values, from_pandas=True)
        is_time = values.dtype == object and pa.types.is_temporal(column.type)
        if is_time and any(map(checks.is_integer, values)):  # Arrow took them for times
            raise pa.ArrowTypeError("it mixes times and numbers")
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputTypeError(
            f"The column {name!r} cannot be read: {error}. Each column of an argument must be "
            "all strings, all numbers, or all of one other type. Cast it."
        ) from None
    return frames.from_arrow(pa.table([column], [name])).to_series()


def _targets(y: Any) -> list[pl.Series]:
    """Return the columns of `y`, under their own names if they have any."""
    values = _array(y)
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise InputError(f"y must be one column or several, not of shape {values.shape}.")
    columns = np.atleast_2d(values.T)
    names = getattr(y, "column_names", getattr(y, "columns", [getattr(y, "name", None)]))
    if not all(isinstance(name, str) and name for name in names):
        names = _numbered("y", len(columns)) if len(columns) > 1 else ["y"]
    return [_column(name, column) for name, column in zip(names, columns, strict=True)]
