"""Which of two forests predicts better, and how sure that is."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_rfvar import checks, limits
from polars_rfvar.arrays import Floats
from polars_rfvar.correction.constants import few_units
from polars_rfvar.data import frames
from polars_rfvar.data.dataset import count_units
from polars_rfvar.data.labelled import read_clusters
from polars_rfvar.data.sources import Source
from polars_rfvar.errors import InputError, TooFewRowsError
from polars_rfvar.fitting.rows import (
    code_held_out_rows,
    refuse_repeats,
)
from polars_rfvar.fitting.training import on_training_rows
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.inference import resampling
from polars_rfvar.inference.intervals import FOUR_COLUMNS, normal_interval
from polars_rfvar.jobs.estimates import joined, out_of_bag_estimate
from polars_rfvar.jobs.scoring import scoring_of
from polars_rfvar.jobs.shapes import TableJob, floats
from polars_rfvar.model.settings import SEEDS
from polars_rfvar.options import Takes, about, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks.estimand import Estimand, in_full
from polars_rfvar.tasks.task import Task
from polars_rfvar.verbs.arguments import Level, Threaded
from polars_rfvar.verbs.declare import verb
from polars_rfvar.verbs.predicting import predict_se
from polars_rfvar.verbs.statistics import by_term

_OWN = "__rf_"
_NO_WEIGHT = 1e-12  # of a row that a resample leaves out. It stays, so that a measure's times do

# Out of bag, a row also trains the estimates for the others. Where the forests differ only by their
# noise, that adds this share to the variance of the difference.
_FROM_TRAINING = 0.6


class _Contestant:
    """A forest's estimates for a frame's labelled rows, which are worked out once."""

    def __init__(
        self,
        forest: Forest,
        frame: pl.DataFrame,
        weights: str | None,
        oob: bool | None,
        workers: Workers,
    ) -> None:
        model = model_of(forest)
        n_cells = frame.height * model.task.estimand.width
        limits.require_memory(100 * n_cells, f"{n_cells:,} estimates", "Compare on a sample.")
        self.forest, self.model, self.frame, self.workers = forest, model, frame, workers
        found = (
            None if oob is False else on_training_rows(model, frame, out_of_bag_estimate, workers)
        )
        self.training = joined(found) if found else None
        self.out_of_bag = bool(oob or self.training)
        data, seen = code_held_out_rows(model, frame, workers, weights, strict=True)
        refuse_repeats(seen and oob is None and not self.out_of_bag)
        data = self.training[0] if self.training and model.centring else data
        self.data, self._known = data.without_features(), dict[str, Floats]()

    def predict(self, estimand: Estimand) -> Floats:
        if (key := repr(estimand)) not in self._known:
            scoring = scoring_of(self.model, replace(estimand, keeps_all=True), self.workers)
            found = scoring.measure_rows(self.frame, lambda p: p.estimate[None], self.out_of_bag)
            self._known[key] = found[0, self.data.positions]
        return self._known[key]

    @cached_property
    def estimate(self) -> Floats:
        """What `summary()` or `evaluate` measures."""
        model, estimate = self.model, self.predict(self.model.task.estimand)
        estimate = model.within_bounds(estimate) if model.correction else estimate
        if self.training is None:
            return estimate
        by_position = np.full((self.frame.height, estimate.shape[1]), np.nan)
        by_position[self.data.positions] = estimate  # for the rows that training left out
        by_position[self.training[0].positions] = in_full(self.training[1])
        return by_position[self.data.positions]

    def with_errors(self) -> tuple[Floats, Floats]:
        """Return the usual estimates, and their errors if these rows made them."""
        threads = self.workers.n_threads
        found = predict_se(
            self.frame, self.forest, oob=self.out_of_bag, prefix=_OWN, n_jobs=threads
        )
        estimate, error = (
            found.select(f"^{_OWN}{stem}.*$").to_numpy() for stem in FOUR_COLUMNS[:2]
        )
        return estimate, error * self.out_of_bag

    def measurer(self, positions: np.ndarray, other: Task) -> Callable[[Floats], Floats]:
        """Return what measures some of the frame's rows, each counted so many times."""
        kept = np.isin(self.data.positions, positions)
        data, estimate = self.data.take(kept), self.estimate[kept]
        places = np.searchsorted(positions, data.positions)
        task = self.model.task.measured_like(other)

        def measure(counts: Floats) -> Floats:
            weighted = replace(data, weight=data.row_weights * counts[places])
            found = task.measures(weighted, estimate, lambda e: self.predict(e)[kept])
            return np.array(list(found.values()), np.float64)

        return measure


