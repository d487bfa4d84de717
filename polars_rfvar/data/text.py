"""Notice text that was meant as something else, before it is taken for categories.

The rule: cells that share a template around their digits were probably numbers or dates.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.errors import InputError

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH = re.compile(rf"(?<![a-z])({_MONTHS})(\b|(?=\d)|[a-z]*(ary|ch|il|e|y|ust|t|ber)\b)")
_PARTS = re.compile(r"(\D*?)([.,]?\d(?:[\d.,'’\s]*\d)?(?:e[-+]?\d+)?)(.*)", re.S)
_ONE_NUMBER = re.compile(r"(\d*|\d{1,3}(\D\d{2,3}){0,5}\D\d{3})([.,]\d+)?(e[-+]?\d+)?")
_BLANK = re.compile(r"\W*|#?n/?a|nan|null|none|missing|#[a-z/0]+[!?]", re.I)
_MISSING = re.compile(r"|#?n/?a|nan|null", re.I)
_YES_OR_NO = re.compile(r"y|yes|t|true|n|no|f|false", re.I)
_TO_NUMBERS = "Read cells that mean missing as null, strip units and separators, and cast it"
_FEW_LEVELS, _FEW_TEMPLATES, _SAMPLE, _LONGEST, _MOST = 24, 6, 1000, 80, 0.75


class _Reading(NamedTuple):
    kind: str  # "numbers" or "dates"; or "amounts", with words, or "codes", which may be labels
    template: str = ""


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_date(text: str) -> bool:
    """A clock, or short fields that could be a year and a month, perhaps with a day."""
    text, n_months = _MONTH.subn(" 1 ", text)
    day, *clock = re.split(r"(?<!\d)\d\d?:\d\d(?!\d)", text)
    fields = re.findall(r"\d+", day)
    short = sorted(int(field) for field in fields if len(field) <= 2)
    n_years = sum(len(field) == 4 and "1700" < field < "2300" for field in fields)
    if len(short) + n_years < len(fields) or n_years > 1 or len(fields) > 3:
        return False
    if clock or n_months:
        return len(fields) > 1 or (bool(clock) and not fields)
    if _has_letters(text) or not short or short[0] > 12:
        return False
    return bool(n_years) or (len(short) == 3 and short[1] <= 31 and len(fields[-1]) == 2)


def _read(cell: str) -> _Reading | None:
    text = cell[:_LONGEST].strip().lower()
    if not (parts := _PARTS.fullmatch(text)):
        return None
    before, number, after = parts.groups()
    is_one = _ONE_NUMBER.fullmatch(number)
    if is_one and not any(map(str.isalnum, before + after)) and "#" not in before:
        return _Reading("numbers")
    if _is_date(text):
        return _Reading("dates")
    has_decimals, is_glued = re.search(r"\d[.,]\d", number), re.search(r"[^\W\d][-_#]?$", before)
    if number.isdigit() and (is_glued or re.search(r"[^\W\d]{4}\s$", before)):
        return None  # the commonest forms of a label: "g12", "shop_3", "store 7"
    template = re.sub(r"[^\w#]", "", f"{before}#{re.sub('[0-9]+', '#', after)}")
    if is_one and has_decimals and not is_glued and _has_letters(before + after):
        return _Reading("amounts", re.sub(r"[^\W\d]+", "a", template))
    return _Reading("codes", template)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell))


def worst_cells(cells: Sequence[str]) -> list[str]:
    """The cells that keep a column from being numbers, those with no digit first."""
    odd = sorted((c for c in cells if not is_number(c)), key=lambda c: any(map(str.isdigit, c)))
    return list(dict.fromkeys(odd[:1] + odd[-1:])) or list(cells[:1])


def _kind_of(levels: Iterable[str]) -> str | None:
    readings = [_read(level) for level in levels if not _BLANK.fullmatch(level.strip())]
    templates = Counter(reading.template for reading in readings if reading)
    common = {template for template, _ in templates.most_common(_FEW_TEMPLATES)}
    kinds = Counter(r.kind for r in readings if r and r.template in common)
    return (
        max(kinds, key=kinds.__getitem__)
        if kinds.total() >= max(3, _MOST * len(readings))
        else None
    )


def refuse_disguised(name: str, levels: Sequence[str], n_values: int, role: str) -> None:
    """Raise if a String column holds numbers or dates, and warn if they may be labels."""
    kind = _kind_of(levels[:: len(levels) // _SAMPLE + 1])
    may_be_labels = kind == "codes" or all(level.isdigit() for level in levels)
    is_few = len(levels) <= min(_FEW_LEVELS, n_values / 2)
    is_scale = all(re.fullmatch(r"[<>]?\d+\+?", level) for level in levels)  # such as "3+"
    if kind is None or (is_few and (may_be_labels or is_scale or kind == "amounts")):
        return  # a few repeated values lose nothing as labels
    fix = "Parse it with its format" if kind == "dates" else _TO_NUMBERS
    message = (
        f"The {role} {name!r} is text that looks like {'dates' if kind == 'dates' else 'numbers'}, "
        f"such as {checks.listed(worst_cells(levels))}. {fix}. If its {len(levels):,} values are "
        "labels, cast it to a Categorical or an ENUM."
    )
    if not may_be_labels or (role != "feature" and kind != "codes"):
        raise InputError(message)
    checks.warn(f"{message} They are used as labels.")


def warn_of_near_duplicates(name: str, levels: Sequence[str], role: str) -> None:
    """Warn if two labels differ only in case, spaces or Unicode form."""
    seen: dict[str, str] = {}
    pairs = ((seen.setdefault(checks.fold(label), label), label) for label in levels)
    if alike := next((pair for pair in pairs if pair[0] != pair[1]), None):
        checks.warn(
            f"The {role} {name!r} has labels that differ only in case or spaces, or in Unicode "
            f"form, such as {alike[0]!a}, {alike[1]!a}. They count as different. To merge them, "
            "trim them, lower their case and normalise them to NFKC."
        )


def warn_of_no_name(name: str, column: pl.Series, is_empty: bool) -> None:
    """A trailing separator leaves an empty column, and a saved index leaves row numbers."""
    is_unnamed = re.fullmatch(r"\s*|Unnamed: \d+", name)
    if is_empty and (is_unnamed or re.fullmatch(r"column_?\d+|_duplicated_\d+|_c\d+", name)):
        checks.warn(
            f"The feature {name!r} is empty and nameless, as after a trailing separator. Drop it."
        )
    elif is_unnamed and column.dtype.is_integer() and len(np.unique(column)) == len(column):
        checks.warn(f"The feature {name!r} has no name, and looks like saved row numbers. Drop it.")


def check_classes(name: str, labels: Sequence[str], n_values: int) -> None:
    """Raise if a String target hides missing values, or is too varied to be classes."""
    is_varied = len(labels) > max(_FEW_LEVELS, n_values / 2)
    if not is_varied or _kind_of(labels[:_SAMPLE]) != "codes":
        refuse_disguised(name, labels, n_values, "target")
    if is_varied:
        raise InputError(
            f"The target {name!r} is text with {len(labels):,} different values in {n_values:,} "
            f"rows, such as {labels[0]!r}. Parse it as numbers, or pass task='classification'."
        )
    if markers := [label for label in labels if _MISSING.fullmatch(label.strip())]:
        message = (
            f"The target {name!r} has the label {checks.listed(markers)}, which usually means "
            "missing. Read it as null, or pass task='classification' to keep it as a class."
        )
        others = (label.strip() for label in labels if label not in markers)
        if all(_read(v) == _Reading("numbers") or _YES_OR_NO.fullmatch(v) for v in others):
            raise InputError(message)
        checks.warn(message)
