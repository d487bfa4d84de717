"""Spread fits and refits over Spark's executors."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from polars_rfvar import extras
from polars_rfvar.parallel import SERIAL, Result, Task, Workers

functions = extras.require("pyspark.sql.functions", "spark")
_BYTES_A_WAVE = 2**28


@dataclass(frozen=True)
class Executors(Workers):
    """Runs of trees and resamples go to executors. The rest stays on the driver's threads."""

    session: Any = None

    def meanwhile(self, job: Callable[[], Result]) -> Any:
        """Spark's job groups, by which users cancel work, belong to the calling thread."""
        return SERIAL.meanwhile(job)

    def spread(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Iterator[Result]:
        context = self.session.sparkContext
        shared = context.broadcast((function, tasks))

        def run(indices: pa.Array) -> pa.Array:
            work, items = shared.value
            return pa.array(
                [pickle.dumps(work(items[i])) for i in indices.to_pylist()], pa.binary()
            )

        udf, width = functions.arrow_udf(run, "binary"), context.defaultParallelism
        try:
            # A wave of tasks is one job, and its results must fit in spark.driver.maxResultSize.
            done, wave = 0, width
            while done < len(tasks):
                stop = min(done + wave, len(tasks))
                job = self.session.range(done, stop, numPartitions=min(width, stop - done))
                results = (
                    job.select("id", udf("id").alias("result")).toArrow().sort_by("id")["result"]
                )
                yield from (pickle.loads(result.as_buffer()) for result in results)
                done, wave = stop, max(width, _BYTES_A_WAVE * len(results) // results.nbytes)
        finally:
            shared.destroy()
