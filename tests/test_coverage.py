"""Each task's intervals hold as often as they say, and would not at half or twice the width."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar.inference.variance import Estimator

from conftest import ONE_OUTPUT, as_task, numeric

pytestmark = pytest.mark.slow

POINTS = numeric(120, seed=999)
OUTPUTS = [*ONE_OUTPUT.items(), ("survival", {}), ("several targets", {"label": "y"})]


def draw(task, seed):
    """A moderate signal. Follow-up has a fixed end, as the restricted mean's error assumes."""
    rows = numeric(300, seed).with_columns(pl.col("y") - pl.col("x0") - pl.col("x1") / 2)
    rows, options = as_task(rows, task)
    if "event" in options:
        event = pl.col("event").cast(int) * (pl.col("y") < 1.5)
        rows = rows.with_columns(
            pl.col("y").clip(0, 1.5), pl.col("^entry$").clip(0, 1), event=event
        )
    return rows, options


@cache
def forests(task):
    sets = (draw(task, seed) for seed in range(50))
    return [
        rfv.fit(
            rows, bias_correction=False, **{"target": "y"} | options, n_estimators=300, seed=seed
        )
        for seed, (rows, options) in enumerate(sets)
    ]


def is_calibrated(task, pick):
    """Judge the coverage of the mean estimate, and the standard error against the true one."""
    scored = np.array([POINTS.rf.predict_se(forest, **pick)[:, -4:] for forest in forests(task)])
    estimate, error, low, high = scored.transpose(2, 0, 1)
    coverage = np.mean((low <= estimate.mean(axis=0)) & (estimate.mean(axis=0) <= high))
    ratio = error.mean() / estimate.std(axis=0, ddof=1).mean()
    return 0.91 < coverage < 0.99, 0.85 < ratio < 1.25


@pytest.mark.parametrize(("task", "pick"), OUTPUTS, ids=str)
def test_intervals_cover(task, pick):
    assert is_calibrated(task, pick) == (True, True)


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize(("task", "pick"), OUTPUTS, ids=str)
def test_that_test_would_notice_wrong_errors(task, pick, factor, monkeypatch):
    of_points = Estimator.of_points
    monkeypatch.setattr(Estimator, "of_points", lambda *given: of_points(*given) * factor**2)
    assert is_calibrated(task, pick) == (False, False)


def test_every_task_is_covered():
    assert {type(forests(task)[0]._model.task) for task in ONE_OUTPUT} == set(
        rfv.tasks.TASKS.values()
    )
