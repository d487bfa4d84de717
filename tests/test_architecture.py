import ast
import importlib
from pathlib import Path

import pytest

import polars_rfvar as rfv

PACKAGE = Path(rfv.__file__).parent
LAYERS = [
    *("arrays", "errors", "limits", "checks", "extras", "parallel"),
    *("kernels", "data", "forest", "inference", "importance", "neighbors", "verbs", "engines"),
    *("plots", "spark", "__init__", "__main__"),
]
MODULES = [
    path.relative_to(PACKAGE)
    for path in PACKAGE.rglob("*.py")
    if "sql" not in path.relative_to(PACKAGE).parts
]


def imports(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_one_way(module):
    layer = Path(module.parts[0]).stem
    for top, *rest in imports(module):
        if top == "polars_rfvar" and rest[0] in LAYERS:
            assert LAYERS.index(rest[0]) <= LAYERS.index(layer)
        assert top not in ("numba", "llvmlite") or layer == "kernels"
        assert top not in ("polars", "pyarrow") or layer != "kernels"
        assert top not in ("duckdb", "pyspark") or LAYERS.index(layer) >= LAYERS.index("engines")


def test_no_kernel_is_compiled_twice(case):
    """Each further signature, as from a read-only array, would cost users another wait."""
    rows, new, forest, _ = case
    (
        new.rf.predict_se(rfv.Forest.from_arrow(forest.to_arrow())),
        rows.rf.importance_ci(forest, n_resamples=2),
    )
    for path in (PACKAGE / "kernels").glob("*/*.py"):
        module = importlib.import_module(f"polars_rfvar.kernels.{path.parent.name}.{path.stem}")
        for name, value in vars(module).items():
            if hasattr(value, "signatures") and not value.targetoptions.get("no_cpython_wrapper"):
                assert len(value.signatures) <= 1, name
