"""A model as one Arrow table with a row a tree. `docs/format.md` describes it."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import limits
from polars_rfvar.arrays import Codes, NamedArrays, Offsets, offsets_of
from polars_rfvar.data.dataset import count_units
from polars_rfvar.errors import InputError, StoredForestError
from polars_rfvar.model.bags import Bag
from polars_rfvar.model.correction import N_CENTRING_MEMBERS
from polars_rfvar.model.model import Header, Model
from polars_rfvar.model.samples import Samples, n_planes
from polars_rfvar.storage.columnar import assemble, flatten, shared_grid
from polars_rfvar.storage.header import (
    damaged,
    facts_of,
    read_header,
    require,
    require_known,
    write_header,
)
from polars_rfvar.storage.migrations import FORMAT_VERSION
from polars_rfvar.tasks.leaves import SIZE, STATISTICS, VALUE, WEIGHT, Statistic

_BY_SPLIT = {
    **{"feature": "i4", "threshold": "f8", "missing_left": "?"},
    **{"left": "i4", "right": "i4", "n_levels": "i4"},
}
_COUNTED_BY = {"levels": "n_levels"} | {
    n: s.counted_by for n, s in STATISTICS.items() if s.counted_by
}
_LISTS = {
    **_BY_SPLIT,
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
        **{name: pa.list_(pa.from_numpy_dtype(dtype)) for name, dtype in _LISTS.items()},
        "inbag": pa.large_binary(),
    }
)


def _offsets(name: str, columns: NamedArrays, leaf_starts: Any) -> Offsets:
    """Return where each tree's part of a column begins."""
    if not len(columns[name]):
        return np.zeros(len(leaf_starts), np.int64)
    if name in _COUNTED_BY:
        starts = offsets_of(columns[counter := _COUNTED_BY[name]])
        width = len(columns[name]) // max(starts[-1], 1)
        return starts[_offsets(counter, columns, leaf_starts)] * width
    if name in STATISTICS:
        return leaf_starts * np.int64(len(columns[name]) // leaf_starts[-1])
    if name in _BY_SPLIT:
        return leaf_starts - np.arange(len(leaf_starts))
    return np.minimum(np.arange(len(leaf_starts)), 1) * len(columns[name])  # in the first tree


def checksum(
    header: str, lists: list[str], stages: Sequence[NamedArrays], n_leaves: Any, bags: Sequence[Bag]
) -> str:
    digest = hashlib.sha256(header.encode())
    for columns, sizes in zip(stages, n_leaves, strict=True):
        digest.update(sizes.astype("<i8"))
        for name in lists:
            values = columns[name]
            if name == "threshold":  # NaN has many spellings
                values = np.nan_to_num(values, nan=0, posinf=np.inf, neginf=-np.inf)
            digest.update(len(values).to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(values).data)
    for bag in bags:
        digest.update(bag.samples.bits.data)
    return digest.hexdigest()


def to_table(model: Model) -> pa.Table:
    numbered, none = list(model.numbered()), np.empty(0, np.int32)
    parts = [flatten(trees, model.grid) for trees, _, _ in numbered]
    for index, columns in enumerate(parts):
        bags = () if index else model.bags
        columns["row_position"] = np.concatenate([none, *(bag.positions for bag in bags)])
        columns["row_cluster"] = np.concatenate(
            [none, *(b.clusters for b in bags if b.clusters is not None)]
        )
    n_leaves = [np.diff(trees.leaf_starts) for trees, _, _ in numbered]
    used = [name for name in _LISTS if any(len(columns[name]) for columns in parts)]
    header = write_header(model, used)
    digest, tables = checksum(header, used, parts, n_leaves, model.bags), list[pa.Table]()
    inbag = [bytes(bits) for bag in model.bags for bits in bag.samples.bits]
    for columns, (trees, stages, numbers) in zip(parts, numbered, strict=True):
        lists = {
            name: pa.ListArray.from_arrays(
                pa.array(_offsets(name, columns, trees.leaf_starts), pa.int32()),
                pa.array(columns[name]),
            )
            for name in _LISTS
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


def _conform(table: pa.Table) -> pa.Table:
    """Check the version, and undo what a trip through another engine does to types and order."""
    require("format_version" in table.column_names, "it has no format_version column")
    require(table.num_rows, "it has no rows")
    versions = set(table["format_version"].to_pylist())
    if newer := [v for v in versions if isinstance(v, int) and v > FORMAT_VERSION]:
        raise StoredForestError(
            f"This forest has format version {max(newer)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade polars_rfvar."
        )
    require(all(v in range(1, FORMAT_VERSION + 1) for v in versions), "its version is not valid")
    absent = set(SCHEMA.names) - set(table.column_names) - set(STATISTICS)
    require(not absent, f"it lacks the columns {sorted(absent)}")
    schema = pa.schema(field for field in SCHEMA if field.name in table.column_names)
    table = table.select(schema.names).cast(schema)
    for name in set(schema.names) - {"header", *STATISTICS}:
        require(not table[name].null_count, f"its {name} has nulls")
    if len(set(table["checksum"].to_pylist())) > 1:
        raise StoredForestError(
            "The rows' checksums differ. If several forests share the table, pick one."
        )
    places = list(zip(table["stage"].to_pylist(), table["tree"].to_pylist(), strict=True))
    order = [("stage", "ascending"), ("tree", "ascending")]
    return table if places == sorted(places) else table.sort_by(order)


def _read_stage(rows: pa.Table, stored: list[str]) -> tuple[NamedArrays, Offsets]:
    """A list that the header does not name is empty."""
    columns = {name: np.empty(0, dtype) for name, dtype in _LISTS.items()}
    lengths = dict.fromkeys(_LISTS, np.zeros(rows.num_rows, np.int64))
    for name in stored:
        lists = rows[name].combine_chunks()
        values = lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()]
        require(not values.null_count and not lists.null_count, f"its {name} has nulls")
        columns[name] = pl.Series(values).to_numpy()
        lengths[name] = np.diff(pl.Series(lists.offsets).to_numpy())
    n_leaves = lengths["size"].astype(np.int64)
    require(n_leaves.min() > 0 and n_leaves.sum() <= limits.LEAVES, "a tree's size is absurd")
    leaf_starts = offsets_of(n_leaves)
    for name in _LISTS:  # counters come before what they count
        expected = np.diff(_offsets(name, columns, leaf_starts))
        whole = np.array_equal(lengths[name], expected)
        if name == "levels":
            whole &= columns["n_levels"].sum() == len(columns[name])
        elif name in _BY_SPLIT:
            whole &= len(columns[name]) == leaf_starts[-1] - len(n_leaves)
        require(whole, f"its {name} has the wrong length")
    return columns, n_leaves


def _within(values: Any, low: float, high: float) -> bool:
    return not len(values) or bool(low <= values.min() and values.max() <= high)


def _check_splits(columns: NamedArrays, n_codes: Any) -> None:
    """Check every number that a kernel will use as an index."""
    require(_within(columns["feature"], 0, len(n_codes) - 1), "a split's feature is out of range")
    codes, n_levels, levels = n_codes[columns["feature"]], columns["n_levels"], columns["levels"]
    require(np.array_equal(np.isnan(columns["threshold"]), codes > 0), "a threshold is not valid")
    valid = _within(n_levels, 0, 2**31) and np.array_equal(n_levels > 0, codes > 0)
    valid = (
        valid
        and _within(levels, 0, 2**31)
        and _within(np.repeat(codes, n_levels) - levels, 1, 2**31)
    )
    require(valid, "its levels are out of range")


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
    header: Header, trees: slice, blobs: list[bytes], n_rows: int, positions: Codes, clusters: Codes
) -> Bag:
    settings = header.settings
    valid = 2 <= n_rows <= limits.ROWS and len(positions) in (0, n_rows)
    valid &= len(clusters) == n_rows * (header.roles.cluster is not None)
    valid &= _within(positions, 0, 2**31) and _within(clusters, 0, n_rows - 1)
    require(valid, "its training rows are out of range")
    labels = np.array(clusters) if len(clusters) else None
    settings.check_against(header.roles, n_units := count_units(n_rows, labels))
    shape = n_planes(settings), (n_units + 7) // 8
    require(set(map(len, blobs)) == {shape[0] * shape[1]}, "its inbag has the wrong length")
    bits = np.frombuffer(b"".join(blobs), np.uint8).reshape(-1, *shape)
    return Bag(trees, Samples(bits, n_units, settings.honest), np.array(positions), labels)


