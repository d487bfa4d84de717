"""The scales on which a correction's stages add up, each with the loss that they lower.

Arrays are (..., outputs). `sums` are on the link's scale, and `y` and means on the outcome's.
"""

import numpy as np

from polars_rfvar.arrays import Floats

MOST_LOG_ODDS = 12.0  # so that no probability is certain


class Link:
    """The identity, with squared error."""

    is_probability = False
    largest_step = np.inf  # Newton's method overshoots where the loss is far from quadratic
    damping = 1.0

    def mean(self, sums: Floats) -> Floats:
        return sums

    def of_mean(self, mean: Floats) -> Floats:
        return mean

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats | float]:
        """Return the loss's downhill slope and its curvature."""
        return y - sums, 1.0

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return (y - sums) ** 2

    def dispersion(self, loss: Floats) -> Floats | float:
        """The loss that a unit of log likelihood is worth."""
        return 2 * loss


class Logit(Link):
    """The log odds of the second of two classes."""

    is_probability, largest_step = True, 3.0

    def mean(self, sums: Floats) -> Floats:
        return 1 / (1 + np.exp(-np.clip(sums, -MOST_LOG_ODDS, MOST_LOG_ODDS)))

    def of_mean(self, mean: Floats) -> Floats:
        return np.log(mean) - np.log1p(-np.minimum(mean, 1 - 1e-12))

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats | float]:
        chances = self.mean(sums)
        return y - chances, chances * (1 - chances)

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return -np.log(np.abs(1 - y - self.mean(sums)))

    def dispersion(self, loss: Floats) -> Floats | float:
        return 1.0


class Softmax(Logit):
    """The logarithm of each class's chance, but for a constant."""

    damping = 0.6  # classes step at once, and each one's step moves the others' chances

    def mean(self, sums: Floats) -> Floats:
        odds = np.exp(np.maximum(sums - sums.max(axis=-1, keepdims=True), -MOST_LOG_ODDS))
        return odds / odds.sum(axis=-1, keepdims=True)

    def of_mean(self, mean: Floats) -> Floats:
        return np.log(mean)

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

    def slopes(self, y: Floats, sums: Floats) -> tuple[Floats, Floats | float]:
        ratios = y / self.mean(sums)
        return ratios - 1, (1 + ratios) / 2

    def losses(self, y: Floats, sums: Floats) -> Floats:
        return y / self.mean(sums) + sums

    def dispersion(self, loss: Floats) -> Floats | float:
        return 0.5
