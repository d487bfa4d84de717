"""The rows of a frame that can be learnt from, with their weights and clusters."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import NOTHING, Codes, Floats, Mask
from polars_rfvar.data.dataset import coarsen
from polars_rfvar.data.features import as_numbers, is_present, kind_of, telling_values, values_of
from polars_rfvar.data.frames import require_rows
from polars_rfvar.errors import InputError, InputTypeError, TooFewRowsError


def read_weights(frame: pl.DataFrame, name: str) -> Floats:
    column = values_of(frame, name)
    if kind_of(column.dtype) != "number":
        shown = f", with values such as {telling_values(column)}" if column.count() else ""
        raise InputTypeError(f"The weights {name!r} have dtype {column.dtype}{shown}. Use numbers.")
    weights = as_numbers(column).astype(np.float64)
    for problem, found in [
        ("a null or NaN", np.isnan(weights).any()),
        ("an infinite value", np.isinf(weights).any()),
        ("a negative value", (weights < 0).any()),
    ]:
        if found:
            raise InputError(
                f"The weights {name!r} have {problem}. Each must be finite and at least 0."
            )
    return weights


def require_some_weight(name: str, largest: float) -> None:
    if not largest:
        raise InputError(f"The weights {name!r} are all zero. Some must be positive.")


def read_clusters(frame: pl.DataFrame, name: str) -> Codes:
    """Number the clusters in the order of their labels."""
    column = values_of(frame, name)
    kind = kind_of(column.dtype)
    if kind is None or not is_present(column).all():
        raise InputError(
            f"The cluster column {name!r} has "
            f"{'missing values' if kind else f'dtype {column.dtype}'}. Give every row a label."
        )
    labels = column.cast(pl.String) if kind == "category" else column
    return labels.rank("dense").to_numpy().astype(np.int32) - 1


def outcomes_known(frame: pl.DataFrame, names: list[str]) -> tuple[Mask, list[str]]:
    """Mark the rows that have the whole outcome, and name the columns that some lack."""
    present = {name: is_present(values_of(frame, name)) for name in names}
    gapped = [name for name in names if not present[name].all()]
    return np.logical_and.reduce(list(present.values())), gapped


def warn_of_missing(n_missing: int, gapped: Iterable[str]) -> None:
    if n_missing:
        names = " or ".join(map(repr, gapped))
        checks.warn(f"{n_missing:,} rows with a missing {names} are left out.")


def require_an_outcome(n_present: int, gapped: Iterable[str]) -> None:
    if not n_present:
        names = " or ".join(map(repr, gapped))
        raise TooFewRowsError(f"The target {names} is missing in every row. Check the column.")


class LabelledRows:
    """The rows of a frame that have an outcome and a positive weight.

    Weights are relative to the `largest`, which is by default that of these rows.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        outcomes: list[str],
        weights: str | None,
        cluster: str | None = None,
        largest: float | None = None,
    ) -> None:
        require_rows(frame)
        keep, self.gapped = outcomes_known(frame, outcomes)
        self.n_missing = frame.height - int(keep.sum())
        require_an_outcome(frame.height - self.n_missing, self.gapped)
        self.positions = np.flatnonzero(keep).astype(np.int32)
        self.frame = frame.filter(keep) if self.n_missing else frame
        self.weight = NOTHING
        if weights is not None:
            weight = read_weights(self.frame, weights)
            positive = weight > 0
            require_some_weight(weights, weight.max())
            self.frame, self.positions = self.frame.filter(positive), self.positions[positive]
            relative = np.maximum(coarsen(weight[positive] / (largest or weight.max())), 1e-100)
            self.weight = relative if relative.min() < 1 else NOTHING
        self.clusters = None if cluster is None else read_clusters(self.frame, cluster)

    def warn_of_missing(self) -> None:
        warn_of_missing(self.n_missing, self.gapped)
