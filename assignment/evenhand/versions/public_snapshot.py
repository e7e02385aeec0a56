"""The config snapshot of `GET /v1/snapshot`: what local clients need, without the admin's private fields."""

from functools import reduce
from operator import getitem
from typing import Any

import orjson
from pydantic import ValidationError

from evenhand.config.model import Experiment
from evenhand.versions.model import Version

FORMAT = 1
"""A client rejects a higher format, so raise this only for a new field that affects decisions."""

_PROSE = dict.fromkeys(("description", "hypothesis", "owner", "tags", "conclusion"), True)
_UNSERVED = _PROSE | {"goal": True, "ramp": True}
_LEFT_OUT: dict[str, Any] = {
    "file": True,
    "edited_from": True,
    "allocations": {"__all__": {"reserved": True}},
    "config": {
        "exclude_units": True,
        "retention": True,
        "holdout": _PROSE,
        "layers": {"__all__": {"owners": True, "experiments": {"__all__": _UNSERVED}}},
    },
    "phases": {
        "__all__": {"definition": _UNSERVED, "changes": True, "halt": True}
        | {"overridden": True, "final_metrics": True, "ship": True, "ramp": True}
        | {"removed_arms": {"__all__": {"author": True, "reason": True, "evidence": True}}}
    },
}
_ONLY_RANKERS: dict[str, Any] = {
    "ended_ms": True,
    "definition": dict.fromkeys(Experiment.model_fields.keys() - {"kind", "traffic", "arms"}, True)
    | {"arms": {"__all__": {"weight": True, "params": True}}},
}


def for_callers(version: Version) -> bytes:
    """Leaves out past phases too, except the arms of an ended interleaving, which a request may name."""
    interleavings, latest = version.last_interleavings, version.latest_phases
    named = {entry.name for entry in version.config.entries()} | interleavings.keys()
    wanted = {id(phase) for phase in (*interleavings.values(), *map(latest.get, named))}
    phases = [phase for phase in version.phases if id(phase) in wanted]
    ended = {index: _ONLY_RANKERS for index, each in enumerate(phases) if each.ended_ms and each.rankers}
    shown = version.model_copy(update={"format": FORMAT, "author": "", "note": "", "phases": phases})
    return shown.model_dump_json(exclude=_LEFT_OUT | {"phases": _LEFT_OUT["phases"] | ended}).encode()


def read(body: bytes) -> Version:
    """Ignores the fields that a newer server has added, except for an unknown targeting operator."""
    try:
        return Version.model_validate_json(body)
    except ValidationError as error:
        unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
        if not unknown:
            raise
    # Passing `extra="ignore"` instead would need pydantic 2.12.
    snapshot = orjson.loads(body)
    for *parents, field in unknown:
        if parents[-3:-1] != ["definition", "targeting"]:
            del reduce(getitem, parents, snapshot)[field]
    return Version.model_validate(snapshot)
