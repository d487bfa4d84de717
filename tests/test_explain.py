"""Shapley contributions: exact, whole, and with intervals that hold the truth."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv
from polars_rfvar import limits
from polars_rfvar.jobs import explanations

import reference
from conftest import as_task, mixed, numeric, same

FEATURES = ["x0", "x1", "colour", "flag"]


def matrix(result, column="estimate"):
    return result[column].to_numpy().reshape(result["row"].n_unique(), -1)


def brute_force(forest, rows, stages):
    """Return (trees, rows, terms)."""
    trees = pl.DataFrame(forest.nodes).filter(pl.col("stage").is_in(stages))
    return np.array(
        [
            [reference.shapley(nodes, row, forest.features) for row in rows.to_dicts()]
            for nodes in (tree.to_dicts() for tree in trees.partition_by("stage", "tree"))
        ]
    )


def assert_adds_up(rows, forest, **options):
    totals = rows.rf.explain(forest, **options).group_by("row", maintain_order=True)
    totals = totals.agg(pl.col("^estimate.*$").sum()).drop("row")
    options.pop("top_k", None)
    assert_allclose(totals, rows.rf.predict(forest, **options).select(totals.columns), atol=1e-9)


@pytest.fixture
def unmended(monkeypatch):
    """Without the last rule, which would make any terms add up."""
    monkeypatch.setattr(explanations, "adding_up_to", lambda prediction, parts: parts)


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from(["matched", "bootstrap", "none"]), st.integers(0, 8))
def test_plain_trees_equal_a_brute_force_sum(seed, sampling, depth):
    options = {"sampling": sampling, "max_depth": depth, "bias_correction": False}
    forest, rows = mixed(80, seed).rf.fit("y", FEATURES, n_estimators=4, **options), mixed(3, 100)
    expected = brute_force(forest, rows, [0]).mean(axis=0)
    assert_allclose(matrix(rows.rf.explain(forest)), expected, atol=1e-12)


def test_weighted_trees_count_as_they_do_in_the_prediction(train, new, unmended):
    rows = train[:100].with_columns(w=pl.col("x0").exp())
    forest = rows.rf.fit("y", FEATURES, weights="w", n_estimators=4, bias_correction=False)
    each, weights = (
        brute_force(forest, new[:3], [0]),
        reference.leaf_field(forest, new[:3], "weight"),
    )
    found = matrix(new[:3].rf.explain(forest))
    assert_allclose(found[:, 0], each[:, :, 0].mean(axis=0))
    assert_allclose(found[:, 1:], np.einsum("tr,trf->rf", weights / weights.sum(0), each[:, :, 1:]))


@pytest.mark.parametrize("task", ["regression", "two classes"])
def test_a_committee_equals_a_brute_force_sum_on_its_own_scale(task):
    rows = mixed(150).with_columns(pl.col("y") + 4 * pl.col("x0") * pl.col("flag"))
    rows, new = as_task(rows, task)[0], mixed(2, 3)
    forest = rows.rf.fit("y", FEATURES, n_estimators=2, max_depth=2)
    correction, model = forest._model.correction, forest._model
    sums = brute_force(forest, new, range(1, 1 + correction.n_stages[0])).sum(axis=0) / 10
    if task == "regression":
        sums[:, 0] += model.task.centre
        assert_allclose(matrix(new.rf.explain(forest)), sums, atol=1e-12)
        return
    start, end = (1 / (1 + np.exp(-odds)) for odds in (sums[:, 0], sums.sum(axis=1)))
    sums *= ((end - start) / sums[:, 1:].sum(axis=1))[:, None]
    sums[:, 0] = start
    assert_allclose(matrix(new.rf.explain(forest, label=model.task.labels[1])), sums, atol=1e-6)


def test_very_deep_trees_add_up_unaided(unmended):
    """Each split peels off one row, on a feature of its own."""
    rows = pl.DataFrame(np.eye(150)).with_columns(y=np.arange(150.0) ** 2 / 1000)
    forest = rows.rf.fit("y", n_estimators=1, sampling="none", max_features=1.0)
    assert len(forest.nodes) == 299
    assert_adds_up(rows[::7], forest)
    deep = numeric(5000, n_features=30)
    assert_adds_up(deep[:20], deep.rf.fit("y", n_estimators=4, bias_correction=False))


def assert_whole_in_any_batch(case):
    _, new, forest, one = case
    rows = new[:18].with_columns(pl.when(pl.int_range(18) != 7).then("x0"))
    assert_adds_up(rows, forest)
    assert_adds_up(rows, forest, top_k=2, **one)
    found = rows.rf.explain(forest)
    assert same(found.filter(row=7).drop("row"), rows[7].rf.explain(forest).drop("row"))
    assert same(rows[:0].rf.explain(forest), found.clear())
    assert found.drop("value").null_count().sum_horizontal()[0] == 0


def test_every_task_adds_up_with_a_new_gap(case):
    assert_whole_in_any_batch(case)


def test_every_plain_task_adds_up(plain_case, request):
    if not len(plain_case[2]._model.stages[0].leaves["weight"]):  # trees that count alike
        request.getfixturevalue("unmended")
    assert_whole_in_any_batch(plain_case)


def test_a_links_slope_leaves_almost_nothing_to_mend(case, unmended):
    _, new, forest, one = case
    totals = matrix(new[:16].rf.explain(forest, **one)).sum(axis=1)
    assert_allclose(totals, new[:16].rf.predict(forest, **one)["estimate"], atol=1e-3)


@pytest.mark.parametrize(
    ("fitted", "asked"),
    [
        ({"honest": True}, {}),
        ({"splitter": "random"}, {"aggregate": "kerf"}),
        ({"weights": "w"}, {}),
        ({"weights": "w", "bias_correction": False}, {}),
    ],
)
def test_ratios_add_up_from_the_mean_of_the_training_rows(train, new, fitted, asked):
    rows = train.with_columns(w=pl.col("x0").exp())
    forest = rows.rf.fit("y", FEATURES, n_estimators=100, **fitted)
    assert_adds_up(new, forest, **asked)
    baselines = matrix(new.rf.explain(forest, **asked))[:, 0]
    mean = np.average(rows["y"], weights=rows["w"] if "weights" in fitted else None)
    assert np.ptp(baselines) == 0 and abs(baselines[0] - mean) < 0.15


def test_a_bound_is_shared_without_turning_a_sign(monkeypatch):
    rows = numeric(500).with_columns(pl.col("y").clip(0))
    forest, far = rows.rf.fit("y", n_estimators=2), numeric(200, 1)
    at_bound = far.filter(far.rf.predict(forest)["estimate"] == 0)
    assert at_bound.height
    assert_adds_up(at_bound, forest)
    found = matrix(at_bound.rf.explain(forest))
    monkeypatch.setattr(explanations, "adding_up_to", lambda prediction, parts: parts)
    assert (found * matrix(at_bound.rf.explain(forest)) >= 0).all()


def test_top_k_keeps_the_largest_and_totals_the_rest(new, forest):
    whole, top = new.rf.explain(forest), new.rf.explain(forest, top_k=2)
    assert top["term"].gather_every(4).eq("(baseline)").all()
    assert top["term"][3:].gather_every(4).eq("(other)").all()
    kept = top.filter(pl.col("term") != "(other)")
    assert_allclose(
        kept[:, 3:], kept[:, :2].join(whole, ["row", "term"], maintain_order="left")[:, 3:]
    )
    assert_allclose(np.abs(matrix(top)[:, 1:3]), -np.sort(-np.abs(matrix(whole)[:, 1:]))[:, :2])


def test_values_are_text_and_a_lazy_frame_streams(new, forest, tmp_path):
    found = new.rf.explain(forest)
    assert found.filter(term="colour")["value"].to_list() == new["colour"].to_list()
    assert found.filter(term="x1")["value"].cast(float).to_list() == new["x1"].to_list()
    pl.concat([new.lazy()] * 2).rf.explain(forest).sink_parquet(tmp_path / "out.parquet")
    twice = pl.concat([found, found.with_columns(pl.col("row") + new.height)])
    assert same(pl.read_parquet(tmp_path / "out.parquet"), twice)


def test_a_far_value_widens_only_its_own_term(new, forest):
    near, far = (matrix(new[:5].with_columns(x0=x).rf.explain(forest), "std_error") for x in (2, 9))
    assert (far[:, 1] > 10 * near[:, 1]).all() and (far[:, 2] < 2 * near[:, 2]).all()


@pytest.mark.slow
def test_intervals_hold_the_true_contributions():
    def terms(rows):
        return np.column_stack([2 * rows["x0"], rows["x1"].abs() - (2 / np.pi) ** 0.5])

    new, misses = numeric(48, 99), []
    for seed in range(20):
        rows = numeric(400, seed).with_columns(pl.col("y") - pl.col("x1") + pl.col("x1").abs())
        found = new.rf.explain(rows.rf.fit("y", n_estimators=2))
        misses.append((matrix(found)[:, 1:3] - terms(new)) / matrix(found, "std_error")[:, 1:3])
    assert np.mean(np.abs(misses) < 1.96) >= 0.9 and np.std(misses) > 0.55


def test_a_plain_forests_errors_are_its_sampling_errors():
    forests = (numeric(200, seed).rf.fit("y", bias_correction=False) for seed in range(30))
    found = [numeric(16, 99).rf.explain(forest) for forest in forests]
    estimate, error = (np.array([matrix(f, n) for f in found]) for n in ("estimate", "std_error"))
    assert 0.9 < np.mean(np.abs(estimate - estimate.mean(axis=0)) < 1.96 * error) < 0.995


def test_a_forest_without_errors_gives_null_ones(train, new):
    found = new.rf.explain(train.rf.fit("y", n_estimators=3, sampling="none"))
    assert found["std_error"].is_null().all() and not found["estimate"].has_nulls()


def test_too_large_a_result_is_refused(new, forest, monkeypatch):
    monkeypatch.setattr(limits, "PAIRS", 1000)
    with pytest.raises(rfv.errors.LimitError, match="top_k"):
        new.rf.explain(forest)
