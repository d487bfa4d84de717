"""Notice what is probably a mistake: a feature that is the target, or one wild target."""

import numpy as np

from polars_rfvar import checks
from polars_rfvar.arrays import Codes, Floats
from polars_rfvar.data.dataset import Dataset, row_hashes
from polars_rfvar.kernels.growing.draws import permutation
from polars_rfvar.model.roles import Roles

_ROWS, _LEAST_ROWS, _MANY_VALUES = 2000, 20, 20
_SLIPS = 0.01  # the share of rows that may break the pattern


def _is_a_copy(codes: Codes, outcome: Floats) -> bool:
    """Whether the feature keeps the ascending outcome's order, or renames its few values."""
    codes, outcome = codes[codes > 0], outcome[codes > 0]
    if len(codes) < _LEAST_ROWS:
        return False
    steps, values = np.diff(codes), np.unique(outcome, return_inverse=True)[1]
    n_values, n_changes = values[-1] + 1, np.count_nonzero(steps)
    turns = min((steps > 0).sum(), (steps < 0).sum())
    if min(n_values, n_changes) >= _MANY_VALUES - 1 and turns <= _SLIPS * n_changes:
        return True
    _, counts = np.unique(values * 2**32 + codes, return_counts=True)
    usual = np.sort(counts)[-n_values:].sum() >= (1 - _SLIPS) * len(codes)
    middles = np.searchsorted(values, np.arange(n_values)) + np.bincount(values) // 2
    return bool(usual and 1 < n_values == len(np.unique(codes[middles])) <= len(codes) / 5)


def warn_of_leaks(roles: Roles, data: Dataset) -> None:
    if len(roles.features) < 2:  # then it is a choice, and no oversight
        return
    rows = np.arange(data.n_rows) if data.n_rows <= _ROWS else permutation(data.n_rows, 0)[:_ROWS]
    rows = rows[np.unique(row_hashes(data.codes[rows]), return_index=True)[1]]  # without copies
    for target, outcome in zip(checks.as_list(roles.task.target), data.outcome, strict=False):
        own = rows[np.argsort(outcome[rows], kind="stable")]
        codes, values = data.codes[own], outcome[own]
        steps = np.diff(codes, axis=0)
        turns = np.minimum((steps > 0).sum(axis=0), (steps < 0).sum(axis=0))
        allowed = _SLIPS * len(own) + min(len(np.unique(values)), len(own) / 5)
        for feature in np.flatnonzero(turns <= allowed + (codes == 0).sum(axis=0)):
            if _is_a_copy(codes[:, feature], values):
                checks.warn(
                    f"The feature {roles.feature_names[feature]!r} seems to be the target "
                    f"{target!r} in another form, so the errors will look far too small. Leave it "
                    "out, unless it is known before the target is."
                )


def warn_of_a_wild_value(roles: Roles, data: Dataset) -> None:
    for name, outcome in zip(checks.as_list(roles.task.target), data.outcome, strict=False):
        values = outcome / (np.abs(outcome).max() or 1)  # so that squares cannot overflow
        squares = (values - values.mean()) ** 2
        if len(values) >= 50 and squares.max() > 0.9 * squares.sum() and len(np.unique(values)) > 2:
            checks.warn(
                f"One value of {name!r}, {outcome[squares.argmax()]:g}, holds over 90% of its "
                "variance, and blurs every estimate. If it is a mistake, drop that row."
            )
