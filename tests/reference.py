"""Naive formulas, written from the definitions and using only a forest's public tables."""

import functools
import itertools
import math

import numpy as np
import polars as pl


def child_for(node, row):
    value = row[node["feature"]]
    if value is None:
        left = node["missing_left"]
    elif node["right_levels"] is not None:
        left = value not in node["right_levels"]
    else:
        left = value <= node["threshold"]
    return node["left"] if left else node["right"]


def shapley(nodes, row, features):
    """One tree's mean, and then each feature's value, from every set of known features."""

    @functools.cache
    def cover(index):
        node = nodes[index]
        if node["is_leaf"]:
            return node["size"] * node["weight"]
        return cover(node["left"]) + cover(node["right"])

    @functools.cache
    def worth(known, index=0):
        node = nodes[index]
        if node["is_leaf"]:
            return node["value"] or 0
        if node["feature"] in known:
            return worth(known, child_for(node, row))
        return sum(
            worth(known, child) * (cover(child) / cover(index) if cover(index) else 0.5)
            for child in (node["left"], node["right"])
        )

    def value(feature):
        others = [name for name in features if name != feature]
        return sum(
            (worth(frozenset([*known, feature])) - worth(frozenset(known)))
            / (len(features) * math.comb(len(others), size))
            for size in range(len(features))
            for known in itertools.combinations(others, size)
        )

    return [worth(frozenset()), *map(value, features)]


def leaves_reached(forest, frame, stage=0):
    """Return each tree's leaf, as a row of `nodes`, for each row of the frame."""
    trees = pl.DataFrame(forest.nodes).filter(stage=stage).partition_by("tree")
    found = []
    for nodes in (tree.to_dicts() for tree in trees):
        found.append([])
        for row in frame.iter_rows(named=True):
            node = nodes[0]
            while not node["is_leaf"]:
                node = nodes[child_for(node, row)]
            found[-1].append(node)
    return found


def leaf_field(forest, frame, field="value", stage=0):
    return np.array(
        [[leaf[field] for leaf in tree] for tree in leaves_reached(forest, frame, stage)], float
    )


def inbag_counts(forest, n_rows):
    drawn, counts = pl.DataFrame(forest.inbag), np.zeros((forest.n_estimators, n_rows))
    counts[drawn["tree"], drawn["row"]] = drawn["count"]
    return counts


def impurity(y, weight, criterion):
    """Total weight times impurity."""
    if criterion == "squared_error":
        return (weight * (y - np.average(y, weights=weight)) ** 2).sum()
    shares = np.array([weight[y == label].sum() for label in np.unique(y)]) / weight.sum()
    return weight.sum() * (
        1 - shares @ shares if criterion == "gini" else -shares @ np.log2(shares)
    )


def fall(y, weight, left, criterion):
    parts = (impurity(y[side], weight[side], criterion) for side in (left, ~left))
    return impurity(y, weight, criterion) - sum(parts)


def best_fall(x, y, weight, criterion, least):
    """Try every cut of every feature, with missing values on either side."""
    sides = (
        (column <= cut) | (np.isnan(column) & missing_left)
        for column in x.T
        for cut in column
        for missing_left in (False, True)
    )
    allowed = (left for left in sides if least <= left.sum() <= len(y) - least)
    return max((fall(y, weight, left, criterion) for left in allowed), default=None)


def jackknife(t, counts):
    e, n_trees = t - t.mean(), len(t)
    left_out = [column == 0 for column in counts.T if (column == 0).any()]
    terms = [e[out].mean() ** 2 - e.var() * (1 / out.sum() - 1 / n_trees) for out in left_out]
    return (len(terms) - 1) / len(terms) * sum(terms)


def infinitesimal_jackknife(t, counts):
    factor = 1 if counts.max() > 1 else (1 - counts.mean()) ** -2
    covariances = (t - t.mean()) @ counts / len(t)
    return factor * (covariances @ covariances - t.var() * counts.var(axis=0).sum() / len(t))


def balanced(t, counts):
    (n_trees, n), drawn, k = counts.shape, counts.sum(axis=0), counts[0].sum()
    means, one_tree, total = t @ counts / drawn, t.var(ddof=1), counts.sum()
    if counts.max() == 1:
        shared = n * (n - 1) / (n - k) ** 2 * (means.var(ddof=1) - (n - k) / k / n_trees * one_tree)
    else:
        within = (counts * (t[:, None] - means) ** 2).sum() / (total - n)
        shared = (drawn @ (means - t.mean()) ** 2 - (n - 1) * within) / (
            total - drawn @ drawn / total
        )
    return k**2 / n * shared + one_tree / n_trees


def matched(t, counts, size):
    return t.reshape(-1, size).var(axis=1, ddof=1).mean() - t.var()


def mentch_hooker(t, counts, size):
    k, n = counts[0].sum(), counts.shape[1]
    return k**2 / n * t.reshape(-1, size).mean(axis=1).var(ddof=1) + t.var(ddof=1) / len(t)


def little_bags(t, counts, size):
    groups = t.reshape(-1, size)
    between, within = groups.mean(axis=1).var(), groups.var(axis=1, ddof=1).mean() / size
    noise = max(between, within) * math.sqrt(2 / len(groups))
    z = (between - within) / noise
    return noise * (
        z + math.exp(-z * z / 2) / math.sqrt(2 * math.pi) / (math.erfc(-z / 2**0.5) / 2)
    )


def hazard_steps(times, causes, at, weights=None, entries=-1):
    """Yield each cause's share of those at risk, at each event time up to `at`."""
    weights = np.ones(len(times)) if weights is None else weights
    for t in np.unique(times[(causes > 0) & (times <= at) & (weights > 0)]):
        failed = [weights[(causes == k) & (times == t)].sum() for k in (1, 2)]
        yield np.array(failed) / weights[(times >= t) & (entries < t)].sum()


def nelson_aalen(*history, **options):
    return sum(hazard_steps(*history, **options), np.zeros(2))


def product_limit(*history, **options):
    """Survival, and the incidence of two causes."""
    survival, incidences = 1.0, np.zeros(2)
    for hazards in hazard_steps(*history, **options):
        survival, incidences = survival * (1 - hazards.sum()), incidences + survival * hazards
    return survival, *incidences


def c_index(times, events, survival, cause=1, entries=None):
    scores = [
        (survival[i] < survival[j]) + (survival[i] == survival[j]) / 2
        for i, j in itertools.permutations(range(len(times)), 2)
        if events[i] == cause
        and (times[i] < times[j] or (times[i] == times[j] and not events[j]))
        and (entries is None or entries[j] < times[i])
    ]
    return np.mean(scores)


def infinite_kernel(x, z, depth, kernel):
    """Sum over every way to share the cuts among the features."""

    def together(cuts, a, b):
        if kernel == "centered":
            return max(1, math.ceil(2**cuts * a)) == max(1, math.ceil(2**cuts * b))
        gap = abs(a - b)
        return (
            1 - gap * sum((-math.log(gap)) ** r / math.factorial(r) for r in range(cuts))
            if gap
            else 1
        )

    return sum(
        math.factorial(depth)
        / len(x) ** depth
        * math.prod(
            together(*item) / math.factorial(item[0]) for item in zip(cuts, x, z, strict=True)
        )
        for cuts in itertools.product(range(depth + 1), repeat=len(x))
        if sum(cuts) == depth
    )
