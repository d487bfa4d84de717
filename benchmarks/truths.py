"""Simulated designs whose true function is known. A name with * has no additive part.

The correction's constants were chosen on `TUNED`. `HELD_OUT` only checks them.
"""

import numpy as np
import polars as pl

import designs
from designs import Design, table


def normal(width):
    return lambda rng, n: rng.normal(size=(n, width))


def uniform(width, low=0):
    return lambda rng, n: rng.uniform(low, 1, (n, width))


def correlated(width):
    return lambda rng, n: rng.normal(size=(n, width)) + rng.normal(size=(n, 1))


def logistic(x):
    return 1 / (1 + np.exp(-x))


def plus_normal(spread=1.0):
    return lambda rng, truth: truth + spread * rng.normal(size=len(truth))


def flip(rng, truth):
    return rng.random(len(truth)) < truth


def design(name, n_rows, features, function, outcome=None):
    def draw(rng, n):
        x = features(rng, n)
        truth = function(*x.T)
        return table(x, truth, (outcome or plus_normal())(rng, truth))

    return Design(name, draw, n_rows)


def friedman_3(a, b, c, d, *_):
    omega = 40 * np.pi + 520 * np.pi * b
    return np.arctan((omega * c - 1 / (omega * (1 + 10 * d))) / (1 + 99 * a))


def shops(rng, n):
    """Forty shops of very unequal size, each with its own level, and a feature with nulls."""
    x, shop = rng.normal(size=(n, 3)), np.minimum(rng.geometric(0.08, n), 40)
    absent = rng.random(n) < 0.2
    truth = np.sin(shop * 2.4) + np.where(absent, 1, np.tanh(x[:, 0])) + 0.5 * x[:, 1] * (shop < 8)
    x[absent, 0] = np.nan
    return table(x, truth, truth + rng.normal(size=n)).with_columns(
        shop=pl.Series(shop.astype(str)).cast(pl.Categorical)
    )


def regions(rng, n):
    """Eight regions and three products. A region sets a price's threshold, and a size's slope."""
    x, region, product = rng.normal(size=(n, 4)), rng.integers(0, 8, n), rng.integers(0, 3, n)
    truth = (x[:, 0] > region / 4 - 1) + np.cos(region) * x[:, 1] / 2 + (product == region % 3) / 2
    labels = {"region": region.astype(str), "product": product.astype(str)}
    return table(x, truth, truth + rng.normal(size=n)).hstack(
        pl.DataFrame(labels).cast(pl.Categorical)
    )


