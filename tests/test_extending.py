"""The recipes of `docs/architecture.md` work: another task."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar import tasks
from polars_rfvar.tasks.estimand import Estimand
from polars_rfvar.tasks.leaves import VALUE
from polars_rfvar.tasks.regression import Regression

import reference
from conftest import connect, numeric, same


class Quotient(Estimand):
    def link(self, means):
        top, bottom = means.T
        gradient = np.stack([1 / bottom, -top / bottom**2], axis=1)
        return (top / bottom)[:, None], gradient[:, :, None]


@dataclass(frozen=True)
class Rate(Regression):
    """The mean of the target over the mean of `exposure`: a ratio of two leaf statistics."""

    offers, node_schema = (), {"below": pl.Float64}
    statistics = (VALUE._replace(width=2),)

    @classmethod
    def learn(cls, asked, rows):
        return cls(asked.target)

    @property
    def columns(self):
        return [self.target, "exposure"]

    def read(self, rows):
        return np.stack([rows[self.target], rows["exposure"]])

    def settled(self, data, hashes):
        return self, data.outcome

    def response(self, data):
        return (data.outcome[0] / data.outcome[1])[:, None]

    @cached_property
    def estimand(self):
        return Quotient(centres=(0.0, 0.0), units=(1.0, 1.0))

    def residuals(self, data, estimate):
        return None

    def describe_leaves(self, leaves):
        top, bottom = leaves["value"].reshape(-1, 2).T
        return {"value": pl.Series(top), "below": pl.Series(bottom)}

    def measure_names(self, complete=True):
        return ["rmse"]

    def measure(self, data, estimate, predict):
        return [np.nanmean((self.response(data) - estimate) ** 2) ** 0.5]


def test_a_task_with_a_gradient_gets_errors_storage_and_sql(monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", {"rate": Rate})
    monkeypatch.setattr(rfv.storage.header, "TASKS", tasks.TASKS)
    rows = numeric(300).with_columns(exposure=pl.col("x3").exp() + 1)
    rows, new = rows.with_columns(y=pl.col("y") * pl.col("exposure")), rows[:6]
    forest = rfv.Forest.from_arrow(rows.rf.fit("y", n_estimators=60, min_samples_leaf=5).to_arrow())
    top, bottom = (reference.leaf_field(forest, new, name) for name in ("value", "below"))
    rate = top.mean(axis=0) / bottom.mean(axis=0)
    linear = (top - rate * bottom) / bottom.mean(axis=0)
    scored = new.rf.predict_se(forest, calibrate=False)
    assert_allclose(scored["estimate"], rate)
    assert_allclose(scored["variance"], [reference.matched(e, None, 2) for e in linear.T])
    assert_allclose(rows.rf.error_curve(forest)["rmse"][-1], forest.summary()["rmse"][0])
    con = connect(forest, t=new)
    assert same(con.sql("FROM rf_average('m', 't')").pl(), new.rf.average(forest))
