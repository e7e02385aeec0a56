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


def store_all(events: Sequence[Any]) -> None:
    """Replaces each event's properties with `stored` of them, but checks them all at once, which is faster.

    Raises `ValueError` if any is invalid, or if orjson may have rounded an integer as it read them.
    """
    texts, dumps = [], orjson.dumps
    for event in events:
        if "properties" in event:
            sent = event["properties"]
            if type(sent) is not dict or not 0 < len(sent) <= MAX_PROPERTIES:
                event["properties"] = stored(sent)
                continue
            event["properties"] = text = dumps(sent).decode()
            texts.append(text)
    joined = "".join(texts)
    if "+" in joined and _LARGE.search(joined):
        raise ValueError("a number is beyond 64 bits")
    is_plain = joined.count("{") == len(texts) and _is_plain(joined, max(map(len, texts), default=0))
    if not is_plain or _WHOLE.search(joined):
        for event in events:
            if (own := event.get("properties")) and (not is_plain or ".0" in own):
                event["properties"] = stored(orjson.loads(own))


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
