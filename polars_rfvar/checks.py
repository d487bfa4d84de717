"""Checks on users' arguments, with errors that name the cause and the fix."""

import difflib
import numbers
import re
import sys
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from polars_rfvar.errors import DataWarning, InputError, InputTypeError


class Note(NamedTuple):
    topic: tuple[Any, ...]  # the same for warnings of one kind about one column
    message: str
    category: type[DataWarning]


_gathering = ContextVar[list[Note] | None]("gathering", default=None)


@contextmanager
def gathered() -> Iterator[list[Note]]:
    """Collect this thread's warnings, in place of giving them."""
    notes: list[Note] = []
    token = _gathering.set(notes)
    try:
        yield notes
    finally:
        _gathering.reset(token)


def warn(message: str, category: type[DataWarning] = DataWarning) -> None:
    """Warn, pointing at the user's line."""
    if (notes := _gathering.get()) is not None:
        topic = sys._getframe(1).f_code.co_name, *re.findall("'.*?'", message)[:1]
        notes.append(Note(topic, message, category))
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(str(Path(__file__).parent)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def fold(text: str) -> str:
    """Drop the differences in case, spacing and Unicode form that people overlook."""
    return re.sub(
        r"[\s\u00ad\u200b-\u200f\u2060\ufeff]", "", unicodedata.normalize("NFKC", text)
    ).casefold()


def listed(values: Iterable[object], most: int = 8) -> str:
    """Quote a few values for a message."""
    items = list(values)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + more


def number_text(value: float) -> str:
    """Spell a number for a column's name."""
    return repr(value + 0.0).removesuffix(".0")


def suggestion(text: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known text, if any is near."""
    folded = {fold(item): item for item in known}
    near = difflib.get_close_matches(fold(text), folded, n=1, cutoff=0.75)
    return f" Did you mean {folded[near[0]]!r}?" if near else ""


def require_columns(wanted: Iterable[str], present: Collection[str], role: str) -> None:
    """Raise unless every wanted column is present."""
    wanted = list(wanted)
    for name in wanted:
        if not isinstance(name, str):
            raise InputTypeError(f"The {role} must be a column's name, not {name!r}.")
    known = set(present)
    absent = [name for name in wanted if name not in known]
    if absent:
        hint = suggestion(absent[0], known.difference(wanted))
        if len(known) == 1 and any(mark in next(iter(known)) for mark in ";\t|,"):
            hint = " It has one column: was the file read with the right separator?"
        raise InputError(
            f"The frame lacks the {role} column {listed(absent)}.{hint} "
            f"Columns seen: {listed(present) or 'none'}."
        )


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not known. Use one of {listed(choices)}.")
    return value


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if not is_integer(value) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return value


def level(name: str, value: Any) -> float:
    if not is_number(value) or not 0 < value < 1:
        raise InputError(f"{name} must be between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputTypeError(f"{name} must be text, not {value!r}.")
    return value


def as_list(choice: Any) -> list[Any]:
    """Read an option that takes one name, several or None."""
    return list(choice) if isinstance(choice, list | tuple) else [] if choice is None else [choice]


def count_or_share(name: str, value: Any, whole: int, what: str) -> int:
    """Read a whole number as a count and a float as a share of `whole`."""
    if is_integer(value) and 1 <= value <= whole:
        return int(value)
    if is_number(value) and not is_integer(value) and 0 < value <= 1:
        return max(1, int(value * whole + 1e-9))
    raise InputError(
        f"{name} must be a fraction in (0, 1] or a count from 1 to {whole:,} (the number of "
        f"{what}), not {value!r}."
    )
