"""A form's fields as text, and a reader that collects every mistake in them.

Repeated rows have dotted names: `arm.1.weight` is a field of the row `arm.1`, in the group `arm`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Self, TypeVar

from evenhand.errors import ErrorDetail, InvalidConfig, InvalidInput

_ROW = re.compile(r"\.([0-9]{1,4})(?=\.)")
_MAX_NAME = 64
_MAX_ROWS = 500
"""A page draws each row in kilobytes, from the few bytes that name it."""
T = TypeVar("T")


class Fields:
    """A field that was not sent is empty."""

    def __init__(self, typed: Mapping[str, str] | None = None) -> None:
        self._verbatim = {name: text.replace("\r\n", "\n") for name, text in (typed or {}).items()}
        cleaned = {name: text.strip() for name, text in self._verbatim.items()}
        self._typed = {name: text for name, text in cleaned.items() if text and len(name) <= _MAX_NAME}
        self._rows: dict[str, set[int]] = defaultdict(set)
        for name in self._typed:
            for match in _ROW.finditer(name):
                self._rows[name[: match.start()]].add(int(match[1]))

    @classmethod
    def sent(cls, typed: Mapping[str, str]) -> Self:
        """Those of a request. Raises `InvalidInput`."""
        fields = cls(typed)
        if sum(map(len, fields._rows.values())) > _MAX_ROWS:
            raise InvalidInput(f"The form has over {_MAX_ROWS} rows. Make this change in the config itself.")
        return fields

    def __getitem__(self, name: str) -> str:
        return self._typed.get(name, "")

    def verbatim(self, name: str) -> str:
        return self._verbatim.get(name, "")

    def __or__(self, typed: Mapping[str, str]) -> Self:
        return type(self)({**self._typed, **typed})

    def rows(self, group: str) -> list[str]:
        return [f"{group}.{index}" for index in sorted(self._rows.get(group, ()))]

    def group(self, name: str) -> dict[str, str]:
        """That field, or all the fields under it."""
        return {key: text for key, text in self._typed.items() if f"{key}.".startswith(f"{name}.")}

    def differing(self, other: "Fields", groups: Iterable[str]) -> list[str]:
        return [name for name in groups if self.group(name) != other.group(name)]

    def taking(self, other: "Fields", groups: Iterable[str]) -> Self:
        """With those groups as `other` has them."""
        typed = dict(self._typed)
        for name in groups:
            typed |= dict.fromkeys(self.group(name), "") | other.group(name)
        return type(self)(typed)

    def with_rows_edited(self, blank_rows: Mapping[str, Mapping[str, str]]) -> Self:
        """Follows the button that was pressed: `add` names a group, and `remove` a row."""
        if row := self["remove"]:
            return self | dict.fromkeys(self.group(row), "")
        group = self["add"]
        index = max(self._rows.get(group, ()), default=-1) + 1
        blank = blank_rows.get(group.rpartition(".")[2], {})
        return self | {f"{group}.{index}.{name}": text for name, text in blank.items()}


class InvalidFields(InvalidConfig):
    """Each detail's path is a field's name, and its message is already in the form's words."""


class Reader:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self._errors: list[ErrorDetail] = []

    def optional(self, name: str, label: str, read: Callable[[str], T]) -> T | None:
        try:
            return read(self.fields[name]) if self.fields[name] else None
        except InvalidInput as error:
            self.refuse(name, label, str(error))
            return None

    def required(self, name: str, label: str, read: Callable[[str], T]) -> T | None:
        if not self.fields[name]:
            self.refuse(name, label, "this is needed.")
        return self.optional(name, label, read)

    def refuse(self, name: str, label: str, message: str) -> None:
        self._errors.append(ErrorDetail((name,), f"{label}: {message}"))

    def finish(self) -> None:
        if self._errors:
            raise InvalidFields(self._errors)
