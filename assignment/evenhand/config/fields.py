"""The value types that config models are made of. None is coerced: `true` is not 1, nor "1" a number."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictStr, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from evenhand.durations import DAY_MS, HOUR_MS
from evenhand.formatting import show

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"
MAX_NAME_LENGTH = 128
MAX_UNIT_BYTES = 256

_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)(ms|s|m|h|d|w)")
_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}


def omitted_if(test: Callable[[Any], bool]) -> Any:
    # `exclude_if` needs pydantic 2.12. The server requires that, and the client never writes a version.
    return Field(exclude_if=test) if "exclude_if" in dir(FieldInfo) else None


OMITTED_IF_EMPTY = omitted_if(lambda value: not value)
"""Marks each field added since format 1, so that an older version keeps the same bytes and digest."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)


def is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None


def duration_ms(text: object) -> int:
    if not (isinstance(text, str) and (match := _DURATION.fullmatch(text))):
        raise ValueError(f"{show(text)} is not a duration. Write a number and ms, s, m, h, d or w, as in 7d.")
    return round(float(match[1]) * _MS[match[2]])


def canonical(value: object) -> bytes:
    """Canonical JSON, for comparing values. Unlike `==`, it tells `true` from 1."""
    return orjson.dumps(value, default=to_jsonable_python, option=orjson.OPT_SORT_KEYS)


def _duration(text: object) -> object:
    duration_ms(text)
    return text


def _unit(text: str) -> str:
    if not 0 < len(text.encode()) <= MAX_UNIT_BYTES:
        raise ValueError(f"{show(text)} is not a unit. Use 1 to {MAX_UNIT_BYTES} bytes of text.")
    return text


Name = Annotated[StrictStr, Field(pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)]
Key = Annotated[StrictStr, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Unit = Annotated[StrictStr, AfterValidator(_unit)]
Duration = Annotated[
    str, BeforeValidator(_duration), WithJsonSchema({"type": "string", "pattern": f"^{_DURATION.pattern}$"})
]
Number = Annotated[float, Field(strict=True)]
