"""Notice text that was meant as something else, before it is taken for categories."""

import polars as pl

from polars_rfvar import checks

_NUMBER = r"^\(?[-+−]?\s?[$€£¥]?\s?[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£¥]?[-)]?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d{1,2}:\d\d.{0,24}"
_DATE = (
    rf"(?i)^(([a-z]+,\s)?(\d{{1,4}}[-/.]\s?\d{{1,2}}[-/.]\s?\d{{1,4}}|\d{{1,2}}\.?[-/\s]?{_MONTH}"
    rf"[-/\s,]*\d{{2,4}}|{_MONTH}\s\d{{1,2}}(st|nd|rd|th)?,?\s\d{{2,4}})([T\s,]+{_CLOCK})?|{_CLOCK})$"
)
_BLANK = r"(?i)^(|-+|\.|\?|#?n/?a|nan|null|none|missing|#[a-z/0]+[!?])$"
_FEW_LEVELS = 24


def refuse_disguised(column: pl.Series, levels: pl.Series, role: str) -> None:
    """Raise if a String column holds numbers or dates. Plain digits in a feature only warn."""
    values = levels.filter(~levels.str.strip_chars().str.contains(_BLANK))
    stripped = values.str.strip_chars()
    is_date, is_number = stripped.str.contains(_DATE), stripped.str.contains(_NUMBER)
    disguised = values.filter(is_date | is_number)
    if len(disguised) < max(3, 0.75 * len(values)):
        return
    plain = levels.str.contains(r"^\d+$")
    # A few repeated whole numbers are labels; anything untidy was meant as a quantity.
    if plain.all() and len(values) <= min(_FEW_LEVELS, column.count() / 2):
        return
    odd = levels.filter(~levels.is_in(disguised.implode()))
    untidy = disguised.filter(~disguised.str.contains(r"^\d+$"))
    sample = checks.listed([*(untidy if len(untidy) else disguised).head(1), *odd.head(1)])
    dates = 2 * is_date.sum() > len(disguised)
    fix = (
        "Parse it with .str.to_datetime(format)"
        if dates
        else "Read it as numbers (see decimal_comma= and null_values= of pl.read_csv) or cast it"
    )
    message = (
        f"The {role} {column.name!r} is text that looks like {'dates' if dates else 'numbers'}, "
        f"such as {sample}. {fix}. If its {len(levels):,} values are labels, cast it to "
        "pl.Categorical (in SQL, an ENUM)."
    )
    if role == "feature" and plain.all():  # postcodes and identifiers look like this
        checks.warn(f"{message} They are used as labels.")
    else:
        raise ValueError(message)


def warn_of_near_duplicates(levels: pl.Series, role: str) -> None:
    """Warn if two labels differ only in case or spaces."""
    folded = levels.str.replace_all(r"\s", "").str.to_lowercase()
    if folded.n_unique() < len(folded):
        alike = levels.filter(folded == folded.filter(folded.is_duplicated())[0])
        checks.warn(
            f"The {role} {levels.name!r} has labels that differ only in case or spaces, such as "
            f"{checks.listed(alike)}. They count as different. To merge them, use "
            ".str.strip_chars().str.to_lowercase()."
        )
