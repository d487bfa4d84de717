"""`novelty` is even on rows like the training ones, and names what is odd in others."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from test_anything import DTYPES

import polars_rfvar as rfv

from conftest import mixed, numeric, same


def related(n_rows, seed):
    rng = np.random.default_rng(seed)
    city = rng.integers(0, 12, n_rows)
    return mixed(n_rows, seed).with_columns(
        total=pl.col("x0") + pl.col("x2") + pl.col("x3") + rng.normal(0, 0.1, n_rows),
        square=pl.col("x2") ** 2 + rng.normal(0, 0.1, n_rows),
        city=pl.Series([f"city {chr(97 + c)}" for c in city]),
        country=pl.Series([f"land {chr(97 + c // 4)}" for c in city]),
        constant=1.0,
    )


def fitted(rows):
    return rows.rf.fit("y", n_estimators=2, bias_correction=False)


@pytest.fixture(scope="module")
def profiled():
    return fitted(related(2000, 0))


@pytest.mark.parametrize(
    ("draw", "n_rows"),
    [(related, 500), (related, 8000), (lambda n, seed: numeric(n, seed, 100), 200)],
)
def test_fresh_rows_score_evenly(draw, n_rows):
    found = [draw(1000, 99 + seed).rf.novelty(fitted(draw(n_rows, seed))) for seed in range(8)]
    shares, names = pl.concat(found).select("novelty", "novel_features")
    assert np.abs(shares.sort().to_numpy() - np.linspace(0, 1, len(shares))).max() < 0.06
    assert 0.03 < (shares > 0.95).mean() < 0.08
    assert (names.list.len() > 0).equals(shares > 0.95, check_names=False)


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        ({"x0": 12.0}, {"x0"}),
        ({"x3": -np.inf}, {"x3"}),
        ({"x2": pl.lit(None)}, {"x2"}),
        ({"constant": 1.001}, {"constant"}),
        ({"colour": pl.lit("pink")}, {"colour"}),
        ({"city": pl.lit("city a"), "country": pl.lit("land c")}, {"city", "country"}),
    ],
)
def test_each_kind_of_oddity_is_named(profiled, change, causes):
    rows = related(200, 1)
    usual = rows.filter(rows.rf.novelty(profiled)["novelty"] < 0.5)
    found = usual.with_columns(**change).rf.novelty(profiled)
    assert found["novelty"].min() > 0.95
    assert all(set(names) == causes for names in found["novel_features"])


def test_values_that_are_usual_alone_but_not_together(profiled):
    rows = related(300, 1).filter(pl.col("total").abs() < 1, pl.col("x2").abs() < 0.3)
    for name, value in ("total", pl.col("total") + 1.5), ("square", pl.lit(2.0)):
        found = rows.with_columns(value.alias(name)).rf.novelty(profiled)
        assert found["novel_features"].list.contains(name).mean() > 0.9


def test_what_training_often_lacked_or_never_repeated_is_not_novel():
    def with_id(seed):
        return mixed(500, seed).with_columns(id=pl.format("k{}_{}", seed, pl.int_range(500)))

    found = with_id(1).rf.novelty(fitted(with_id(0)))
    assert abs(found["novelty"].mean() - 0.5) < 0.06
    assert (found.filter(pl.col("x1").is_null())["novelty"] > 0.95).mean() < 0.1


def test_a_first_null_is_novel_even_among_rare_labels():
    rows = mixed(300).with_columns(id=pl.format("k{}", pl.int_range(300)))
    found = rows.with_columns(id=pl.lit(None, pl.String)).rf.novelty(fitted(rows))
    assert found["novel_features"].list.first().eq("id").all()


@pytest.mark.parametrize(("wild", "far"), [(np.inf, 1e12), (np.inf, -1e12), (9999999.0, -1000.0)])
def test_a_wild_training_value_hides_nothing(wild, far):
    rows = numeric(100).with_columns(x0=pl.when(pl.int_range(100) < 3).then(wild).otherwise("x0"))
    assert numeric(20, 1).with_columns(x0=far).rf.novelty(fitted(rows))["novelty"].min() > 0.95


@pytest.mark.parametrize("cluster", ["g", None])
def test_new_clusters_or_rows_are_no_odder_than_the_copied_ones(cluster):
    shares = []
    for seed in range(8):
        rows = pl.concat([numeric(60, seed).with_row_index("g")] * 10)
        forest = rows.rf.fit(
            "y", ["x0", "x1", "x2"], cluster=cluster, n_estimators=2, bias_correction=False
        )
        shares.append(numeric(300, 99).rf.novelty(forest)["novelty"])
    assert abs(np.mean(shares) - 0.5) < 0.08 and np.mean(np.greater(shares, 0.95)) < 0.1


def test_a_daily_mean_shows_drift(profiled):
    days = [
        related(500, day).with_columns(pl.col("x1") + (day > 2) * 1.5, day=day)
        for day in range(1, 5)
    ]
    means = pl.concat(days).lazy().rf.novelty(profiled).group_by("day").agg(pl.mean("novelty"))
    means = means.sort("day").collect()["novelty"]
    assert (means[:2] - 0.5).abs().max() < 0.05 and means[2:].min() > 0.56


@pytest.mark.parametrize("dtype", [*DTYPES, pl.lit(None), pl.col("x2") * 1e307])
@pytest.mark.parametrize("n_rows", [2, 40, 300])
def test_any_dtype_batch_order_or_reload_gives_the_same_scores(dtype, n_rows):
    rows, new = (part.with_columns(x2=dtype) for part in (mixed(n_rows), mixed(30, 1)))
    found = new.rf.novelty(fitted(rows))
    again = rfv.Forest.from_arrow(fitted(rows.reverse()).to_arrow())
    assert found["novelty"].is_between(0, 1).all()
    assert same(
        pl.concat([new[:0].rf.novelty(again), *(p.rf.novelty(again) for p in (new[:1], new[1:]))]),
        found,
    )


def test_two_clusters_of_one_row_have_a_profile(train):
    forest = train[:2].with_row_index("g").rf.fit("y", cluster="g", n_estimators=2)
    assert train.rf.novelty(forest)["novelty"].is_between(0, 1).all()


def test_each_group_is_judged_by_its_own_rows(train):
    rows = train.with_columns(pl.col("x0") + 50 * pl.col("flag"))
    forests = rows.rf.fit_by("flag", "y", n_estimators=2, bias_correction=False)
    assert rows.rf.novelty(forests)["novelty"].mean() < 0.6
    assert rows.with_columns(~pl.col("flag")).rf.novelty(forests)["novelty"].min() == 1


def test_a_file_without_a_profile_says_so():
    forest = rfv.load(Path(__file__).parent / "fixtures" / "version_1_regression.parquet")
    with pytest.raises(ValueError, match="Refit"):
        pl.DataFrame(schema=forest.features).rf.novelty(forest)
