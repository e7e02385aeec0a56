"""An event's properties in SQL: their values, and targeting's rules as conditions on them.

A name that is not among an event's properties is looked up among its dimensions. Those are stored as text, so
one that reads `true` or `false` also matches that boolean.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from evenhand.config import targeting
from evenhand.config.targeting import Comparison, Rule, Scalar
from evenhand_service.history.sql import double, one_of, text

COLUMNS = ("properties", "dimensions")
"""The columns of `events` that this module's expressions read."""

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = f"(?:{_STRING}|[^,}}]*)"
_OPERATORS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<=", "version_gte": ">=", "version_lt": "<"}
_SIMPLE = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_INTEGER = re.compile("[-+]?[0-9]+")
_SEARCHES = 8
"""A longer list is faster to compare with the value than to search for."""
_EXACT = 2**53
"""A double holds every integer below this."""
_WIDTH = targeting.LONGEST_NUMBER


class _Dimension:
    """Expressions for an event's value of a dimension."""

    is_text = "true"

    def __init__(self, name: str) -> None:
        self.plain = dimension(name)
        self.present, self.number = f"{self.plain} is not null", _number(self.plain)

    def is_one_of(self, listed: Sequence[str | bool]) -> str:
        return one_of(self.plain, (each if isinstance(each, str) else _json(each) for each in listed))


class _Property:
    """The same for a property. A regular expression finds any name, and a simple one is found faster."""

    def __init__(self, name: str) -> None:
        self._name, self._token, self._is_simple = name, _token(name), bool(_SIMPLE.fullmatch(name))
        self.plain = f"trim({self._token}, '\"')"
        """As text, where JSON's escapes may remain: no number, date or version has any."""
        self.present, self.is_text = self._begins(""), self._begins('"')
        self.number = _number(self.plain)
        self.text = unquoted(token_of(name))
        if self._is_simple:
            found = f"json_extract_string(properties, '$.{name}')"
            self.number = f"case when {self.is_text} then {self.number} else try_cast({found} as double) end"
            # Spark would spell a number in its own way.
            self.text = f"case when {self.is_text} then {found} when {self.present} then {self._token} end"

    def is_one_of(self, listed: Sequence[str | bool]) -> str:
        if self._is_simple and len(listed) <= _SEARCHES:
            return f"({' or '.join(self._begins(_json(each)) for each in listed)})"
        return one_of(self._token, map(_json, listed))

    def _begins(self, start: str) -> str:
        """Whether the property is there, and its JSON begins like this."""
        if not self._is_simple:
            return f"starts_with({self._token}, {text(start)})" if start else f"{self._token} <> ''"
        first, later = (text(f'{opening}"{self._name}":{start}') for opening in "{,")
        return f"(starts_with(properties, {first}) or contains(properties, {later}))"


_Value = _Property | _Dimension


def matches(where: Mapping[str, Rule]) -> str:
    """Whether the event passes every rule. It is never null."""
    conditions = []
    for name, rule in where.items():
        values: tuple[_Value, ...] = _Property(name), _Dimension(name)
        cases = " ".join(f"when {each.present} then {_passes(each, rule)}" for each in values)
        conditions.append(f"coalesce(case {cases} end, false)")
    return f"({' and '.join(conditions)})" if conditions else "true"


def text_of(name: str) -> str:
    """Null if the event lacks it. A number or a boolean is spelled as in JSON."""
    return f"coalesce({property_text(name)}, {dimension(name)})"


def number_of(name: str) -> str:
    """A double, or null if the event lacks it or it is neither a number nor text that reads as one."""
    own = _Property(name)
    return f"case when {own.present} then {own.number} else {_Dimension(name).number} end"


def property_text(name: str) -> str:
    """As `text_of`, but never a dimension."""
    return _Property(name).text


def token_of(name: str) -> str:
    """A property's value as JSON, or null."""
    return f"nullif({_token(name)}, '')"


def unquoted(token: str) -> str:
    return f"json_extract_string({token}, '$')"


def entries(counted: str) -> str:
    """A query with a row for each property of each row of `counted`, which has the column `properties`.

    It adds the columns `name`, `token`, which is the value as JSON, and `kind`.
    """
    listed = f"regexp_extract_all(properties, {text(f'({_STRING}:{_TOKEN})')}, 1)"
    return f"""
        select *, case
            when starts_with(token, '"') then 'text'
            when token in ('true', 'false') then 'boolean'
            when regexp_matches(token, '[.e]') then 'fraction'
            when length(ltrim(token, '-')) <= 15 then 'integer'
            when try_cast(token as bigint) is not null then 'long integer'
            else 'unsigned integer' end as kind
        from (
            select *, {unquoted(f"regexp_extract(entry, {text(f'^{_STRING}')}, 0)")} as name,
                   regexp_extract(entry, {text(f"^{_STRING}:({_TOKEN})")}, 1) as token
            from (select *, unnest({listed}) as entry from ({counted})))"""


def _token(name: str) -> str:
    """Empty or null if the event has no such property."""
    key = "".join(
        each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in _json(name)
    )
    # After `{` or `,` a quote may also close a string, but then one of these three characters follows it.
    start = rf"^\{{(?:{_STRING}:{_TOKEN},)*?" if name.startswith((":", ",", "}")) else "[{,]"
    return f"regexp_extract(properties, {text(f'{start}{key}:({_TOKEN})')}, 1)"


def dimension(name: str) -> str:
    """A record's value of a dimension, or null."""
    if "=" in name:
        return "cast(null as text)"
    own = f"list_filter(dimensions, lambda pair: starts_with(pair, {text(f'{name}=')}))"
    return f"substring(list_min({own}), {len(name) + 2})"


