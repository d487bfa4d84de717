"""A model as one Arrow table with a row a tree. `docs/format.md` describes it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from polars_rfvar import limits
from polars_rfvar.arrays import Offsets, offsets_of
from polars_rfvar.errors import InputError
from polars_rfvar.forest.columnar import Columns, assemble, flatten, shared_grid
from polars_rfvar.forest.header import DamagedError, Header, read_header, require, write_header
from polars_rfvar.forest.model import Model
from polars_rfvar.forest.samples import Samples, n_planes

FORMAT_VERSION = 1
_INTEGERS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float64())
_BY_SPLIT = {
    "feature": _INTEGERS,
    "threshold": _FLOATS,
    "missing_left": pa.list_(pa.bool_()),
    "left": _INTEGERS,
    "right": _INTEGERS,
    "n_levels": _INTEGERS,
}
_BY_LEAF = {
    "size": _INTEGERS,
    "value": _FLOATS,
    "weight": _FLOATS,
    "noise": pa.list_(pa.float32()),
    "n_steps": _INTEGERS,
}
_COUNTED_BY = {"levels": "n_levels", "step_key": "n_steps", "step_value": "n_steps"}
_LISTS = {
    **_BY_SPLIT,
    "levels": _INTEGERS,
    **_BY_LEAF,
    "step_key": _FLOATS,
    "step_value": _FLOATS,
    "row_position": _INTEGERS,
    "row_cluster": _INTEGERS,
}
SCHEMA = pa.schema(
    {
        "format_version": pa.int32(),
        "checksum": pa.string(),
        "header": pa.large_string(),
        "stage": pa.int32(),
        "tree": pa.int32(),
        **_LISTS,
        "inbag": pa.large_binary(),
    }
)


def _offsets(name: str, columns: Columns, leaf_starts: Any) -> Offsets:
    """Return where each tree's part of a column begins."""
    if not len(columns[name]):
        return np.zeros(len(leaf_starts), np.int64)
    if name in _COUNTED_BY:
        counter = _COUNTED_BY[name]
        return offsets_of(columns[counter])[_offsets(counter, columns, leaf_starts)]
    if name.startswith("row_"):  # held by the first tree
        return np.minimum(np.arange(len(leaf_starts)), 1) * len(columns[name])
    return leaf_starts - np.arange(len(leaf_starts)) * (name in _BY_SPLIT)


def checksum(header: str, stages: Sequence[Columns], n_leaves: Sequence[Any], bits: Any) -> str:
    digest = hashlib.sha256(header.encode())
    for columns, sizes in zip(stages, n_leaves, strict=True):
        digest.update(sizes.astype("<i8"))
        for name in _LISTS:
            values = columns[name]
            if name == "threshold":  # NaN has many spellings
                values = np.nan_to_num(values, nan=0, posinf=np.inf, neginf=-np.inf)
            digest.update(len(values).to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(values).data)
    digest.update(bits)
    return digest.hexdigest()


def to_table(model: Model) -> pa.Table:
    header, n_trees, none = write_header(model), model.settings.n_estimators, np.empty(0, np.int32)
    stages = [flatten(trees, model.grid) for trees in model.stages]
    for stage, columns in enumerate(stages):
        columns["row_position"] = none if stage else model.positions
        columns["row_cluster"] = none if stage or model.clusters is None else model.clusters
    n_leaves = [np.diff(trees.leaf_starts) for trees in model.stages]
    digest = checksum(header, stages, n_leaves, model.samples.bits)
    tables = []
    for stage, (columns, trees) in enumerate(zip(stages, model.stages, strict=True)):
        lists = {
            name: pa.ListArray.from_arrays(
                pa.array(_offsets(name, columns, trees.leaf_starts), pa.int32()),
                pa.array(columns[name]),
            )
            for name in _LISTS
        }
        scalars = {
            "format_version": [FORMAT_VERSION] * n_trees,
            "checksum": [digest] * n_trees,
            "header": [None if stage else header] + [None] * (n_trees - 1),
            "stage": [stage] * n_trees,
            "tree": np.arange(n_trees),
            "inbag": [b"" if stage else bits.tobytes() for bits in model.samples.bits],
        }
        tables.append(pa.table(scalars | lists, SCHEMA))
    return pa.concat_tables(tables)


def _conform(table: pa.Table) -> pa.Table:
    """Check the version, and undo what a trip through another engine does to types and order."""
    require("format_version" in table.column_names, "it has no format_version column")
    require(table.num_rows, "it has no rows")
    versions = set(table["format_version"].to_pylist())
    if newer := [v for v in versions if isinstance(v, int) and v > FORMAT_VERSION]:
        raise InputError(
            f"This forest has format version {max(newer)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade polars_rfvar."
        )
    require(versions == {FORMAT_VERSION}, "its format version is not valid")
    absent = set(SCHEMA.names) - set(table.column_names)
    require(not absent, f"it lacks the columns {sorted(absent)}")
    table = table.select(SCHEMA.names).cast(SCHEMA)
    for name in SCHEMA.names:
        require(name == "header" or not table[name].null_count, f"its {name} has nulls")
    if len(set(table["checksum"].to_pylist())) > 1:
        raise InputError(
            "The rows' checksums differ. If several forests share the table, pick one."
        )
    places = list(zip(table["stage"].to_pylist(), table["tree"].to_pylist(), strict=True))
    return (
        table
        if places == sorted(places)
        else table.sort_by([(n, "ascending") for n in ("stage", "tree")])
    )


