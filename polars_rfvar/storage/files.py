"""One table in one Parquet file, on disk or in an object store."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from polars_rfvar import limits
from polars_rfvar.storage.header import damaged, require

Location = str | os.PathLike[str]
StorageOptions = dict[str, Any] | None


def local_path(location: Location) -> Path | None:
    """Return the file that a location names, or None if it is in an object store."""
    text = os.fspath(location)
    if text.startswith("file://"):
        from urllib.request import url2pathname  # it takes time to import

        return Path(url2pathname(text.removeprefix("file://").removeprefix("localhost"))).resolve()
    return None if "://" in text else Path(text).expanduser().resolve()


def write(table: pa.Table, location: Location, storage_options: StorageOptions) -> None:
    """Replace the file in one step, so that a reader or a crash never meets half of it."""
    path = local_path(location)
    if path is None:  # an upload appears only once it is complete
        pl.DataFrame(table).write_parquet(os.fspath(location), storage_options=storage_options)
        return
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {path.parent} does not exist.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            pq.write_table(
                table,
                file,
                row_group_size=max(1, table.num_rows * 2**26 // table.nbytes),
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _as_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise damaged(f"{path} cannot be read as Parquet ({str(error).strip()})") from error


class _File:
    """Stands for a table, but reads a column only when asked for it."""

    def __init__(self, path: Path, source: BinaryIO) -> None:
        with _as_parquet(path):
            self._path, self._file = path, pq.ParquetFile(source, page_checksum_verification=True)
            self.column_names, stated = self._file.schema_arrow.names, self._file.metadata
            sizes = [stated.row_group(index).num_rows for index in range(stated.num_row_groups)]
        require("format_version" in self.column_names, f"{path} has no format_version column")
        require(all(0 <= n <= limits.LEAVES // 100 for n in sizes), f"{path} claims an absurd size")
        self.num_rows = sum(sizes)

    def column(self, name: str) -> pa.ChunkedArray:
        with _as_parquet(self._path):
            runs = range(self._file.num_row_groups)
            parts = [self._file.read_row_group(run, [name], use_threads=False) for run in runs]
            return pa.concat_tables(parts or [self._file.schema_arrow.empty_table()]).column(name)


type Stored = pa.Table | _File


def whole(stored: Stored) -> pa.Table:
    return pa.table({name: stored.column(name) for name in stored.column_names})


@contextmanager
def opened(location: Location, storage_options: StorageOptions) -> Iterator[Stored]:
    """A file stays open, and so stays the same if it is replaced meanwhile."""
    path = local_path(location)
    if path is None:
        uri = os.fspath(location)
        yield pl.read_parquet(uri, storage_options=storage_options, glob=False).to_arrow()
    elif path.is_dir() and (
        parts := sorted(path.glob("[!._]*.parquet"))
    ):  # as Spark writes a table
        yield pa.concat_tables([read(part, None) for part in parts], promote_options="permissive")
    else:
        with path.open("rb") as source:
            yield _File(path, source)


def read(location: Location, storage_options: StorageOptions) -> pa.Table:
    with opened(location, storage_options) as stored:
        return whole(stored)
