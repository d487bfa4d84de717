"""Everything in a model that is not an array, as JSON."""

import json
import math
import typing
from dataclasses import asdict, dataclass, fields, is_dataclass
from types import UnionType
from typing import Any

from polars_rfvar import limits
from polars_rfvar.data.features import KINDS
from polars_rfvar.data.overlap import Sketches
from polars_rfvar.data.table import Roles
from polars_rfvar.data.target import LABEL_DTYPES
from polars_rfvar.forest.model import Calibration, Model
from polars_rfvar.forest.settings import CRITERIA, SAMPLINGS, SPLITTERS, Settings


class DamagedError(ValueError):
    """A stored forest that cannot be trusted."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"This is not a whole, undamaged forest: {cause}. Restore or refit it.")


def require(condition: object, cause: str) -> None:
    if not condition:
        raise DamagedError(cause)


@dataclass(frozen=True)
class Header:
    roles: Roles
    settings: Settings
    fingerprint: str
    sketches: Sketches
    calibration: Calibration | None
    report: dict[str, Any]


def write_header(model: Model) -> str:
    header = Header(**{field.name: getattr(model, field.name) for field in fields(Header)})
    return json.dumps(asdict(header), allow_nan=False, separators=(",", ":"))


def _typed(value: Any, kind: Any, name: str) -> Any:
    """Build `kind` from parsed JSON, or refuse."""
    wrong, origin = f"its {name} is of the wrong kind", typing.get_origin(kind)
    if origin in (UnionType, typing.Union):
        return None if value is None else _typed(value, typing.get_args(kind)[0], name)
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = {field.name: field.type for field in fields(kind)}
        require(isinstance(value, dict) and value.keys() == kinds.keys(), wrong)
        return kind(**{key: _typed(value[key], kinds[key], key) for key in kinds})
    if origin is tuple:
        require(isinstance(value, list), wrong)
        item = typing.get_args(kind)[0]
        return tuple(_typed(member, item, name) for member in value)
    if origin is dict:
        require(isinstance(value, dict), wrong)
        return {key: _typed(member, Any, key) for key, member in value.items()}
    require(not isinstance(value, list | dict) if kind is Any else type(value) is kind, wrong)
    require(not isinstance(value, float) or math.isfinite(value), wrong)
    return value


def _check_roles(roles: Roles) -> None:
    target, names = roles.target, roles.feature_names
    require(0 < len(set(names)) == len(names) <= limits.FEATURES, "its features are not valid")
    for feature in roles.features:
        levels = feature.levels
        valid = feature.kind in KINDS and (feature.kind == "category") == bool(levels)
        valid &= len(set(levels)) == len(levels) and abs(feature.origin) < 2**127
        require(valid, f"its feature {feature.name!r} is not valid")
    valid = target.task in CRITERIA and target.unit > 0
    valid &= (
        (target.task == "survival") == (target.event is not None) == (target.horizon is not None)
    )
    valid &= (target.task == "classification") == bool(target.classes)
    require(valid, "its target is not valid")
    if target.classes:
        require(target.dtype in LABEL_DTYPES, "its classes have an unknown dtype")
        valid = None not in target.classes and 2 <= len(target.classes) <= limits.CLASSES
        require(
            valid and len(target.label_names) == len(target.classes), "its classes are not valid"
        )


def _check_settings(settings: Settings, roles: Roles) -> None:
    task, depth = roles.target.task, settings.max_depth
    counts = settings.min_samples_leaf, settings.min_samples_split, settings.n_splits
    valid = [
        1 <= settings.n_estimators <= limits.TREES,
        1 <= settings.group_size <= limits.TREES,
        1 <= settings.max_features <= len(roles.features),
        all(1 <= count < 2**31 for count in counts),
        depth is None or 0 <= depth < 2**31,
        settings.criterion in CRITERIA[task],
        settings.splitter in SPLITTERS,
        settings.sampling in SAMPLINGS,
        (settings.group_size > 1) == (settings.sampling in ("matched", "little_bags", "anchored")),
        0 < settings.sample_share <= 1,
        not settings.blind or (depth is not None and depth <= limits.BLIND_DEPTH),
        not settings.blind or not roles.n_codes.any(),
        not settings.bias_correction or task == "regression",
    ]
    require(all(valid), "its settings are out of range")


def read_header(text: str) -> Header:
    """Parse and check a header."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError("its header is not JSON") from error
    header: Header = _typed(parsed, Header, "header")
    require(all(0 <= h < 2**53 for kept in header.sketches for h in kept), "a hash is out of range")
    _check_roles(header.roles)
    _check_settings(header.settings, header.roles)
    if (found := header.calibration) is not None:
        ratios = [r for r in (found.ratios, found.curve_ratios) if r is not None]
        valid = all(r.to_spread > 0 and r.to_shape > 0 for r in ratios) and found.noise_floor >= 0
        require(valid and 0 <= found.shared <= 1, "its calibration is out of range")
    return header
