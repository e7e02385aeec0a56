"""Targeting rules and metric filters as rows of an attribute, a test and values."""

from collections.abc import Iterator, Mapping
from typing import Any

from evenhand.config.targeting import Comparison, Rule, choices
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.dashboard.forms import values
from evenhand_service.dashboard.forms.fields import Reader

TESTS = {
    "in": "is one of",
    "not_in": "is none of",
    "gte": "is at least",
    "gt": "is above",
    "lte": "is at most",
    "lt": "is below",
    "version_gte": "is a version from",
    "version_lt": "is a version before",
}
BLANK_ROW = {"test": "in"}


def _rows(rules: Mapping[str, Rule]) -> Iterator[tuple[str, str, str]]:
    for name, rule in rules.items():
        if not isinstance(rule, Comparison):
            yield name, "in", values.list_text(choices(rule))
            continue
        for test, operand in rule:
            if operand is not None:
                yield name, test, values.list_text(operand) if test == "not_in" else str(operand)


def to_fields(group: str, rules: Mapping[str, Rule] | None) -> dict[str, str]:
    return {
        f"{group}.{index}.{part}": text
        for index, row in enumerate(_rows(rules or {}))
        for part, text in zip(("attribute", "test", "values"), row, strict=True)
    }


def described(rules: Mapping[str, Rule] | None) -> str:
    return ", and ".join(f"{name} {TESTS[test]} {text}" for name, test, text in _rows(rules or {}))


def read(reader: Reader, group: str, label: str) -> dict[str, Any]:
    tests: dict[str, dict[str, Any]] = {}
    for number, row in enumerate(reader.fields.rows(group), 1):
        if not (reader.fields[f"{row}.attribute"] or reader.fields[f"{row}.values"]):
            continue
        test, place = reader.fields[f"{row}.test"], f"{label}, rule {number}"
        name = reader.required(f"{row}.attribute", f"{place}, name", str) or ""
        earlier = tests.setdefault(name, {})
        if earlier and (test in earlier or "in" in (test, *earlier)):
            message = f"an earlier rule already tests {show(name)} in this way. Put the values in one rule."
            reader.refuse(f"{row}.test", place, message)
        earlier[test] = reader.required(f"{row}.values", f"{place}, value", _OPERANDS.get(test, _unknown))
    return {name: each.get("in", each) for name, each in tests.items()}


def _listed(text: str) -> list[Any]:
    return [values.read_value(item) for item in values.read_list(text)]


def _one_or_more(text: str) -> Any:
    return listed[0] if len(listed := _listed(text)) == 1 else listed


def _unknown(_: str) -> None:
    raise InvalidInput("choose one of the tests.")


_OPERANDS: dict[str, Any] = {"in": _one_or_more, "not_in": _listed, "version_gte": str, "version_lt": str}
_OPERANDS |= dict.fromkeys(("gte", "gt", "lte", "lt"), values.read_value)
