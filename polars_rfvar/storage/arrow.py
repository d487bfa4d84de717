"""A model as one Arrow table with a row a tree. `docs/format.md` describes it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from polars_rfvar.arrays import NamedArrays, Offsets, offsets_of
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.model import Model
from polars_rfvar.parallel import ranges
from polars_rfvar.storage.columnar import flatten
from polars_rfvar.storage.header import write_header
from polars_rfvar.storage.migrations import FORMAT_VERSION
from polars_rfvar.tasks.leaves import STATISTICS

BY_SPLIT = {
    **{"feature": "i4", "threshold": "f8", "missing_left": "?"},
    **{"left": "i4", "right": "i4", "n_levels": "i4"},
}
_COUNTED_BY = {"levels": "n_levels"} | {
    n: s.counted_by for n, s in STATISTICS.items() if s.counted_by
}
LISTS = {
    **BY_SPLIT,
    "levels": "i4",
    **{name: statistic.dtype for name, statistic in STATISTICS.items()},
    **{"row_position": "i4", "row_cluster": "i4"},
}
SCHEMA = pa.schema(
    {
        "format_version": pa.int32(),
        "checksum": pa.string(),
        "header": pa.large_string(),
        "stage": pa.int32(),
        "tree": pa.int32(),
        **{name: pa.list_(pa.from_numpy_dtype(dtype)) for name, dtype in LISTS.items()},
        "inbag": pa.large_binary(),
    }
)


def offsets(name: str, columns: NamedArrays, leaf_starts: Any) -> Offsets:
    """Return where each tree's part of a column begins."""
    if not len(columns[name]):
        return np.zeros(len(leaf_starts), np.int64)
    if name in _COUNTED_BY:
        starts = offsets_of(columns[counter := _COUNTED_BY[name]])
        width = len(columns[name]) // max(starts[-1], 1)
        return starts[offsets(counter, columns, leaf_starts)] * width
    if name in STATISTICS:
        return leaf_starts * np.int64(len(columns[name]) // leaf_starts[-1])
    if name in BY_SPLIT:
        return leaf_starts - np.arange(len(leaf_starts))
    return np.minimum(np.arange(len(leaf_starts)), 1) * len(columns[name])  # in the first tree


class Checksum:
    """It covers the header, each set of trees a list at a time, and then the inbag record.

    Lists come for all the sets at once, so the later sets, which are small, wait their turn.
    """

    def __init__(self, header: str, n_leaves: Sequence[Any]) -> None:
        first, *later = (sizes.astype("<i8").tobytes() for sizes in n_leaves)
        self._digest, self._waiting = (
            hashlib.sha256(header.encode() + first),
            list(map(bytearray, later)),
        )

    def add(self, name: str, each_set: Sequence[np.ndarray]) -> None:
        sinks: list[Any] = [self._digest.update, *(own.extend for own in self._waiting)]
        for sink, values in zip(sinks, each_set, strict=True):
            sink(len(values).to_bytes(8, "little"))
            for block in ranges(len(values), 2**20):
                part = values[block]
                if name == "threshold":  # NaN has many spellings
                    part = np.where(np.isnan(part), 0.0, part)
                sink(part.tobytes())

    def finish(self, bags: Sequence[Bag]) -> str:
        self._digest.update(b"".join(self._waiting))
        for bag in bags:
            self._digest.update(bag.samples.bits.data)
        return self._digest.hexdigest()


def to_table(model: Model) -> pa.Table:
    numbered, none = list(model.numbered()), np.empty(0, np.int32)
    parts = [flatten(trees, model.grid) for trees, _, _ in numbered]
    for index, columns in enumerate(parts):
        bags = () if index else model.bags
        columns["row_position"] = np.concatenate([none, *(bag.positions for bag in bags)])
        columns["row_cluster"] = np.concatenate(
            [none, *(b.clusters for b in bags if b.clusters is not None)]
        )
    used = [name for name in LISTS if any(len(columns[name]) for columns in parts)]
    header = write_header(model, used)
    checksum = Checksum(header, [np.diff(trees.leaf_starts) for trees, _, _ in numbered])
    for name in used:
        checksum.add(name, [columns[name] for columns in parts])
    digest, tables = checksum.finish(model.bags), list[pa.Table]()
    inbag = [bytes(bits) for bag in model.bags for bits in bag.samples.bits]
    for columns, (trees, stages, numbers) in zip(parts, numbered, strict=True):
        lists = {
            name: pa.ListArray.from_arrays(
                pa.array(offsets(name, columns, trees.leaf_starts), pa.int32()),
                pa.array(columns[name]),
            )
            for name in LISTS
        }
        scalars = {
            "format_version": [FORMAT_VERSION] * trees.n_trees,
            "checksum": [digest] * trees.n_trees,
            "header": [None if tables else header] + [None] * (trees.n_trees - 1),
            "stage": stages,
            "tree": numbers,
            "inbag": [b""] * trees.n_trees if tables else inbag,
        }
        tables.append(pa.table(scalars | lists, SCHEMA))
    return pa.concat_tables(tables)
