"""Charts of what the features do."""

from typing import TYPE_CHECKING, Any

import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames
from polars_rfvar.errors import InputError
from polars_rfvar.jobs.explanations import BASELINE, OTHER
from polars_rfvar.plots.common import (
    BAND,
    BLUE,
    GREY,
    MOST_MARKS,
    ORANGE,
    alt,
    as_labels,
    fields_of,
    free_axis,
    safe_text,
)

if TYPE_CHECKING:
    from altair import LayerChart


_MOST_COLOURS, _HEIGHT = 8, 300


def importance(result: pl.DataFrame, top: int = 25) -> "LayerChart":
    """The largest terms of `importance` or `importance_ci`. Grey intervals include 0."""
    has_interval = "conf_low" in frames.names_of(result)
    rows = fields_of(result, term="term", **(BAND if has_interval else {"estimate": "estimate"}))
    if not has_interval:
        rows = rows.with_columns(low=0.0, high="estimate")
    rows = rows.sort("estimate", descending=True, nulls_last=True).head(
        checks.integer("top", top, 1)
    )
    clear = alt.datum.low > 0 if has_interval else alt.datum.estimate > 0
    base = alt.Chart(rows, width=420).encode(
        y=alt.Y("term:N", sort=None, title=None),
        color=alt.condition(clear, alt.value(BLUE), alt.value(GREY)),
        tooltip=rows.columns,
    )
    bars = base.mark_rule(strokeWidth=2).encode(
        x=alt.X("low:Q", title="Importance", axis=alt.Axis(tickCount=5)), x2="high:Q"
    )
    return bars + base.mark_point(filled=True, size=60, opacity=1).encode(x="estimate:Q")


def _curves(rows: pl.DataFrame, feature: str, legend: str) -> "LayerChart":
    """A band over ordered values, or a bar for each level. A `group` gives the colours."""
    dtype, color = rows.schema["value"], alt.value(BLUE)
    if "group" in rows.columns:
        shown = alt.Legend(symbolOpacity=1)
        color = alt.Color("group:N", title=safe_text(legend), sort=None, legend=shown)
    low = alt.Y("low:Q", **free_axis("Mean prediction"))
    if not (dtype.is_numeric() or dtype in (pl.Date, pl.Datetime)):
        base = alt.Chart(rows.with_columns(as_labels(rows["value"])), width=420).encode(
            x=alt.X("value:N", title=safe_text(feature), sort=None, axis=alt.Axis(labelAngle=-30)),
            color=color,
        )
        base = base.encode(xOffset=alt.XOffset("group:N", sort=None)) if legend else base
        bars = base.mark_rule(strokeWidth=2).encode(y=low, y2="high:Q")
        return bars + base.mark_circle(size=60, opacity=1).encode(y="estimate:Q")
    x = alt.X("value:Q" if dtype.is_numeric() else "value:T", **free_axis(feature))
    base = alt.Chart(rows.drop_nulls("value"), width=420, height=_HEIGHT).encode(x=x, color=color)
    chart = base.mark_area(opacity=0.2).encode(y=low, y2="high:Q")
    chart += base.mark_line().encode(y="estimate:Q")
    if not rows["value"].has_nulls():
        return chart
    # The null level has no place on the axis, so it stands beside it.
    beside = alt.Chart(rows.filter(pl.col("value").is_null())).encode(x=alt.value(436), color=color)
    chart += beside.mark_rule(strokeWidth=2).encode(y=low, y2="high:Q")
    chart += beside.mark_circle(size=60, opacity=1).encode(y="estimate:Q")
    label = alt.Chart(rows[:1]).mark_text(text="null", fontSize=10, dx=6)
    return chart + label.encode(x=alt.value(436), y=alt.value(_HEIGHT + 12))


def partial_dependence(result: pl.DataFrame) -> "LayerChart":
    """The result of `partial_dependence`, for one output, with its bands.

    The last feature runs along the axis. Groups, or the first of two features, get a colour each;
    if that would take more than eight, the estimates are drawn as a map.
    """
    names = frames.names_of(result)
    checks.require_columns(["estimate"], names, "plotted")
    *keys, feature = names[: names.index("estimate")]
    rows, legend = fields_of(result, value=feature, **BAND), ", ".join(keys)
    if not keys:
        return _curves(rows, feature, legend)
    labels = [as_labels(fields_of(result, group=key).to_series()) for key in keys]
    rows = rows.with_columns(group=pl.concat_str(labels, separator=", "))
    if rows["group"].n_unique() <= _MOST_COLOURS:
        return _curves(rows, feature, legend)
    cells = alt.Chart(rows.with_columns(as_labels(rows["value"])), width=420).mark_rect()
    return alt.layer(
        cells.encode(
            x=alt.X("value:O", title=safe_text(feature), sort=None),
            y=alt.Y("group:O", title=safe_text(legend), sort=None, scale=alt.Scale(reverse=True)),
            color=alt.Color("estimate:Q", title="Mean prediction"),
            tooltip=rows.columns,
        )
    )


