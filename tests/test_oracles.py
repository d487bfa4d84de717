"""Our formulas on the peers' own trees and replicates."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from polars_rfvar.arrays import NOTHING
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.inference import jackknives, published, resampling
from polars_rfvar.inference.intervals import one_sided_p_values
from polars_rfvar.inference.published import Spread
from polars_rfvar.tasks.regression import Regression


def oracle(name):
    return json.loads((Path(__file__).parent / "oracles" / f"{name}.json").read_text())


def close(ours, theirs):
    assert_allclose(ours, np.array(theirs, float), rtol=1e-9, atol=1e-12)


def spread_of(tree_pred, group_size=1):
    t = np.array(tree_pred, float).T
    usable = ~np.isnan(t)
    deviations = np.ascontiguousarray(np.where(usable, t - np.nanmean(t, axis=0), 0))
    return Spread(deviations, None if usable.all() else usable.astype(np.uint8), group_size)


def form(build, found):
    counts = np.array(found["inbag"], np.uint8).T
    return build(lambda: np.array_split(counts, 3, axis=1), counts.max() > 1)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("ranger_bootstrap", "infjack_var_all_rows"),
        ("ranger_subsample", "infjack_var_all_rows"),
        ("forestci_bootstrap", "variance"),
        ("forestci_subsample", "variance"),
    ],
)
def test_infinitesimal_jackknife(name, field):
    found = oracle(name)
    close(
        form(jackknives.infinitesimal_jackknife, found)
        .estimate(spread_of(found["tree_pred"]))
        .published,
        found[field],
    )


def test_infinitesimal_jackknife_of_probabilities():
    found = oracle("ranger_probability")
    for shares, variance in zip(found["tree_pred"], found["infjack_var"], strict=True):
        close(
            form(jackknives.infinitesimal_jackknife, found).estimate(spread_of(shares)).published,
            variance,
        )


@pytest.mark.parametrize("name", ["ranger_bootstrap", "ranger_subsample"])
def test_jackknife_differs_from_rangers_only_in_its_correction(name):
    found = oracle(name)
    spread = spread_of(found["tree_pred"])
    rangers = (
        form(jackknives.jackknife, found)(spread.deviations)
        - (np.e - 1) * 60 * spread.among_trees / 200
    )
    close(np.sqrt(np.maximum(rangers, 0)), found["jack_se"])


@pytest.mark.parametrize("name", ["rlt_matched_half", "rlt_matched_quarter"])
def test_matched_pairs(name):
    found = oracle(name)
    paired = np.array(found["tree_pred"]).reshape(8, 2, 100).transpose(0, 2, 1).reshape(8, 200)
    close(published.matched(spread_of(paired, 2)).published, found["variance"])


@pytest.mark.parametrize("name", ["grf_default", "grf_groups4_empty_leaves"])
def test_little_bags(name):
    found = oracle(name)
    close(
        published.little_bags(spread_of(found["tree_pred"], found["group_size"]), True).published,
        found["variance"],
    )


def test_little_bags_out_of_bag():
    found = oracle("grf_default")
    t = np.where(np.array(found["inbag"])[found["oob_rows"]] > 0, np.nan, found["oob_tree_pred"])
    close(published.little_bags(spread_of(t, 2), True).published, found["oob_variance"])


def test_little_bags_with_clusters_and_weights():
    found = oracle("grf_clusters_weights")
    t, weight = np.array(found["tree_pred"]), np.array(found["leaf_mean_weight"])
    linear = (
        weight * (t - np.array(found["prediction"])[:, None]) / weight.mean(axis=1, keepdims=True)
    )
    close(published.little_bags(spread_of(linear, 2), True).published, found["variance"])


def test_out_of_bag_error_leaves_out_rows_that_every_tree_saw():
    found = oracle("ranger_oob")
    y = np.array(found["y"])
    data = Dataset(None, np.empty((len(y), 0)), y[None], NOTHING, None, None)
    close(
        Regression("y").measures(data, np.array(found["oob_prediction"], float)[:, None])["mse"],
        found["mse"],
    )


def summary(found, estimate, scale, about_estimate=False, percentile=False, interval="normal"):
    options = {"about_estimate": about_estimate, "percentile": percentile, "interval": interval}
    replicates = np.array(found["replicates"]).T
    return resampling.summarise(
        np.array(found[estimate]), replicates, scale, **options, conf_level=0.95
    )


def check_interval(columns, theirs):
    close(
        np.column_stack([columns["conf_low"], columns["conf_high"]]), np.array(theirs)[:, [0, -1]]
    )


def test_subsampling_intervals():
    whole = oracle("rfsrc_subsample")
    found, share = whole["raw"], whole["subratio"]
    scale = resampling.scale_to_full_size("subsample", share, 60)
    normal = summary(found, "estimate", scale)
    close(normal["std_error"], found["se_subsample"])
    close(one_sided_p_values(normal["estimate"], normal["std_error"]), found["p_normal"])
    check_interval(normal, found["ci_normal"])
    check_interval(summary(found, "estimate", scale, interval="quantile"), found["ci_quantile"])
    # randomForestSRC leaves out the finite-population factor.
    delete_d = summary(
        found, "estimate", resampling.scale_to_full_size("delete_d", share, 60), True
    )
    close(delete_d["std_error"] * np.sqrt(1 - share), found["se_delete_d"])


def test_double_bootstrap_intervals():
    found = oracle("rfsrc_double_bootstrap")["raw"]
    normal = summary(found, "center", resampling.scale_to_full_size("double_bootstrap", 1, 60))
    close(normal["std_error"], found["se"])
    check_interval(normal, found["ci_normal"])
    check_interval(
        summary(found, "center", 1, percentile=True, interval="quantile"), found["ci_percentile"]
    )