def _share_of_noise(both: list[_Contestant]) -> float:
    """How much of the gap between the estimates comes from the chance of these rows."""
    if not any(own.out_of_bag for own in both):
        return 0.0
    if not all(own.model.correction or own.model.settings.has_errors for own in both):
        return 1.0
    (first, one), (second, two) = (own.with_errors() for own in both)
    noise, gap = (np.nansum(part**2, axis=0) for part in (np.hypot(one, two), first - second))
    return float(np.mean(noise / np.maximum(np.maximum(gap, noise), 1e-300)))


@dataclass(frozen=True)
class Compare(Level, Threaded):
    forest: Forest
    other_forest: Forest = field(metadata=about("The one that is subtracted.", Takes.FOREST))
    _: KW_ONLY
    cluster: str | None = option(None, "By default, either forest's own.", Takes.COLUMNS)
    oob: bool | None = option(None, "By default, only a forest's training frame is out of bag.")
    n_resamples: int = option(400, "Of the rows or clusters.", check=within(2, limits.RESAMPLES))
    seed: int = option(0, "It governs every resample.", check=SEEDS)


@verb(Compare)
def compare(call: Compare, workers: Workers) -> TableJob[pl.DataFrame]:
    """Return `term` and the four columns for each measure of `forest` less that of `other_forest`.

    Both are scored on the same rows: out of bag on their training frame, or on a test set.
    """
    forests = call.forest, call.other_forest
    first, second = map(model_of, forests)
    if first.task.outcome != second.task.outcome:
        raise InputError(
            f"compare needs forests of the same outcome, but one has {first.task.outcome} and the "
            f"other {second.task.outcome}."
        )
    weights = first.roles.weights or second.roles.weights
    cluster = call.cluster or first.roles.cluster or second.roles.cluster
    inputs = list(
        dict.fromkeys([*first.roles.names, *second.roles.names, *checks.as_list(cluster)])
    )

    def run(given: Source) -> pl.DataFrame:
        present = frames.names_of(given)
        checks.require_columns(
            first.roles.feature_names + second.roles.feature_names, present, "feature"
        )
        checks.require_columns(checks.as_list(call.cluster), present, "cluster")
        checks.require_columns(first.task.columns, present, "target")
        frame = frames.in_any_order(given, sorted(name for name in inputs if name in present))
        with checks.gathered() as notes:
            both = [_Contestant(own, frame, weights, call.oob, workers) for own in forests]
            if first.centring:  # or each would be judged against an outcome of its own
                both[1].data = both[0].data
            widening = 1 + _FROM_TRAINING * _share_of_noise(both)
            scored = [own.data.positions[~np.isnan(own.estimate[:, 0])] for own in both]
        for note in {note.message: note for note in notes}.values():
            checks.warn(note.message, note.category)
        positions, clusters = np.intersect1d(scored[0], scored[1]), None
        if cluster in present:
            clusters = read_clusters(frame[positions], str(cluster))
        elif cluster:
            checks.warn(f"There is no column {cluster!r}, so the rows count as independent.")
        if len(positions) < 2 or (n_units := count_units(len(positions), clusters)) < 2:
            raise TooFewRowsError("compare needs at least 2 rows or clusters that both can score.")
        one, two = both[0].measurer(positions, second.task), both[1].measurer(positions, first.task)

        def difference(rows: np.ndarray) -> Floats:
            counts = np.maximum(np.bincount(rows, minlength=len(positions)), _NO_WEIGHT)
            return one(counts) - two(counts)

        estimate = difference(np.arange(len(positions)))
        plan = resampling.Plan(
            "bootstrap", len(positions), clusters, call.n_resamples, 0, call.seed
        )
        replicates = resampling.replicate(lambda draw: difference(draw.rows), plan, workers.here())
        std_error = (
            resampling.spread_about(np.array(replicates), None)
            * (widening * few_units(n_units)) ** 0.5
        )
        # Rows on which the two disagree may be too rare to have turned up.
        is_counted = np.isin(first.task.measure_names(), first.task.counted_measures)
        std_error = np.hypot(std_error, (is_counted & (first is not second)) / len(positions))
        return by_term(
            first.task.measure_names(), normal_interval(estimate, std_error, call.conf_level)
        )

    return TableJob(inputs, {"term": pl.String} | floats(FOUR_COLUMNS), run)