def _read_bags(rows: pa.Table, columns: NamedArrays, header: Header) -> tuple[Bag, ...]:
    """Each shard that has trees holds a run of them, and a run of the rows' columns."""
    positions, clusters = columns["row_position"], columns["row_cluster"]
    sizes = [(rows.num_rows, len(positions))]
    if header.sharding:
        sizes = [(own.n_trees, own.n_rows) for own in header.sharding.shards if own.n_trees]
    trees, members = (
        list(starmap(slice, pairwise(offsets_of(n).tolist()))) for n in zip(*sizes, strict=True)
    )
    require({len(positions), len(clusters)} <= {0, members[-1].stop}, "it has rows to spare")
    blobs = rows["inbag"].to_pylist()
    bags = tuple(
        _read_bag(header, run, blobs[run], own.stop - own.start, positions[own], clusters[own])
        for run, own in zip(trees, members, strict=True)
    )
    known: Any = header.sharding.shards if header.sharding else [header]
    same = (bag.samples.n_units == own.n_units for bag, own in zip(bags, known, strict=False))
    require(all(same), "its header does not match its training rows")
    return bags


def _parts(table: pa.Table, header: Header) -> list[pa.Table]:
    """Cut the rows into the plain trees' stages, and then the committees."""
    n_trees, correction = header.settings.n_estimators, header.correction
    sizes = [n_trees] * (1 + (header.settings.bias_correction and not correction))
    sizes += [correction.n_members * count for count in correction.n_stages] if correction else []
    sizes += [N_CENTRING_MEMBERS * count for count in header.centring_stages]
    expected = f"it should have {sum(sizes)} different trees in {table.num_rows} rows"
    require(sum(sizes) == table.num_rows, expected)
    return list(map(table.slice, offsets_of(sizes), sizes))


