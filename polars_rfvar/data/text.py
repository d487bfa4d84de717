"""Notice text that was meant as something else, before it is taken for categories."""

import re
from collections.abc import Sequence

from polars_rfvar import checks
from polars_rfvar.errors import InputError

_NUMBER = re.compile(
    r"\(?[-+−]?\s?[$€£¥]?\s?[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£¥]?[-)]?"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d{1,2}:\d\d.{0,24}"
_DAYS = (
    r"\d{1,4}[-/.]\s?\d{1,2}[-/.]\s?\d{1,4}",
    rf"\d{{1,2}}\.?[-/\s]?{_MONTH}[-/\s,]*\d{{2,4}}",
    rf"{_MONTH}\s\d{{1,2}}(st|nd|rd|th)?,?\s\d{{2,4}}",
)
_DATE = re.compile(rf"([a-z]+,\s)?({'|'.join(_DAYS)})([T\s,]+{_CLOCK})?|{_CLOCK}", re.I)
_BLANK = re.compile(r"|-+|\.|\?|#?n/?a|nan|null|none|missing|#[a-z/0]+[!?]", re.I)
_MISSING = re.compile(r"|#?n/?a|nan|null", re.I)
_YES_OR_NO = re.compile(r"y|yes|t|true|n|no|f|false", re.I)
_FEW_LEVELS, _SAMPLE, _LONGEST = 24, 1000, 80


def refuse_disguised(name: str, levels: Sequence[str], n_values: int, role: str) -> None:
    """Raise if a String column holds numbers or dates. Plain digits in a feature only warn."""
    untidy = [level for level in levels if not level.isdigit()]
    texts = {level: level[:_LONGEST].strip() for level in levels[:: len(levels) // _SAMPLE + 1]}
    texts = {level: text for level, text in texts.items() if not _BLANK.fullmatch(text)}
    dates = [level for level, text in texts.items() if _DATE.fullmatch(text)]
    disguised = dates + [v for v, t in texts.items() if _NUMBER.fullmatch(t) and v not in dates]
    if len(disguised) < max(3, 0.75 * len(texts)):
        return
    if not untidy and len(levels) <= min(_FEW_LEVELS, n_values / 2):
        return  # a few repeated whole numbers are labels
    samples = dict.fromkeys([disguised[0], *untidy[:1]])
    looks, fix = "numbers", "Cast it, or see decimal_comma= and null_values= of pl.read_csv"
    if 2 * len(dates) > len(disguised):
        looks, fix = "dates", "Parse it with .str.to_datetime(format)"
    message = (
        f"The {role} {name!r} is text that looks like {looks}, such as {checks.listed(samples)}. "
        f"{fix}. If its {len(levels):,} values are labels, cast it to pl.Categorical (in SQL, an "
        "ENUM)."
    )
    if untidy or role != "feature":
        raise InputError(message)
    checks.warn(f"{message} They are used as labels.")  # postcodes and identifiers look like this


def warn_of_near_duplicates(name: str, levels: Sequence[str], role: str) -> None:
    """Warn if two labels differ only in case or spaces."""
    seen: dict[str, str] = {}
    pairs = ((seen.setdefault(checks.fold(label), label), label) for label in levels)
    if alike := next((pair for pair in pairs if pair[0] != pair[1]), None):
        checks.warn(
            f"The {role} {name!r} has labels that differ only in case or spaces, such as "
            f"{checks.listed(alike)}. They count as different. To merge them, use "
            ".str.strip_chars().str.to_lowercase()."
        )


def check_classes(name: str, labels: Sequence[str], n_values: int) -> None:
    """Raise if a String target hides missing values, or is too varied to be classes."""
    refuse_disguised(name, labels, n_values, "target")
    if len(labels) > max(_FEW_LEVELS, n_values / 2):
        raise InputError(
            f"The target {name!r} is text with {len(labels):,} different values in {n_values:,} "
            f"rows, such as {labels[0]!r}. Parse it as numbers, or pass task='classification'."
        )
    if markers := [label for label in labels if _MISSING.fullmatch(label.strip())]:
        message = (
            f"The target {name!r} has the label {checks.listed(markers)}, which usually means "
            "missing. Make it null (see null_values= of pl.read_csv), or pass "
            "task='classification' to keep it as a class."
        )
        others = (label.strip() for label in labels if label not in markers)
        if all(_NUMBER.fullmatch(label) or _YES_OR_NO.fullmatch(label) for label in others):
            raise InputError(message)
        checks.warn(message)
