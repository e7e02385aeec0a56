"""The targeting rules of docs/bucketing.md, followed to the letter, with none of the product's code."""

import operator
import re
from datetime import UTC, datetime, timedelta

NUMBER = r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
VERSION = r"v?([0-9]+(?:\.[0-9]+)*)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?"
TIME = (
    r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
    r"([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?(Z|[-+]([01][0-9]|2[0-3]):?[0-5][0-9])?)?"
)
ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def _match(pattern, value):
    return type(value) is str and len(value) <= 64 and re.fullmatch(pattern, value)


def _number(value):
    if match := _match(NUMBER, value):
        return float(value) if any(match.groups()) else int(value)
    return value if type(value) in (int, float) else None


def _time_ms(value):
    if not _match(TIME, value):
        return None
    try:
        time = datetime.fromisoformat(value)
    except ValueError:
        return None
    since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since // timedelta(milliseconds=1)


def _version(value):
    if not (match := _match(VERSION, str(value) if type(value) is int else value)):
        return None
    numbers = [int(part) for part in match[1].split(".")]
    parts = match[2].split(".") if match[2] else []
    prerelease = [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in parts]
    return numbers + [0] * (64 - len(numbers)), not parts, prerelease


def _equal(one, other):
    if type(one) is type(other) or bool in (type(one), type(other)):
        return type(one) is type(other) and one == other
    return _number(one) is not None and _number(one) == _number(other)


def _within(kind, bound, value):
    if kind.startswith("version_"):
        found, limit = _version(value), _version(bound)
    elif type(bound) is str:
        to_the_days_end = len(bound) == 10 and kind in ("gt", "lte")
        found, limit = _time_ms(value), _time_ms(bound) + 86_399_999 * to_the_days_end
    else:
        found, limit = _number(value), bound
    return found is not None and ORDERS[kind.removeprefix("version_")](found, limit)


def passes(rule, value):
    if value is None:
        return False
    entries = value if type(value) is list else [value]

    def any_listed(choices):
        return any(_equal(entry, choice) for entry in entries for choice in choices)

    if type(rule) is not dict:
        return any_listed(rule if type(rule) is list else [rule])
    bounds = {kind: bound for kind, bound in rule.items() if bound is not None}
    if any_listed(bounds.pop("not_in", [])):
        return False
    return not bounds or any(all(_within(*bound, entry) for bound in bounds.items()) for entry in entries)
