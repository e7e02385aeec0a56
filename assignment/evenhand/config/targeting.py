"""Targeting rules: their shape in a config, and the tests that they compile to.

Values compare by type. The one conversion is that text is read as a number when it is compared with one,
whichever of the rule and the attribute is the text. Two texts are compared as written.

An attribute that is a list passes if any one entry does, except that `not_in` must hold for all of them.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import lru_cache
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictStr,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)
from typing_extensions import Self

from evenhand.config.fields import Model, canonical
from evenhand.durations import DAY_MS
from evenhand.formatting import show

Attributes = Mapping[str, object]
Test = Callable[[Attributes], bool]
_Check = Callable[[object], bool]

LONGEST_NUMBER = 64
NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
VERSION = re.compile(r"v?([0-9]+(?:\.[0-9]+)*)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")
TIME = re.compile(
    r"([1-9][0-9]{3}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([01][0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9])(?:\.([0-9]+))?)?"
    r"(?:Z|([-+])([01][0-9]|2[0-3]):?([0-5][0-9]))?)?"
)
_EPOCH = date(1970, 1, 1)


def as_number(value: object) -> float | None:
    if isinstance(value, str):
        if len(value) > LONGEST_NUMBER or not (match := NUMBER.fullmatch(value)):
            return None
        # Long ids stay integers: a float would round neighbours together.
        return float(value) if match.lastindex else int(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def as_time_ms(value: object) -> int | None:
    """Of a date or a time in ISO 8601, which is in UTC unless it has an offset."""
    if not isinstance(value, str) or len(value) > LONGEST_NUMBER or not (match := TIME.fullmatch(value)):
        return None
    day, hour, minute, second, fraction, sign, offset_hours, offset_minutes = match.groups("0")
    try:
        days = (date.fromisoformat(day) - _EPOCH).days
    except ValueError:
        return None
    offset = (int(offset_hours) * 60 + int(offset_minutes)) * (-1 if sign == "-" else 1)
    seconds = (int(hour) * 60 + int(minute) - offset) * 60 + int(second)
    return days * DAY_MS + seconds * 1000 + int(fraction[:3].ljust(3, "0"))


def time_bound(kind: str, text: str) -> int:
    """A date stands for its whole UTC day, so `lte` includes all of it and `gt` none."""
    time_ms = as_time_ms(text)
    assert time_ms is not None
    return time_ms + DAY_MS - 1 if kind in ("gt", "lte") and ":" not in text else time_ms


def _as_version(value: object) -> tuple[object, ...] | None:
    # A float is not accepted as a version, because 1.10 and 1.1 are the same float.
    text = str(value) if type(value) is int else value
    return _version_order(text) if isinstance(text, str) and len(text) <= LONGEST_NUMBER else None


@lru_cache(maxsize=1024)
def _version_order(text: str) -> tuple[object, ...] | None:
    if not (match := VERSION.fullmatch(text)):
        return None
    numbers = [int(part) for part in match[1].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    prerelease = match[2].split(".") if match[2] else []
    return numbers, not prerelease, [(0, int(part)) if part.isdigit() else (1, part) for part in prerelease]


def _scalar(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError(f"{show(value)} cannot be matched. Use text, a number, true or false.")
    return value


def _bound(value: object) -> object:
    if as_time_ms(value) is not None:
        return value
    if isinstance(value, str) or (number := as_number(value)) is None or not math.isfinite(number):
        raise ValueError(
            f"{show(value)} is not a number, or a date such as 2027-01-31. "
            "For versions, use version_gte or version_lt."
        )
    return value


def _version(text: str) -> str:
    if _as_version(text) is None:
        raise ValueError(f'{show(text)} is not a version. Write numbers joined by dots, as in "1.10.2".')
    return text


Scalar = Annotated[bool | int | float | str, BeforeValidator(_scalar)]
_TimeText = Annotated[str, WithJsonSchema({"type": "string", "pattern": f"^{TIME.pattern}$"})]
Bound = Annotated[int | float | _TimeText, BeforeValidator(_bound)]
VersionText = Annotated[StrictStr, AfterValidator(_version)]


class Comparison(Model):
    not_in: tuple[Scalar, ...] | None = None
    gt: Bound | None = None
    gte: Bound | None = None
    lt: Bound | None = None
    lte: Bound | None = None
    version_gte: VersionText | None = None
    version_lt: VersionText | None = None

    @model_validator(mode="after")
    def _compares(self) -> Self:
        if all(operand is None for _, operand in self):
            raise ValueError(f"the rule is empty. Give any of {', '.join(type(self).model_fields)}.")
        bounds = (self.gt, self.gte, self.lt, self.lte)
        if len({isinstance(bound, str) for bound in bounds if bound is not None}) > 1:
            raise ValueError("the bounds mix a number with a date, so nothing can pass. Use one kind.")
        return self


_CHOICES = TypeAdapter[tuple[Scalar, ...]](Annotated[tuple[Scalar, ...], Field(min_length=1)])


def _rule(value: object) -> object:
    """Chooses the rule's form from its type, so that an error describes only that form."""
    if isinstance(value, dict | Comparison):
        return Comparison.model_validate(value)
    return _CHOICES.validate_python(value) if isinstance(value, list | tuple) else _scalar(value)


