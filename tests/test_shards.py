"""A table that is longer than `shard_rows` is fitted in shards, and every verb still works."""

import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polars_rfvar as rfv
from polars_rfvar.data import spool
from polars_rfvar.data.dealing import N_LOTS, Deal
from polars_rfvar.errors import DataWarning, InputError, StoredForestError, TooFewRowsError

from conftest import ONE_OUTPUT, as_task, connect, mixed, numeric, roles_of, same

SHARDED = {"n_estimators": 24, "shard_rows": 300}


@pytest.fixture(scope="module", params=ONE_OUTPUT)
def sharded(request, new):
    rows, options = as_task(mixed(800), request.param)
    forest = rfv.fit(rows, **{"target": "y"} | options, **SHARDED)
    return rows, as_task(new, request.param)[0], forest, ONE_OUTPUT[request.param]


@pytest.fixture(scope="module")
def long():
    return mixed(800)


@pytest.fixture(scope="module")
def corrected(long):
    return long.rf.fit("y", **SHARDED)


@pytest.fixture(scope="module")
def plain(long):
    return long.rf.fit("y", bias_correction=False, **SHARDED)


def shards_of(forest):
    """The rows that each shard's trees drew."""
    n_trees = forest.n_estimators // forest.summary()["n_shards"][0]
    drawn = pl.DataFrame(forest.inbag).group_by(pl.col("tree") // n_trees, maintain_order=True)
    return drawn.agg(pl.col("row").unique())["row"].to_list()


def friedman(n_rows, seed):
    rng = np.random.default_rng(seed)
    a, b, c, d, *_ = x = rng.random((6, n_rows))
    truth = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d
    return pl.DataFrame(x.T).with_columns(y=truth + rng.normal(size=n_rows)), pl.Series(truth)


def test_every_engine_and_order_of_rows_gives_the_same_forest(sharded):
    rows, new, forest, _ = sharded
    shuffled, options = rows.sample(fraction=1, shuffle=True, seed=1), roles_of(rows) | SHARDED
    con = connect(forest, t=shuffled)
    named = "".join(f", {name} := {value!r}" for name, value in options.items())
    con.execute(f"CALL rf_fit('m', 't', {forest.target!r}{named})")
    for other in (
        rfv.register(con)["m"],
        rfv.fit(shuffled.lazy(), forest.target, n_jobs=1, **options),
    ):
        assert other.nodes.equals(forest.nodes) and same(other.summary(), forest.summary())
        assert same(new.rf.predict_se(other), new.rf.predict_se(forest))
    assert forest.summary().select("n_rows", "n_shards").row(0) == (800, 3)


def test_a_saved_forest_opens_whole(sharded, tmp_path):
    rows, _, forest, _ = sharded
    forest.save(tmp_path / "f.parquet")
    opened = rfv.load(tmp_path / "f.parquet")
    assert opened.inbag.equals(forest.inbag) and opened.options == forest.options
    assert same(rows.rf.predict_se(opened, oob=True), rows.rf.predict_se(forest, oob=True))


def test_every_verb_works(sharded):
    rows, new, forest, one = sharded
    results = [
        new.rf.predict_se(forest, method="matched", **one)["std_error"],
        new.rf.average(forest, "flag", **one)["std_error"],
        new.rf.contrast(forest, to={"x0": 1}, average=True, **one)["std_error"],
        new[:9].rf.explain(forest, **one)["std_error"],
        new[:9].rf.covariance(forest, **one)["row_0"],
        new.rf.novelty(forest)["novelty"],
        new.rf.evaluate(forest).to_series(1),
        new.rf.importance(forest)["estimate"],
        new[:9].rf.forest_weights(forest, rows)["weight"],
        rows.rf.predict_se(forest, oob=True, **one)["std_error"],
        rows.rf.predict_se(forest, oob=True, method="pooled", **one)["std_error"],
        rows.lazy().rf.importance_ci(forest, n_resamples=4)["std_error"],
        rows.rf.importance(forest, "permutation")["estimate"],
        rows.rf.error_curve(forest).to_series(1),
        rows.rf.compare(forest, forest, n_resamples=2)["estimate"],
    ]
    if "treated" in rows.columns:
        average = rows.rf.average_effect(forest)
        assert average["estimate"][0] == pytest.approx(forest.summary()["average_effect"][0])
        results += [rows.rf.effect_projection(forest, "x0")["std_error"]]
        results += [new.rf.effect_ranking(forest)["std_error"]]
    elif not forest.classes:
        results += [rows.rf.predict_quantiles(forest, rows, 0.1, oob=True).to_series(-1)]
    assert all(own.null_count() == 0 and own.is_finite().all() for own in results)


@pytest.mark.parametrize("kind", ["forest_permutation", "conditional", "corrected_impurity"])
def test_plain_importance_finds_the_features_that_matter(long, plain, kind):
    found = long.rf.importance_ci(plain, kind=kind, n_resamples=6).sort("estimate")
    assert found["term"][-1] == "x0" and found["conf_low"][-1] > 0


def test_sql_reads_the_training_rows_in_shards_too(long, corrected):
    con = connect(corrected, t=long.reverse())
    found = con.sql("FROM rf_importance_ci('m', 't', n_resamples := 5)").pl()
    assert same(found, long.rf.importance_ci(corrected, n_resamples=5))


def test_more_shards_lower_the_error_and_intervals_hold_the_truth():
    (rows, _), (new, truth) = friedman(8000, 0), friedman(2000, 1)
    whole, one = (
        new.rf.predict_se(own.rf.fit("y", n_estimators=2, shard_rows=1000))
        for own in (rows, rows[:1000])
    )
    assert ((whole["estimate"] - truth) ** 2).mean() < 0.5 * ((one["estimate"] - truth) ** 2).mean()
    assert ((whole["conf_low"] <= truth) & (whole["conf_high"] >= truth)).mean() > 0.9


def test_size_does_not_grow_with_the_rows():
    def size(n_rows):
        forest = friedman(n_rows, 0)[0].rf.fit("y", n_estimators=64, shard_rows=500)
        return forest.nodes.num_rows

    assert size(8000) < 1.2 * size(1000)


def test_out_of_bag_rows_are_honest_and_match_the_summary(long, corrected):
    errors = long.rf.predict(corrected, oob=True).select(pl.col("estimate") - pl.col("y"))
    assert (errors.to_series() ** 2).mean() == pytest.approx(corrected.summary()["mse"][0])
    wild = long.with_columns(y=np.random.default_rng(0).normal(size=len(long)))
    forest = wild.rf.fit("y", bias_correction=False, **SHARDED)
    assert abs(wild.rf.predict(forest, oob=True).select(pl.corr("estimate", "y")).item()) < 0.1


def test_a_plain_prediction_is_its_weights_times_the_targets(long, new):
    rows = long.with_columns(w=pl.col("x2").exp())
    forest = rows.rf.fit("y", weights="w", bias_correction=False, **SHARDED)
    pairs = new.rf.forest_weights(forest, rows)
    sums = np.bincount(pairs["row"], pairs["weight"] * rows["y"].gather(pairs["train_row"]))
    np.testing.assert_allclose(sums, new.rf.predict(forest)["estimate"], rtol=1e-9)


def test_out_of_bag_quantiles_never_use_the_rows_own_target(long, plain):
    found = long.rf.predict_quantiles(plain, long, [0, 1], oob=True)
    assert (found["quantile_0"] != found["y"]).all() and (found["quantile_1"] != found["y"]).all()


def test_the_published_variance_is_the_sum_of_the_shards(long, plain, new):
    """Each shard's is Xu, Zhu and Shao's, from its trees' own predictions."""
    from polars_rfvar.data.reader import FeatureReader
    from polars_rfvar.forest.public import model_of

    model = model_of(plain)
    codes = model.grid.encode(FeatureReader(model.roles.features).read(new), slice(None))
    trees = model.stages[0].leaves["value"][model.stages[0].route(codes)].reshape(3, 4, 2, -1)
    each = trees.var(axis=2, ddof=1).mean(axis=1) / 2 - trees.mean(axis=2).var(axis=1)
    found = new.rf.predict_se(plain, method="matched", calibrate=False)["variance"]
    np.testing.assert_allclose(found, each.sum(axis=0) / 9, atol=1e-12)


@pytest.mark.parametrize("sampling", ["bootstrap", "subsample", "little_bags", "anchored"])
def test_other_designs_have_errors(long, new, sampling):
    forest = long.rf.fit("y", sampling=sampling, honest=True, n_estimators=60, shard_rows=300)
    assert (
        new.rf.predict_se(pickle.loads(pickle.dumps(forest)))["std_error"].is_between(0.01, 2).all()
    )


def test_clusters_stay_whole_and_shards_within_their_size(long):
    rows = long.with_columns(g=pl.format("g{}", pl.int_range(pl.len()) % 97))
    shards = shards_of(rows.rf.fit("y", cluster="g", n_estimators=120, shard_rows=300))
    groups = [set(rows["g"].gather(own)) for own in shards]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 97
    assert max(map(len, shards)) <= 300 and sum(map(len, shards)) == 800


def test_clusters_too_large_for_a_shard_are_refused_unless_it_is_the_default(long, monkeypatch):
    rows = long.with_columns(g=pl.int_range(pl.len()) % 8)
    with pytest.raises(TooFewRowsError, match="shard_rows=300 is too small"):
        rows.rf.fit("y", cluster="g", **SHARDED)
    whole = rows.rf.fit("y", cluster="g", n_estimators=4)
    monkeypatch.setattr("polars_rfvar.fitting.tables._MOST_ROWS", 300)
    forest = rows.rf.fit("y", cluster="g", n_estimators=4)
    assert forest.nodes.equals(whole.nodes) and forest.inbag.equals(whole.inbag)


def test_discrete_rows_are_spread_and_copies_stay_together():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"a": rng.random(6000) < 0.5}).with_columns(
        y=pl.Series(rng.random(6000)) < 0.2 + 0.4 * pl.col("a")
    )
    found = rows.rf.predict(rows.rf.fit("y", n_estimators=2, shard_rows=1000), label=True)
    gaps = found.group_by("a").agg(pl.mean("estimate") - pl.mean("y"))["estimate"]
    assert gaps.abs().max() < 0.005
    twice = pl.concat([numeric(400)] * 2)
    for own in shards_of(
        twice.rf.fit("y", bias_correction=False, n_estimators=120, shard_rows=300)
    ):
        assert len(own) == 2 * len({row % 400 for row in own})


