import polars as pl
import pytest

from conftest import as_task

plots = pytest.importorskip("polars_rfvar.plots", exc_type=ImportError)
vl_convert = pytest.importorskip("vl_convert")
NAME = 'a.b["c"] <d>'


def drawn(chart):
    svg = vl_convert.vegalite_to_svg(chart.to_dict())
    assert "NaN" not in svg and "<d>" not in svg
    return svg


def test_each_plot_draws_its_marks_whatever_the_names(train):
    rows = train.rename({"x0": NAME})
    forest = rows.rf.fit("y", n_estimators=20)
    for result in rows.rf.importance(forest), rows.rf.importance_ci(forest, n_resamples=3):
        assert drawn(plots.importance(result)).count('aria-roledescription="point"') == 6
    for result in rows.rf.predict_se(forest), rows.rf.predict_interval(forest):
        assert drawn(plots.estimates(result, NAME)).count('aria-roledescription="circle"') == 400
    assert "area mark" in drawn(plots.partial_dependence(rows.rf.partial_dependence(forest, NAME)))
    assert "green" in drawn(plots.partial_dependence(rows.rf.partial_dependence(forest, "colour")))
    assert "Out-of-bag rmse" in drawn(plots.error_curve(rows.rf.error_curve(forest)))


def test_survival_curves_have_a_band_each(train):
    rows, options = as_task(train, "survival")
    curves = rows.rf.average(
        rows.rf.fit("y", n_estimators=20, **options), "colour", times=[0.5, 1, 2]
    )
    chart = plots.survival(curves, "colour")
    assert drawn(chart).count('aria-roledescription="area mark"') == 4
    assert {layer.mark.interpolate for layer in chart.layer} == {"step-after"}


@pytest.mark.parametrize("name", ["two\nlines", "back\\", "</script><!--"])
def test_any_name_draws_and_stays_text(train, name):
    rows = train.rename({"x0": name}).with_columns(pl.col("colour").replace("red", name))
    forest = rows.rf.fit("y", n_estimators=4, bias_correction=False)
    for chart in (
        plots.importance(rows.rf.importance(forest)),
        plots.estimates(rows.rf.predict_se(forest), name),
        *(
            plots.partial_dependence(rows.rf.partial_dependence(forest, n))
            for n in (name, "colour")
        ),
    ):
        assert name[-4:].strip("\\<") in drawn(chart).replace("\u2060", "").replace("&lt;", "<")
        assert "</script><!--" not in chart.to_html()


@pytest.mark.parametrize("against", ["flag", "colour"])
def test_estimates_against_a_class(train, forest, against):
    svg = drawn(plots.estimates(train.rf.predict_se(forest), against))
    assert svg.count('aria-roledescription="circle"') == 400
    assert str(train[against][0]).lower() + "</text>" in svg
