"""How a forest shows in a notebook. Every name and label is escaped."""

from collections.abc import Iterable
from html import escape
from typing import Any

import numpy as np

from polars_rfvar.attribution.impurity import impurity
from polars_rfvar.model.model import Model

_MOST_FEATURES = 10
_CELL = 'style="text-align:left"'


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else escape(str(value))


def _table(caption: str, rows: Iterable[tuple[str, str]]) -> str:
    cells = (
        f"<tr><th {_CELL}>{escape(name)}</th><td {_CELL}>{cell}</td></tr>" for name, cell in rows
    )
    return f"<table><caption>{caption}</caption>{''.join(cells)}</table>"


def _sizes(model: Model) -> tuple[str, np.ndarray]:
    """What a forest knows of its features' worth without any rows."""
    if model.correction:
        effects = [np.hypot.reduce(span.effects or [0.0]) for span in model.correction.spans]
        return "how far they move the estimate", np.array(effects)
    trees, n_features = model.stages[0], len(model.roles.features)
    return "fall in impurity", impurity(model.task, trees, model.settings, n_features)[0]


def _top_features(model: Model) -> str:
    meaning, sizes = _sizes(model)
    top = [j for j in np.argsort(-sizes, kind="stable")[:_MOST_FEATURES] if sizes[j] > 0]
    shares = ((model.roles.feature_names[j], sizes[j] / sizes.max()) for j in top)
    bars = ((name, f'<meter value="{share:.3f}"></meter> {share:.2f}') for name, share in shares)
    return _table(f"Top features, by {meaning}", bars) if top else ""


def titled(title: str, *parts: str) -> str:
    layout = "display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start"
    return f'<div><b>{escape(title)}</b><div style="{layout}">{"".join(parts)}</div></div>'


def of_forest(model: Model, summary: dict[str, Any]) -> str:
    facts = [(name, _text(value)) for name, value in summary.items() if value is not None]
    is_measured = {n for n, value in model.report.items() if not n.startswith("n_")}
    return titled(
        f"Forest: {summary['task']} of {summary['target']}",
        _table("Out of bag", (fact for fact in facts if fact[0] in is_measured)),
        _top_features(model),
        _table("Rows and settings", (fact for fact in facts[2:] if fact[0] not in is_measured)),
    )