def test_a_class_or_level_in_one_row_is_known(long):
    row = pl.int_range(pl.len())
    rows = as_task(long, "three classes")[0].with_columns(
        y=pl.when(row == 5).then(pl.lit("rare")).otherwise("y"),
        colour=pl.when(row % 200 == 9).then(pl.format("shade {}", row)).otherwise("colour"),
        late=pl.when(row == 77).then(1.5),
    )
    forest = rows.rf.fit("y", **SHARDED)
    found = rows.rf.predict(forest, unseen="error")
    assert "rare" in forest.classes and 0.2 < found["estimate_rare"].sum() < 5
    assert rows.rf.novelty(forest)["novelty"].is_finite().all()


def test_warnings_and_errors_name_their_cause(long):
    with pytest.warns(DataWarning, match="seems to be the target") as caught:
        long.with_columns(copy="y").rf.fit("y", **SHARDED)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(TooFewRowsError, match="numbers that were read as text"):
        long.cast({"y": pl.String}).rf.fit("y", **SHARDED)


def error_of(forest, rows, truth):
    return ((rows.rf.predict(forest)["estimate"] - truth) ** 2).mean() ** 0.5


def test_one_wild_target_does_not_decide_the_shape():
    (rows, _), (new, truth) = friedman(6000, 0), friedman(500, 1)
    rows[5, "y"] = 2000.0
    with pytest.warns(DataWarning, match="holds over 90% of its variance"):
        forest = rows.rf.fit("y", n_estimators=2, shard_rows=600)
    assert error_of(forest, new, truth) < truth.std() / 2


