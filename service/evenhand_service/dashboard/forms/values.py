"""Reads values as people type them, and writes them so that they read back the same.

Each reader raises `InvalidInput`, with a sentence that quotes the text.
"""

import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import orjson

from evenhand.config.fields import MAX_NAME_LENGTH, is_name
from evenhand.config.yaml_reader import Document
from evenhand.errors import InvalidConfig, InvalidInput
from evenhand.formatting import show

_NUMBER = re.compile(r"([-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,2})?) ?([km]?)")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,_'\s][0-9]{3})+(?:\.[0-9]+)? ?[km]?")
_SCALES = {"": 1, "k": 1_000, "m": 1_000_000}
_UNITS = {"ms": "millisecond", "s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week"}
_SPELLINGS = {
    spelling: unit for unit, word in _UNITS.items() for spelling in (unit, word, f"{word}s")
} | {"": "d", "sec": "s", "min": "m", "mins": "m", "hr": "h", "hrs": "h"}  # fmt: skip
_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) *([a-z]*)")
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_ITEM = re.compile(rf"\s*({_QUOTED}(?=\s*(?:,|$))|[^,]+)")
_PAIR = re.compile(rf'({_QUOTED}|[^":=][^:=]*+)\s*[:=](.*)')
_MAX_ITEMS = 10_000
_PARAM_DEPTH = 7
"""How deep an arm's param lies in a config file, whose nesting is limited."""


def _decimal(text: str) -> Decimal:
    plain = text.strip().lower()
    plain = re.sub(r"(?<=[0-9])[,_'\s](?=[0-9])", "", plain) if _GROUPED.fullmatch(plain) else plain
    if not (match := _NUMBER.fullmatch(plain.replace(",", "."))):
        raise InvalidInput(f"{show(text)} is not a number. Write one such as 5, 0.5 or 50,000.")
    return Decimal(match[1]) * _SCALES[match[2]]


def read_number(text: str, low: float = 0, high: float = 1e15) -> float:
    if not low <= (number := float(_decimal(text))) <= high:
        raise InvalidInput(f"{show(text)} is out of range. Use {number_text(low)} to {number_text(high)}.")
    return number


def read_count(text: str, low: int = 1, high: int = 1_000_000_000) -> int:
    if not (number := read_number(text, low, high)).is_integer():
        raise InvalidInput(f"{show(text)} is not a whole number.")
    return int(number)


def read_percent(text: str, low: float = 0, high: float = 100) -> float:
    """The share that a percentage stands for. The bounds are percentages too."""
    try:
        number = _decimal(text.strip().removesuffix("%"))
    except InvalidInput:
        number = None
    if number is None or not low <= float(number) <= high:
        raise InvalidInput(
            f"{show(text)} is not a percentage from {number_text(low)} to {number_text(high)}."
        )
    return float(number / 100)


def number_text(number: float | Decimal) -> str:
    return f"{Decimal(str(number)).normalize():,f}"


def percent_text(share: float) -> str:
    return number_text(Decimal(str(share)) * 100)


def read_duration(text: str) -> str:
    """As the config writes it. A bare number is days."""
    if not (match := _DURATION.fullmatch(text.lower())) or match[2] not in _SPELLINGS:
        raise InvalidInput(f"{show(text)} is not a length of time. Write one such as 7 days or 12 hours.")
    return match[1] + _SPELLINGS[match[2]]


def duration_text(duration: str | None) -> str:
    if not (match := _DURATION.fullmatch(duration or "")):
        return ""
    return f"{match[1]} {_UNITS[match[2]]}{'s' * (match[1] != '1')}"


def read_name(text: str) -> str:
    if len(text) > MAX_NAME_LENGTH:
        raise InvalidInput(f"{show(text)} is too long. Use at most {MAX_NAME_LENGTH} characters.")
    if not is_name(text):
        raise InvalidInput(
            f"{show(text)} is not a name. Use letters, digits, dots, hyphens and underscores, with no "
            "spaces, and start with a letter or digit."
        )
    return text


def read_value(text: str) -> Any:
    """JSON if it is that, such as 3, true or "3", and otherwise the text itself."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        if text.startswith(("[", "{", '"')):
            raise InvalidInput(f"{show(text)} is not valid JSON. Check its brackets and quotes.") from None
        return text
    if isinstance(value, str | int):
        return value
    try:
        document = Document("[" * _PARAM_DEPTH + text + "]" * _PARAM_DEPTH)
        if document.errors:
            raise InvalidConfig(document.errors)
    except InvalidConfig as error:
        raise InvalidInput(error.details[0].message) from None
    return value


def value_text(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w(?:[\w ./@+-]*\w)?", value) and _is_plain_text(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _is_plain_text(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return True
    return False


def read_list(text: str) -> list[str]:
    """The items between commas. A quoted item may hold commas, and keeps its quotes."""
    items = [item for match in _ITEM.finditer(text) if (item := match[1].strip())]
    if len(items) > _MAX_ITEMS:
        raise InvalidInput(f"this lists {len(items):,} values; the limit in a form is {_MAX_ITEMS:,}.")
    return items


def list_text(values: Iterable[object]) -> str:
    return ", ".join(map(value_text, values))


def read_pairs(text: str) -> dict[str, str]:
    """One `name: value` on each line. The values are still text."""
    pairs: dict[str, str] = {}
    for line in filter(None, map(str.strip, text.split("\n"))):
        if not (match := _PAIR.fullmatch(line)) or not match[2].strip():
            raise InvalidInput(f"{show(line)} is not a name, a colon and a value. Write one on each line.")
        name = read_value(match[1]) if line.startswith('"') else match[1].strip()
        if name in pairs:
            raise InvalidInput(f"{show(name)} is given twice. Keep one.")
        pairs[name] = match[2].strip()
    return pairs


def read_params(text: str) -> dict[str, Any]:
    return {name: read_value(value) for name, value in read_pairs(text).items()}


def params_text(params: Mapping[str, object]) -> str:
    return "\n".join(f"{value_text(name)}: {value_text(value)}" for name, value in params.items())
