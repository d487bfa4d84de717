"""The grower and the traversal, against brute force."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import mixed, numeric

STUMP = {"n_estimators": 1, "sampling": "none", "max_features": 1.0, "max_depth": 1}


def goes_left(forest, rows):
    return reference.leaf_field(forest, rows, "node")[0] == 1


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
@given(
    seed=st.integers(0, 10**6),
    n=st.integers(6, 48),
    width=st.sampled_from([1, 3, 19, 40]),
    least=st.integers(1, 3),
    weighted=st.booleans(),
)
def test_a_small_node_gets_the_best_split(criterion, seed, n, width, least, weighted):
    rng = np.random.default_rng(seed)
    x = np.where(
        rng.random((n, width)) < 0.2 * (seed % 2), np.nan, rng.normal(size=(n, width)).round(1)
    )
    y = rng.normal(size=n) if criterion == "squared_error" else rng.permutation(n) % (2 + seed % 3)
    weight = rng.uniform(0.1, 3, n) if weighted else np.ones(n)
    rows = pl.DataFrame(x, orient="row").fill_nan(None).with_columns(y=y, w=weight)
    task = "regression" if criterion == "squared_error" else "classification"
    forest = rows.rf.fit(
        "y",
        task=task,
        criterion=criterion,
        weights="w",
        min_samples_leaf=least,
        bias_correction=False,
        **STUMP,
    )
    best = reference.best_fall(x, y, weight, criterion, least)
    if best is None:
        assert forest.nodes.num_rows == 1
    else:
        assert_allclose(
            reference.fall(y, weight, goes_left(forest, rows), criterion),
            best,
            rtol=2e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
@pytest.mark.parametrize("n", [200, 700])
def test_a_large_node_gets_nearly_the_best_split(criterion, n):
    rows = mixed(n).select("x0", "x1", "y", w=pl.col("x2").abs())
    if criterion != "squared_error":
        rows = rows.with_columns(
            pl.format("c{}", pl.col("y").floor().clip(-2, 2).cast(int)).alias("y")
        )
    forest = rows.rf.fit("y", criterion=criterion, weights="w", bias_correction=False, **STUMP)
    y, weight = rows["y"].to_physical().rank("dense").to_numpy(), rows["w"].to_numpy()
    y = rows["y"].to_numpy() if criterion == "squared_error" else y
    best = reference.best_fall(rows[:, :2].to_numpy(), y, weight, criterion, 1)
    assert reference.fall(y, weight, goes_left(forest, rows), criterion) > 0.9 * best


@given(st.integers(0, 10**6), st.sampled_from([40, 400]))
def test_a_category_gets_the_best_set_of_levels(seed, n):
    rng = np.random.default_rng(seed)
    level = rng.permutation(n) % 5
    y = 10 * rng.permutation(5)[level] ** 2 + rng.normal(size=n)
    rows = pl.DataFrame({"x": np.array(list("abcde"))[level], "y": y})
    subsets = (s for size in (1, 2) for s in itertools.combinations(range(5), size))
    best = max(reference.fall(y, np.ones(n), np.isin(level, s), "squared_error") for s in subsets)
    left = goes_left(rows.rf.fit("y", bias_correction=False, **STUMP), rows)
    assert_allclose(reference.fall(y, np.ones(n), left, "squared_error"), best)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling": "bootstrap"},
        {"splitter": "random", "n_splits": 2},
        {"min_samples_leaf": 7},
        {"max_depth": 0},
    ],
)
def test_leaves_hold_the_mean_of_the_rows_that_reach_them(options):
    many = pl.format("level {}", pl.int_range(pl.len()) % 400)  # large enough for hashed sets
    rows = mixed(1600).with_columns(many=many, y=pl.col("y") + 9 * (many.hash() % 3))
    forest = rows.rf.fit("y", n_estimators=4, bias_correction=False, **options)
    nodes, values, sizes = (
        reference.leaf_field(forest, rows, name) for name in ("node", "value", "size")
    )
    for tree, counts in enumerate(reference.inbag_counts(forest, len(rows))):
        leaf = nodes[tree].astype(int)
        assert_allclose(np.bincount(leaf, counts)[leaf], sizes[tree])
        assert_allclose(
            np.bincount(leaf, counts * rows["y"].to_numpy())[leaf] / sizes[tree], values[tree]
        )
    assert sizes.min() >= options.get("min_samples_leaf", 1)
    assert_allclose(rows.rf.predict(forest)["estimate"], values.mean(axis=0))
    assert rows.rf.predict(rfv.Forest.from_arrow(forest.to_arrow())).equals(rows.rf.predict(forest))


def test_a_full_tree_separates_every_row_even_in_a_long_tail():
    x = np.random.default_rng(0).pareto(0.5, 20_000)
    rows = pl.DataFrame({"x": x, "y": np.log1p(x)})
    forest = rows.rf.fit("y", n_estimators=1, sampling="none", min_samples_leaf=1)
    assert_allclose(rows.rf.predict(forest)["estimate"], rows["y"], atol=1e-8)


def test_min_samples_split_stops_small_nodes(train):
    nodes = pl.DataFrame(
        train.rf.fit("y", n_estimators=3, min_samples_split=30, bias_correction=False).nodes
    )
    sizes = nodes.select("tree", "size", left="node", right="node")
    twigs = nodes.join(sizes, on=["tree", "left"], suffix="_l").join(
        sizes, on=["tree", "right"], suffix="_r"
    )
    assert (twigs["size_l"] + twigs["size_r"]).min() >= 30 > nodes["size"].max()


@pytest.mark.parametrize("classify", [False, True])
def test_an_identifier_does_not_wreck_accuracy(classify):
    rows = numeric(1500).with_columns(pl.col("y") > 0 if classify else pl.col("y"))
    with_id = rows.with_columns(id=pl.format("customer {}", pl.int_range(pl.len())))
    measure = "brier_score" if classify else "mse"
    plain, burdened = (
        r.rf.fit("y", n_estimators=100, bias_correction=False).summary()[measure][0]
        for r in (rows, with_id)
    )
    assert burdened < 1.05 * plain


def test_thousands_of_levels_are_learned():
    rng = np.random.default_rng(0)
    level, effects = rng.integers(0, 2000, 30_000), rng.normal(size=2000)
    rows = numeric(30_000).select(
        "x0", shop=pl.format("shop {}", pl.Series(level)), y=pl.col("x2") + 3 * effects[level]
    )
    assert rows.rf.fit("y", n_estimators=30, bias_correction=False).summary()["r_squared"][0] > 0.85


@pytest.mark.parametrize("size", [2, 4])
def test_matched_groups_are_disjoint(train, size):
    counts = reference.inbag_counts(
        train.rf.fit("y", n_estimators=40, group_size=size, bias_correction=False), 400
    )
    assert counts.reshape(-1, size, 400).sum(axis=1).max() == 1
    assert set(counts.sum(axis=1)) == {360 // size}


def test_little_bags_share_a_half_and_anchored_trees_a_row(train):
    bags = train.rf.fit(
        "y", n_estimators=40, sampling="little_bags", group_size=20, max_samples=0.4
    )
    assert set(reference.inbag_counts(bags, 400).reshape(2, 20, 400).any(axis=1).sum(axis=1)) == {
        200
    }
    anchored = train.rf.fit("y", n_estimators=40, sampling="anchored", max_samples=30)
    assert set(
        reference.inbag_counts(anchored, 400).reshape(4, 10, 400).all(axis=1).sum(axis=1)
    ) == {1}


@pytest.mark.parametrize(
    "sampling", ["matched", "bootstrap", "subsample", "little_bags", "anchored"]
)
def test_clusters_are_drawn_whole(train, sampling):
    rows = train.with_columns(g=pl.int_range(400) // 8)
    counts = reference.inbag_counts(
        rows.rf.fit("y", cluster="g", sampling=sampling, n_estimators=20, bias_correction=False),
        400,
    )
    assert not counts.reshape(20, 50, 8).std(axis=2).any()


def test_honest_leaves_hold_only_the_half_that_chose_no_split(train):
    forest = train.rf.fit("y", n_estimators=2, honest=True)
    drawn = pl.DataFrame(forest.inbag).filter(tree=0)
    filling = train[drawn.filter("fills_leaf")["row"]]
    assert len(filling) == len(drawn) // 2
    found = filling.with_columns(value=reference.leaf_field(forest, filling)[0])
    assert_allclose(found["value"], found.select(pl.col("y").mean().over("value"))["y"])
    changed = train.clone()
    changed[drawn.filter("fills_leaf")["row"].to_list(), "y"] = 0.0
    splits = [
        pl.DataFrame(f.nodes).filter(tree=0)["feature", "threshold"]
        for f in (forest, changed.rf.fit("y", n_estimators=2, honest=True))
    ]
    assert splits[0].head(3).equals(splits[1].head(3))


def test_a_weight_counts_even_in_leaves_of_one_row():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"x": rng.random(2000), "y": np.arange(2000) % 2.0}).with_columns(
        w=1 + 8 * pl.col("y")
    )
    grid = pl.DataFrame({"x": np.linspace(0, 1, 500)})
    plain, weighted = (
        grid.rf.predict(
            rows.rf.fit(
                "y", "x", weights=w, n_estimators=100, min_samples_leaf=1, bias_correction=False
            )
        )["estimate"]
        for w in (None, "w")
    )
    assert abs(plain.mean() - 0.5) < 0.05 and weighted.mean() > 0.7


def test_only_ratios_of_weights_matter_and_zero_leaves_a_row_out(train, new):
    rows = train.with_columns(w=1.0 + pl.int_range(400) % 3)
    padded = pl.concat([rows.with_columns(pl.col("w") * 0.7), new.with_columns(w=0.0)])
    first, second = (
        new.rf.predict_se(r.rf.fit("y", weights="w", n_estimators=30, bias_correction=False))
        for r in (rows, padded)
    )
    assert first.equals(second)


def test_heavy_rows_are_still_left_out_of_some_bags(train):
    rows = train.with_columns(w=pl.when(pl.int_range(400) < 10).then(1000).otherwise(1))
    assert (
        rows.rf.fit("y", weights="w", n_estimators=50, bias_correction=False).summary()[
            "n_never_oob"
        ][0]
        == 0
    )