def test_a_floor_holds_only_if_every_shard_has_it():
    rows = numeric(900).with_columns(y=pl.col("y").abs())
    rows[5, "y"] = -0.1
    forest = rows.rf.fit("y", n_estimators=2, shard_rows=100)
    assert '"floor":null' in forest.to_arrow()["header"][0].as_py()


def test_levels_that_the_first_shard_lacks_are_learnt():
    rng = np.random.default_rng(0)
    effects, odds = rng.normal(size=200), 1 / np.arange(1, 201)
    levels = rng.choice(200, 10_000, p=odds / odds.sum())
    rows = pl.DataFrame({"g": [f"g{n}" for n in levels], "y": rng.normal(effects[levels])})
    rows, new = rows.with_columns(x=rng.random(10_000)), rows.select("g", x=0.5)
    sharded, whole = (rows.rf.fit("y", n_estimators=2, shard_rows=n) for n in (1000, None))
    assert error_of(sharded, new, effects[levels]) < 1.3 * error_of(whole, new, effects[levels])


def test_many_copies_do_not_narrow_an_interval(new):
    rows = pl.concat([mixed(500)] * 12)
    sharded, whole = (rows.rf.fit("y", n_estimators=2, shard_rows=n) for n in (1500, None))
    assert new.rf.average(sharded)["std_error"][0] > 0.8 * new.rf.average(whole)["std_error"][0]


def test_ranges_are_calibrated_on_every_shard():
    rows, new = numeric(6000).with_columns(w=(1.5 * pl.col("x3")).exp()), numeric(2000, 1)
    found = new.rf.predict_interval(rows.rf.fit("y", weights="w", n_estimators=2, shard_rows=600))
    assert 0.92 < found["y"].is_between(found["pred_low"], found["pred_high"]).mean() < 0.99


