"""The kernels of infinite centred and uniform forests (Scornet), at every depth up to a limit.

With g(l) the chance that l cuts on one feature leave two points together, the kernel averages the
product of the g over the ways to share the cuts among the features. Features are added one at a
time: of m cuts among the first j, the number on the jth is binomial(m, 1/j).
"""

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.kernels.compiler.jit import as_int, helper, kernel
from polars_rfvar.kernels.compiler.lanes import LANES, load, splat, store
from polars_rfvar.kernels.compiler.pointers import Pointer, advance, raw


@helper
def _stay_together(x: float, z: float, depth: int, centred: bool, chances: Pointer) -> None:
    """Write g(0), ..., g(depth) to every 16th item. A missing value goes either way."""
    if x != x or z != z:
        for cuts in range(depth + 1):
            chances[cuts * LANES] = 1.0 if x != x and z != z else 0.5**cuts
    elif centred:
        cells = float(1 << depth)
        apart = max(as_int(np.ceil(x * cells)) - 1, 0) ^ max(as_int(np.ceil(z * cells)) - 1, 0)
        for cuts in range(depth + 1):
            chances[cuts * LANES] = apart >> (depth - cuts) == 0
    else:
        gap = abs(x - z)
        rate, term, tail = -np.log(max(gap, 1e-300)), gap, 1.0
        for cuts in range(depth + 1):  # the upper tail of a Poisson distribution
            chances[cuts * LANES] = max(tail, 0.0)
            tail -= term
            term *= rate * (1 / (cuts + 1))


@kernel
def closed_form(
    points: Floats, others: Floats, centred: bool, binomial: Floats, scratch: Floats, values: Floats
) -> None:
    """Fill `values` (points, depths, others) for rows in [0, 1].

    `binomial[j, m, l]` is the chance of l in binomial(m, 1 / (j + 1)).
    """
    n_others, n_features = others.shape
    depth = binomial.shape[1] - 1
    chances, so_far = raw(scratch), advance(raw(scratch), (depth + 1) * LANES)
    for point in range(len(points)):
        for first in range(0, n_others, LANES):
            n_lanes = min(LANES, n_others - first)
            for cuts in range(depth + 1):
                store(so_far, cuts * LANES, 1)
            for feature in range(n_features):
                for lane in range(n_lanes):
                    x, z = points[point, feature], others[first + lane, feature]
                    _stay_together(x, z, depth, centred, advance(chances, lane))
                for cuts in range(depth, -1, -1):
                    total = splat(0, np.float64)
                    shares = advance(raw(binomial), (feature * (depth + 1) + cuts) * (depth + 1))
                    for here in range(cuts + 1):
                        both = load(chances, here * LANES) * load(so_far, (cuts - here) * LANES)
                        total += both * shares[here]
                    store(so_far, cuts * LANES, total)
            for cuts in range(depth + 1):
                out = advance(raw(values), (point * (depth + 1) + cuts) * n_others + first)
                for lane in range(n_lanes):
                    out[lane] = so_far[cuts * LANES + lane]
