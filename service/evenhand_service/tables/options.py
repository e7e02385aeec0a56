"""The options that say how a file is written, for every function that reads one."""

import io
from typing import TypedDict

from evenhand.errors import InvalidInput
from evenhand.formatting import show

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class ReadOptions(TypedDict, total=False):
    """One that is absent or None has its default."""

    encoding: str | None
    """Of text, by any of Python's names. UTF-8 by default."""
    delimiter: str | None
    """The character between cells, or `tab` or `space`. By default, the one that splits the header."""
    decimal: str | None
    """The decimal mark, a point or a comma. By default, the one that the file's numbers show."""
    sheet: str | None
    """A workbook's sheet, or `*` for all. It is needed only if several hold tables."""


def checked(options: ReadOptions | None) -> ReadOptions:
    given = options or ReadOptions()
    if unknown := given.keys() - ReadOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    encoding, delimiter, decimal = given.get("encoding"), given.get("delimiter"), given.get("decimal")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        raise InvalidInput(
            f"--encoding is {show(encoding)}. Give a name such as utf-8, utf-16 or cp1252."
        ) from None
    if delimiter is not None:
        delimiter = _DELIMITER_NAMES.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter.isalnum() or delimiter in '"\r\n\0':
            raise InvalidInput(
                f"--delimiter is {show(delimiter)}. Give one mark such as ';', or tab or space."
            )
    if decimal not in (None, ".", ","):
        raise InvalidInput(f"--decimal is {show(decimal)}. Give '.' or ','.")
    return ReadOptions(encoding=encoding, delimiter=delimiter, decimal=decimal, sheet=given.get("sheet"))