def _read(table: pa.Table) -> Model:
    table = _conform(table)
    text = table["header"][0].as_py()
    require(text, "its first tree, which holds the header, is missing")
    header, lists = read_header(text, version := table["format_version"][0].as_py())
    require_known(lists, _LISTS)
    require(set(lists) <= set(table.column_names), "it lacks a column")
    parts = _parts(table, header)
    stages, n_leaves = zip(*(_read_stage(part, lists) for part in parts), strict=True)
    bags, n_codes = _read_bags(parts[0], stages[0], header), header.roles.n_codes
    digest = checksum(text, lists, stages, n_leaves, bags)
    require(digest == table["checksum"][0].as_py(), "its checksum does not match")
    task, n_own = header.roles.task, len(stages) - len(header.centring_stages)
    n_plain = 1 if header.correction else n_own
    for index, columns in enumerate(stages):
        _check_splits(columns, n_codes)
        size = SIZE if len(columns["weight"]) else SIZE._replace(bounds=(1, 2**31))
        of_committee = [SIZE, VALUE._replace(width=len(task.sum_units) if index < n_own else 1)]
        _check_leaves(
            columns, [size, WEIGHT, *task.statistics] if index < n_plain else of_committee
        )
    stages[0].update(task.migrated(stages[0], version))
    needs_noise = any(pool.residuals for pool in header.calibration)
    require(not needs_noise or len(stages[0]["noise"]), "its noise is missing")
    require(bool(header.calibration) == header.settings.has_errors, "its calibration is missing")
    grid, cuts = shared_grid(stages, n_codes)
    trees = [assemble(*stage, n_codes) for stage in zip(stages, cuts, n_leaves, strict=True)]
    require(all(trees), "its nodes have a cycle or a child out of range")
    model = Model(
        **facts_of(header),
        grid=grid,
        stages=tuple(filter(None, trees[:n_plain])),
        committees=tuple(filter(None, trees[n_plain:n_own])),
        centring=tuple(filter(None, trees[n_own:])),
        bags=bags,
    )
    places = np.hstack([np.stack(numbers) for _, *numbers in model.numbered()])
    found = [table[name].to_pylist() for name in ("stage", "tree")]
    require(np.array_equal(places, found), "it should have different trees")
    return model


def from_table(table: pa.Table) -> Model:
    """Check a table completely, and build its model. Other columns are ignored."""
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
