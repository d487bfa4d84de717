"""One table in one Parquet file, on disk or in an object store."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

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


def read(location: Location, storage_options: StorageOptions) -> pa.Table:
    path = local_path(location)
    if path is None:
        uri = os.fspath(location)
        return pl.read_parquet(uri, storage_options=storage_options, glob=False).to_arrow()
    if path.is_dir() and (parts := sorted(path.glob("[!._]*.parquet"))):  # as Spark writes a table
        return pa.concat_tables([read(part, None) for part in parts], promote_options="permissive")
    content = path.read_bytes()  # all at once, in case the file is being replaced
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        require("format_version" in file.schema_arrow.names, f"{path} has no format_version column")
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            require(0 <= group.num_rows <= limits.LEAVES // 100, f"{path} claims an absurd size")
        return file.read(use_threads=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise damaged(f"{path} cannot be read as Parquet ({str(error).strip()})") from error
