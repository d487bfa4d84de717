"""The job that says how unusual each row is."""

import numpy as np
import polars as pl

from polars_rfvar.data.features import is_present, values_of
from polars_rfvar.data.frames import as_lists
from polars_rfvar.errors import InputError
from polars_rfvar.jobs.shapes import RowJob
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import Workers, ranges
from polars_rfvar.profiles.surprise import Column, feature_scores, share_below

_CELLS_A_BLOCK = 2**19
_NOVEL = 0.95


class Novelty(RowJob):
    reads_plain_trees = False

    def __init__(self, model: Model, workers: Workers) -> None:
        if model.profile is None:
            raise InputError(
                "This forest was saved without the profile that novelty needs. Refit it."
            )
        self.features, self.profile, self.workers = model.roles.features, model.profile, workers
        self.inputs = model.roles.feature_names
        self.schema = {"novelty": pl.Float64(), "novel_features": pl.List(pl.String)}

    def __call__(self, batch: pl.DataFrame) -> list[pl.Series]:
        given = [(feature, values_of(batch, feature.name)) for feature in self.features]
        read = [(f.numbers(series), f.n_codes, is_present(series)) for f, series in given]

        def score(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            columns = [Column.of(numbers[rows], n, present[rows]) for numbers, n, present in read]
            scores = feature_scores(self.profile, columns).T
            shares = share_below(self.profile, scores.max(axis=1))
            scores = scores[is_novel := shares > _NOVEL]
            order, counts = np.argsort(-scores, axis=1, kind="stable"), np.zeros(len(shares), int)
            named = share_below(self.profile, np.take_along_axis(scores, order, 1)) > _NOVEL
            counts[is_novel] = named.sum(axis=1)
            return shares, counts, order[named]

        blocks = ranges(batch.height, max(_CELLS_A_BLOCK // len(read), 1024)) or [slice(0)]
        shares, counts, names = map(
            np.concatenate, zip(*self.workers.map(score, blocks), strict=True)
        )
        lists = as_lists(counts, pl.Series(self.inputs).gather(names))
        return [pl.Series("novelty", shares), lists.alias("novel_features")]
