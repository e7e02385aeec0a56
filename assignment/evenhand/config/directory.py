"""A config split over several files. Each layer, metric and other top-level key is in one of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from evenhand.config.yaml_reader import Document, check_size
from evenhand.errors import ErrorDetail, FieldPath, InvalidConfig
from evenhand.formatting import show

SPLIT_KEYS = ("layers", "metrics")


@contextmanager
def in_file(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidConfig as error:
        raise type(error)(replace(each, file=name) for each in error.details) from None


class Directory:
    """The files' documents, read as one."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        check_size("".join(texts.values()).encode())
        self.root: dict[str, Any] = {}
        self.errors: list[ErrorDetail] = []
        self.files: dict[FieldPath, str] = {}
        """The file that defines each layer, metric and other top-level key."""
        self._documents: dict[str, Document] = {}
        for name, text in texts.items():
            with in_file(name):
                self._add(name, Document(text))

    def locate(self, detail: ErrorDetail) -> ErrorDetail:
        if detail.file or not (name := self._file(detail.path)):
            return detail
        return replace(self._documents[name].locate(detail), file=name)

    def take_as_text(self, path: FieldPath) -> bool:
        return bool(name := self._file(path)) and self._documents[name].take_as_text(path)

    def _file(self, path: FieldPath) -> str:
        return self.files.get(path[:2]) or self.files.get(path[:1], "")

    def _add(self, name: str, document: Document) -> None:
        if document.root is None:
            raise InvalidConfig.of("this file is empty. Delete it, or write `layers: {}`.")
        if not isinstance(document.root, dict):
            raise InvalidConfig.of("this file is not a map. Write `key: value` pairs, such as `layers:`.", 1)
        self._documents[name] = document
        self.errors += [replace(each, file=name) for each in document.errors]
        for key, value in document.root.items():
            if key not in SPLIT_KEYS:
                self._define(self.root, (key,), value, name)
            elif isinstance(value, dict):
                for member, definition in value.items():
                    self._define(self.root.setdefault(key, {}), (key, member), definition, name)
            else:
                message = f"{show(value)} is not a map. Write `key: value` pairs, or {{}} for none."
                self.errors.append(ErrorDetail((key,), message, document.line((key,)), file=name))

    def _define(self, parent: dict[str, Any], path: tuple[str, ...], value: object, name: str) -> None:
        if (first := self.files.setdefault(path, name)) == name:
            parent[path[-1]] = value
            return
        place = f"{first}:{self._documents[first].line(path)}"
        message = f"{show(path[-1])} is already defined at {place}. Keep it in one file."
        self.errors.append(ErrorDetail(path, message, self._documents[name].line(path), file=name))
