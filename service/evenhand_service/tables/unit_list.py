"""Reading a list of unit ids: a column of a table, or a text file with one id a line and no header."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.tables.delimited import Delimited
from evenhand_service.tables.ids import Ids
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Table
from evenhand_service.tables.streams import NOT_UTF8
from evenhand_service.tables.workbooks import Sheet

_UNIT_TYPE = "unit_type"


class UnitList(NamedTuple):
    column: str | None
    """None if the file has no header."""
    batches: Iterator[list[str]]


def read_units(
    path: Path, unit_type: str, column: str | None = None, options: ReadOptions | None = None
) -> UnitList:
    """A column called `id` counts only if it is alone: beside others it may number something else."""
    usual = ["unit", "unit_id", f"{unit_type}_id", f"{unit_type}id", unit_type, "units", f"{unit_type}s"]
    names = [column] if column else usual
    table = Table(path, names if column else [*names, _UNIT_TYPE, "id", "ids"], options)
    [source, *others] = table.sources
    if others or (isinstance(source, Sheet) and source.beside_notes):
        raise InvalidInput(f"{path} matches several files or sheets. Give one at a time, or a --sheet.")
    is_text, chosen = isinstance(source, Delimited), column is not None
    column = column or next(filter(table.has, names), None)
    if column is None and len(table.columns) == 1 and (not is_text or table.has("id") or table.has("ids")):
        column = table.columns[0]
    if column is not None:
        if (
            isinstance(source, Delimited)
            and not chosen
            and len(table.columns) == 1
            and column in (unit_type, "unit", "id")
        ):
            _require_first(source, table.columns[0])
        return UnitList(column, _column(table, column, unit_type))
    if not isinstance(source, Delimited):
        raise _no_column(str(path), unit_type)
    return UnitList(None, iter([_lines(source, unit_type, table.options["delimiter"])]))


def _column(table: Table, column: str, unit_type: str) -> Iterator[list[str]]:
    typed = [_UNIT_TYPE] if table.has(_UNIT_TYPE) else []
    for batch in table.batches(ids=[column], texts=typed):
        if typed:
            other = [each != unit_type for each in batch.texts[_UNIT_TYPE].to_pylist()]
            advice = f"Give the units of one type at a time: --unit-type is {show(unit_type)}."
            batch.reject(other, _UNIT_TYPE, advice)
        yield batch.ids[column].to_pylist()


def _require_first(source: Delimited, header: str) -> None:
    """A user may be called "user". Taking that line for a header would skip the ids above it."""
    with source.file.text() as text:
        first = next(cell for line in text if (cell := line.strip(' \t\r\n,;"')))
    if first != header:
        raise InvalidInput(
            f"{source.place}: {show(header)} could be a header below a title, or one of the ids. "
            "Name it in --column, or make `unit_id` the first line."
        )


def _lines(source: Delimited, unit_type: str, delimiter: str | None) -> list[str]:
    path = source.place
    found: dict[int, str] = {}
    try:
        with source.file.text() as text:
            rows = csv.reader(text, delimiter=delimiter or ",", strict=True, skipinitialspace=True)
            for row in rows:
                cells = [cell for each in row if (cell := each.strip(" \t;"))]
                if len(cells) > 1 or any(mark in cell for cell in cells for mark in ";\t\n"):
                    raise _no_column(f"{path}, line {rows.line_num}", unit_type)
                found |= dict.fromkeys([rows.line_num], cells[0]) if cells else {}
        lines, ids = list(found), pa.array(found.values(), pa.string())
    except UnicodeError:
        raise InvalidInput(f"{path} {NOT_UTF8}.") from None
    except csv.Error:
        raise InvalidInput(f"{path}, line {rows.line_num}: a quote does not close where it should.") from None
    parsed = Ids(lambda: [ids], text_is_exact=False).parse(
        ids, lambda row: f"{path}, line {lines[row]}: the id is {show(found[lines[row]])}"
    )
    return list(parsed.to_pylist())


def _no_column(place: str, unit_type: str) -> InvalidInput:
    return InvalidInput(
        f"{place} has several columns, and none is named unit or {unit_type}_id. "
        "Name the one with the ids in --column, or give one id a line."
    )
