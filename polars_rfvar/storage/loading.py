"""Check a stored table completely, and build its model.

Columns are read one at a time and let go early, so that little more than the model is ever held.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from polars_rfvar import limits
from polars_rfvar.arrays import Codes, NamedArrays, offsets_of
from polars_rfvar.data.dataset import count_units
from polars_rfvar.data.grid import Grid
from polars_rfvar.errors import InputError, StoredForestError
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.correction import N_CENTRING_MEMBERS
from polars_rfvar.model.model import Header, Model
from polars_rfvar.model.samples import Samples, n_planes
from polars_rfvar.model.trees import Trees
from polars_rfvar.storage import arrow
from polars_rfvar.storage.columnar import assemble, shared_grid
from polars_rfvar.storage.files import Stored
from polars_rfvar.storage.header import damaged, facts_of, read_header, require, require_known
from polars_rfvar.storage.migrations import FORMAT_VERSION
from polars_rfvar.tasks.leaves import SIZE, STATISTICS, VALUE, WEIGHT, Leaves, Statistic

_OF_SHAPE = [*arrow.BY_SPLIT, "levels"]


def _version_of(table: Stored) -> int:
    require("format_version" in table.column_names, "it has no format_version column")
    require(table.num_rows, "it has no rows")
    versions = table.column("format_version").to_pylist()
    if newer := [v for v in versions if isinstance(v, int) and v > FORMAT_VERSION]:
        raise StoredForestError(
            f"This forest has format version {max(newer)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade polars_rfvar."
        )
    require(all(v in range(1, FORMAT_VERSION + 1) for v in versions), "its version is not valid")
    return int(versions[0])


def _runs(sizes: Iterable[int]) -> list[slice]:
    return list(starmap(slice, pairwise(offsets_of(list(sizes)).tolist())))


class _Table:
    """Undoes what a trip through another engine does to types and to the order of rows."""

    def __init__(self, stored: Stored) -> None:
        names = [name for name in stored.column_names if name in arrow.SCHEMA.names]
        require(len(set(names)) == len(names), "it has a column twice")
        self.version = _version_of(stored)
        absent = set(arrow.SCHEMA.names) - set(stored.column_names) - set(STATISTICS)
        require(not absent, f"it lacks the columns {sorted(absent)}")
        self.stored, self._order = stored, list[int]()
        checksums = set(self["checksum"].to_pylist())
        if len(checksums) > 1:
            raise StoredForestError(
                "The rows' checksums differ. If several forests share the table, pick one."
            )
        places = list(zip(self["stage"].to_pylist(), self["tree"].to_pylist(), strict=True))
        self.checksum, self.places = checksums.pop(), sorted(places)
        if places != self.places:
            self._order = sorted(range(len(places)), key=places.__getitem__)

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        require(name in self.stored.column_names, "it lacks a column")
        column = self.stored.column(name).cast(arrow.SCHEMA.field(name).type)
        require(len(column) == self.stored.num_rows, f"its {name} has the wrong length")
        require(name == "header" or not column.null_count, f"its {name} has nulls")
        return column.take(self._order) if self._order else column


def _sets_of_trees(header: Header, n_rows: int) -> list[slice]:
    """Cut the rows into the plain trees' stages, and then the committees."""
    n_trees, correction = header.settings.n_estimators, header.correction
    sizes = [n_trees] * (1 + (header.settings.bias_correction and not correction))
    sizes += [correction.n_members * count for count in correction.n_stages] if correction else []
    sizes += [N_CENTRING_MEMBERS * count for count in header.centring_stages]
    require(sum(sizes) == n_rows, f"it should have {sum(sizes)} different trees in {n_rows} rows")
    return _runs(sizes)


def _lengths(lists: pa.ChunkedArray) -> np.ndarray:
    return pl.Series(pc.list_value_length(lists)).to_numpy().astype(np.int64)


def _items(name: str, lists: pa.ChunkedArray) -> np.ndarray:
    chunks = [pl.Series(chunk.flatten()) for chunk in lists.chunks]
    require(not any(chunk.has_nulls() for chunk in chunks), f"its {name} has nulls")
    return np.concatenate([chunk.to_numpy() for chunk in chunks], dtype=arrow.LISTS[name])


