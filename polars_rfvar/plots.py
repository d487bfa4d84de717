"""Altair charts of the verbs' results. They need the `plot` extra.

Columns are renamed before they reach a chart, since Vega reads dots, brackets and quotes in a
name as syntax. Users' names appear only as titles.
"""

import re
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_rfvar import checks, extras
from polars_rfvar.data import frames
from polars_rfvar.errors import InputError

if TYPE_CHECKING:
    from altair import Chart, LayerChart

alt = extras.require("altair", "plot")
_MOST_MARKS = 2000
_BLUE, _GREY = "#2a6f97", "#8d99ae"
# Altair writes a chart's text into an HTML script as it is. An invisible joiner keeps it inside.
_OPENS_A_TAG, _BROKEN_TAG = "<([/!])", "<\u2060$1"
_BAND = {"estimate": "estimate", "low": "conf_low", "high": "conf_high"}


def _text(name: str) -> str:
    """Vega puts titles in expressions, where a backslash or a line break is syntax."""
    name = re.sub(r"[\x00-\x1f\u2028\u2029]", " ", name).replace("\\", "\u29f5")
    return re.sub(_OPENS_A_TAG, "<\u2060\\1", name)


def _fields(frame: Any, **sources: str) -> pl.DataFrame:
    """Return some columns under plain names."""
    rows = frames.collect(frame, list(sources.values()), "plotted")
    fields = pl.DataFrame([rows.get_column(source).alias(name) for name, source in sources.items()])
    fields = fields.cast({pl.Decimal: pl.Float64, pl.Categorical: pl.String, pl.Enum: pl.String})
    return fields.with_columns(pl.col(pl.String).str.replace_all(_OPENS_A_TAG, _BROKEN_TAG))


def _free(title: str) -> dict[str, Any]:
    return {"title": _text(title), "scale": alt.Scale(zero=False)}


def importance(result: pl.DataFrame, top: int = 25) -> "LayerChart":
    """The largest terms of `importance` or `importance_ci`. Grey intervals include 0."""
    has_interval = "conf_low" in frames.names_of(result)
    rows = _fields(result, term="term", **(_BAND if has_interval else {"estimate": "estimate"}))
    if not has_interval:
        rows = rows.with_columns(low=0.0, high="estimate")
    rows = rows.sort("estimate", descending=True, nulls_last=True).head(
        checks.integer("top", top, 1)
    )
    clear = alt.datum.low > 0 if has_interval else alt.datum.estimate > 0
    base = alt.Chart(rows, width=420).encode(
        y=alt.Y("term:N", sort=None, title=None),
        color=alt.condition(clear, alt.value(_BLUE), alt.value(_GREY)),
        tooltip=rows.columns,
    )
    bars = base.mark_rule(strokeWidth=2).encode(
        x=alt.X("low:Q", title="Importance", axis=alt.Axis(tickCount=5)), x2="high:Q"
    )
    return bars + base.mark_point(filled=True, size=60, opacity=1).encode(x="estimate:Q")


def estimates(result: pl.DataFrame, against: str, *, prefix: str = "") -> "LayerChart":
    """`predict_se` or `predict_interval` against values or classes, for up to 2,000 rows."""
    kind = "conf" if f"{prefix}conf_low" in frames.names_of(result) else "pred"
    ends = {end: f"{prefix}{kind}_{end}" for end in ("low", "high")}
    rows = _fields(result, actual=against, estimate=f"{prefix}estimate", **ends).drop_nulls()
    is_number = rows["actual"].dtype.is_numeric()
    rows = rows if is_number else rows.cast({"actual": pl.String})
    base = alt.Chart(rows.sample(min(rows.height, _MOST_MARKS), seed=0), width=380, height=380)
    if is_number:
        base = base.encode(x=alt.X("actual:Q", **_free(against)))
    else:  # each class gets a strip, across which its rows are spread
        base = base.transform_window(place="row_number()").encode(
            x=alt.X("actual:N", title=_text(against)), xOffset="place:Q"
        )
    bars = base.mark_rule(color=_BLUE, opacity=0.35).encode(
        y=alt.Y("low:Q", **_free("Estimate")), y2="high:Q"
    )
    dots = base.mark_circle(color=_BLUE, size=18).encode(y="estimate:Q", tooltip=rows.columns)
    diagonal = base.mark_line(color=_GREY, strokeDash=[4, 4]).encode(y="actual:Q")
    return diagonal + bars + dots if is_number else bars + dots


