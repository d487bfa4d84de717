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


def test_explanations_of_one_row_and_of_many(new, forest):
    result = new.rf.explain(forest)
    one = drawn(plots.explanation(result, 3))
    assert one.count('aria-roledescription="bar"') == 6 and f"colour = {new['colour'][3]}" in one
    assert f"to {new.rf.predict(forest)['estimate'][3]:.4g}" in one
    assert drawn(plots.explanations(result, top=3)).count('aria-roledescription="circle"') == 450
    with pytest.raises(ValueError, match="no row 999"):
        plots.explanation(result, 999)


def test_dependence_by_group_over_two_features_and_at_null(new, forest):
    by = drawn(plots.partial_dependence(new.rf.partial_dependence(forest, "x1", "colour")))
    assert by.count('aria-roledescription="area mark"') == 4 and ">null<" in by
    both = plots.partial_dependence(new.rf.partial_dependence(forest, ["x0", "x1"]))
    assert drawn(both).count('aria-roledescription="rect mark"') == 10 * 11


def test_calibration_counts_each_bin():
    rows = pl.DataFrame({"estimate": [0.2] * 10 + [0.9] * 30, "y": [1, 0] * 5 + [1, 1, 0] * 10})
    chart = plots.calibration(rows, "y")
    assert drawn(chart).count('aria-roledescription="circle"') == 2
    assert chart.data.select("chance", "seen", "rows").rows() == [
        pytest.approx(row) for row in [(0.2, 0.5, 10), (0.9, 2 / 3, 30)]
    ]
    assert chart.data["low"][0] == pytest.approx(0.2366, abs=1e-4)  # Wilson's, for 5 of 10
    with pytest.raises(ValueError, match="must hold chances"):
        plots.calibration(rows.with_columns(estimate=2.0), "y")


@pytest.mark.parametrize(("task", "n_classes"), [("two classes", 1), ("three classes", 3)])
def test_calibration_of_each_class(train, task, n_classes):
    rows, _ = as_task(train, task)
    scored = rows.rf.predict(rows.rf.fit("y", n_estimators=2), oob=True)
    shown = plots.calibration(scored, "y", bins=4).data
    assert shown.height == 4 * n_classes and (shown["chance"] - shown["seen"]).abs().max() < 0.15


def test_a_ranking_has_its_curve_and_its_areas(train, new):
    (rows, options), test = as_task(train, "treatment effect"), as_task(new, "treatment effect")[0]
    result = test.rf.effect_ranking(rows.rf.fit("y", n_estimators=2, **options))
    svg = drawn(plots.effect_ranking(result))
    assert "area mark" in svg and f"AUTOC {result['estimate'][0]:.3g}" in svg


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
        plots.explanation(rows[:1].rf.explain(forest)),
        plots.explanations(rows[:5].rf.explain(forest)),
        plots.partial_dependence(rows.rf.partial_dependence(forest, [name, "colour"], grid=2)),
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
