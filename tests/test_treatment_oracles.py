"""Given grf's centring and effects, the scores and all that is made of them equal grf's."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from polars_rfvar.tasks.effects.scores import Scored, student


@pytest.fixture(params=["plain", "clusters_weights", "continuous"])
def oracle(request):
    found = json.loads((Path(__file__).parent / f"oracles/causal_{request.param}.json").read_text())
    y, w, m, e, effect = (np.array(found[k]) for k in ("Y", "W", "Y_hat", "W_hat", "tau_hat"))
    variance, weight = np.array(found.get("V_hat", e * (1 - e))), found["weight"] or [1.0] * len(y)
    clusters = found["cluster"] and np.array(found["cluster"])
    return found, Scored(y - m, w - e, e, variance, np.array(weight), effect, clusters)


def assert_equals(ours, theirs):
    assert_allclose(ours.estimate, theirs["estimate"], rtol=1e-9)
    assert_allclose(ours.std_error, theirs["std_error"], rtol=1e-9)


def test_scores_and_averages(oracle):
    found, rows = oracle
    assert_allclose(rows.scores, found["scores"], rtol=1e-9)
    for among, theirs in found["ate"].items():
        assert_equals(rows.average(among), theirs)
    group = rows.take(np.flatnonzero(np.array(found["X"])[:, 0] > 0.5))
    assert_equals(group.average("all"), found["ate_x0_above_half"])


def test_projection(oracle):
    found, rows = oracle
    columns = np.insert(np.array(found["X"])[:, :2], 0, 1, axis=1)
    assert_equals(ours := rows.projection(columns), found["blp"]["HC3"])
    p_values = 2 * student().stdtr(len(columns) - 3, -np.abs(ours.estimate / ours.std_error))
    assert_allclose(p_values, found["blp"]["HC3"]["p_value"], rtol=1e-9)
    assert_equals(rows.regress(rows.scores, columns, leave_out=False), found["blp"]["HC1"])
    if "V_hat" not in found:
        assert_equals(rows.projection(columns, "overlap"), found["blp_overlap"])


def test_calibration(oracle):
    found, rows = oracle
    assert_equals(ours := rows.calibration(), found["calibration"])
    p_values = student().stdtr(len(rows.u) - 2, -ours.estimate / ours.std_error)
    assert_allclose(p_values, found["calibration"]["p_value"], rtol=1e-9)
    shifted = replace(rows, effect=rows.effect + 5).calibration()
    assert_allclose(np.array(shifted)[:, 1], np.array(ours)[:, 1])


def test_ranking_with_ties(oracle):
    found, rows = oracle
    autoc, qini = found["rate"]["AUTOC"], found["rate"]["QINI"]
    ours = rows.ranking(np.array(found["priority"]), np.array(autoc["q"]))
    assert_allclose(
        ours, [autoc["estimate"], qini["estimate"], *autoc["toc"]], rtol=1e-9, atol=1e-12
    )
