"""Everything in a model that is not an array, as JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

import msgspec
import numpy as np

from polars_rfvar import checks, limits
from polars_rfvar.errors import StoredForestError
from polars_rfvar.model.correction import N_DOUBTS, N_STAND_INS, Correction, Span, n_terms
from polars_rfvar.model.model import Header
from polars_rfvar.model.settings import Settings
from polars_rfvar.storage.migrations import migrate
from polars_rfvar.tasks import TASKS


def damaged(cause: str) -> StoredForestError:
    return StoredForestError(
        f"This is not a whole, undamaged forest: {cause}. Restore or refit it."
    )


def require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def require_known(stored: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(stored) - set(known)):
        raise StoredForestError(
            f"This forest uses {checks.listed(unknown)}, which this release does not know. "
            "Upgrade polars_rfvar."
        )


def facts_of(header: Header) -> dict[str, Any]:
    return {field.name: getattr(header, field.name) for field in fields(Header)}


def write_header(header: Header, lists: list[str]) -> str:
    """`lists` are the table's list columns, in the order of its checksum."""
    tree = asdict(Header(**facts_of(header)))
    tree["roles"]["task"]["kind"] = next(k for k in TASKS if type(header.roles.task) is TASKS[k])
    return json.dumps(tree | {"lists": lists}, allow_nan=False, separators=(",", ":"))


def _is_valid(span: Span, n_codes: int, n_outputs: int) -> bool:
    if len(span.effects) not in (0, n_outputs) or len(span.stand_ins) not in (0, N_STAND_INS):
        return False
    if (
        len(span.centres) > len(span.knots)
        or len(span.edges) % 2
        or (span.spread and not span.edges)
    ):
        return False
    if n_codes:
        return all(0 <= code < n_codes for code in span.stand_ins)
    return len(span.knots) != 1 and len(span.centres) < 2 and bool((np.diff(span.knots) > 0).all())


def _is_whole(header: Header, correction: Correction) -> bool:
    task, n_codes, settings = header.roles.task, header.roles.n_codes, header.settings
    lengths = len(correction.spans), len(correction.outputs), len(correction.n_stages)
    if not settings.bias_correction or settings.blind or not task.sum_units:
        return False
    if lengths != (len(n_codes), task.reference.width, 1 + task.link.has_noise):
        return False
    spans = list(zip(correction.spans, n_codes, strict=True))
    width, means = n_terms(correction.spans, n_codes), [e.means for e in correction.outputs]
    n_cells = (correction.n_members + width + N_DOUBTS) ** 2
    return all(_is_valid(span, n, len(task.sum_units)) for span, n in spans) and all(
        len(own.adjustment) == width and own.is_square(n_cells) for own in means
    )


def read_header(text: str, version: int) -> tuple[Header, list[str]]:
    """Undo `write_header`, of any version. Each field is checked against its declaration."""
    try:
        tree = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged("its header is not JSON") from error
    try:
        tree = migrate(tree, version)
        require_known([kind := tree["roles"]["task"].pop("kind")], TASKS)
        task: Any = TASKS[kind]
        require_known(tree["roles"]["task"], task.__dataclass_fields__)
        require_known(tree, [*Header.__dataclass_fields__, "lists"])
        require_known(tree["settings"], Settings.__dataclass_fields__)
        header = msgspec.convert(tree, Header, dec_hook=lambda _, own: msgspec.convert(own, task))
        lists = msgspec.convert(tree["lists"], list[str])
    except (LookupError, AttributeError, TypeError) as error:
        raise damaged("its header lacks a field, or has one of the wrong kind") from error
    except msgspec.ValidationError as error:
        raise damaged(f"its header is not valid ({error})") from error
    names = header.roles.feature_names
    require(0 < len(set(names)) == len(names) <= limits.FEATURES, "its features are not valid")
    require(len(header.calibration) in (0, header.roles.task.n_pools), "its pools are not valid")
    whole = header.correction is None or _is_whole(header, header.correction)
    require(whole, "its correction is not valid")
    n_nuisances = len(header.roles.task.nuisances)
    require(len(header.centring_stages) == n_nuisances, "its centring is not valid")
    whole = header.profile is None or header.profile.describes(header.roles.features)
    require(whole, "its profile is not valid")
    whole = header.sharding is None or header.sharding.holds(header.settings.n_estimators)
    require(whole, "its shards are not valid")
    return header, lists
