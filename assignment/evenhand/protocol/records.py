"""The record: what is logged of one exposure or event, for one unit, as one line of JSON.

    {"format":4,"source":"9f2c41d07be3a655","seq":7,"type":"click","unit_type":"user","unit":"u1",
     "time":1798884000000}

The optional fields of docs/formats.md follow where they apply. The journal writes the first three fields.
What comes after them is called the body, and is made here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import mmh3
import orjson

from evenhand.bucketing import murmur

FORMAT = 4
EXPOSURE = "exposure"
MAX_DIMENSION_CHARACTERS = 64
PROPENSITY_PATTERN = r"^[^=]+=(?:1(?:\.0+)?|0\.0{0,3}[1-9][0-9]{0,19})$"
"""An entry of `propensities`: a label, and a chance of at least one bucket."""


def unit_hash(unit: str) -> int:
    """A record's partition is this modulo the partition count. It is frozen, as archives depend on it."""
    return murmur(unit.encode())


def unit_key(unit_type: str, unit: str) -> int:
    """The signed 64-bit hash that stands for a unit in the archive and in results. It is frozen too."""
    return mmh3.hash64(f"{unit_type}:{unit}".encode())[0] | 1


def body(kind: str, unit_type: str, unit: str, time_ms: int, details: Mapping[str, Any]) -> bytes:
    return orjson.dumps({"type": kind, "unit_type": unit_type, "unit": unit, "time": time_ms, **details})[1:]


def exposure(
    unit_type: str,
    unit: str,
    time_ms: int,
    id: str | None,
    labels: Sequence[str],
    dimensions: Sequence[str],
    properties: str | None = None,
    propensities: Sequence[str] = (),
    linked_arms: Sequence[str] = (),
) -> bytes:
    """The body of the record that logs an assignment. `linked_arms` label the request's other unit types."""
    fields = {"type": EXPOSURE, "unit_type": unit_type, "unit": unit, "time": time_ms}
    if id is not None:
        fields["id"] = id
    if dimensions:
        fields["dimensions"] = dimensions
    if labels:
        fields["arms"] = labels
    if properties:
        fields["properties"] = properties
    if propensities:
        fields["propensities"] = propensities
    if linked_arms:
        fields["linked_arms"] = linked_arms
    return orjson.dumps(fields)[1:]


def propensity(label: str, chance: float) -> str:
    """An entry of `propensities`. It names its arm, because compaction may remove some of a record's arms."""
    return f"{label}={chance!r}"


def properties(values: Mapping[str, bool | int | float | str]) -> str:
    """As compact JSON, which is stored as text so that its names need no schema. Queries search that text."""
    text = orjson.dumps(values).decode()
    if ".0" in text:
        text = orjson.dumps({name: _plain(value) for name, value in values.items()}).decode()
    return text


def _plain(value: bool | int | float | str) -> bool | int | float | str:
    # JSON has one kind of number, so 3 and 3.0 are one value.
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 1e16 else value


def dimensions(declared: Sequence[str], attributes: Mapping[str, Any]) -> list[str]:
    """The declared attributes as `name=value`, with long values truncated. No others are ever logged.

    A list is one value: its distinct entries in order, between commas.
    """
    found = []
    for name in declared:
        value = attributes.get(name)
        if type(value) is str:
            found.append(f"{name}={value[:MAX_DIMENSION_CHARACTERS]}")
        elif type(value) is list:
            if value:
                found.append(
                    f"{name}={','.join(sorted(set(map(_as_text, value))))[:MAX_DIMENSION_CHARACTERS]}"
                )
        elif value is not None:
            found.append(f"{name}={_as_text(value)[:MAX_DIMENSION_CHARACTERS]}")
    return found


def _as_text(value: bool | int | float | str) -> str:
    if type(value) is str:
        return value
    # JSON has one kind of number, so 3 and 3.0 are one group.
    return str(value).lower().removesuffix(".0")
