"""The largest inputs that are accepted. `docs/reference.md` lists them."""

import psutil

from polars_rfvar.errors import LimitError

ROWS = 50_000_000  # held at once
DEALT_ROWS = 2_000_000_000  # on one machine, where positions have 32 bits
FEATURES = 50_000
TRAINING_CELLS = 2_000_000_000
LEVELS = 5_000_000
CLASSES = 1_000
CAUSES = 20
CORRECTED_CLASSES = 50
CORRECTED_CLASS_CELLS = 5_000_000  # rows times three or more classes, for it to be the default
TREES = 100_000
LEAVES = 1_000_000_000
TARGET_SIZE = 1e150
BLIND_DEPTH = 20
BLIND_CELLS, BLIND_CELLS_A_ROW = 2**14, 64  # a tree may have the greater
KERF_DEPTH = 40
OUTPUT_TIMES = 1_000
COVARIANCE_ROWS = 10_000
JACKKNIFE_CELLS = 400_000_000
GROUP_CELLS = 200_000_000
PAIRS = 200_000_000
EXPLAINED_CELLS = 50_000_000
GRID_POINTS = 10_000
LINEAR_TERMS = 200
RESAMPLES = 100_000
SQL_REPLACED_FORESTS = 4
STORED_ITEMS = 1_500_000_000  # in one column of a forest, whose offsets have 32 bits
SQL_HELD_BYTES = 2**29
SPARK_COLLECTED_CELLS = 100_000_000
_ALWAYS_THERE = 2**26  # bytes, which are not worth asking the system about


def check(size: float, limit: float, what: str, fix: str, bytes_each: float = 0) -> None:
    """Refuse a job that is past a limit, or this machine's memory, before any is spent on it."""
    if size > limit:
        raise LimitError(f"Too many {what}: {size:,.0f}, and the limit is {limit:,.0f}. {fix}")
    require_memory(size * bytes_each, f"{size:,.0f} {what}", fix)


def require_memory(n_bytes: float, what: str, fix: str) -> None:
    if n_bytes > _ALWAYS_THERE and n_bytes > (present := psutil.virtual_memory().total):
        raise LimitError(
            f"It would take about {n_bytes / 1e9:,.1f} GB to hold {what}, and this machine has "
            f"{present / 1e9:,.1f} GB. {fix}"
        )
