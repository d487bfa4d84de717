"""The features, alone or in named groups, that importance is reported for."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_rfvar import checks
from polars_rfvar.arrays import Floats, Offsets, offsets_of
from polars_rfvar.data.reader import FeatureChoice, choose_features
from polars_rfvar.errors import InputError, InputTypeError
from polars_rfvar.model.roles import Roles

GroupChoice = Mapping[str, FeatureChoice] | None


@dataclass(frozen=True)
class Terms:
    names: list[str]
    members: list[list[int]]

    @classmethod
    def of(cls, roles: Roles, groups: GroupChoice) -> Terms:
        """Return the groups, then each feature that is in none."""
        if groups is not None and not isinstance(groups, Mapping):
            raise InputTypeError(f"groups maps names to lists of features, but it is {groups!r}.")
        index = {name: position for position, name in enumerate(roles.feature_names)}
        schema = pl.Schema({f.name: pl.String if f.levels else pl.Float64 for f in roles.features})
        terms = {}
        for name, choice in (groups or {}).items():
            try:
                terms[str(name)] = [index[f] for f in choose_features(schema, choice, {})]
            except ValueError as error:
                raise InputError(
                    f"The group {name!r} must list the forest's features. {error}"
                ) from None
        grouped = {feature for members in terms.values() for feature in members}
        alone = {name: [feature] for name, feature in index.items() if feature not in grouped}
        if clash := terms.keys() & alone.keys():
            raise InputError(f"The group {checks.listed(clash)} has a feature's name. Rename it.")
        return cls([*terms, *alone], [*terms.values(), *alone.values()])

    def flat(self) -> tuple[Offsets, Offsets]:
        """Return where each term's features begin, and the features."""
        return offsets_of(list(map(len, self.members))), np.concatenate(self.members)

    def add_up(self, by_feature: Floats) -> Floats:
        starts, features = self.flat()
        return np.add.reduceat(by_feature[features], starts[:-1])
