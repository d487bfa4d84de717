"""Bring an older forest's header up to this format version, one version at a time.

A new option or leaf statistic needs no step here: an old forest gets the default, or none.
A statistic whose meaning has changed is mended by its task, in `migrated`.
"""

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def _from_version_1(header: Json) -> Json:
    """Version 2 gives each task its own fields, lists the pools, and names the stored lists."""
    roles, settings, found = header["roles"], header["settings"], header["calibration"]
    old = roles.pop("target")
    kind = "classes" if old["task"] == "classification" else old["task"]
    own = {
        "regression": {name: old[name] for name in ("centre", "unit")},
        "classes": {
            "labels": old["classes"],
            "dtype": old["dtype"],
            "enum_levels": old["enum_levels"],
        },
        "survival": {name: old[name] for name in ("event", "centre", "unit", "horizon")},
    }
    if kind == "survival":  # the last follow-up was not stored, but it is no later than this
        own[kind]["follow_up"] = old["centre"] + old["unit"]
    roles["task"] = {"kind": kind, "target": old["name"], **own[kind]}
    settings["max_samples"] = settings.pop("sample_share")
    settings["group_size"] = settings["group_size"] if settings["group_size"] > 1 else None
    settings["n_splits"] = settings["n_splits"] if settings["splitter"] == "random" else None
    ratios = [found["ratios"], found["curve_ratios"]] if found else []
    header["calibration"] = [found | own for own in ratios if own]
    header["lists"] = [
        *("feature", "threshold", "missing_left", "left", "right", "n_levels", "levels", "size"),
        *("value", "weight", "noise", "n_steps", "step_key", "step_value"),
        *("row_position", "row_cluster"),
    ]
    return header


_STEPS: list[Callable[[Json], Json]] = [_from_version_1]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(header: Json, version: int) -> Json:
    for step in _STEPS[version - 1 :]:
        header = step(header)
    return header
