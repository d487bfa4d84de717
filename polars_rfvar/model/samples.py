"""The units that each tree was grown on, kept as bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polars_rfvar.arrays import Counts
from polars_rfvar.kernels.growing import draws
from polars_rfvar.kernels.numerics.streams import derive
from polars_rfvar.model.settings import Settings

_SCHEMES = {
    "bootstrap": draws.WITH_REPLACEMENT,
    "little_bags": draws.WITHIN_A_HALF,
    "anchored": draws.AROUND_AN_ANCHOR,
}
_COUNT_BITS = 5  # drawing a unit 32 times in a bootstrap has a chance below 1e-35
EVERYTHING = slice(None)


def n_planes(settings: Settings) -> int:
    return (_COUNT_BITS if settings.sampling == "bootstrap" else 1) + settings.honest


@dataclass(frozen=True)
class Samples:
    """Inbag counts, a plane a bit. An honest forest's last plane marks the leaf-filling half."""

    bits: Counts  # (trees, planes, bytes)
    n_units: int
    honest: bool

    @classmethod
    def draw(cls, settings: Settings, n_units: int, trees: slice) -> Samples:
        """Draw the samples of a run of trees that begins a group."""
        settings.require_draws(n_units)
        scheme, n_draws = _SCHEMES.get(settings.sampling, draws.DISJOINT), settings.n_draws(n_units)
        seed = derive(settings.seed, "samples")
        counts = draws.counts_of(scheme, n_draws, settings.trees_a_group, seed, trees, n_units)
        planes = [
            counts & np.uint8(1 << bit) for bit in range(n_planes(settings) - settings.honest)
        ]
        if settings.honest:
            planes.append(np.empty_like(counts))
            seed = derive(settings.seed, "halves")
            draws.hold_back_half(counts, seed, trees.start, np.empty(1, np.uint64), planes[-1])
        packed = [np.packbits(plane, axis=1, bitorder="little") for plane in planes]
        return cls(np.stack(packed, axis=1), n_units, settings.honest)

    @classmethod
    def concatenate(cls, parts: Sequence[Samples]) -> Samples:
        return cls(np.concatenate([part.bits for part in parts]), parts[0].n_units, parts[0].honest)

    def _plane(self, plane: int, trees: slice, units: slice) -> Counts:
        first, stop, _ = units.indices(self.n_units)
        packed = self.bits[trees, plane, first // 8 : (stop + 7) // 8]
        unpacked = np.unpackbits(packed, axis=1, count=stop - first // 8 * 8, bitorder="little")
        return np.ascontiguousarray(unpacked[:, first % 8 :])

    def counts(self, trees: slice = EVERYTHING, units: slice = EVERYTHING) -> Counts:
        """How often each tree drew each unit, as (trees, units)."""
        counts = self._plane(0, trees, units)
        for plane in range(1, self.bits.shape[1] - self.honest):
            counts |= self._plane(plane, trees, units) * np.uint8(1 << plane)
        return counts

    def filling(self, trees: slice = EVERYTHING) -> Counts:
        """The counts of the units that fill the leaves."""
        counts = self.counts(trees)
        return counts * self._plane(-1, trees, EVERYTHING) if self.honest else counts

    def left_out(self, units: np.ndarray) -> Counts:
        """1 where a tree did not draw a unit, as (trees, the given units)."""
        planes = np.take(self.bits, units >> 3, axis=2)
        masks = np.left_shift(1, units & 7).astype(np.uint8)
        return (np.bitwise_or.reduce(planes, axis=1) & masks == 0).view(np.uint8)
