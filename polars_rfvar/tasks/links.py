"""The scales on which a correction's stages add up, each with the loss that they lower.

Arrays are (..., outputs). `sums` are on the link's scale, and `y` and means on the outcome's.
"""

import numpy as np

from polars_rfvar.arrays import Floats

MOST_LOG_ODDS = 12.0  # so that no probability is certain
_RAREST = 1e-300  # a shard may lack a class


class Link:
    """The identity, with squared error."""

    has_noise = True  # whether the outcome's scatter must be learnt, and does not follow its mean
    is_probability = False
    largest_step = np.inf  # Newton's method overshoots where the loss is far from quadratic
    damping = 1.0
    boldest = 16  # see `Lesson.boldness`
    trends: Floats | None = None  # (trends, outputs), if smooth effects have fewer outputs

    def mean(self, sums: Floats) -> Floats:
        return sums

    def of_mean(self, mean: Floats) -> Floats:
        return mean

    def start(self, y: Floats, weights: Floats) -> Floats:
        """The best constants (members, outputs), given each member's weights for the rows."""
        return self.of_mean(np.array([np.average(y, axis=0, weights=own) for own in weights]))

    def recentred(self, y: Floats, sums: Floats, weights: Floats) -> Floats:
        """The constants to add to `sums` (members, rows, outputs), by two of Newton's steps."""
        constants = np.zeros_like(sums[:, :1])
        for _ in range(2):
            pulls, masses = (weights[:, None] @ part for part in self.slopes(y, sums + constants))
            constants += np.clip(pulls / (masses + 0.5), -1, 1)
        return constants[:, 0]

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats]:
        """Return the loss's downhill slope and its curvature."""
        return y - sums, np.broadcast_to(1.0, sums.shape)

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return (y - sums) ** 2

    def dispersion(self, loss: Floats) -> Floats | float:
        """The loss that a unit of log likelihood is worth."""
        return 2 * loss

    def to_split_on(self, slopes: Floats, stage: int) -> Floats:
        return slopes

    def leaf_steps(self, slopes: Floats, curvatures: Floats) -> Floats:
        """Newton's step from the leaves' totals, shrunk as if each had part of a row more."""
        return slopes / (curvatures + 0.3)

    def doubt(self, variances: Floats, noise: Floats) -> Floats:
        """Carry variances of the sums over to outputs that have this `noise`."""
        return variances


class LogLink(Link):
    """A logarithmic scale, whose loss is a log likelihood."""

    has_noise = False
    boldest = 4  # a bold fit to few events is too sure, and averaging keeps that

    def dispersion(self, loss: Floats) -> Floats | float:
        return 1.0

    def doubt(self, variances: Floats, noise: Floats) -> Floats:
        return variances * noise**2


class Logit(LogLink):
    """The log odds of the second of two classes."""

    is_probability, largest_step = True, 3.0

    def mean(self, sums: Floats) -> Floats:
        return 1 / (1 + np.exp(-np.clip(sums, -MOST_LOG_ODDS, MOST_LOG_ODDS)))

    def of_mean(self, mean: Floats) -> Floats:
        return np.log(np.maximum(mean, _RAREST)) - np.log1p(-np.minimum(mean, 1 - 1e-12))

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats]:
        chances = self.mean(sums)
        return y - chances, chances * (1 - chances)

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return -np.log(np.abs(1 - y - self.mean(sums)))


class Softmax(Logit):
    """The logarithm of each class's chance, but for a constant."""

    damping = 0.6  # classes step at once, and each one's step moves the others' chances

    def mean(self, sums: Floats) -> Floats:
        odds = np.exp(np.maximum(sums - sums.max(axis=-1, keepdims=True), -MOST_LOG_ODDS))
        return odds / odds.sum(axis=-1, keepdims=True)

    def of_mean(self, mean: Floats) -> Floats:
        return np.log(np.maximum(mean, _RAREST))

    def losses(self, y: Floats, sums: Floats) -> Floats:
        """The same for every class, so that all of them stop and blend alike."""
        right = (y * self.mean(sums)).sum(axis=-1, keepdims=True)
        return np.broadcast_to(-np.log(right), sums.shape)


class Log(Link):
    """The logarithm of a positive mean, whose errors are in proportion to it."""

    largest_step = 2.0

    def mean(self, sums: Floats) -> Floats:
        return np.exp(np.clip(sums, -60, 60))

    def of_mean(self, mean: Floats) -> Floats:
        return np.log(mean)

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats]:
        ratios = y / self.mean(sums)
        return ratios - 1, (1 + ratios) / 2

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return y / self.mean(sums) + sums

    def dispersion(self, loss: Floats) -> Floats | float:
        return 0.5


class OfTrends(LogLink):
    """Another link, seen through its `trends`."""

    def __init__(self, whole: Link, trends: Floats) -> None:
        self.whole, self.basis = whole, trends
        self.largest_step, self.damping = whole.largest_step, whole.damping

    def start(self, y: Floats, weights: Floats) -> Floats:
        return np.zeros((len(weights), len(self.basis)))

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats]:
        slopes, curvatures = self.whole.slopes(y, _times(sums, self.basis))
        return _times(slopes, self.basis.T), _times(curvatures, self.basis.T**2) + 1e-12


def _times(values: Floats, matrix: Floats) -> Floats:
    """One flat product, which is much faster than a stack of them."""
    return (values.reshape(-1, len(matrix)) @ matrix).reshape(*values.shape[:-1], -1)
