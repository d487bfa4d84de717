"""Fit a table of any length: whole or, if it is too long to hold, in shards."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_rfvar.data import labelled
from polars_rfvar.data.dealing import Deal, Dealer, most_copies
from polars_rfvar.data.reader import FeatureChoice
from polars_rfvar.data.sources import Lotted, Source
from polars_rfvar.data.spool import LocalSource
from polars_rfvar.data.survey import Surroundings, Survey
from polars_rfvar.fitting.combining import combine
from polars_rfvar.fitting.pipeline import FitOptions, Recipes, fit_model
from polars_rfvar.fitting.rows import require_room
from polars_rfvar.fitting.shards import Pattern, Positions, mean_noise
from polars_rfvar.model.bags import Sharding
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import Workers, one_blas_thread
from polars_rfvar.tasks import Target

_MOST_ROWS, _LEAST_ROWS, _MOST_CELLS = 2**20, 100_000, 50_000_000  # of a shard, by default
_CLUSTERS, _LARGEST_CLUSTERS = 100, 25  # that it must have room for


@dataclass(frozen=True)
class _Fit:
    options: FitOptions  # with `shard_rows` settled
    target: Target
    features: list[str]

    def _whole(
        self, frame: pl.DataFrame, workers: Workers, around: Surroundings | None = None
    ) -> tuple[Model, Recipes]:
        with one_blas_thread():
            return fit_model(frame, self.target, self.features, self.options, workers, around)

    def table(self, frame: pl.DataFrame, workers: Workers) -> Model:
        return self._whole(frame, workers)[0]

    def only_shard(self, _: int, frame: pl.DataFrame, at: Positions, workers: Workers) -> Model:
        (bag,) = (model := self.table(frame, workers)).bags
        placed = bag if at is None else replace(bag, positions=at[bag.positions])
        return replace(model, bags=(placed,))

    def first_shard(
        self,
        sharding: Sharding,
        around: Surroundings,
        _: int,
        frame: pl.DataFrame,
        at: Positions,
        workers: Workers,
    ) -> Pattern:
        model, recipes = self._whole(frame, workers, around)
        bare = replace(model.without_plain_trees(), sharding=sharding)
        return Pattern(bare, recipes, mean_noise(model.stages[0]), len(sharding.deal.stops))


def _surveyed(table: Lotted, dealer: Dealer, as_labels: list[str]) -> Survey:
    survey = Survey(dealer, as_labels).joined(table.survey(partial(Survey.of, dealer, as_labels)))
    gapped = [name for name in dealer.outcomes if name in survey.gapped]
    labelled.require_an_outcome(survey.n_known, gapped)
    labelled.require_some_weight(str(dealer.weights), float(survey.counts.max()))
    labelled.warn_of_missing(survey.n_missing, gapped)
    return survey


def _with_room_for_clusters(most: int, counts: np.ndarray) -> int:
    usual = counts.sum() // np.count_nonzero(counts)
    return int(max(most, _CLUSTERS * usual, _LARGEST_CLUSTERS * counts.max()))


def _held_here(source: Source) -> pl.Schema | None:
    return source.collect_schema() if isinstance(source, LocalSource) else None


def _in_shards(source: Source, fit: _Fit, most: int, workers: Workers) -> Model:
    options = fit.options
    outcomes = [name for name, _ in options.outcome_roles(fit.target)]
    dealer = Dealer(
        fit.features, outcomes, options.weights, options.cluster, options.seed, most_copies(most)
    )
    with source.lotted(dealer) as table:
        survey = _surveyed(table, dealer, options.labelled_columns(fit.target))
        most = options.shard_rows or _with_room_for_clusters(most, survey.counts)
        require_room(min(most, int(survey.counts.sum())), dealer.names, _held_here(source))
        deal = Deal.of(survey.counts, *survey.lots_to_move(options.timed_columns(fit.target)), most)
        fit = replace(fit, options=replace(options, shard_rows=most))
        each = partial(table.map, deal=deal, shards=range(len(deal.stops)), workers=workers)
        if len(deal.stops) == 1:
            (model,) = each(fit.only_shard, label="")
        else:
            around = survey.surroundings()
            sharding = Sharding(deal, dealer.most_copies, around.largest_weight, ())
            (pattern,) = each(partial(fit.first_shard, sharding, around), shards=range(1), label="")
            model = combine(pattern, each, workers)
    return replace(model, report=model.report | {"n_missing_target": survey.n_missing})


def fit_source(
    source: Source, target: Target, features: FeatureChoice, options: FitOptions, workers: Workers
) -> Model:
    names, needed = options.training_columns(source.collect_schema(), target, features)
    most = options.shard_rows or min(max(_MOST_CELLS // len(names), _LEAST_ROWS), _MOST_ROWS)
    if source.height > most:
        return _in_shards(source, _Fit(options, target, names), most, workers)
    require_room(source.height, needed, _held_here(source))
    fit = _Fit(replace(options, shard_rows=most), target, names)
    return source.apply(fit.table, needed, workers)
