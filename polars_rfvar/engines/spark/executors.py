"""Send work to Spark's executors and stream its results back, with DataFrames alone."""

import hashlib
import io
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import cloudpickle
import pyarrow as pa

from polars_rfvar import checks
from polars_rfvar.engines.spark.values import DataFrame
from polars_rfvar.errors import RfvarError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.parallel import Workers

REPLIES = "task long, piece int, n_pieces int, content binary"
_REPLIES = pa.schema({"task": "int64", "piece": "int32", "n_pieces": "int32", "content": "binary"})
_BYTES_A_PIECE = 2**23  # far within what one message of Spark Connect holds
_SOME_PARTITIONS = 16


class Parcel:
    """A value for a function to carry. A worker unpacks it once, and keeps it for later tasks."""

    def __init__(self, value: Any, with_plain_trees: bool = True) -> None:
        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, item: Any) -> Any:
                if not isinstance(item, Forest):
                    return super().reducer_override(item)
                model = model_of(item)  # as it is: its stored form would be checked again
                return Forest, (model if with_plain_trees else model.without_plain_trees(),)

        Pickler(content := io.BytesIO()).dump(value)
        self._name, self._size = uuid.uuid4().int, content.tell()
        self._content = pa.compress(content.getbuffer(), "zstd", asbytes=True)

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parcel) and self._name == other._name

    @lru_cache(2)  # noqa: B019
    def open(self) -> Any:
        return pickle.loads(pa.decompress(self._content, self._size, "zstd"))


def reply(work: Callable[[], Any], task: int | None = None) -> Iterator[pa.RecordBatch]:
    """Do some work, and yield its result or our error, with any warnings, as rows of `REPLIES`."""
    with checks.gathered() as notes:
        try:
            result = work()
        except RfvarError as error:
            result = error
    content = pickle.dumps((result, notes))
    del result
    if task is None:
        task = int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
    starts = range(0, len(content), _BYTES_A_PIECE)
    for piece, start in enumerate(starts):
        row = task, piece, len(starts), content[start : start + _BYTES_A_PIECE]
        yield pa.record_batch([[value] for value in row], schema=_REPLIES)


def gather(replies: DataFrame, n_tasks: int = _SOME_PARTITIONS, n_parts: int = 1) -> Iterator[Any]:
    """Yield the results one at a time, in order if their tasks are numbered below `n_tasks`.

    The driver's JVM holds a few copies of what it fetches, so a large result comes in `n_parts`.
    """
    # The shuffle makes the tasks run at once, though their results are fetched in turn.
    part = (replies.piece * n_parts / replies.n_pieces).cast("int")
    place = (replies.task % n_tasks).cast("int") * n_parts + part
    ordered = replies.repartitionById(n_tasks * n_parts, place).sortWithinPartitions(
        "task", "piece"
    )
    content = bytearray()
    for row in ordered.toLocalIterator():
        content += row.content
        if row.piece + 1 == row.n_pieces:
            (result, notes), content = pickle.loads(content), bytearray()
            for note in notes:
                checks.warn(note.message, note.category)
            if isinstance(result, RfvarError):
                raise result
            yield result


@dataclass(frozen=True)
class Executors(Workers):
    """Refits go to executors. The rest of the work on collected rows stays on the driver."""

    session: Any = None

    def spread[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Iterator[Result]:
        parcel = Parcel((function, tasks))

        def numbered(index: int) -> tuple[int, Result]:
            work, items = parcel.open()
            return index, work(items[index])

        def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for index in (index for batch in batches for index in batch["id"].to_pylist()):
                yield from reply(partial(numbered, index), index)

        found = dict(gather(self.session.range(len(tasks)).mapInArrow(run, REPLIES)))
        return map(found.__getitem__, range(len(tasks)))
