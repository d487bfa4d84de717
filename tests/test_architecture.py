import importlib
from pathlib import Path

import polars_rfvar as rfv

PACKAGE = Path(rfv.__file__).parent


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