def partial_dependence(result: pl.DataFrame) -> "LayerChart":
    """The result of `partial_dependence`, for one output, with its band."""
    feature = frames.names_of(result)[0]
    rows = _fields(result, value=feature, **_BAND)
    dtype = rows.schema["value"]
    if dtype in (pl.Duration, pl.Time):  # Vega has no type for these
        rows, dtype = rows.with_columns(pl.col("value").dt.to_string()), pl.String()
    base, low = alt.Chart(rows, width=420), alt.Y("low:Q", **_free("Mean prediction"))
    if dtype.is_numeric() or dtype.is_temporal():
        base = base.encode(
            x=alt.X("value:Q" if dtype.is_numeric() else "value:T", **_free(feature))
        )
        band, middle = base.mark_area(color=_BLUE, opacity=0.2), base.mark_line(color=_BLUE)
    else:
        base = base.encode(
            x=alt.X("value:N", title=_text(feature), sort=None, axis=alt.Axis(labelAngle=-30))
        )
        band = base.mark_rule(color=_BLUE, strokeWidth=2)
        middle = base.mark_circle(color=_BLUE, size=60)
    return band.encode(y=low, y2="high:Q") + middle.encode(y="estimate:Q")


def error_curve(result: pl.DataFrame, measure: str | None = None) -> "Chart":
    """The result of `error_curve`: out-of-bag error by the number of trees."""
    usual = (n for n in frames.names_of(result) if n.startswith(("rmse", "brier_score", "c_index")))
    measure = measure or next(usual, "rmse")
    chart = alt.Chart(_fields(result, trees="n_estimators", error=measure), width=420)
    return chart.mark_line(color=_BLUE).encode(
        x=alt.X("trees:Q", title="Trees", scale=alt.Scale(type="log", nice=False)),
        y=alt.Y("error:Q", **_free(f"Out-of-bag {measure}")),
    )


def survival(
    result: pl.DataFrame, by: str | None = None, *, prefix: str = "", title: str = "Chance"
) -> "LayerChart":
    """Steps and their band for each row of `predict_se` or `average` with `times=`."""
    stem, names = f"{prefix}conf_low_", frames.names_of(result)
    times = [name.removeprefix(stem) for name in names if name.startswith(stem)]
    if not times or not 0 < len(result) * len(times) <= _MOST_MARKS:
        raise InputError("Pass a few rows from predict_se or average, called with times=[...].")
    row = pl.int_range(len(result), eager=True)
    labels = (row if by is None else _fields(result, label=by).to_series()).cast(pl.String)
    rows = pl.concat(
        _fields(
            result, **{name: f"{prefix}{source}_{time}" for name, source in _BAND.items()}
        ).with_columns(time=float(time), label=labels, row=row)
        for time in times
    )
    base = alt.Chart(rows, width=420).encode(
        x=alt.X("time:Q", title="Time"),
        color=alt.Color("label:N", title=_text(by or "Row"), legend=alt.Legend(symbolOpacity=1)),
        detail="row:N",
    )
    low = alt.Y("low:Q", title=_text(title), scale=alt.Scale(domain=[0, 1]))
    band = base.mark_area(opacity=0.2, interpolate="step-after").encode(y=low, y2="high:Q")
    return band + base.mark_line(interpolate="step-after").encode(y="estimate:Q")
