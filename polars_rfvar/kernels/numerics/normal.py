"""The one formula that needs the normal distribution function on whole arrays."""

import math

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import kernel

_FAR = 30.0  # standard deviations; the distribution function underflows soon after


@kernel
def truncated_means(centre: Floats, spread: Floats, upper: Floats, means: Floats) -> None:
    """Fill `means` with the mean of each normal distribution once it is cut to [0, upper]."""
    for i in range(len(centre)):
        mirrored = centre[i] > upper[i] / 2  # work from the nearer bound, where tails are accurate
        near = (upper[i] - centre[i] if mirrored else centre[i]) / spread[i]
        far = near - upper[i] / spread[i]
        if not spread[i] > 0:
            means[i] = min(max(centre[i], 0.0), upper[i])
            continue
        if spread[i] > 1e3 * upper[i]:
            mean = upper[i] / 2
        elif near < -_FAR:
            mean = spread[i] * (2 / near**3 - 1 / near)
        else:
            density = (math.exp(-near * near / 2) - math.exp(-far * far / 2)) / math.sqrt(2 * np.pi)
            mass = (math.erfc(-near / math.sqrt(2)) - math.erfc(-far / math.sqrt(2))) / 2
            mean = spread[i] * (near + density / mass)
        means[i] = upper[i] - mean if mirrored else mean
