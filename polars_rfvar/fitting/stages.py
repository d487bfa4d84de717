"""The stages after the first. Each is fitted to what those before it left, on the same samples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polars_rfvar.arrays import Floats
from polars_rfvar.data.dataset import Dataset
from polars_rfvar.model.growing import grow
from polars_rfvar.model.model import Model
from polars_rfvar.model.settings import Settings
from polars_rfvar.model.trees import Trees
from polars_rfvar.parallel import Workers

# From the model so far, its rows and their out-of-bag estimates.
Stage = Callable[[Model, Dataset, Floats, Workers], Trees]


def residual_trees(model: Model, data: Dataset, estimate: Floats, workers: Workers) -> Trees:
    """Trees on the out-of-bag residuals (Ghosal and Hooker)."""
    task, estimand = model.task.about_zero(), model.task.estimand
    residuals = np.nan_to_num(data.outcome.T - estimand.centres - estimate * estimand.units)
    errors = replace(data, outcome=np.ascontiguousarray(residuals.T))
    return grow(task, errors, model.settings, workers, stage=len(model.stages))[0]


def later_stages(settings: Settings) -> list[Stage]:
    return [residual_trees] if settings.bias_correction else []
