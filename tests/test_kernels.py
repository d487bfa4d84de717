import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_rfvar as rfv

import reference
from conftest import numeric, same

CLOSED_FORMS = {"centered": rfv.centered_kernel, "uniform": rfv.uniform_kernel}
COORDINATE = st.one_of(st.sampled_from([0, 0.25, 0.5, 1]), st.floats(1e-9, 1))


def cube(n, seed=0):
    """Rows in the unit square, with its corners so that scaling changes nothing."""
    x = np.vstack([[0, 0], [1, 1], np.random.default_rng(seed).random((n - 2, 2))])
    return pl.DataFrame(x, schema=["a", "b"], orient="row").with_columns(
        y=pl.col("a") + (9 * pl.col("b")).sin()
    )


def dense(pairs, shape):
    matrix = np.zeros(shape)
    matrix[pairs[:, 0], pairs[:, 1]] = pairs[:, 2]
    return matrix


@pytest.mark.parametrize("kernel", CLOSED_FORMS)
@given(st.lists(st.tuples(COORDINATE, COORDINATE), min_size=1, max_size=4), st.integers(0, 5))
def test_closed_forms_equal_the_naive_sums(kernel, pairs, depth):
    x, z = zip(*pairs, strict=True)
    assert_allclose(
        CLOSED_FORMS[kernel](x, z, depth),
        reference.infinite_kernel(x, z, depth, kernel),
        atol=1e-12,
    )


@pytest.mark.parametrize(("kernel", "n_points"), [("centered", 20), ("uniform", 1)])
def test_finite_forests_converge_to_their_kernels(kernel, n_points):
    rows = cube(20)  # the first row is the origin, where the uniform form is exact
    forest = rows.rf.fit("y", splitter=kernel, max_depth=4, sampling="none", n_estimators=10_000)
    found = dense(rows[:n_points].rf.kernel(forest, rows), (n_points, 20))
    assert_allclose(found, CLOSED_FORMS[kernel](rows[:n_points, :2], rows[:, :2], 4), atol=0.02)


@pytest.mark.parametrize("kernel", CLOSED_FORMS)
def test_kerf_is_the_kernel_mean_at_the_best_depth(kernel):
    rows, points = cube(150), cube(30, seed=1)
    errors = rows.rf.kerf_errors("y", kernel)
    depth = errors["mse"].arg_min()
    weights = CLOSED_FORMS[kernel](points[:, :2], rows[:, :2], depth)
    stretched = [frame.with_columns(pl.col("a") * 50 - 7) for frame in (points, rows)]
    assert_allclose(
        rfv.kerf(stretched[0].lazy(), stretched[1], "y", kernel).collect()["estimate"],
        weights @ rows["y"].to_numpy() / weights.sum(axis=1),
        atol=1e-9,
    )
    others = CLOSED_FORMS[kernel](rows[:, :2], rows[:, :2], 3) * (1 - np.eye(150))
    assert_allclose(
        errors["mse"][3],
        np.mean((others @ rows["y"].to_numpy() / others.sum(axis=1) - rows["y"].to_numpy()) ** 2),
    )


def test_an_empty_cell_is_null_and_a_point_outside_is_on_the_edge():
    rows = pl.DataFrame({"x": [0.0, 0.1, 1.0], "y": [1.0, 3.0, 8.0]})
    points = pl.DataFrame({"x": [-5.0, 0.4, 9.0]})
    forest = rows.rf.fit("y", splitter="centered", max_depth=2, sampling="none", n_estimators=3)
    for scored in (
        points.rf.predict(forest),
        points.rf.predict(forest, aggregate="kerf"),
        points.rf.kerf(rows, "y", depth=2),
    ):
        assert scored["estimate"].to_list() == [2, None, 8]


def test_the_kernel_is_the_share_of_shared_leaves(train, new, forest):
    ours, theirs = (reference.leaf_field(forest, rows, "node") for rows in (new[:20], train[:90]))
    expected = (ours[:, :, None] == theirs[:, None]).mean(axis=0)
    pairs = new[:20].rf.kernel(forest, train[:90])
    assert_allclose(dense(pairs, (20, 90)), expected)
    assert pairs["kernel"].min() > 0
    assert same(
        new[:20].rf.kernel(forest, train[:90], top_k=2),
        pairs.filter(pl.int_range(pl.len()).over("row") < 2),
    )
    assert (
        new.rf.kernel(forest, train.head(0)).is_empty()
        and new.head(0).rf.kernel(forest, train).is_empty()
    )


@pytest.mark.parametrize("aggregate", ["mean", "kerf"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sampling": "bootstrap"}, {"honest": True}, {"weights": "w"}, {"splitter": "uniform"}],
)
def test_weights_sum_to_one_and_give_the_prediction(options, aggregate):
    rows, points = (
        numeric(300).with_columns(w=pl.col("x2").exp()),
        numeric(40, seed=1).with_columns(w=1.0),
    )
    forest = rows.rf.fit("y", n_estimators=40, max_depth=5, bias_correction=False, **options)
    weights = dense(points.rf.forest_weights(forest, rows, aggregate=aggregate), (40, 300))
    assert_allclose(weights.sum(axis=1), 1)
    assert_allclose(
        weights @ rows["y"].to_numpy(), points.rf.predict(forest, aggregate=aggregate)["estimate"]
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(-5, 5))
def test_a_forest_is_near_its_kerf(seed, leaf, centre):
    rows, points = numeric(80, seed), numeric(5, seed + 1)
    forest = rows.rf.fit(
        "y", n_estimators=10, min_samples_leaf=leaf, seed=seed, bias_correction=False
    )
    sizes = reference.leaf_field(forest, points, "size")
    spread = dense(points.rf.forest_weights(forest, rows, aggregate="kerf"), (5, 80)) @ np.abs(
        rows["y"].to_numpy() - centre
    )
    gap = (
        points.rf.predict(forest)["estimate"]
        - points.rf.predict(forest, aggregate="kerf")["estimate"]
    )
    assert (
        gap.abs().to_numpy() <= np.ptp(sizes, axis=0) / sizes.min(axis=0) * spread + 1e-12
    ).all()


def test_quantiles_invert_the_weighted_distribution(train, new):
    forest, levels, y = (
        train.rf.fit("y", min_samples_leaf=6, n_estimators=50, bias_correction=False),
        [0.913, 0.087, 0.503],
        train["y"].to_numpy(),
    )
    weights = dense(new.rf.forest_weights(forest, train), (150, 400))
    scored = new.lazy().rf.predict_quantiles(forest, train, levels).collect()
    assert scored.columns[-3:] == ["quantile_0.913", "quantile_0.087", "quantile_0.503"]
    assert_allclose(
        scored[:, -3:], [np.quantile(y, levels, weights=w, method="inverted_cdf") for w in weights]
    )
