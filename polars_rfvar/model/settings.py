"""The options that shape a forest, checked and with every default filled in."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from polars_rfvar import checks, limits
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.model.roles import Roles
from polars_rfvar.options import Options, option, within

Splitter = Literal["best", "random", "centered", "uniform"]
SEEDS = within(0, 2**64 - 1)
MATCHED_SHARE = 0.9  # of the units, over a whole group; the rest calibrate the standard errors
_GROUP_SIZES = {"matched": 2, "little_bags": 2, "anchored": 10}
_SHARES = {"bootstrap": 1.0, "subsample": 0.632, "little_bags": 0.5, "anchored": 0.45, "none": 1.0}
_FINEST_DEPTH = 16
_ROWS_FOR_FEWEST_TREES = 50_000


@dataclass(frozen=True, kw_only=True)
class ForestOptions(Options):
    """A stored forest that predates an option opens with that option's default."""

    n_estimators: int | None = option(
        None,
        "The number of plain trees. By default 500. Beside a correction, which makes the estimate, "
        "it falls from there to 100 as the rows go from 12,500 to 50,000.",
        check=within(1, limits.TREES),
    )
    max_features: int | float | Literal["sqrt"] | None = option(
        None, "The features tried at a split: a count or a fraction. By default half, at least 3."
    )
    min_samples_leaf: int | None = option(
        None,
        "By default 1 up to 25,000 rows, and then the square root of the rows over 80. It is "
        "larger for survival, for honest trees and for a single feature.",
        check=within(1),
    )
    min_samples_split: int | None = option(None, "The smallest node to split.", check=within(2))
    max_depth: int | None = option(None, "The most splits on a path.", check=within(0))
    criterion: Literal["squared_error", "gini", "entropy", "logrank"] | None = option(
        None, "What a split lowers. By default, the task's usual one."
    )
    splitter: Splitter = option("best", 'How to cut. `"centered"` and `"uniform"` ignore the data.')
    n_splits: int | None = option(None, "The random cuts tried on a feature.", check=within(1))
    sampling: Literal["matched", "bootstrap", "subsample", "little_bags", "anchored", "none"] = (
        option("matched", "How trees draw rows. It decides which standard errors are on offer.")
    )
    max_samples: int | float | None = option(
        None, "A tree's rows or clusters: a count or fraction."
    )
    group_size: int | None = option(
        None, "The trees in a matched, bagged or anchored group.", check=within(2, limits.TREES)
    )
    honest: bool = option(False, "Split with half of a tree's rows, and fill leaves with the rest.")
    bias_correction: bool | None = option(
        None,
        "Estimate by boosted stages that the fit tunes itself, with errors against the true value. "
        "By default it is on, unless `sampling`, `splitter`, `honest` or `max_samples=0.5` asks "
        "for a published forest. False is the plain forest.",
    )
    correction_min_leaf: int | None = option(
        None,
        "The smallest leaf in the correction's trees. By default `min_samples_leaf` if that is "
        "given, or else 1.",
        check=within(1),
    )
    shard_rows: int | None = option(
        None,
        "The most rows held at once. A longer table is fitted in shards. By default 1,048,576, or "
        "fewer for a wide table, or more if clusters are large.",
        check=within(20, 2**62),
    )
    seed: int = option(0, "It governs every sample, cut and shuffle.", check=SEEDS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size is not None and self.sampling not in _GROUP_SIZES:
            raise InputError(
                f"group_size needs sampling to be one of {checks.listed(_GROUP_SIZES)}."
            )
        if self.n_splits is not None and self.splitter != "random":
            raise InputError(
                "n_splits is the number of random cuts, so it needs splitter='random'."
            )

    @property
    def blind(self) -> bool:
        """Whether splits ignore the data."""
        return self.splitter in ("centered", "uniform")

    @property
    def trees_a_group(self) -> int:
        return self.group_size or _GROUP_SIZES.get(self.sampling, 1)

    def most_draws(self, n_units: int) -> int:
        halves = {"matched": n_units // self.trees_a_group, "little_bags": n_units // 2}
        return (halves | {"anchored": n_units - 1}).get(self.sampling, n_units)


@dataclass(frozen=True, kw_only=True)
class Settings(ForestOptions):
    """The options, with those that depend on the table filled in. Refits reuse them whole."""

    n_estimators: int
    max_features: Annotated[int, Meta(ge=1)]
    min_samples_leaf: int
    max_samples: Annotated[float, Meta(gt=0, le=1)]
    bias_correction: bool

    def check_against(self, roles: Roles, n_units: int) -> None:
        """Refuse settings that a fit, or a refit of a stored forest, could not follow."""
        checks.one_of(f"For {roles.task.name}, criterion", self.criterion, roles.task.criteria)
        checks.count_or_share("max_features", self.max_features, len(roles.features), "features")
        if self.blind:
            name = f"With splitter={self.splitter!r}, max_depth"
            checks.integer(name, self.max_depth, 0, limits.BLIND_DEPTH)
            roles.require_ordered(f"splitter={self.splitter!r}")
        if self.bias_correction:
            roles.task.require("bias_correction")
            fix, most = "Merge the rare ones, or drop bias_correction.", limits.CORRECTED_CLASSES
            limits.check(len(roles.task.labels), most, "classes for bias_correction", fix)
        self.require_draws(n_units)

    def require_draws(self, n_units: int) -> None:
        if not self.can_draw_from(n_units):
            raise TooFewRowsError(
                f"{n_units} rows or clusters are too few for this sampling design."
            )

    @property
    def n_steps(self) -> int:
        """The even steps across a feature's range that a blind splitter cuts at, or 0."""
        if not self.blind:
            return 0
        centred_depth = self.max_depth if self.splitter == "centered" else None
        return 2 ** min(centred_depth or _FINEST_DEPTH, _FINEST_DEPTH)

    @property
    def leaves_rows_out(self) -> bool:
        return self.max_samples < 1 or self.sampling == "bootstrap"

    @property
    def has_errors(self) -> bool:
        """Whether there are trees enough, on different samples, for a standard error."""
        return self.leaves_rows_out and self.n_estimators >= max(2, self.trees_a_group)

    def n_draws(self, n_units: int) -> int:
        return max(1, int(self.max_samples * n_units + 1e-6))

    def most_leaves(self, n_rows_drawn: int) -> int:
        return most_leaves(n_rows_drawn, self.max_depth, self.min_samples_leaf, self.blind)

    def can_draw_from(self, n_units: int) -> bool:
        return self.n_draws(n_units) <= self.most_draws(n_units)


def most_leaves(n_rows_drawn: int, max_depth: int | None, least_leaf: int, blind: bool) -> int:
    by_depth = 2 ** min(62 if max_depth is None else max_depth, 62)
    return by_depth if blind else min(by_depth, n_rows_drawn // least_leaf + 1)


def _default_trees(n_rows: int, corrected: bool) -> int:
    return min(100 * math.ceil(_ROWS_FOR_FEWEST_TREES / n_rows), 500) if corrected else 500


def _default_leaf(roles: Roles, n_rows: int, honest: bool, corrected: bool) -> int:
    # The smallest leaves are the most accurate, but on a large table they cost much memory.
    by_size = max(1, int(math.sqrt(n_rows) / 80))
    if corrected:  # the plain trees no longer make the estimate
        by_size = max(by_size, min(n_rows // 4000, int(math.sqrt(n_rows) / 8)))
    if len(roles.features) == 1:  # single-row leaves would put about three rows behind a prediction
        by_size = max(by_size, min(5, n_rows // 60))
    by_task = max(roles.task.least_leaf, 3 if honest else 1)
    if roles.monotone and roles.weights:  # its trees count alike, so weights act only within leaves
        by_task = max(by_task, 10)
    return max(by_size, min(by_task, n_rows // (24 if honest else 12)))  # a tiny table still splits


def _max_features(value: Any, n_features: int) -> int:
    if value is None:
        # With one or two candidates, too many splits fall on a feature with nothing to add.
        return max((n_features + 1) // 2, min(n_features, 3))
    if isinstance(value, str):
        checks.one_of("max_features", value, ("sqrt",))
        return math.isqrt(n_features)
    return checks.count_or_share("max_features", value, n_features, "features")


def _sample_share(options: ForestOptions, n_units: int, units: str) -> float:
    sampling, group_size, value = options.sampling, options.trees_a_group, options.max_samples
    needed = group_size if sampling == "matched" else 2
    if n_units < needed:
        raise TooFewRowsError(
            f"sampling={sampling!r} needs at least {needed} {units}, not {n_units}."
        )
    if value is None:
        return _SHARES.get(sampling, MATCHED_SHARE / group_size)
    count = checks.count_or_share("max_samples", value, n_units, units)
    most = options.most_draws(n_units)
    if count > most:
        raise InputError(
            f"max_samples={value!r} is too large: sampling={sampling!r} gives a tree at most "
            f"{most:,} of the {n_units:,} {units}. Lower it, or use sampling='subsample'."
        )
    if sampling == "none" and count < n_units:
        raise InputError("sampling='none' uses every row. Drop max_samples, or use 'subsample'.")
    return count / n_units if checks.is_integer(value) else float(value)


def _blind_depth(options: ForestOptions, n_draws: int) -> int:
    for name in options.given(ForestOptions).keys() & {"min_samples_leaf", "min_samples_split"}:
        raise InputError(
            f"splitter={options.splitter!r} ignores the data, so {name} cannot apply. "
            "Set the size of the cells with max_depth."
        )
    by_size = min(max(1, int(math.log2(n_draws)) - 1), _FINEST_DEPTH)
    depth = by_size if options.max_depth is None else options.max_depth
    if depth <= limits.BLIND_DEPTH:  # or it is refused for that
        most = max(limits.BLIND_CELLS, limits.BLIND_CELLS_A_ROW * n_draws)
        fix = "Nearly all would be empty. Lower max_depth, or use kerf, which stores no trees."
        limits.check(2**depth, most, f"cells in a tree of {n_draws:,} rows", fix)
    return depth


def _require_room(settings: Settings, roles: Roles, n_draws: int) -> None:
    n_leaves, n_classes = settings.most_leaves(n_draws), len(roles.task.labels)
    n_steps = min(n_draws, n_leaves * n_classes) if n_classes else n_draws
    most = max((n_steps if s.counted_by else n_leaves) * s.width for s in roles.task.statistics)
    what, fix = "possible leaves, or values in them", "Lower n_estimators or max_samples."
    limits.check(most * settings.n_estimators, limits.STORED_ITEMS, what, fix)


def resolve(options: ForestOptions, roles: Roles, n_rows: int, n_units: int) -> Settings:
    """Fill in `fit`'s options, and check them against each other and the table."""
    units = "rows" if roles.cluster is None else "clusters"
    share, corrected = _sample_share(options, n_units, units), options.bias_correction
    if corrected is None:
        published = options.given(ForestOptions).keys() & {"sampling", "splitter", "honest"}
        corrected = roles.task.corrects_by_default(n_rows) and not published and share != 0.5
    filled: dict[str, Any] = {
        "n_estimators": options.n_estimators or _default_trees(n_rows, corrected),
        "bias_correction": corrected,
        "correction_min_leaf": options.correction_min_leaf or options.min_samples_leaf or 1,
        "max_features": _max_features(options.max_features, len(roles.features)),
        "min_samples_leaf": options.min_samples_leaf
        or _default_leaf(roles, n_rows, options.honest, corrected),
        "criterion": options.criterion or next(name for name in roles.task.criteria),
        "max_samples": share,
        "group_size": options.group_size or _GROUP_SIZES.get(options.sampling),
    }
    settings = Settings(**options.given(ForestOptions) | filled)
    if settings.honest and settings.n_draws(n_units) < 2:
        raise TooFewRowsError(
            f"honest=True halves a tree's sample, but a tree draws 1 of the {n_units} {units}. "
            "Drop it, or use sampling='subsample' with a larger max_samples."
        )
    if settings.blind and corrected:
        raise InputError(f"splitter={settings.splitter!r} ignores the data. Drop bias_correction.")
    if settings.blind:
        depth = _blind_depth(options, settings.n_draws(n_rows))
        settings = replace(settings, max_depth=depth, min_samples_leaf=1)
    settings.check_against(roles, n_units)
    _require_room(settings, roles, settings.n_draws(n_rows))
    n_leaves = settings.n_estimators * settings.most_leaves(settings.n_draws(n_rows))
    fix = "Lower n_estimators or max_depth, or raise min_samples_leaf."
    limits.check(n_leaves, limits.LEAVES, "possible leaves", fix)
    return settings
