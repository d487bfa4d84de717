"""Trees as flat arrays, and the way from rows of codes to their leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from polars_rfvar import limits
from polars_rfvar.arrays import Codes, Counts, Floats, Offsets, offsets_of
from polars_rfvar.forest.samples import EVERYTHING
from polars_rfvar.kernels.routing import splits as record
from polars_rfvar.kernels.routing.route import Paths, new_walkers, route
from polars_rfvar.parallel import SERIAL, Workers, ranges

_ALL_CELLS = np.empty((0, 0), np.uint8)
_SPLITS_IN_CACHE = 24_000
_CELLS_WORTH_A_THREAD = 50_000


@dataclass(frozen=True)
class Ensemble:
    """Splits and leaves are numbered through all the trees, depth first.

    A leaf array is empty where it does not apply.
    """

    splits: Codes  # see trees.splits
    sets: Codes
    roots: Codes
    leaf_starts: Codes  # each tree's first leaf, then the number of leaves
    size: Codes  # the draws that fill each leaf
    value: Floats  # their mean, their share of the second of two classes, or their mean survival
    weight: Floats  # their mean weight, and 0 if there are none; empty if it is always 1
    noise: NDArray[np.float32]  # their mean out-of-bag error, in the target's `unit`
    step_starts: Offsets
    steps: Floats  # (steps, 2): a class and its share, or a time and the survival after it

    @property
    def n_trees(self) -> int:
        return len(self.roots)

    @cached_property
    def kerf_weight(self) -> Floats:
        return self.size * self.weight if len(self.weight) else self.size.astype(np.float64)

    def paths(self, trees: slice, codes: Codes) -> Paths:
        """Return the shape of some trees, ready for these rows."""
        limits.check(codes.size, limits.TRAINING_CELLS, "rows times features", "Use fewer rows.")
        first, stop, _ = trees.indices(self.n_trees)
        ordered = record.COMPLETE if codes.size and codes.min() else record.ORDERED
        handles = record.ANYTHING if len(self.sets) else ordered
        leaf_starts = self.leaf_starts[first : stop + 1]
        splits_a_tree = len(self.splits) // self.n_trees
        cold = splits_a_tree > min(_SPLITS_IN_CACHE, 8 * len(codes))
        return Paths(self.splits, self.sets, handles, cold, self.roots[trees], leaf_starts)

    def route(
        self,
        codes: Codes,
        trees: slice = EVERYTHING,
        wanted: Counts | None = None,
        workers: Workers = SERIAL,
    ) -> Codes:
        """Return each row's leaf as (trees, rows), with -1 where `wanted` is 0."""
        paths = self.paths(trees, codes)
        leaves = np.empty((len(paths.roots), len(codes)), np.int32)

        def fill(part: slice) -> None:
            cells = _ALL_CELLS if wanted is None else wanted[part]
            route(
                paths._replace(roots=paths.roots[part]), codes, cells, new_walkers(), leaves[part]
            )

        n_threads = workers.n_threads if leaves.size > _CELLS_WORTH_A_THREAD else 1
        list(workers.map(fill, ranges(len(leaves), len(leaves), n_threads)))
        return leaves

    @classmethod
    def concatenate(cls, parts: list["Ensemble"], workers: Workers = SERIAL) -> "Ensemble":
        """Join runs of trees. The list is emptied on the way, to keep the peak memory low."""
        names = [field.name for field in fields(cls)]
        starts = {name: offsets_of([_n_items(part, name) for part in parts]) for name in names}
        whole = {name: _room(parts, name, starts[name][-1]) for name in names}

        def copy(index: int) -> None:
            part, parts[index] = parts[index], None  # type: ignore[call-overload]
            at = {name: int(starts[name][index]) for name in names}
            placed = {}
            for name in names:
                skip = int(name.endswith("_starts"))
                source = getattr(part, name)[skip:]
                placed[name] = whole[name][at[name] + skip :][: len(source)]
                placed[name][:] = source
            record.relocate(placed["splits"], placed["roots"], at["splits"], at["size"], at["sets"])
            placed["leaf_starts"] += at["size"]
            placed["step_starts"] += at["steps"]

        list(workers.map(copy, range(len(parts))))
        return cls(**whole)


def _n_items(part: Ensemble, name: str) -> int:
    return max(0, len(getattr(part, name)) - name.endswith("_starts"))


def _room(parts: Sequence[Ensemble], name: str, n_items: int) -> np.ndarray:
    like = getattr(parts[0], name)
    if name.endswith("_starts"):
        return np.zeros(n_items + 1, like.dtype)
    return np.empty((n_items, *like.shape[1:]), like.dtype)
