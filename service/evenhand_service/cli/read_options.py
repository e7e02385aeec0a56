"""The options of every command that reads a table. They are the keys of `tables.options.ReadOptions`."""

from typing import Annotated, Any

import typer


def _option(metavar: str, text: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, rich_help_panel="Reading files")


Encoding = Annotated[str | None, _option("NAME", "Of text files, such as utf-16 or cp1252.", "utf-8")]
Delimiter = Annotated[str | None, _option("CHAR", "Between cells: a mark, tab or space.", "the header's")]
Decimal = Annotated[str | None, _option("CHAR", "The decimal mark: '.' or ','.", "the file's")]
Sheet = Annotated[str | None, _option("NAME", "A workbook's sheet, or '*' for all.", "its only one")]