def test_an_average_effect_gains_from_every_shard():
    rng = np.random.default_rng(2)
    x = rng.random((8000, 3))
    base = np.sin(6 * x[:, 0] * x[:, 1])
    treated = rng.logistic(size=8000) < 3 * (base - 0.3)
    rows = pl.DataFrame(x).with_columns(w=treated, y=rng.normal(3 * base + treated))
    found = rows.rf.average_effect(rows.rf.fit("y", treatment="w", n_estimators=2, shard_rows=1000))
    assert found["conf_low"][0] < 1 < found["conf_high"][0] and found["std_error"][0] < 0.07


def test_a_shard_may_have_no_event_and_integers_may_be_huge():
    row = pl.int_range(pl.len())
    rows = numeric(600).with_columns(pl.col("y").exp(), e=row < 2)
    rows = rows.with_columns(z=pl.Series([2**70 + n for n in range(600)], dtype=pl.Int128))
    forest = rows.rf.fit("y", event="e", n_estimators=24, shard_rows=150)
    assert rows.rf.predict(forest, time=0.01)["estimate"].is_between(0.9, 1).all()


def test_a_rare_class_keeps_its_share():
    rng = np.random.default_rng(0)
    rows = numeric(6000).with_columns(y=pl.Series(rng.random(6000)) < pl.col("x0").exp() / 100)
    found = rows.rf.predict(rows.rf.fit("y", n_estimators=2, shard_rows=500), label=True)
    assert found["estimate"].sum() == pytest.approx(rows["y"].sum(), rel=0.1)


def test_rows_that_are_left_out_change_nothing(long, corrected, new):
    rows = pl.concat([long, new.with_columns(y=None)], how="vertical_relaxed")
    with pytest.warns(DataWarning, match="150 rows with a missing 'y'") as caught:
        forest = rows.rf.fit("y", **SHARDED)
    assert len(caught) == 1 and forest.summary()["n_missing_target"][0] == 150
    assert forest.nodes.equals(corrected.nodes)
    assert same(rows.rf.predict(forest, oob=True)[800:], rows[800:].rf.predict(forest))


def test_other_rows_are_not_taken_for_the_training_rows(long, corrected):
    edited = long.with_columns(y=pl.col("y") + (pl.int_range(pl.len()) == 3))
    with pytest.raises(InputError, match="the 800 rows that the forest was trained on"):
        edited.rf.predict(corrected, oob=True)
    with pytest.raises(InputError, match="repeats training rows"):
        edited.rf.importance(corrected)


def test_a_monotone_forest_stays_so(long, new):
    forest = long.rf.fit("y", monotone={"x0": 1, "x2": -1}, **SHARDED)
    moved = new.with_columns(pl.col("x0") + 0.3, pl.col("x2") - 0.3)
    assert (moved.rf.predict(forest)["estimate"] >= new.rf.predict(forest)["estimate"]).all()


def test_a_plain_forest_says_if_its_trees_miss_some_shards(long):
    with pytest.warns(DataWarning, match="draw from only 1 of the 3 shards"):
        forest = long.rf.fit("y", bias_correction=False, n_estimators=4, shard_rows=300)
    assert (
        long.rf.predict(pickle.loads(pickle.dumps(forest)), oob=True)["estimate"].null_count() == 0
    )


def test_rows_on_disk_give_the_same_forest(long, corrected, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(spool, "_BYTES_A_SORT", 5000)
    monkeypatch.setattr("polars_rfvar.data.frames._ROWS_A_BATCH", 64)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert (
        long.rf.fit("y", **SHARDED).to_arrow()["checksum"].equals(corrected.to_arrow()["checksum"])
    )
    assert not list(tmp_path.iterdir())


def test_a_header_whose_shards_do_not_add_up_is_refused(corrected):
    table = pl.DataFrame(corrected.to_arrow())
    with pytest.raises(StoredForestError, match="its shards are not valid"):
        rfv.Forest.from_arrow(
            table.with_columns(pl.col("header").str.replace('"n_trees":8', '"n_trees":9'))
        )


@given(st.integers(0, 2**32), st.integers(300, 3000), st.integers(1, 5))
def test_a_deal_gives_each_lot_one_shard_and_no_shard_too_much(seed, most, largest):
    rng, counts = np.random.default_rng(seed), np.zeros(N_LOTS, np.int64)
    lots = rng.choice(N_LOTS, 3000, replace=False)
    counts[lots] = rng.integers(1, largest + 1, 3000)
    deal = Deal.of(counts, lots[:5], lots[5:7], most)
    sizes = np.bincount(deal.shards(lots), counts[lots])
    assert len(sizes) == len(deal.stops) and sizes.max() <= most and not deal.shards(lots[:5]).any()
    assert (deal.shards(lots[5:7]) == len(sizes) - 1).all()
    assert len(sizes) <= counts.sum() / (most - largest) + 1