def _read_stage(rows: pa.Table) -> tuple[Columns, Offsets]:
    columns, lengths = {}, {}
    for name in _LISTS:
        lists = rows[name].combine_chunks()
        values = lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()]
        require(not values.null_count, f"its {name} has nulls")
        columns[name] = pl.Series(values).to_numpy()
        lengths[name] = np.diff(pl.Series(lists.offsets).to_numpy())
    n_leaves = lengths["size"].astype(np.int64)
    require(n_leaves.min() > 0 and n_leaves.sum() <= limits.LEAVES, "a tree's size is absurd")
    leaf_starts = offsets_of(n_leaves)
    for name in _LISTS:  # counters come before what they count
        expected = np.diff(_offsets(name, columns, leaf_starts))
        whole = np.array_equal(lengths[name], expected)
        if name in _COUNTED_BY:
            whole &= columns[_COUNTED_BY[name]].sum() == len(columns[name])
        elif name in _BY_SPLIT:
            whole &= len(columns[name]) == leaf_starts[-1] - len(n_leaves)
        require(whole, f"its {name} has the wrong length")
    return columns, n_leaves


def _within(values: Any, low: float, high: float) -> bool:
    return not len(values) or bool(low <= values.min() and values.max() <= high)


def _check_values(columns: Columns, header: Header) -> None:
    """Check every number that a kernel will use as an index, or that would spoil a result."""
    target, n_codes, largest = header.roles.target, header.roles.n_codes, 1e300
    require(_within(columns["feature"], 0, len(n_codes) - 1), "a split's feature is out of range")
    codes, n_levels, keys = n_codes[columns["feature"]], columns["n_levels"], columns["step_key"]
    require(
        _within(n_levels, 0, 2**31) and _within(columns["n_steps"], 0, 2**31), "a count is negative"
    )
    has_steps = target.many_classes or target.task == "survival"
    valid = {
        "threshold": np.array_equal(np.isnan(columns["threshold"]), codes > 0),
        "n_levels": np.array_equal(n_levels > 0, codes > 0),
        "levels": _within(columns["levels"], 0, 2**31)
        and (columns["levels"] < np.repeat(codes, n_levels)).all(),
        "size": _within(columns["size"], 0 if len(columns["weight"]) else 1, 2**31),
        "value": bool(len(columns["value"])) != target.many_classes
        and _within(columns["value"], *((0, 1) if target.classes else (-largest, largest))),
        "weight": _within(columns["weight"], 0, 2),
        "noise": _within(columns["noise"], 0, 1e30),
        "n_steps": bool(len(columns["n_steps"])) == has_steps,
        "step_key": _within(keys, 0, len(target.classes) - 1 if target.classes else largest),
        "step_value": _within(columns["step_value"], 0, 1),
    }
    for name, in_range in valid.items():
        require(in_range, f"its {name} is out of range")


def _read_samples(rows: pa.Table, columns: Columns, header: Header) -> Samples:
    settings, n_rows, clusters = (
        header.settings,
        len(columns["row_position"]),
        columns["row_cluster"],
    )
    valid = 2 <= n_rows <= limits.ROWS and _within(columns["row_position"], 0, 2**31)
    valid &= len(clusters) == n_rows * (header.roles.cluster is not None)
    require(valid and _within(clusters, 0, n_rows - 1), "its training rows are out of range")
    n_units = int(clusters.max()) + 1 if len(clusters) else n_rows
    require(settings.can_draw_from(n_units), "its samples are larger than its training rows")
    shape = rows.num_rows, n_planes(settings), (n_units + 7) // 8
    blobs = rows["inbag"].to_pylist()
    require(
        {len(blob) for blob in blobs} == {shape[1] * shape[2]}, "its inbag has the wrong length"
    )
    return Samples(
        np.frombuffer(b"".join(blobs), np.uint8).reshape(shape), n_units, settings.honest
    )


def _read(table: pa.Table) -> Model:
    table = _conform(table)
    text = table["header"][0].as_py()
    require(text, "its first tree, which holds the header, is missing")
    header = read_header(text)
    n_trees, n_stages = header.settings.n_estimators, 1 + header.settings.bias_correction
    found = list(zip(table["stage"].to_pylist(), table["tree"].to_pylist(), strict=True))
    expected = [(stage, tree) for stage in range(n_stages) for tree in range(n_trees)]
    require(
        found == expected, f"it should have {len(expected)} different trees in {len(found)} rows"
    )
    parts = [table.slice(stage * n_trees, n_trees) for stage in range(n_stages)]
    stages, n_leaves = zip(*map(_read_stage, parts), strict=True)
    samples = _read_samples(parts[0], stages[0], header)
    digest = checksum(text, stages, n_leaves, samples.bits)
    require(digest == table["checksum"][0].as_py(), "its checksum does not match")
    for columns in stages:
        _check_values(columns, header)
    calibrated = header.calibration is not None and bool(header.calibration.residuals)
    require(not calibrated or len(stages[0]["noise"]), "its noise is missing")
    grid, cuts = shared_grid(stages, header.roles.n_codes)
    ensembles = [
        assemble(*stage, grid.n_codes) for stage in zip(stages, cuts, n_leaves, strict=True)
    ]
    require(all(ensembles), "its nodes have a cycle or a child out of range")
    clusters = stages[0]["row_cluster"]
    return Model(
        **vars(header),
        grid=grid,
        stages=tuple(filter(None, ensembles)),
        samples=samples,
        positions=np.array(stages[0]["row_position"]),
        clusters=np.array(clusters) if len(clusters) else None,
    )


def from_table(table: pa.Table) -> Model:
    """Check a table completely, and build its model. Other columns are ignored."""
    try:
        return _read(table)
    except (pa.ArrowException, pl.exceptions.PolarsError, TypeError, OverflowError) as error:
        raise DamagedError(f"a column or field is of the wrong kind ({error})") from error
