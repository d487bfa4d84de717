"""The examples and the code in the manual run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import polars_rfvar as rfv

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


def test_the_reference_names_every_public_function():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in rfv.__all__ if name not in text] == []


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
