"""Charts of predictions, and of how good they are."""

from typing import TYPE_CHECKING, Any

import polars as pl

from polars_rfvar import checks
from polars_rfvar.data import frames
from polars_rfvar.errors import InputError
from polars_rfvar.inference.intervals import probability_interval
from polars_rfvar.plots.common import (
    BAND,
    BLUE,
    GREY,
    MOST_MARKS,
    alt,
    fields_of,
    free_axis,
    safe_text,
)

if TYPE_CHECKING:
    from altair import Chart, LayerChart


def estimates(result: pl.DataFrame, against: str, *, prefix: str = "") -> "LayerChart":
    """`predict_se` or `predict_interval` against values or classes, for up to 2,000 rows."""
    kind = "conf" if f"{prefix}conf_low" in frames.names_of(result) else "pred"
    ends = {end: f"{prefix}{kind}_{end}" for end in ("low", "high")}
    rows = fields_of(result, actual=against, estimate=f"{prefix}estimate", **ends).drop_nulls()
    is_number = rows["actual"].dtype.is_numeric()
    rows = rows if is_number else rows.cast({"actual": pl.String})
    base = alt.Chart(rows.sample(min(rows.height, MOST_MARKS), seed=0), width=380, height=380)
    if is_number:
        base = base.encode(x=alt.X("actual:Q", **free_axis(against)))
    else:  # each class gets a strip, across which its rows are spread
        base = base.transform_window(place="row_number()").encode(
            x=alt.X("actual:N", title=safe_text(against)), xOffset="place:Q"
        )
    bars = base.mark_rule(color=BLUE, opacity=0.35).encode(
        y=alt.Y("low:Q", **free_axis("Estimate")), y2="high:Q"
    )
    dots = base.mark_circle(color=BLUE, size=18).encode(y="estimate:Q", tooltip=rows.columns)
    diagonal = base.mark_line(color=GREY, strokeDash=[4, 4]).encode(y="actual:Q")
    return diagonal + bars + dots if is_number else bars + dots


def calibration(
    result: pl.DataFrame, against: str, label: Any = None, *, bins: int = 10, prefix: str = ""
) -> "LayerChart":
    """How often a class occurred, with a 95% interval, in bins of its predicted chance.

    `result` is from `predict`, on new rows or with `oob=True`. By default it shows every class, or
    the second of two. If `predict` had a `label=`, pass the same one; for 0 and 1, none is needed.
    """
    names, stem = frames.names_of(result), f"{prefix}estimate"
    columns = {n.removeprefix(f"{stem}_"): n for n in names if n.startswith(f"{stem}_")}
    actual = frames.collect(result, [against], "plotted").to_series()
    if label is None and not columns:
        if not (actual.dtype.is_numeric() or actual.dtype == pl.Boolean):
            raise InputError("Pass the class that the estimate is the chance of, as label=.")
        label = 1
    if label is not None:
        text = pl.Series([label]).cast(actual.dtype, strict=False).cast(pl.String)[0]
        columns = {text: columns[checks.one_of("label", text, columns)] if columns else stem}
    shown, n_bins = list(columns.items())[len(columns) == 2 :], checks.integer("bins", bins, 1, 200)
    parts = []
    for text, name in shown:
        rows = fields_of(result, chance=name).with_columns(seen=actual.cast(pl.String) == text)
        rows = rows.drop_nulls()
        if rows.is_empty() or not rows["chance"].is_between(0, 1).all():
            raise InputError(f"{name!r} must hold chances, beside known values of {against!r}.")
        place = (pl.col("chance").rank("min") - 1).cast(pl.Int64) * n_bins // pl.len()
        means = rows.group_by(place.alias("bin")).agg(pl.all().mean(), rows=pl.len()).sort("bin")
        seen = means["seen"].to_numpy().clip(1e-9, 1 - 1e-9)
        ends = probability_interval(
            seen, (seen * (1 - seen) / means["rows"].to_numpy()) ** 0.5, 0.95
        )
        parts.append(
            means.with_columns(
                low=ends["conf_low"], high=ends["conf_high"], label=pl.lit(safe_text(text))
            )
        )
    rows = pl.concat(parts)
    base = alt.Chart(rows, width=380, height=380).encode(
        x=alt.X("chance:Q", title="Predicted chance")
    )
    diagonal = base.mark_line(color=GREY, strokeDash=[4, 4]).encode(y="chance:Q")
    base = base.encode(color=alt.Color("label:N", title=safe_text(against)))
    bars = base.mark_rule().encode(y=alt.Y("low:Q", title="Share observed"), y2="high:Q")
    return (
        diagonal
        + bars
        + base.mark_circle(size=50, opacity=1).encode(y="seen:Q", tooltip=rows.columns)
    )


