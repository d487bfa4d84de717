"""Fit a forest, or one for each group."""

from dataclasses import replace
from typing import Any

from polars_rfvar import checks
from polars_rfvar.data import labelled, table
from polars_rfvar.data.table import FeatureChoice
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.forest.public import Forest, GroupedForests
from polars_rfvar.forest.settings import resolve
from polars_rfvar.inference.training import train
from polars_rfvar.parallel import Workers, workers_for
from polars_rfvar.verbs.grouped import naming_group
from polars_rfvar.verbs.rowwise import AnyFrame

ROLES = ("task", "event", "weights", "cluster")


def fit_with(
    frame: AnyFrame, target: str, features: FeatureChoice, options: dict[str, Any], workers: Workers
) -> Forest:
    """`fit`, on the given workers. `options` holds every one of its keywords."""
    roles, rows = labelled.learn_roles(frame, target, features, *(options[name] for name in ROLES))
    n_clusters = None
    if roles.cluster is not None:
        n_clusters = int(labelled.read_clusters(rows.frame, roles.cluster).max()) + 1
    settings = resolve(
        options, roles.target.task, rows.frame.height, n_clusters, len(roles.features)
    )
    if settings.blind:
        roles.require_ordered(f"splitter={settings.splitter!r}")
    data = labelled.training_set(roles, rows, settings.n_steps, workers)
    rows.warn_of_missing()
    n_missing = rows.n_missing
    del rows  # a lazy or filtered frame's copy is not needed while the trees grow
    model = train(roles, data, settings, workers)
    report = {"n_rows": data.n_rows, "n_missing_target": n_missing} | model.report
    return Forest(replace(model, report=report))


def fit(
    frame: AnyFrame,
    target: str,
    features: FeatureChoice = None,
    *,
    task: str | None = None,
    event: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    n_estimators: int = 500,
    max_features: int | float | str | None = None,
    min_samples_leaf: int | None = None,
    min_samples_split: int | None = None,
    max_depth: int | None = None,
    criterion: str | None = None,
    splitter: str = "best",
    n_splits: int | None = None,
    sampling: str = "matched",
    max_samples: int | float | None = None,
    group_size: int | None = None,
    honest: bool = False,
    bias_correction: bool = False,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Forest:
    """Fit a random forest. The same rows, in any order, and the same seed give the same trees.

    Parameters
    ----------
    features
        Names or selectors. By default, every column that has no other role.
    task
        `"regression"`, `"classification"` or `"survival"`. By default, from the target's dtype.
    event
        A Boolean or 0/1 column, false where the target is a censored time.
    weights
        A column that says how much each row counts in splits, estimates and measures of error.
        Only ratios matter, and a row of weight 0 is left out.
    cluster
        A column of labels. Whole clusters are sampled, left out and resampled.
    max_features
        The features tried at a split: a count, a fraction or `"sqrt"`. By default half, and at
        least 3.
    min_samples_leaf
        By default 1 up to 25,000 rows, and then the square root of the rows over 80. It is
        larger for survival, for honest trees and for a single feature.
    splitter
        `"best"`; `"random"`, with `n_splits` cuts a feature; or, ignoring the data, `"centered"`
        or `"uniform"`.
    sampling
        `"matched"`, `"bootstrap"`, `"subsample"`, `"little_bags"`, `"anchored"` or `"none"`. It
        decides which standard errors are on offer.
    max_samples
        The rows, or clusters, for each tree: a fraction or a count.
    group_size
        The trees in a matched group, a little bag, or an anchor's group.
    honest
        Choose splits with half of a tree's rows, and fill its leaves with the rest.
    bias_correction
        Add trees that are fitted to the out-of-bag residuals.
    """
    options = locals()
    return fit_with(frame, target, features, options, workers_for(n_jobs, progress))


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Complete some of `fit`'s keywords, for the callers that pass them on."""
    defaults: dict[str, Any] = fit.__kwdefaults__ or {}
    for name in options:
        if name not in defaults:
            raise InputTypeError(f"fit has no option {name!r}.{checks.suggestion(name, defaults)}")
    return defaults | options


def fit_by(
    frame: AnyFrame,
    by: str | list[str],
    target: str,
    features: FeatureChoice = None,
    **options: Any,
) -> GroupedForests:
    """Fit a forest for each group of rows, with `fit`'s options.

    `predict`, `predict_se` and `predict_interval` send each row to its group's forest.
    """
    keys, options = table.key_names(by, frame), with_defaults(options)
    workers = workers_for(options["n_jobs"], options["progress"])
    roles = {name: options[name] for name in ROLES[1:]}
    if not keys or target in keys:
        raise InputError("by must name the columns that form the groups, and not the target.")
    names, needed = labelled.training_columns(
        table.schema_of(frame), features, target=target, **roles
    )
    rows = table.collect(frame, list(dict.fromkeys([*keys, *needed])))
    labelled.require_rows(rows)
    groups, members = table.runs_of(table.collect(rows, keys))
    names = [name for name in names if name not in keys]

    def fit_group(index: int) -> Forest:
        with naming_group(table.key_of(groups.row(index)), keys):
            return fit_with(
                rows[members[index]], target, names, options, replace(workers, progress=False)
            )

    forests = Workers(1, workers.progress).map(fit_group, range(groups.height), "Fitting groups")
    return GroupedForests(groups, tuple(forests))
