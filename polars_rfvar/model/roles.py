"""Which columns of a table play which role."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np

from polars_rfvar import checks
from polars_rfvar.arrays import Codes
from polars_rfvar.data.features import Feature
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.tasks.task import Task


@dataclass(frozen=True)
class Roles:
    """The columns that a forest was fitted on."""

    task: Task
    features: tuple[Feature, ...]
    weights: str | None
    cluster: str | None
    monotone: tuple[Literal[-1, 0, 1], ...] = ()  # for each feature, if any has a direction

    def __post_init__(self) -> None:
        if not self.monotone:
            return
        self.task.require("monotone")
        if len(self.monotone) != len(self.features):
            raise InputError("monotone does not match the features.")
        directed = compress(self.features, self.monotone)
        if unordered := [feature.name for feature in directed if feature.levels]:
            raise InputTypeError(
                f"monotone needs an order, and the category {checks.listed(unordered)} has none. "
                "Number its levels, as .to_physical() does for an Enum."
            )

    @cached_property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def n_codes(self) -> Codes:
        return np.array([feature.n_codes for feature in self.features], np.int32)

    def feature(self, name: str) -> Feature:
        if name not in self.feature_names:
            hint = checks.suggestion(str(name), self.feature_names)
            raise InputError(f"{name!r} is not one of the forest's features.{hint}")
        return self.features[self.feature_names.index(name)]

    def require_ordered(self, what: str) -> None:
        if unordered := [feature.name for feature in self.features if feature.levels]:
            raise InputTypeError(
                f"{what} cuts ranges, and the category {checks.listed(unordered)} has none. "
                "Use .to_dummies(...), or leave it out."
            )

    @property
    def names(self) -> list[str]:
        others = [*self.task.columns, self.weights, self.cluster]
        return list(dict.fromkeys(self.feature_names + [n for n in others if n is not None]))
