import numpy as np
import polars as pl
import pytest
from hypothesis import settings

import polars_rfvar as rfv

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--spark-connect", action="store_true", help="test Spark through a server")


def numeric(n_rows, seed=0, n_features=4):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_features))
    frame = pl.DataFrame(x, schema=[f"x{j}" for j in range(n_features)], orient="row")
    return frame.with_columns(y=2 * pl.col("x0") + pl.col("x1") + rng.normal(size=n_rows))


def mixed(n_rows, seed=0):
    """Numbers, nulls, a category and a Boolean."""
    rng = np.random.default_rng(seed + 1000)
    colour = pl.Series(rng.choice(["red", "green", "blue", "grey"], n_rows))
    return numeric(n_rows, seed).with_columns(
        pl.when(pl.Series(rng.random(n_rows) > 0.2)).then("x1"),
        pl.col("y") + 2 * (colour == "green").cast(int),
        colour=colour,
        flag=rng.random(n_rows) < 0.5,
    )


def as_task(frame, task):
    """Return the frame with `y` turned into the task's target, and the options to fit it."""
    y = pl.col("y")
    if task == "two classes":
        return frame.with_columns(y=y > 0), {}
    if task == "three classes":
        return frame.with_columns(y=pl.format("class {}", (y > -1).cast(int) + (y > 2))), {}
    if task == "survival":
        event = pl.int_range(pl.len()) % 4 > 0
        return frame.with_columns(y=(-y / 3).exp(), event=event), {"event": "event"}
    if task == "competing risks":
        rows = frame.with_columns(y=(-y / 3).exp(), event=(pl.int_range(pl.len()) % 4 + 1) // 2)
        rows = rows.with_columns(entry=pl.col("y") * (pl.int_range(pl.len()) % 3 == 0) / 3)
        return rows, roles_of(rows)
    if task == "treatment effect":
        treated = pl.Series(np.random.default_rng(len(frame)).logistic(size=len(frame))) < pl.col(
            "x3"
        )
        return frame.with_columns(y=pl.col("x2") + treated * y, treated=treated), {
            "treatment": "treated"
        }
    if task == "several targets":
        return frame.with_columns(z=100 * (y.abs() + pl.col("x2").sin())), {"target": ["y", "z"]}
    return frame, {}


ONE_OUTPUT = {
    "regression": {},
    "two classes": {"label": True},
    "three classes": {"label": "class 1"},
    "survival": {"time": 1.0},
    "competing risks": {"time": 1.0, "cause": 2},
    "several targets": {"label": "z"},
    "treatment effect": {},
}


@pytest.fixture(scope="session")
def train():
    return mixed(400)


@pytest.fixture(scope="session")
def new():
    return mixed(150, seed=1)


@pytest.fixture(scope="session")
def forest(train):
    return rfv.fit(train, "y", n_estimators=100)


@pytest.fixture(scope="session")
def plain(train):
    return rfv.fit(train, "y", n_estimators=100, bias_correction=False)


def _case(task, train, new, **chosen):
    rows, options = as_task(train, task)
    fitted = rfv.fit(rows, **{"target": "y"} | options, n_estimators=60, **chosen)
    return rows, as_task(new, task)[0], fitted, ONE_OUTPUT[task]


@pytest.fixture(scope="session", params=ONE_OUTPUT)
def case(request, train, new):
    """For each task: training rows, new rows, a forest, and the options that pick one output."""
    return _case(request.param, train, new)


@pytest.fixture(scope="session", params=ONE_OUTPUT)
def plain_case(request, train, new):
    return _case(request.param, train, new, bias_correction=False)


def roles_of(rows):
    """The options with which the rows of a `case` were fitted."""
    if "treated" in rows.columns:
        return {"treatment": "treated"}
    if "entry" in rows.columns:
        return {"event": "event", "censored": 0, "entry": "entry"}
    return {"event": "event"} if "event" in rows.columns else {}


def connect(forest, database=":memory:", **tables):
    import duckdb  # here, since a test checks that the package does not import it

    con = duckdb.connect(database)
    rfv.register(con, {"m": forest})
    for name, frame in tables.items():
        con.register("source", frame)
        con.execute(f"CREATE TABLE {name} AS FROM source")
    return con


def with_ids(frame):
    """Text that sorts in another order than the rows."""
    return frame.with_columns(id=pl.format("r{}", pl.int_range(pl.len())))


def same(first, second):
    """Equal bit for bit."""
    return first.schema == second.schema and first.equals(second)
