"""Parses and validates lines of JSON into a table of records.

Arrow parses a batch 3.5 times as fast as pydantic, but fails it whole. So a batch that holds an invalid line
is parsed again line by line, under the same rules.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from evenhand.protocol.records import FORMAT, PROPENSITY_PATTERN
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.runtime.format_versions import require_format

_SOURCE = "^[0-9a-f]{16}$"
_TEXT = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"'
_PROPERTY = rf"{_TEXT}:(?:{_TEXT}|true|false|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)"
_PROPERTIES = rf"^\{{{_PROPERTY}(?:,{_PROPERTY})*\}}$"
"""Queries rely on this spelling, which is that of `records.properties`."""
_RANGES = {
    "format": (1, FORMAT),
    "seq": (0, 2**62),
    "time": (0, 2**43),
    "value": (-1e15, 1e15),
    "propensity": (0, 1),
}
_Length = Annotated[int, Field(ge=0, lt=2**31)]
_LISTS = [field.name for field in SCHEMA if pa.types.is_list(field.type)]
_WIRE = SCHEMA.set(SCHEMA.get_field_index("time"), pa.field("time", pa.int64())).append(
    pa.field("format", pa.int64())
)
_OPTIONS = pyarrow.json.ParseOptions(explicit_schema=_WIRE, unexpected_field_behavior="ignore")
_OPENING = b'{"format":'
_BLOCK_BYTES = 1 << 20
"""As long as the longest record, and short enough to stay in the processor's cache."""


class _Envelope(BaseModel, strict=True):
    """The fields that identify a line as an Evenhand record, in every format."""

    format: int
    source: Annotated[str, Field(pattern=_SOURCE)]


class _Record(_Envelope):
    seq: int
    type: str
    unit_type: str
    unit: str
    time: int
    value: float | None = None
    id: str | None = None
    request: str | None = None
    item: str | None = None
    propensity: float | None = None
    arms: list[str] | None = None
    dimensions: list[str] | None = None
    pairs: list[str] | None = None
    linked_arms: list[str] | None = None
    other_unit_types: list[str] | None = None
    lengths: tuple[_Length, _Length] | None = None
    properties: Annotated[str, Field(pattern=_PROPERTIES)] | None = None
    propensities: list[Annotated[str, Field(pattern=PROPENSITY_PATTERN)]] | None = None


_REQUIRED = [name for name, field in _Record.model_fields.items() if field.is_required()]


class Parsed(NamedTuple):
    table: pa.Table
    good: NDArray[np.bool_]
    """For each line, whether it became a row."""


def parse_lines(lines: Sequence[bytes]) -> Parsed:
    """Raises NewerFormat rather than skip a record of a later Evenhand."""
    table, good = _parse_at_once(b"\n".join(lines), len(lines)) or _parse_each(lines)
    return Parsed(table.select(SCHEMA.names).cast(SCHEMA), good)


def _parse_at_once(text: bytes, lines: int) -> Parsed | None:
    # Arrow reads any stream of JSON values. Rows are lines only if every line opens a record.
    if not text.startswith(_OPENING) or text.count(b"\n" + _OPENING) != lines - 1:
        return None
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
        table = pyarrow.json.read_json(pa.BufferReader(text), options, _OPTIONS)
        if not text.isascii():
            table.validate(full=True)
    except pa.ArrowException:
        return None
    if table.num_rows != lines or not _is_valid(table):
        return None
    return Parsed(table, np.ones(lines, bool))


def _is_valid(table: pa.Table) -> bool:
    if any(table[name].null_count for name in _REQUIRED):
        return False
    if any(pc.list_flatten(table[name]).null_count for name in _LISTS):
        return False
    lengths = table["lengths"].drop_null()
    sizes, entries = pc.list_value_length(lengths).to_numpy(), pc.list_flatten(lengths).to_numpy()
    if (sizes != 2).any() or (entries < 0).any():
        return False
    for name, (low, high) in _RANGES.items():
        values = table[name].drop_null().to_numpy()
        if len(values) and not low <= values.min() <= values.max() <= high:
            return False
    return all(
        pc.all(pc.match_substring_regex(values.unique(), pattern), min_count=0).as_py()
        for values, pattern in (
            (table["source"], _SOURCE),
            (table["properties"], _PROPERTIES),
            (pc.list_flatten(table["propensities"]), PROPENSITY_PATTERN),
        )
    )


def _parse_each(lines: Sequence[bytes]) -> Parsed:
    rows = [_parse_one(line) for line in lines]
    table = pa.Table.from_pylist([row for row in rows if row is not None], _WIRE)
    return Parsed(table, np.array([row is not None for row in rows], bool))


def _parse_one(line: bytes) -> dict[str, object] | None:
    with suppress(ValidationError):
        row = vars(_Record.model_validate_json(line))
        if all(row[name] is None or low <= row[name] <= high for name, (low, high) in _RANGES.items()):
            return row
    with suppress(ValidationError):
        envelope = _Envelope.model_validate_json(line)
        require_format(f"A record from source {envelope.source}", envelope.format, FORMAT)
    return None
