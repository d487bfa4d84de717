"""The examples and the code in the manual run."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import polars_rfvar as rfv
from polars_rfvar.fitting.pipeline import FitOptions
from polars_rfvar.jobs.registry import VERBS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(python|sql)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            exec(code, names)
        else:
            for statement in names["con"].extract_statements(code):
                names["con"].execute(statement.query).fetchall()


def spelled_in(page, pattern):
    """The names that a page sets as code."""
    return set(re.findall(pattern, (ROOT / "docs" / page).read_text("utf-8")))


def test_the_manual_names_every_function_option_and_error():
    errors = [name for name, value in vars(rfv.errors).items() if isinstance(value, type)]
    wanted = {*rfv.__all__, *errors, *(field.name for field in fields(FitOptions))}
    assert wanted - spelled_in("reference.md", r"`(?:rfv\.)?(\w+)[`(=]") == set()
    for engine, page, pattern in (
        ("sql", "sql.md", r"`rf_(\w+)[`(]"),
        ("spark", "lakehouse.md", r"`(\w+)`"),
    ):
        assert {name for name, verb in VERBS.items() if engine in verb.engines} <= spelled_in(
            page, pattern
        )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["quickstart.py"], "flipper_length_mm"),
        (["select_features.py"], "Chosen: x1, x3, x7\n"),
        (["-m", "polars_rfvar", "sql_only.sql"], "pred_high"),
    ],
)
def test_an_example_runs(command, expected):
    options = {"capture_output": True, "encoding": "utf-8", "check": True}
    assert (
        expected
        in subprocess.run(
            [sys.executable, "-X", "utf8", *command], cwd=ROOT / "examples", **options
        ).stdout
    )