def _json(value: Scalar) -> str:
    return orjson.dumps(value).decode()


def _passes(value: _Value, rule: Rule) -> str:
    if not isinstance(rule, Comparison):
        return _is_listed(value, targeting.choices(rule))
    checks = (_compares(value, kind, operand) for kind, operand in rule if operand is not None)
    return f"({' and '.join(checks)})"


def _is_listed(value: _Value, choices: Sequence[Scalar]) -> str:
    spelled = [each for each in choices if isinstance(each, str | bool)]
    numbers = [each for each in choices if not isinstance(each, str | bool)]
    numeric_texts = [number for number in map(targeting.as_number, spelled) if number is not None]
    tests = [value.is_one_of(spelled)] if spelled else []
    if numbers:
        tests.append(_is_among(value, numbers))
    if numeric_texts:
        tests.append(f"(not {value.is_text} and {_is_among(value, numeric_texts)})")
    return f"coalesce({' or '.join(tests) or 'false'}, false)"


def _is_among(value: _Value, numbers: list[float]) -> str:
    small = ", ".join(double(each) for each in numbers if abs(each) < _EXACT)
    tests = [f"{value.number} in ({small})"] if small else []
    if large := [each for each in numbers if abs(each) >= _EXACT]:
        tests.append(_is_among_large(value.plain, large))
    return f"({' or '.join(tests)})"


def _is_among_large(plain: str, numbers: list[float]) -> str:
    """Integers that round to one double are told apart by digits."""
    digits = f"case when starts_with({plain}, '-') then '-' else '' end || ltrim({plain}, '+-0')"
    integers = one_of(f"({digits})", (str(int(each)) for each in numbers if math.isfinite(each)))
    doubles = ", ".join(_rounded(each) for each in numbers if float(each) == each)
    others = f"{_number(plain)} in ({doubles})" if doubles else "false"
    return f"case when {_is(plain, _INTEGER)} then {integers} else {others} end"


def _rounded(number: float) -> str:
    return double(number) if math.isfinite(number) else f"cast('{number}' as double)"


def _compares(value: _Value, kind: str, operand: Any) -> str:
    if kind == "not_in":
        return f"not {_is_listed(value, operand)}"
    if kind.startswith("version"):
        # A fraction is no version, unless it was sent as text.
        eligible = f"({value.is_text} or {_is(value.plain, re.compile('[0-9]+'))})"
        return f"({eligible} and {_version(value.plain)} {_OPERATORS[kind]} {_version(text(operand))})"
    if isinstance(operand, str):
        return f"{_time_ms(value.plain)} {_OPERATORS[kind]} {targeting.time_bound(kind, operand):d}"
    if abs(operand) < _EXACT:
        return f"{value.number} {_OPERATORS[kind]} {double(operand)}"
    return f"{_order(value.plain, operand)} {_OPERATORS[kind]} 0"


def _is(plain: str, pattern: re.Pattern[str]) -> str:
    whole = text(rf"^(?:{pattern.pattern})\z")
    return f"(length({plain}) <= {_WIDTH} and regexp_matches({plain}, {whole}))"


def _number(plain: str) -> str:
    return f"case when {_is(plain, targeting.NUMBER)} then try_cast({plain} as double) end"


def _order(plain: str, bound: float) -> str:
    """The sign of a number less a large bound. Integers that round to one double are told apart by digits."""
    rounded, number, sign = double(bound), _number(plain), 1 if bound > 0 else -1
    own = f"lpad(ltrim({plain}, '+-'), {_WIDTH}, '0')"
    digits = text(f"{abs(int(bound)):0{_WIDTH}d}")
    return f"""case when {number} > {rounded} then 1 when {number} < {rounded} then -1
        when {_is(plain, _INTEGER)}
            then case when {own} > {digits} then {sign} when {own} < {digits} then {-sign} else 0 end
        when {number} is not null then {(float(bound) > bound) - (float(bound) < bound)} end"""


def _time_ms(plain: str) -> str:
    pattern = text(f"^{targeting.TIME.pattern}")
    day, *parts, fraction, sign, offset_hours, offset_minutes = (
        f"regexp_extract({plain}, {pattern}, {group})" for group in range(1, 9)
    )
    hour, minute, second, hours, minutes, ms = (
        f"coalesce(try_cast({part} as bigint), 0)"
        for part in (*parts, offset_hours, offset_minutes, f"substring({fraction} || '000', 1, 3)")
    )
    days = f"cast(date_diff('day', date '1970-01-01', try_cast({day} as date)) as bigint)"
    offset = f"({hours} * 60 + {minutes}) * case when {sign} = '-' then -1 else 1 end"
    return f"""case when {_is(plain, targeting.TIME)}
        then ((({days} * 24 + {hour}) * 60 + {minute} - {offset}) * 60 + {second}) * 1000 + {ms} end"""


def _version(plain: str) -> str:
    """Text that sorts as versions do, or null."""
    pattern = text(f"^{targeting.VERSION.pattern}")
    numbers, prerelease = (f"regexp_extract({plain}, {pattern}, {group})" for group in (1, 2))
    padded = f"lpad(part, {_WIDTH}, '0')"
    label = f"case when regexp_matches(part, '^[0-9]+$') then '0' || {padded} else '1' || part end"

    def joined(parts: str, each: str, separator: str) -> str:
        return (
            f"array_to_string(list_transform(string_split({parts}, '.'), lambda part: {each}), {separator})"
        )

    return f"""case when {_is(plain, targeting.VERSION)}
        then rtrim({joined(numbers, padded, "''")}, '0') || ' '
        || case when {prerelease} = '' then '~' else {joined(prerelease, label, "' '")} end end"""
