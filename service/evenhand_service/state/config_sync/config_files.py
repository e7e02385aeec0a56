"""Reads a config from disk: one file, or the YAML and JSON files under a directory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from evenhand.config.directory import Directory, in_file
from evenhand.config.loading import ConfigFile, decode, load_document
from evenhand.config.yaml_reader import MAX_CONFIG_BYTES, Document
from evenhand.errors import ErrorDetail, FieldPath, InvalidConfig

_SUFFIXES = (".yaml", ".yml", ".json")


class ConfigFiles:
    """Its methods raise `InvalidConfig`, which names a directory's files relative to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.split = path, path.is_dir()
        self.texts: dict[str, str] = {}
        if not self.split:
            self.texts[path.name] = _read(path)
            return
        for file in sorted(_files_under(path)):
            with in_file(name := file.relative_to(path).as_posix()):
                self.texts[name] = _read(file)

    @cached_property
    def _document(self) -> Document | Directory:
        if not self.texts:
            raise InvalidConfig.of(f"the directory has no file that ends in {', '.join(_SUFFIXES)}. Add one.")
        return Directory(self.texts) if self.split else Document(*self.texts.values())

    def load(self, *, checked: bool = True) -> ConfigFile:
        return load_document(self._document, checked=checked)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidConfig as error:
            raise type(error)(map(self._document.locate, error.details)) from None

    def locate_field(self, field: str, message: str) -> ErrorDetail:
        """Finds an error that the server reported, which names its field only as text."""
        detail = self._document.locate(ErrorDetail(_longest_path(self._document.root, (), field), message))
        return replace(detail, path=())


def _longest_path(value: object, path: FieldPath, field: str) -> FieldPath:
    children = value.items() if isinstance(value, dict) else enumerate(value if type(value) is list else ())
    found = [
        _longest_path(child, (*path, key), field)
        for key, child in children
        if re.match(re.escape(ErrorDetail((*path, key), "").field) + r"($|[.\[])", field)
    ]
    return max(found, key=len, default=path)


def _files_under(directory: Path) -> Iterator[Path]:
    """Unlike a glob, this fails on a folder that cannot be read, whose layers would seem to be deleted."""
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files_under(path)
        elif path.suffix.lower() in _SUFFIXES:
            yield path


def _read(file: Path) -> str:
    """Reads at most one byte past the size limit, which is enough for the file to be rejected."""
    with file.open("rb") as stream:
        return decode(stream.read(MAX_CONFIG_BYTES + 1))
