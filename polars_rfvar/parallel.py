"""Run tasks on threads, in order, with a progress bar for long work."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from polars_rfvar import checks


class _ThreadState(threading.local):
    # Set when the caller has gone, as after Ctrl-C. A long task then stops at its next step.
    abandoned = threading.Event()


_this_thread = _ThreadState()
_limiting_blas = threading.Lock()
_callers: set[int] = set()  # an engine's threads that are in a call


def _heeding[Result](
    abandoned: threading.Event, function: Callable[..., Result], *tasks: Any
) -> Result:
    _this_thread.abandoned = abandoned
    return function(*tasks)


def _stop_if_abandoned() -> None:
    if _this_thread.abandoned.is_set():
        raise CancelledError


@cache
def _pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="polars_rfvar")


if hasattr(os, "register_at_fork"):  # a pool's threads do not survive a fork
    os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Between its calls, BLAS's idle threads spin on the cores that ours need.

    The limit is the whole process's, and only the thread that set it can lift it. So of fits that
    overlap, one does both.
    """
    with ExitStack() as stack:
        if _limiting_blas.acquire(blocking=False):
            stack.callback(_limiting_blas.release)
            stack.enter_context(_blas().limit(limits=1))
        yield


@contextmanager
def on_an_engines_thread() -> Iterator[None]:
    """While an engine makes as many such calls as there are threads, each does its own work."""
    _callers.add(caller := threading.get_ident())
    try:
        yield
    finally:
        _callers.discard(caller)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    """Where work runs. A task must hand any work of its own to `SERIAL`, or the pool may stall."""

    n_threads: int
    progress: bool | None = False

    def map[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str = ""
    ) -> Iterator[Result]:
        """Yield each task's result, in order. With a label, long work shows a bar."""
        results = self._run(function, tasks)
        if not label or self.progress is False:
            return results
        from tqdm.auto import tqdm

        forced = self.progress is True
        hidden = False if forced else None  # None hides it outside terminals and notebooks
        delay = 0 if forced else 2
        return iter(tqdm(results, label, len(tasks), leave=forced, disable=hidden, delay=delay))

    def spread[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Iterator[Result]:
        """Like `map`, for picklable work that is worth sending to other machines."""
        return self.map(function, tasks, label)

    @contextmanager
    def meanwhile[Result](self, job: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
        """Start a job beside the caller, to fill any time that it leaves the cores idle.

        Yields what waits for its result.
        """
        if self.n_threads == 1:
            result = job()
            del job  # with whatever it holds
            yield lambda: result
            return
        abandoned = threading.Event()
        with ThreadPoolExecutor(1, thread_name_prefix="polars_rfvar") as thread:
            future = thread.submit(_heeding, abandoned, job)
            del job
            try:
                yield future.result
            finally:
                abandoned.set()

    @property
    def n_free(self) -> int:
        """The threads that one call can expect."""
        return max(self.n_threads // max(len(_callers), 1), 1)

    def here(self) -> Workers:
        """The same threads, for work that is too light to send anywhere."""
        return Workers(self.n_threads, self.progress)

    def _run[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Iterator[Result]:
        if self.n_free == 1 or len(tasks) <= 1:
            for task in tasks:
                _stop_if_abandoned()
                yield function(task)
            return
        abandoned = threading.Event()
        pending: deque[Future[Result]] = deque()  # short, to bound the memory of waiting results
        try:
            for task in tasks:
                _stop_if_abandoned()
                pending.append(_pool(self.n_threads).submit(_heeding, abandoned, function, task))
                if len(pending) > 2 * self.n_threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            abandoned.set()
            for future in pending:
                future.cancel()


SERIAL = Workers(1)


def workers_for(n_jobs: int | None, progress: bool | None = False) -> Workers:
    """Check the user's options. None and -1 mean every core."""
    every_core = n_jobs is None or n_jobs == -1
    return Workers(_cores() if every_core else checks.integer("n_jobs", n_jobs, 1, 1024), progress)


def ranges(total: int, most: int, n_threads: int = 1, multiple: int = 1) -> list[slice]:
    """Cut `range(total)` into even runs of about `most` or fewer, enough for every thread."""
    n_runs = -(-total // max(most, 1))
    n_runs = max(1, -(-n_runs // n_threads) * n_threads)
    size = max(1, -(-total // (n_runs * multiple))) * multiple
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
