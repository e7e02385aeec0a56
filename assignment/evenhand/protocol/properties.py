"""An event's properties: their limits, and the text that stores them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from evenhand.protocol import records
from evenhand.protocol.parsing import InvalidField

MAX_PROPERTIES = 20
MAX_BYTES = 256
"""Of a name, and of a text."""

Value = bool | int | float | str

INTEGERS = range(-(2**63), 2**64)
_WHOLE = re.compile(r"\.0[,}]")
_LARGE = re.compile(r"e\+[0-9]+[,}]")
_CONTROL = re.compile(r"[\x00-\x1f]")


def stored(sent: object) -> str | None:
    """The text for a record, without those that are null. None if that leaves none. Raises `InvalidField`."""
    if type(sent) is not dict:
        raise InvalidField("must be an object")
    if 0 < len(sent) <= MAX_PROPERTIES:
        try:
            text = orjson.dumps(sent).decode()
        except orjson.JSONEncodeError:
            text = ""
        if text.count("{") == 1 and _is_plain(text, len(text)):
            return records.properties(sent) if ".0" in text else text
    return records.properties(found) if (found := _checked(sent)) else None


def all_stored(sent: Sequence[dict[str, Any]]) -> Sequence[str | None]:
    """As `stored` of each, but faster.

    Raises `TypeError` if one is no object, and `ValueError` if orjson may have rounded an integer as it read.
    """
    if not sent:
        return []
    text = orjson.dumps(sent).decode()
    if "+" in text and _LARGE.search(text):
        raise ValueError("a number is beyond 64 bits")
    texts = text[1:-1].replace("{", "\n{")[1:].split(",\n")
    counts = set(map(dict.__len__, sent))
    if not (
        text.count("{") == len(sent) and min(counts) > 0 and max(counts) <= MAX_PROPERTIES
    ) or not _is_plain(text[1:], max(map(len, texts))):
        return [*map(stored, sent)]
    if _WHOLE.search(text):
        return [
            records.properties(each) if ".0" in own else own for each, own in zip(sent, texts, strict=True)
        ]
    return texts


def _is_plain(text: str, longest: int) -> bool:
    """Whether the JSON of objects certainly has no list, no null, no invalid name and no long text."""
    fits = longest <= (MAX_BYTES if text.isascii() else MAX_BYTES // 4)
    return fits and not ("[" in text or "\\" in text or ":null" in text or '"":' in text)


def _checked(sent: Mapping[str, Any]) -> dict[str, Value]:
    if len(sent) > MAX_PROPERTIES:
        raise InvalidField(f"must hold at most {MAX_PROPERTIES} properties, not {len(sent):,}")
    for name, value in sent.items():
        if not 0 < len(name.encode()) <= MAX_BYTES or _CONTROL.search(name):
            raise InvalidField(f"must have names of 1 to {MAX_BYTES} bytes, without control characters")
        if phrase := _fault(value):
            raise InvalidField(phrase, name)
    return {name: value for name, value in sent.items() if value is not None}


def _fault(value: object) -> str | None:
    if isinstance(value, str):
        size = len(value.encode())
        return f"must be at most {MAX_BYTES} bytes, not {size:,}" if size > MAX_BYTES else None
    if isinstance(value, int):
        return None if value in INTEGERS else "must fit in 64 bits: send a longer integer as text"
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return None
    return "must be text, a finite number or a boolean"
