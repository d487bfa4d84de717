"""What the charts share.

Columns are renamed before they reach a chart, since Vega reads dots, brackets and quotes in a
name as syntax. Users' names appear only as titles.
"""

import re
from typing import Any

import polars as pl

from polars_rfvar import extras
from polars_rfvar.data import frames

alt = extras.require("altair", "plot")
MOST_MARKS = 2000
BLUE, GREY, ORANGE = "#2a6f97", "#8d99ae", "#d1701c"
# Altair writes a chart's text into an HTML script as it is. An invisible joiner keeps it inside.
_OPENS_A_TAG, _BROKEN_TAG = "<([/!])", "<\u2060$1"
BAND = {"estimate": "estimate", "low": "conf_low", "high": "conf_high"}


def safe_text(name: str) -> str:
    """Vega puts titles in expressions, where a backslash or a line break is syntax."""
    name = re.sub(r"[\x00-\x1f\u2028\u2029]", " ", name).replace("\\", "\u29f5")
    return re.sub(_OPENS_A_TAG, "<\u2060\\1", name)


def fields_of(frame: Any, **sources: str) -> pl.DataFrame:
    """Return some columns under plain names."""
    rows = frames.collect(frame, list(sources.values()), "plotted")
    fields = pl.DataFrame([rows.get_column(source).alias(name) for name, source in sources.items()])
    fields = fields.cast({pl.Decimal: pl.Float64, pl.Categorical: pl.String, pl.Enum: pl.String})
    return fields.with_columns(pl.col(pl.String).str.replace_all(_OPENS_A_TAG, _BROKEN_TAG))


def free_axis(title: str) -> dict[str, Any]:
    return {"title": safe_text(title), "scale": alt.Scale(zero=False)}


def as_labels(values: pl.Series) -> pl.Series:
    """Short text for each value, for an axis or a legend."""
    if values.dtype.is_float() and values.round_sig_figs(4).n_unique() == values.n_unique():
        values = values.round_sig_figs(4)
    texts = values.dt.to_string() if values.dtype.is_temporal() else values.cast(pl.String)
    return texts.fill_null("null")