TUNED = [
    Design("linear", designs.linear, 600),
    Design("friedman", designs.friedman, 1000),
    Design("skewed", designs.skewed, 1000),
    Design("step", designs.step, 800),
    Design("smooth", designs.smooth, 800),
    design("product*", 1000, normal(6), lambda a, b, *_: a * b),
    design("checker*", 2000, uniform(5, -1), lambda a, b, *_: np.sign(a * b)),
    design("small", 200, normal(5), lambda a, b, *_: a + np.maximum(b, 0)),
    design("ridge", 500, correlated(12), lambda a, b, c, d, *_: 3 * np.tanh((a + b + c + d) / 4)),
    Design("friedman, large", lambda rng, n: designs.friedman(rng, n, 20), 8000),
    design("chance", 1000, normal(6), lambda a, b, c, *_: logistic(a + b * c / 2), flip),
    design("rare chance", 3000, normal(4), lambda a, b, *_: logistic(0.7 * a - 3 + (b > 1)), flip),
    Design("shops", shops, 1500),
    design(
        "almost no noise", 400, normal(3), lambda a, b, c: a * b + np.sin(c * a), plus_normal(0.02)
    ),
    design(
        "rings",
        1200,
        uniform(5, -1),
        lambda a, b, c, *_: np.cos(4 * np.sqrt(a**2 + b**2 + c**2)),
        plus_normal(0.5),
    ),
    design("threshold", 700, normal(8), lambda a, b, c, *_: 1.5 * (a + b > 0.5) + c / 2),
    Design("regions", regions, 1200),
    design("faint", 500, normal(8), lambda a, b, c, *_: 0.15 * a * b + 0.1 * c),
]
HELD_OUT = [
    design("friedman 3", 500, uniform(6), friedman_3, plus_normal(0.1)),
    design(
        "tree",
        1500,
        uniform(8),
        lambda a, b, c, *_: np.where(a < 0.4, 2.0 * (b > 0.7), 1 + 2.0 * (c > 0.5)),
    ),
    design("many weak", 800, normal(20), lambda *x: 0.2 * sum(x)),
    design(
        "counts",
        2000,
        uniform(5),
        lambda a, b, c, *_: np.exp(2 * a - b * c),
        lambda rng, t: rng.poisson(t) * 1.0,
    ),
    design(
        "heavy tails",
        300,
        correlated(6),
        lambda a, b, *_: np.abs(a) - b / 2,
        lambda rng, t: t + rng.standard_t(3, len(t)),
    ),
    design("three-way*", 4000, uniform(5, -1), lambda a, b, c, *_: 6 * a * b * c),
    design(
        "saddle*",
        600,
        normal(4),
        lambda a, b, c, d: np.tanh(a) * b - np.sin(c) * np.tanh(d),
        plus_normal(0.5),
    ),
    design(
        "largest",
        10_000,
        normal(10),
        lambda a, b, c, d, *_: np.maximum(np.maximum(a, b), c) + np.sin(2 * d),
    ),
    design("wide", 400, normal(100), lambda a, b, c, *_: a - b + c**2 / 2),
    design(
        "chance, correlated",
        1500,
        correlated(8),
        lambda a, b, c, *_: logistic(np.minimum(a, b) - c**2 / 4 + 1),
        flip,
    ),
    design("bump", 1000, uniform(6, -1), lambda a, b, c, *_: 4 * np.exp(-2 * (a**2 + b**2 + c**2))),
    design("waves", 2000, uniform(6), lambda a, b, c, *_: np.sin(12 * a) + np.sin(5 * (b + c))),
    design("gated", 900, normal(7), lambda a, b, c, d, *_: np.where(a > 0, b, c) + d / 3),
    design("index", 3000, normal(10), lambda a, b, c, d, *_: np.sin(a + b / 2 - c / 2 + d / 3)),
    design("diagonal*", 1500, uniform(4), lambda a, b, *_: 1.5 * ((a + b) % 1 > 0.5)),
    design("ratio", 250, uniform(5), lambda a, b, c, *_: 3 * a / (0.4 + b) + c, plus_normal(0.5)),
    design("chance, few rows", 300, normal(5), lambda a, b, *_: logistic(a - np.abs(b) + 1), flip),
    design(
        "chance, exclusive or*", 2500, uniform(6, -1), lambda a, b, *_: logistic(5 * a * b), flip
    ),
]


def what_if(name, effect, treated, base, outcome=None, link=lambda x: x, n_rows=1000):
    """The column `w` is a flag, and `truth` is its effect at the row."""

    def draw(rng, n):
        x = rng.normal(size=(n, 9))
        w, untreated = flip(rng, treated(*x.T) + np.zeros(n)), base(*x.T)
        y = (outcome or plus_normal())(rng, link(untreated + w * effect(*x.T)))
        return table(x, link(untreated + effect(*x.T)) - link(untreated), y).with_columns(w=w)

    return Design(name, draw, n_rows)


def busy(a, b, c, d, *_):
    return a + np.sin(2 * b) + c * d / 2


WHAT_IFS = [
    what_if("randomised", lambda *_: 0.28, lambda *_: 0.5, busy),
    what_if("weak", lambda *_: 0.09, lambda *_: 0.5, busy),
    what_if("rare", lambda *_: 0.57, lambda *_: 0.07, busy),
    what_if("confounded", lambda *_: 0.3, lambda a, b, *_: logistic(a + b / 2), busy),
    what_if("varying", lambda a, *_: 0.4 + a / 2, lambda *_: 0.5, busy),
    what_if("chance, randomised", lambda *_: 0.5, lambda *_: 0.5, busy, flip, logistic),
    what_if("chance, weak", lambda *_: 0.15, lambda *_: 0.5, busy, flip, logistic),
    what_if("chance, rare", lambda *_: 1.0, lambda *_: 0.07, busy, flip, logistic),
    what_if(
        "chance, confounded",
        lambda *_: 0.5,
        lambda a, b, *_: logistic(a + b / 2),
        busy,
        flip,
        logistic,
    ),
]
