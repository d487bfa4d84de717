"""Random options, tasks, dtypes and verbs: the guarantees hold for all of them."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polars_rfvar as rfv

from conftest import ONE_OUTPUT, as_task, connect, mixed, same

pytestmark = pytest.mark.slow

X = pl.col("x2")
DTYPES = [
    X.cast(pl.Float32),
    (X * 9).cast(pl.Int8),
    X.round(2).cast(pl.Decimal(8, 2)),
    X > 0,
    (X * 99).cast(pl.Int32).cast(pl.Date),
    (X * 1e12).cast(pl.Int64).cast(pl.Datetime("us", "America/Lima")),
    (X * 1e6).cast(pl.Int64).cast(pl.Duration("ms")),
    pl.format("k{}", X.abs().round().cast(int)).cast(pl.Categorical),
    pl.when(X > 0).then(X / 0),
]
OPTIONS = {
    "sampling": st.sampled_from(["matched", "bootstrap", "subsample", "little_bags", "anchored"]),
    "splitter": st.sampled_from(["best", "random"]),
    "honest": st.booleans(),
    "bias_correction": st.booleans(),
    "max_depth": st.integers(0, 4),
    "min_samples_leaf": st.integers(1, 30),
    "max_features": st.integers(1, 4),
    "weights": st.just("w"),
    "cluster": st.just("g"),
    "seed": st.integers(0, 99),
}
VERBS = {
    "predict_se": ({}, ""),
    "predict": ({"oob": True}, ", oob := true"),
    "average": ({"by": "flag"}, ", 'flag'"),
    "contrast": ({"to": {"x0": 1}}, ", \"to\" := {'x0': 1}"),
    "partial_dependence": ({"feature": "colour"}, ", 'colour'"),
    "importance": ({}, ""),
    "explain": ({"id": "g"}, ", id := 'g'"),
}


@settings(max_examples=40)
@given(
    st.sampled_from(list(ONE_OUTPUT)),
    st.integers(0, len(DTYPES) - 1),
    st.fixed_dictionaries({}, optional=OPTIONS),
    st.sampled_from(list(VERBS)),
    st.integers(30, 120),
)
def test_any_fit_and_verb(task, dtype, options, verb, n_rows):
    rows, roles = as_task(mixed(n_rows), task)
    rows = rows.with_columns(
        DTYPES[dtype].alias("x2"), w=pl.col("x3").abs() + 0.2, g=pl.int_range(n_rows) // 2
    )
    options = {"target": "y", "features": ["x0", "x1", "x2", "colour"]} | roles | options
    forest, again = (
        r.rf.fit(**options, n_estimators=20, n_jobs=n) for r, n in ((rows, 1), (rows.reverse(), 2))
    )
    arguments, in_sql = VERBS[verb]
    found = getattr(rfv, verb)(rows, forest, **arguments)
    assert same(getattr(rfv, verb)(rows.lazy(), again, **arguments).lazy().collect(), found)
    assert same(
        getattr(rfv, verb)(rows, rfv.Forest.from_arrow(forest.to_arrow()), **arguments), found
    )
    numbers = found.select("^(estimate|std_error|conf_).*$")
    con = connect(forest, t=rows)
    query = con.sql(f"FROM rf_{verb}('m', 't'{in_sql})")
    through = query.select(*(f'"{name}"' for name in numbers.columns)).pl()
    np.testing.assert_allclose(through.select(numbers.columns), numbers, rtol=1e-9)
    assert not numbers.select(pl.any_horizontal(pl.all().is_finite().not_().any())).item()
    if verb != "importance" and verb != "predict" and not options.get("honest"):
        low, middle, high = (
            found.select(f"^{n}.*$").to_numpy() for n in ("conf_low", "estimate", "conf_high")
        )
        assert (low <= middle).all() and (middle <= high).all()
