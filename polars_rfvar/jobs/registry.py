"""The verbs, and how a declaration becomes a function with a signature and a docstring."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, fields
from functools import cached_property
from typing import Any, get_origin

from polars_rfvar import checks
from polars_rfvar.errors import InputTypeError
from polars_rfvar.jobs.shapes import Job, ListJob, TableJob
from polars_rfvar.options import Options, option
from polars_rfvar.parallel import Workers, workers_for


@dataclass(frozen=True, kw_only=True)
class Call(Options):
    """A verb's arguments, but for its frame."""

    progress: bool | None = option(None, "By default, long work shows a bar in a terminal.")

    def workers(self) -> Workers:
        return workers_for(1, self.progress)


@dataclass(frozen=True)
class Verb:
    plan: Callable[[Any, Workers], Job]
    options: type[Call]
    engines: tuple[str, ...] = ()  # those that it suits, beside Polars
    scalar: tuple[str, ...] = ()  # the fields of its scalar form in SQL, if it has one

    @property
    def name(self) -> str:
        return self.plan.__name__

    @cached_property
    def shape(self) -> Any:
        return inspect.get_annotations(self.plan)["return"]

    @property
    def streams(self) -> bool:
        return get_origin(self.shape) is not TableJob and self.shape is not ListJob

    @property
    def parameters(self) -> list[Field[Any]]:
        """The positional options, and then the others, from the most specific class on."""
        names = [name for base in self.options.__mro__ for name in inspect.get_annotations(base)]
        return sorted(fields(self.options), key=lambda f: f.kw_only and 1 + names.index(f.name))

    def call(self, *arguments: Any, **options: Any) -> Any:
        known = self.options.__dataclass_fields__
        for name in options.keys() - known.keys():
            hint = checks.suggestion(name, known)
            raise InputTypeError(f"{self.name} has no option {name!r}.{hint}")
        try:
            return self.options(*arguments, **options)
        except TypeError as error:  # Python's own complaints would name the class
            raise InputTypeError(re.sub(r"^\w+\.__init__", self.name, str(error))) from None

    def publish(self, function: Any, frame: Any, returns: Any) -> Any:
        """Give a function the verb's name, signature and docstring. `frame` is its first type."""
        kind = inspect.Parameter
        lines = [inspect.getdoc(self.plan) or "", "", "Parameters", "-" * 10]
        parameters = [kind("frame", kind.POSITIONAL_OR_KEYWORD, annotation=frame)] if frame else []
        for declared in self.parameters:
            place = kind.KEYWORD_ONLY if declared.kw_only else kind.POSITIONAL_OR_KEYWORD
            default = kind.empty if declared.default is MISSING else declared.default
            parameters.append(kind(declared.name, place, default=default, annotation=declared.type))
            if meaning := declared.metadata.get("meaning"):
                lines += [declared.name, *(f"    {line}" for line in textwrap.wrap(meaning, 92))]
        function.__name__ = function.__qualname__ = self.name
        function.__module__, function.__doc__ = self.plan.__module__, "\n".join(lines)
        function.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": returns}
        function.__signature__ = inspect.Signature(parameters, return_annotation=returns)
        return function


VERBS: dict[str, Verb] = {}