def effect_ranking(result: pl.DataFrame) -> "LayerChart":
    """The curve of `effect_ranking`, with its band. A ranking that is no use stays at 0."""
    rows = fields_of(result, term="term", share="share", **BAND)
    areas = rows.filter(pl.col("share").is_null()).iter_rows()
    title = ", ".join(
        f"{safe_text(t).upper()} {e:.3g} [{a:.3g}, {b:.3g}]" for t, _, e, a, b in areas
    )
    base = alt.Chart(rows.drop_nulls("share"), width=420).encode(
        x=alt.X("share:Q", title="Share treated, from the top", axis=alt.Axis(format="%"))
    )
    low = alt.Y("low:Q", title="Effect above the average")
    band = base.mark_area(color=BLUE, opacity=0.2).encode(y=low, y2="high:Q")
    zero = base.mark_line(color=GREY, strokeDash=[4, 4]).encode(y=alt.datum(0))
    return (band + zero + base.mark_line(color=BLUE).encode(y="estimate:Q")).properties(title=title)


def error_curve(result: pl.DataFrame, measure: str | None = None) -> "Chart":
    """The result of `error_curve`: out-of-bag error by the number of trees."""
    usual = (
        n
        for n in frames.names_of(result)
        if n.startswith(("rmse", "brier_score", "c_index", "r_loss"))
    )
    measure = measure or next(usual, "rmse")
    chart = alt.Chart(fields_of(result, trees="n_estimators", error=measure), width=420)
    return chart.mark_line(color=BLUE).encode(
        x=alt.X("trees:Q", title="Trees", scale=alt.Scale(type="log", nice=False)),
        y=alt.Y("error:Q", **free_axis(f"Out-of-bag {measure}")),
    )


def survival(
    result: pl.DataFrame, by: str | None = None, *, prefix: str = "", title: str = "Chance"
) -> "LayerChart":
    """Steps and their band for each row of `predict_se` or `average` with `times=`."""
    stem, names = f"{prefix}conf_low_", frames.names_of(result)
    times = [name.removeprefix(stem) for name in names if name.startswith(stem)]
    if not times or not 0 < len(result) * len(times) <= MOST_MARKS:
        raise InputError("Pass a few rows from predict_se or average, called with times=[...].")
    row = pl.int_range(len(result), eager=True)
    labels = (row if by is None else fields_of(result, label=by).to_series()).cast(pl.String)
    rows = pl.concat(
        fields_of(
            result, **{name: f"{prefix}{source}_{time}" for name, source in BAND.items()}
        ).with_columns(time=float(time), label=labels, row=row)
        for time in times
    )
    base = alt.Chart(rows, width=420).encode(
        x=alt.X("time:Q", title="Time"),
        color=alt.Color(
            "label:N", title=safe_text(by or "Row"), legend=alt.Legend(symbolOpacity=1)
        ),
        detail="row:N",
    )
    low = alt.Y("low:Q", title=safe_text(title), scale=alt.Scale(domain=[0, 1]))
    band = base.mark_area(opacity=0.2, interpolate="step-after").encode(y=low, y2="high:Q")
    return band + base.mark_line(interpolate="step-after").encode(y="estimate:Q")