class _Lists:
    """Reads the lists for each set of trees. One that the header does not name is empty."""

    def __init__(self, table: _Table, text: str, stored: list[str], sets: list[slice]) -> None:
        self._table, self._stored, self._sets = table, stored, sets
        n_leaves = _lengths(table["missing_left"]) + 1
        require(n_leaves.sum() <= limits.LEAVES, "a tree's size is absurd")
        self.n_leaves = [n_leaves[run] for run in sets]
        self.checksum = arrow.Checksum(text, self.n_leaves)

    def read(self, names: list[str]) -> list[NamedArrays]:
        found = [{name: np.empty(0, arrow.LISTS[name]) for name in names} for _ in self._sets]
        lengths = dict.fromkeys(names, np.zeros(self._sets[-1].stop, np.int64))
        for name in filter(names.__contains__, self._stored):
            lengths[name] = _lengths(lists := self._table[name])
            for columns, run in zip(found, self._sets, strict=True):
                columns[name] = _items(name, lists[run])
            self.checksum.add(name, [columns[name] for columns in found])
            del lists
            pa.default_memory_pool().release_unused()
        for columns, run, n_leaves in zip(found, self._sets, self.n_leaves, strict=True):
            starts = offsets_of(n_leaves)
            for name in names:  # counters come before what they count
                expected = np.diff(arrow.offsets(name, columns, starts))
                whole = np.array_equal(lengths[name][run], expected)
                if name == "levels":
                    whole &= columns["n_levels"].sum() == len(columns[name])
                elif name in (*arrow.BY_SPLIT, "size"):
                    whole &= np.array_equal(expected, n_leaves - (name != "size"))
                require(whole, f"its {name} has the wrong length")
        return found


def _within(values: Any, low: float, high: float) -> bool:
    return not len(values) or bool(low <= values.min() and values.max() <= high)


def _check_splits(columns: NamedArrays, n_codes: Any) -> None:
    """Check every number that a kernel will use as an index."""
    require(_within(columns["feature"], 0, len(n_codes) - 1), "a split's feature is out of range")
    features, n_levels, levels = columns["feature"], columns["n_levels"], columns["levels"]
    has_set = (n_codes > 0)[features]
    require(np.array_equal(np.isnan(columns["threshold"]), has_set), "a threshold is not valid")
    valid = _within(n_levels, 0, 2**31) and np.array_equal(n_levels > 0, has_set)
    require(valid and _within(levels, 0, 2**31), "its levels are out of range")
    room = np.repeat(n_codes[features[has_set]], n_levels[has_set]) - levels
    require(_within(room, 1, 2**31), "its levels are out of range")


def _check_leaves(columns: NamedArrays, statistics: list[Statistic]) -> None:
    """Check that leaves hold what is declared for them, and nothing else."""
    declared = {statistic.name: statistic for statistic in statistics}
    for name in STATISTICS:
        values, own = columns[name], declared.get(name)
        if own is None or (own.optional and not len(values)):
            require(not len(values), f"its {name} does not belong to its task")
            continue
        count = columns[own.counted_by].sum() if own.counted_by else len(columns["size"])
        require(len(values) == count * own.width, f"its {name} has the wrong length")
        require(_within(values, *own.bounds), f"its {name} is out of range")


def _read_bag(
    header: Header,
    trees: slice,
    blobs: pa.ChunkedArray,
    n_rows: int,
    positions: Codes,
    clusters: Codes,
) -> Bag:
    settings = header.settings
    valid = 2 <= n_rows <= limits.ROWS and len(positions) in (0, n_rows)
    valid &= len(clusters) == n_rows * (header.roles.cluster is not None)
    valid &= _within(positions, 0, 2**31) and _within(clusters, 0, n_rows - 1)
    require(valid, "its training rows are out of range")
    labels = np.array(clusters) if len(clusters) else None
    settings.check_against(header.roles, n_units := count_units(n_rows, labels))
    shape = n_planes(settings), (n_units + 7) // 8
    each = [blob.as_buffer() for blob in blobs]
    require(set(map(len, each)) == {shape[0] * shape[1]}, "its inbag has the wrong length")
    bits = np.frombuffer(b"".join(each), np.uint8).reshape(-1, *shape)
    return Bag(trees, Samples(bits, n_units, settings.honest), np.array(positions), labels)