Rule = Annotated[Comparison | tuple[Scalar, ...] | Scalar, BeforeValidator(_rule)]

_ORDERINGS: dict[str, tuple[Callable[[Any, Any], bool], Callable[[object], object]]] = {
    "gt": (operator.gt, as_number),
    "gte": (operator.ge, as_number),
    "lt": (operator.lt, as_number),
    "lte": (operator.le, as_number),
    "version_gte": (operator.ge, _as_version),
    "version_lt": (operator.lt, _as_version),
}


def compile_rules(rules: Mapping[str, Rule]) -> tuple[Test, ...]:
    """Compiles each rule to a predicate, in order. A unit is targeted if its attributes pass them all."""
    return tuple(_compile(name, rule) for name, rule in rules.items())


def meaning(rule: Rule) -> object:
    """A rule's normal form, which ignores the order of a list and equates `DE` with `[DE]`."""
    if isinstance(rule, Comparison):
        return rule.model_dump() | {"not_in": None if rule.not_in is None else meaning(rule.not_in)}
    return set(map(canonical, choices(rule)))


def choices(rule: tuple[Scalar, ...] | Scalar) -> tuple[Scalar, ...]:
    return rule if isinstance(rule, tuple) else (rule,)


def _compile(name: str, rule: Rule) -> Test:
    if not isinstance(rule, Comparison):
        is_listed = _one_of(choices(rule))
        return lambda attributes: is_listed(attributes.get(name))
    by_kind = {kind: _comparison(kind, operand) for kind, operand in rule if operand is not None}
    checks = list(by_kind.values())
    is_unlisted = by_kind.pop("not_in", None)
    bounds = list(by_kind.values())

    def test(attributes: Attributes) -> bool:
        value = attributes.get(name)
        if type(value) is list:
            within = not bounds or any(all(check(entry) for check in bounds) for entry in value)
            return within and (is_unlisted is None or all(map(is_unlisted, value)))
        for check in checks:  # noqa: SIM110 (a generator would double the cost)
            if not check(value):
                return False
        return True

    return test


def _one_of(listed: Iterable[Scalar]) -> _Check:
    # The sets are separate, because one set would treat True and 1 as the same member.
    texts, flags, numbers = set[Scalar](), set[Scalar](), set[Scalar]()
    for choice in listed:
        (texts if isinstance(choice, str) else flags if isinstance(choice, bool) else numbers).add(choice)
    numbers_and_numeric_texts = numbers | set(map(as_number, texts)) - {None}

    def check(value: object) -> bool:
        if isinstance(value, str):
            return value in texts or (bool(numbers) and as_number(value) in numbers)
        if isinstance(value, bool):
            return value in flags
        if type(value) is list:
            return any(map(check, value))
        return as_number(value) in numbers_and_numeric_texts

    return check


def _comparison(kind: str, operand: Any) -> _Check:
    if kind == "not_in":
        listed = _one_of(operand)
        return lambda value: isinstance(value, str | int | float) and not listed(value)
    compare, read = _ORDERINGS[kind]
    if read is as_number and isinstance(operand, str):
        time_ms = time_bound(kind, operand)
        return lambda value: (found := as_time_ms(value)) is not None and compare(found, time_ms)
    bound = read(operand)
    return lambda value: (found := read(value)) is not None and compare(found, bound)
