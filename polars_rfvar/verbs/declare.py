"""Declare a verb: its options, as a class, and a function that plans its job from them.

The declared name becomes the public function, `name(frame, ...)`, with the class's fields as its
parameters. Type checkers and `help` both see them.
"""

from collections.abc import Callable
from functools import wraps
from typing import (
    Any,
    Concatenate,
    Protocol,
    get_args,
    get_origin,
    overload,
)

import polars as pl

from polars_rfvar.data.frames import AnyFrame, Frame
from polars_rfvar.engines.polars import Namespace, run
from polars_rfvar.jobs.registry import VERBS, Call, Verb
from polars_rfvar.jobs.shapes import ListJob, RowJob, StreamedListJob, TableJob, TotalJob
from polars_rfvar.parallel import Workers

_RETURNS: dict[Any, Any] = {
    RowJob: Frame,
    StreamedListJob: Frame,
    RowJob | TotalJob: Frame | pl.DataFrame,
}


class AddsColumns[**P](Protocol):
    def __call__(self, frame: Frame, *arguments: P.args, **options: P.kwargs) -> Frame: ...


class AddsColumnsOrTotals[**P](Protocol):
    def __call__(self, frame: Frame, *args: P.args, **named: P.kwargs) -> Frame | pl.DataFrame: ...


class verb[**P, C: Call]:
    def __init__(
        self,
        options: Callable[P, C],
        engines: tuple[str, ...] = ("sql", "spark"),
        scalar: tuple[str, ...] = (),
    ) -> None:
        self.declaration: tuple[Any, ...] = options, engines, scalar

    @overload
    def __call__[R](
        self, plan: Callable[[C, Workers], TableJob[R]]
    ) -> Callable[Concatenate[AnyFrame, P], R]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, plan: Callable[[C, Workers], StreamedListJob]
    ) -> AddsColumns[P]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, plan: Callable[[C, Workers], ListJob | TotalJob]
    ) -> Callable[Concatenate[AnyFrame, P], pl.DataFrame]: ...
    @overload
    def __call__(self, plan: Callable[[C, Workers], RowJob]) -> AddsColumns[P]: ...
    @overload
    def __call__(
        self, plan: Callable[[C, Workers], RowJob | TotalJob]
    ) -> AddsColumnsOrTotals[P]: ...
    def __call__(self, plan: Any) -> Any:
        declared = VERBS[plan.__name__] = Verb(plan, *self.declaration)

        def function(frame: AnyFrame, *arguments: Any, **options: Any) -> Any:
            return run(declared, frame, declared.call(*arguments, **options))

        def method(namespace: Namespace, *arguments: Any, **options: Any) -> Any:
            return function(namespace._frame, *arguments, **options)

        shape = declared.shape
        returns = get_args(shape)[0] if get_origin(shape) is TableJob else pl.DataFrame
        declared.publish(
            function, Frame if shape in _RETURNS else AnyFrame, _RETURNS.get(shape, returns)
        )
        setattr(Namespace, declared.name, wraps(function)(method))
        return function


def without_frame[**P, C: Call, R](
    options: Callable[P, C],
) -> Callable[[Callable[[C, Workers], R]], Callable[P, R]]:
    """Declare a function that shares the verbs' options, but takes no frame."""

    def declare(body: Any) -> Any:
        declared = Verb(body, options)  # type: ignore[arg-type]

        def function(*arguments: Any, **given: Any) -> Any:
            return body(call := declared.call(*arguments, **given), call.workers())

        return declared.publish(function, None, declared.shape)

    return declare