def _read_bags(inbag: pa.ChunkedArray, columns: NamedArrays, header: Header) -> tuple[Bag, ...]:
    """Each shard that has trees holds a run of them, and a run of the rows' columns."""
    positions, clusters = columns["row_position"], columns["row_cluster"]
    sizes = [(len(inbag), len(positions))]
    if header.sharding:
        sizes = [(own.n_trees, own.n_rows) for own in header.sharding.shards if own.n_trees]
    trees, members = map(_runs, zip(*sizes, strict=True))
    require({len(positions), len(clusters)} <= {0, members[-1].stop}, "it has rows to spare")
    bags = tuple(
        _read_bag(header, run, inbag[run], own.stop - own.start, positions[own], clusters[own])
        for run, own in zip(trees, members, strict=True)
    )
    known: Any = header.sharding.shards if header.sharding else [header]
    same = (bag.samples.n_units == own.n_units for bag, own in zip(bags, known, strict=False))
    require(all(same), "its header does not match its training rows")
    return bags


def _read_shapes(lists: _Lists, n_codes: Codes) -> tuple[Grid, list[Trees]]:
    """Return the grid, and each set of trees with bare leaves."""
    sets = lists.read(_OF_SHAPE)
    for columns in sets:
        _check_splits(columns, n_codes)
    grid, cuts = shared_grid(sets, n_codes)
    shapes = [assemble(*own, n_codes) for own in zip(sets, cuts, lists.n_leaves, strict=True)]
    require(all(shapes), "its nodes have a cycle or a child out of range")
    return grid, list(filter(None, shapes))


def _read(stored: Stored) -> Model:
    text = (table := _Table(stored))["header"][0].as_py()
    require(text, "its first tree, which holds the header, is missing")
    header, names = read_header(text, table.version)
    require_known(names, arrow.LISTS)
    lists = _Lists(table, text, names, runs := _sets_of_trees(header, stored.num_rows))
    grid, shapes = _read_shapes(lists, header.roles.n_codes)
    sets = lists.read([name for name in arrow.LISTS if name not in _OF_SHAPE])
    bags = _read_bags(table["inbag"][runs[0]], sets[0], header)
    require(lists.checksum.finish(bags) == table.checksum, "its checksum does not match")
    task, n_own = header.roles.task, len(sets) - len(header.centring_stages)
    n_plain = 1 if header.correction else n_own
    for index, columns in enumerate(sets):
        size = SIZE if len(columns["weight"]) else SIZE._replace(bounds=(1, 2**31))
        of_committee = [SIZE, VALUE._replace(width=len(task.sum_units) if index < n_own else 1)]
        _check_leaves(
            columns, [size, WEIGHT, *task.statistics] if index < n_plain else of_committee
        )
    sets[0].update(task.migrated(sets[0], table.version))
    needs_noise = any(pool.residuals for pool in header.calibration)
    require(not needs_noise or len(sets[0]["noise"]), "its noise is missing")
    require(bool(header.calibration) == header.settings.has_errors, "its calibration is missing")
    trees = tuple(
        replace(shape, leaves=Leaves({name: own[name] for name in STATISTICS if len(own[name])}))
        for shape, own in zip(shapes, sets, strict=True)
    )
    model = Model(
        **facts_of(header),
        grid=grid,
        stages=trees[:n_plain],
        committees=trees[n_plain:n_own],
        centring=trees[n_own:],
        bags=bags,
    )
    places = np.vstack([np.column_stack(numbers) for _, *numbers in model.numbered()])
    require(np.array_equal(places, table.places), "it should have different trees")
    return model


def from_table(table: Stored) -> Model:
    """Other columns are ignored."""
    try:
        return _read(table)
    except (
        pa.ArrowException,
        pl.exceptions.PolarsError,
        InputError,
        TypeError,
        OverflowError,
    ) as error:
        raise damaged(f"a column or field is not valid ({error})") from error
