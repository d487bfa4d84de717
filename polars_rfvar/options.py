"""How an option is declared: once, as a field with its type, default, bounds and meaning.

The fields become a verb's signature and docstring in Python, and its parameters in SQL and Spark.
"""

from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from polars_rfvar import checks

Check = Callable[[str, Any], Any]

# What an engine must know of an option. It takes a plain value; the names of columns; expressions
# over the rows; values of a column's type; rows that pair by position, as only Polars' can; or a
# second forest.
Takes = Enum("Takes", ["VALUE", "COLUMNS", "EXPRESSIONS", "CELLS", "PAIRED_ROWS", "FOREST"])


def about(meaning: str, takes: Takes = Takes.VALUE) -> dict[str, Any]:
    """Describe an option that has no default, as `field(metadata=about(...))`."""
    return {"meaning": meaning, "takes": takes}


def option[Value](
    default: Value, meaning: str, takes: Takes = Takes.VALUE, check: Check | None = None
) -> Value:
    """Declare an option. Its `Literal` choices, or that it is a `bool`, need no `check`."""
    return field(default=default, metadata=about(meaning, takes) | {"check": check})


def within(least: int, most: int = 2**31 - 1) -> Check:
    return partial(checks.integer, least=least, most=most)


def takes(declared: Field[Any]) -> Takes:
    return declared.metadata.get("takes", Takes.VALUE)


@cache
def _rules(options: Any) -> list[tuple[str, Any, bool, Check]]:
    """Return each checked option's name and default, whether it may be None, and its check."""
    rules = []
    for declared in fields(options):
        name, is_union = declared.name, get_origin(declared.type) in (Union, UnionType)
        kinds = get_args(declared.type) if is_union else (declared.type,)
        given = [kind for kind in kinds if kind is not NoneType]
        # A subclass that narrows the type keeps the bounds.
        versions = (getattr(base, "__dataclass_fields__", {}).get(name) for base in options.__mro__)
        check = next((v.metadata.get("check") for v in versions if v and v.metadata), None)
        if given == [bool]:
            check = checks.flag
        elif [get_origin(kind) for kind in given] == [Literal]:
            check = partial(checks.one_of, choices=get_args(given[0]))
        if check:
            rules.append((name, declared.default, NoneType in kinds, check))
    return rules


@dataclass(frozen=True)
class Options:
    """Some options, which are checked against their declarations when they are given."""

    def __post_init__(self) -> None:
        for name, default, optional, check in _rules(type(self)):  # type: ignore[arg-type]
            value = getattr(self, name)
            if not (optional if value is None else value is default):
                object.__setattr__(self, name, check(name, value))

    def given(self, declared_by: type[Options]) -> dict[str, Any]:
        """The options of one class that are not at their defaults."""
        values = (
            (f.name, getattr(self, f.name, f.default), f.default) for f in fields(declared_by)
        )
        return {n: v for n, v, default in values if type(v) is not type(default) or v != default}

    def taking(self, kind: Takes) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each option of a kind that is not None."""
        for declared in fields(self):
            if takes(declared) is kind and getattr(self, declared.name) is not None:
                yield declared.name, getattr(self, declared.name)
