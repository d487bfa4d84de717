"""Signatures, docstrings, macros and errors follow from the declarations."""

import ast
import inspect
import re
import subprocess
import sys
import typing
from dataclasses import MISSING, fields
from pathlib import Path

import duckdb
import polars as pl
import pytest

import polars_rfvar as rfv
from polars_rfvar import errors
from polars_rfvar.fitting.pipeline import FitOptions
from polars_rfvar.jobs.registry import VERBS
from polars_rfvar.options import Takes, takes

PACKAGE = Path(rfv.__file__).parent
FUNCTIONS = [name for name in rfv.__all__ if inspect.isfunction(getattr(rfv, name))]


def declared(verb):
    return {
        f.name: (f.type, inspect.Parameter.empty if f.default is MISSING else f.default, f.kw_only)
        for f in fields(verb.options)
    }


def signed(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: (p.annotation, p.default, p.kind is p.KEYWORD_ONLY)
        for p in parameters
        if p.name != "frame"
    }


@pytest.mark.parametrize("name", VERBS)
def test_a_verb_has_its_declared_signature_and_meanings(name):
    verb, function = VERBS[name], getattr(rfv, name)
    assert name in rfv.__all__
    assert signed(function) == signed(getattr(pl.LazyFrame().rf, name)) == declared(verb)
    words = " ".join(function.__doc__.split())
    for field in fields(verb.options):
        assert field.default is MISSING or f"{field.name} {field.metadata['meaning']}" in words


def test_spark_has_every_verb_that_suits_it():
    pytest.importorskip("pyspark")
    from polars_rfvar import spark

    assert set(VERBS) - set(spark.__all__) == {
        "covariance",
        "kerf",
        "kerf_errors",
        "resample",
    }
    for name in spark.__all__:
        assert signed(getattr(spark, name)) == declared(VERBS[name])


def test_sql_has_every_verb_that_takes_a_forest():
    rfv.register(con := duckdb.connect())
    query = "FROM duckdb_functions() WHERE function_type = 'table_macro'"
    macros = dict(con.sql(query).select("function_name, parameters").fetchall())
    for name, verb in VERBS.items():
        if name == "fit" or ("forest" in declared(verb) and name != "covariance"):
            options = [
                f.name
                for f in verb.parameters
                if f.name != "forest" and takes(f) is not Takes.PAIRED_ROWS
            ]
            macros[f"rf_{name}"].remove("*")
            assert macros[f"rf_{name}"] == ["model", "tbl", *options, *["by"] * (name == "fit")]


@pytest.mark.parametrize("name", ["fit", "fit_by", "importance_ci"])
def test_whatever_fits_takes_every_option_of_a_fit(name):
    assert {field.name for field in fields(FitOptions)} <= signed(getattr(rfv, name)).keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_is_typed_and_takes_no_loose_options(name):
    function = getattr(rfv, name)
    signature = inspect.signature(function)
    assert signature.return_annotation not in (signature.empty, typing.Any)
    for parameter in signature.parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty
        if isinstance(parameter.default, str) and parameter.default:
            assert parameter.default in typing.get_args(parameter.annotation)


def test_a_type_checker_sees_the_same(tmp_path):
    pytest.importorskip("mypy")
    script = """
from typing import assert_type
import polars as pl
import polars_rfvar as rfv
eager, lazy = pl.DataFrame(), pl.LazyFrame()
forest = assert_type(rfv.fit(lazy, ["a", "b"], sampling="bootstrap"), rfv.Forest)
assert_type(rfv.fit_by(eager, "g", "y", n_estimators=5), rfv.GroupedForests)
assert_type(rfv.predict_se(lazy, forest, method="pooled"), pl.LazyFrame)
assert_type(eager.pipe(rfv.predict, forest), pl.DataFrame)
assert_type(rfv.average(lazy, forest, "g"), pl.DataFrame)
assert_type(rfv.contrast(eager, forest, to={"x": 1}), pl.DataFrame)
assert_type(rfv.prediction(forest, conf_level=0.9), pl.Expr)
rfv.fit(eager, "y", sampling="boot")  # type: ignore[arg-type]
rfv.average(eager, forest, level=0.9)  # type: ignore[call-arg]
rfv.predict(eager, forest, True)  # type: ignore[call-arg]
"""
    (tmp_path / "use.py").write_text(script)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "use.py")]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_errors_are_named_and_are_still_the_builtin_ones(train, forest):
    for error, builtin, call in [
        (errors.InputError, ValueError, lambda: train.rf.fit("y", n_estimators=0)),
        (errors.InputTypeError, TypeError, lambda: train.rf.average(forest, level=0.9)),
        (errors.LimitError, ValueError, lambda: pl.concat([train] * 30).rf.covariance(forest)),
        (errors.StoredForestError, ValueError, lambda: rfv.Forest.from_arrow(train)),
    ]:
        with pytest.raises(builtin) as raised:
            call()
        assert type(raised.value) is error and isinstance(raised.value, errors.RfvarError)
    with pytest.warns(UserWarning) as caught:
        train.with_columns(colour=pl.lit("pink")).rf.predict(forest)
    assert [warning.category for warning in caught] == [errors.UnseenWarning]


def nodes_outside(folder):
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != folder and path.name != "migrations.py":
            yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_nothing_raises_a_bare_error():
    raised = [
        (name, ast.unparse(n.exc))
        for name, n in nodes_outside("")
        if isinstance(n, ast.Raise) and n.exc
    ]
    assert len(raised) > 50
    assert [found for found in raised if found[1].startswith(("ValueError", "TypeError"))] == []


def test_only_a_task_knows_which_task_it_is():
    names = {word for task in rfv.tasks.TASKS.values() for word in (task.name, task.__name__)}
    branches = [(name, node.test) for name, node in nodes_outside("tasks") if hasattr(node, "test")]
    assert len(branches) > 100
    for name, condition in branches:
        assert not names & set(re.findall(r"\w+", ast.unparse(condition))), name