def _terms(result: pl.DataFrame) -> pl.DataFrame:
    if any(name.startswith("estimate_") for name in frames.names_of(result)):
        raise InputError(
            "This explains several outputs. Pick one in explain, with label= or time=."
        )
    return fields_of(result, row="row", term="term", value="value", **BAND)


def explanation(result: pl.DataFrame, row: Any = None, top: int = 15) -> "LayerChart":
    """One row of `explain`, by default the first: its largest contributions and their intervals."""
    ids = frames.collect(result, ["row"], "plotted").to_series()
    rows = _terms(result).filter(ids == (ids.first() if row is None else row))
    if rows.is_empty():
        raise InputError(f"The result has no row {row!r}.")
    if (rows["term"] == BASELINE).sum() > 1:
        raise InputError("Several rows share that id. Explain with one that tells them apart.")
    is_baseline, total = pl.col("term") == BASELINE, rows["estimate"].sum()
    title = f"From a baseline of {rows.filter(is_baseline)['estimate'].sum():.4g} to {total:.4g}"
    rows = rows.filter(~is_baseline).sort(pl.col("estimate").abs(), descending=True)
    short = pl.col("value").cast(pl.Float64, strict=False).round_sig_figs(5).cast(pl.String)
    is_long = pl.col("value").str.contains(r"^-?\d+\.\d{5}")
    value = pl.coalesce(pl.when(is_long).then(short), "value", pl.lit("null"))
    named = pl.when(pl.col("term") == OTHER).then("term").otherwise(pl.col("term") + " = " + value)
    rows = rows.head(checks.integer("top", top, 1)).with_columns(term=named)
    base = alt.Chart(rows, width=420, title=title).encode(
        y=alt.Y("term:N", sort=None, title=None), tooltip=rows.columns
    )
    bars = base.mark_bar(opacity=0.75).encode(
        x=alt.X("estimate:Q", title="Contribution"),
        color=alt.condition(alt.datum.estimate > 0, alt.value(BLUE), alt.value(ORANGE)),
    )
    return bars + base.mark_rule().encode(x="low:Q", x2="high:Q")


def explanations(result: pl.DataFrame, top: int = 15) -> "LayerChart":
    """Many rows of `explain`: a dot for each contribution, coloured by a number's rank."""
    rows = _terms(result).filter(pl.col("term") != BASELINE)
    number = pl.col("value").replace({"false": "0", "true": "1"}).cast(pl.Float64, strict=False)
    rows = rows.with_columns(
        size=pl.col("estimate").abs().sum().over("term"),
        rank=((number.rank() - 0.5) / number.count()).over("term"),
    )
    is_top = pl.struct("size", "term").rank("dense", descending=True) <= checks.integer(
        "top", top, 1
    )
    rows = rows.filter(is_top)
    rows = rows.sample(min(rows.height, MOST_MARKS), seed=0, shuffle=True)
    rows = rows.with_columns(place=pl.int_range(pl.len()) * 0.618 % 1).sort("size", descending=True)
    scale = alt.Scale(domain=[0, 1], range=[ORANGE, BLUE], interpolate="rgb")
    color = alt.Color("rank:Q", title="Value's rank", scale=scale)
    order = rows["term"].unique(maintain_order=True).to_list()
    dots = (
        alt.Chart(rows, width=420, height=alt.Step(28))
        .mark_circle(size=14, color=GREY)
        .encode(
            x=alt.X("estimate:Q", title="Contribution"),
            y=alt.Y("term:N", sort=order, title=None, scale=alt.Scale(paddingInner=0.3)),
            yOffset="place:Q",
            tooltip=["row", "term", "value", "estimate", "low", "high"],
        )
    )
    return dots.transform_filter("!isValid(datum.rank)") + dots.encode(color=color)
