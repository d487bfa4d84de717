"""However the rows are laid out or batched, they reach the leaves that the stored nodes say."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from polars_rfvar.data.grid import Grid, Routed, by_feature
from polars_rfvar.data.reader import FeatureReader
from polars_rfvar.forest.public import model_of
from polars_rfvar.parallel import Workers

import reference
from conftest import mixed, numeric, same


def labelled(n_rows, seed):
    """Sets of levels that are one word, several words and hash tables."""
    rng, rows = np.random.default_rng(seed), mixed(n_rows, seed)
    for n_levels in 70, 1500:
        level = rng.integers(0, n_levels, n_rows) ** 2 // n_levels
        label = pl.format("k{}", pl.Series(level)).alias(f"of_{n_levels}")
        rows = rows.with_columns(label, pl.col("y") + 3 * np.sin(level))
    return rows


@pytest.fixture(
    scope="module", params=[(numeric, None), (labelled, None), (labelled, 5), (mixed, 0)]
)
def routed(request):
    draw, depth = request.param
    rows = draw(2500, 0)
    forest = rows.rf.fit("y", n_estimators=4, max_depth=depth, bias_correction=False)
    model = model_of(forest)
    codes = model.grid.encode(FeatureReader(model.roles.features).read(rows), slice(None))
    trees = model.stages[0]
    nodes = np.array(
        [[leaf["node"] for leaf in own] for own in reference.leaves_reached(forest, rows)]
    )
    return trees, codes, nodes + (trees.leaf_starts[:-1] - np.diff(trees.leaf_starts) + 1)[:, None]


@given(st.integers(0, 99), st.sampled_from([0, 1, 127, 128, 129, 300, 8200]), st.booleans())
def test_sweeping_and_walking_reach_the_stored_leaves(routed, seed, n_rows, skips):
    (trees, codes, leaves), rng = routed, np.random.default_rng(seed)
    rows = rng.integers(0, len(codes), n_rows)
    wanted = (rng.random((4, n_rows)) < 0.5).view(np.uint8) if skips else None
    expected = np.where(wanted, leaves[:, rows], -1) if skips else leaves[:, rows]
    by_row = np.ascontiguousarray(codes[rows])
    for layout in by_row, by_feature(by_row):
        assert_array_equal(trees.route(Routed.of(layout), wanted=wanted), expected)


@given(st.integers(0, 99), st.sampled_from([0, 1, 16, 32, 33, 256, 527, 528, 9000]))
def test_a_code_counts_the_thresholds_below(seed, n_thresholds):
    rng = np.random.default_rng(seed)
    thresholds = np.sort(rng.normal(size=n_thresholds))
    values = np.r_[thresholds[:150], rng.normal(size=150), -np.inf, np.inf, np.nan]
    grid = Grid.of([thresholds] * 300, np.zeros(300, np.int32))
    expected = np.where(np.isnan(values), 0, np.searchsorted(thresholds, values) + 1)
    assert (expected == grid.encode([values] * 300, slice(None), Workers(2)).T).all()


@pytest.mark.filterwarnings("ignore::polars_rfvar.errors.UnseenWarning")
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("corrected", [False, True])
def test_a_long_batch_scores_as_short_ones_do(dtype, corrected):
    forest = labelled(600, 0).rf.fit("y", n_estimators=20, bias_correction=corrected)
    new = labelled(9000, 1).cast({pl.String: dtype})
    parts = [
        part.rf.predict_se(forest) for part in [*new[:20].iter_slices(1), new[20:2500], new[2500:]]
    ]
    assert same(pl.concat(parts), new.rf.predict_se(forest))
