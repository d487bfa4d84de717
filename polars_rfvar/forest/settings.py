"""The options that shape a forest, checked and with every default filled in."""

import math
from dataclasses import dataclass, replace
from typing import Any

from polars_rfvar import checks, limits
from polars_rfvar.errors import InputError

SAMPLINGS = ("matched", "bootstrap", "subsample", "little_bags", "anchored", "none")
SPLITTERS = ("best", "random", "centered", "uniform")
CRITERIA = {
    "regression": ("squared_error",),
    "classification": ("gini", "entropy"),
    "survival": ("logrank",),
}
MATCHED_SHARE = 0.9  # of the units, over a whole group; the rest calibrate the standard errors
_GROUP_SIZES = {"matched": 2, "little_bags": 2, "anchored": 10}
_SHARES = {"bootstrap": 1.0, "subsample": 0.632, "little_bags": 0.5, "anchored": 0.45, "none": 1.0}
_FINEST_DEPTH = 16


@dataclass(frozen=True)
class Settings:
    """Everything but the data that decides a forest. Refits reuse it whole."""

    n_estimators: int
    max_features: int
    min_samples_leaf: int
    min_samples_split: int
    max_depth: int | None
    criterion: str
    splitter: str
    n_splits: int
    sampling: str
    sample_share: float
    group_size: int
    honest: bool
    bias_correction: bool
    seed: int

    @property
    def blind(self) -> bool:
        """Whether splits ignore the data."""
        return self.splitter in ("centered", "uniform")

    @property
    def n_steps(self) -> int:
        """The even steps across a feature's range that a blind splitter cuts at, or 0."""
        if not self.blind:
            return 0
        centred_depth = self.max_depth if self.splitter == "centered" else None
        return 2 ** min(centred_depth or _FINEST_DEPTH, _FINEST_DEPTH)

    @property
    def leaves_rows_out(self) -> bool:
        return self.sample_share < 1 or self.sampling == "bootstrap"

    def n_draws(self, n_units: int) -> int:
        return max(1, int(self.sample_share * n_units + 1e-6))

    def most_leaves(self, n_rows_drawn: int) -> int:
        by_depth = 2 ** min(62 if self.max_depth is None else self.max_depth, 62)
        return by_depth if self.blind else min(by_depth, n_rows_drawn // self.min_samples_leaf + 1)

    def can_draw_from(self, n_units: int) -> bool:
        return self.n_draws(n_units) <= _most_draws(self.sampling, self.group_size, n_units)


def _most_draws(sampling: str, group_size: int, n_units: int) -> int:
    most = {"matched": n_units // group_size, "little_bags": n_units // 2, "anchored": n_units - 1}
    return most.get(sampling, n_units)


def _default_leaf(task: str, n_rows: int, n_features: int, honest: bool) -> int:
    # The smallest leaves are the most accurate, but on a large table they cost much memory.
    by_size = max(1, int(math.sqrt(n_rows) / 80))
    if n_features == 1:  # single-row leaves would put about three rows behind a prediction
        by_size = max(by_size, min(5, n_rows // 60))
    by_task = 10 if task == "survival" else 3 if honest else 1
    return max(by_size, min(by_task, n_rows // (24 if honest else 12)))  # a tiny table still splits


def _max_features(value: Any, n_features: int) -> int:
    if value is None:
        # With one or two candidates, too many splits fall on a feature with nothing to add.
        return max((n_features + 1) // 2, min(n_features, 3))
    if isinstance(value, str):
        checks.one_of("max_features", value, ("sqrt",))
        return math.isqrt(n_features)
    return checks.count_or_share("max_features", value, n_features, "features")


def _group_size(sampling: str, value: int | None) -> int:
    if value is None:
        return _GROUP_SIZES.get(sampling, 1)
    if sampling not in _GROUP_SIZES:
        raise InputError(f"group_size needs sampling to be one of {checks.listed(_GROUP_SIZES)}.")
    return checks.integer("group_size", value, 2, limits.TREES)


def _sample_share(sampling: str, group_size: int, value: Any, n_units: int, units: str) -> float:
    needed = group_size if sampling == "matched" else 2
    if n_units < needed:
        raise InputError(f"sampling={sampling!r} needs at least {needed} {units}, not {n_units}.")
    if value is None:
        return _SHARES.get(sampling, MATCHED_SHARE / group_size)
    count = checks.count_or_share("max_samples", value, n_units, units)
    most = _most_draws(sampling, group_size, n_units)
    if count > most:
        raise InputError(
            f"max_samples={value!r} is too large: sampling={sampling!r} gives a tree at most "
            f"{most:,} of the {n_units:,} {units}. Lower it, or use sampling='subsample'."
        )
    if sampling == "none" and count < n_units:
        raise InputError("sampling='none' uses every row. Drop max_samples, or use 'subsample'.")
    return count / n_units if checks.is_integer(value) else float(value)


def resolve(
    options: dict[str, Any], task: str, n_rows: int, n_clusters: int | None, n_features: int
) -> Settings:
    """Check `fit`'s options against each other and the table."""
    sampling, splitter = options["sampling"], options["splitter"]
    checks.one_of("sampling", sampling, SAMPLINGS)
    checks.one_of("splitter", splitter, SPLITTERS)
    criterion = CRITERIA[task][0] if options["criterion"] is None else options["criterion"]
    checks.one_of(f"For {task}, criterion", criterion, CRITERIA[task])
    honest = checks.flag("honest", options["honest"])

    def count(name: str, least: int, default: Any) -> Any:
        return default if options[name] is None else checks.integer(name, options[name], least)

    group_size = _group_size(sampling, options["group_size"])
    units = (n_rows, "rows") if n_clusters is None else (n_clusters, "clusters")
    settings = Settings(
        n_estimators=checks.integer("n_estimators", options["n_estimators"], 1, limits.TREES),
        max_features=_max_features(options["max_features"], n_features),
        min_samples_leaf=count(
            "min_samples_leaf", 1, _default_leaf(task, n_rows, n_features, honest)
        ),
        min_samples_split=count("min_samples_split", 2, 2),
        max_depth=count("max_depth", 0, None),
        criterion=criterion,
        splitter=splitter,
        n_splits=count("n_splits", 1, 1),
        sampling=sampling,
        sample_share=_sample_share(sampling, group_size, options["max_samples"], *units),
        group_size=group_size,
        honest=honest,
        bias_correction=checks.flag("bias_correction", options["bias_correction"]),
        seed=checks.seed(options["seed"]),
    )
    if honest and settings.n_draws(units[0]) < 2:
        raise InputError(
            f"honest=True halves a tree's sample, but a tree draws 1 of the {units[0]} {units[1]}. "
            "Drop it, or use sampling='subsample' with a larger max_samples."
        )
    if settings.blind:
        settings = _with_blind_depth(settings, options, n_rows)
    if options["n_splits"] is not None and splitter != "random":
        raise InputError("n_splits is the number of random cuts, so it needs splitter='random'.")
    if settings.bias_correction and task != "regression":
        raise InputError(f"bias_correction is for regression, but the task is {task}. Drop it.")
    if settings.bias_correction and not settings.leaves_rows_out:
        raise InputError("bias_correction needs out-of-bag rows. Use sampling='matched'.")
    n_leaves = settings.n_estimators * settings.most_leaves(settings.n_draws(n_rows))
    fix = "Lower n_estimators or max_depth, or raise min_samples_leaf."
    limits.check(n_leaves, limits.LEAVES, "possible leaves", fix)
    return settings


def _with_blind_depth(settings: Settings, options: dict[str, Any], n_rows: int) -> Settings:
    for name in ("min_samples_leaf", "min_samples_split"):
        if options[name] is not None:
            raise InputError(
                f"splitter={settings.splitter!r} ignores the data, so {name} cannot apply. "
                "Set the size of the cells with max_depth."
            )
    by_size = max(1, int(math.log2(settings.n_draws(n_rows))) - 1)
    depth = min(by_size, _FINEST_DEPTH) if settings.max_depth is None else settings.max_depth
    checks.integer(f"With splitter={settings.splitter!r}, max_depth", depth, 0, limits.BLIND_DEPTH)
    return replace(settings, max_depth=depth, min_samples_leaf=1)
