"""Reading the sheets of Excel and OpenDocument workbooks, as tables of delimited text."""

import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import orjson

from evenhand.errors import InvalidInput
from evenhand.formatting import show, suggest
from evenhand_analysis.formatting import listed
from evenhand_service.tables.delimited import Delimited
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.streams import LocalFile

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_UNZIPPED_BYTES = 500 * 10**6
MAX_CELLS = 20_000_000
MAX_MEMORY_BYTES = 2 * 10**9
_AS_CSV = "Save the sheet as CSV."


class SeveralSheets(InvalidInput):
    """No sheet was named, and several hold tables."""


class Sheet(Delimited):
    beside_notes = False
    """Whether another sheet was left out as notes."""

    def __init__(self, file: LocalFile, name: str, expected: Sequence[str]) -> None:
        super().__init__(file, expected, ",", place=f"{file.path}, sheet {show(name)}")
        self.sheet, self.point_is_decimal = name, True

    def _position(self, line: int, row: int) -> str:
        return f"row {row}"


def sheets(file: LocalFile, expected: Sequence[str], options: ReadOptions) -> list[Sheet]:
    if zipfile.is_zipfile(file.location):
        with zipfile.ZipFile(file.location) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNZIPPED_BYTES:
                raise InvalidInput(f"{file.path} unpacks to over {MAX_UNZIPPED_BYTES / 1e6:g} MB. {_AS_CSV}")
    asked, folder = options.get("sheet"), file.blank_copy()
    folder.location.mkdir()
    names, written = _convert(file, folder.location, asked or "*", options.get("decimal") or ".")
    if not written:
        if asked in (None, "*") or asked.casefold() in map(str.casefold, names):
            raise InvalidInput(f"{file.path} is empty. It needs a header and a row.")
        raise InvalidInput(f"{file.path} has no sheet {show(asked)}. {suggest(asked, names)}")
    found = []
    for index in written:
        copy = file.blank_copy()
        (folder.location / str(index)).rename(copy.location)
        found.append(Sheet(copy, names[index], expected))
    tables = _without_notes(found)
    if len(tables) > 1 and asked is None:
        shown = listed([show(each.sheet) for each in tables[:20]])
        raise SeveralSheets(
            f"{file.path} has the sheets {shown}. Name one in --sheet, or give --sheet '*' to read all as one"
            " table."
        )
    return tables


def _without_notes(found: list[Sheet]) -> list[Sheet]:
    """Notes have none of the expected columns, and are too narrow to be more of the same table."""
    narrowest = min((each.header.width for each in found if each.header.expected), default=0)
    tables = [each for each in found if each.header.expected or each.header.width >= narrowest]
    for each in tables:
        each.beside_notes = len(tables) < len(found)
    return tables


def _convert(file: LocalFile, folder: Path, sheet: str, decimal: str) -> tuple[list[str], list[int]]:
    """The names of all the sheets, and the places of those that were written to the folder.

    It takes another process, because calamine reserves memory for the whole rectangle around a sheet's cells,
    and aborts if it cannot. Its own limit lets one stray cell take gigabytes.
    """
    script = Path(__file__).with_name("sheets_to_csv.py")
    limits = str(MAX_CELLS), str(MAX_MEMORY_BYTES)
    command: list[str | Path] = [sys.executable, "-P", script, file.location, folder, sheet, decimal, *limits]
    done = subprocess.run(command, capture_output=True, check=False)
    answer = {} if done.returncode else orjson.loads(done.stdout)
    if "error" in answer and not answer["error"].startswith("Cell limit"):
        raise InvalidInput(f"{file.path} cannot be read as a workbook: {answer['error'][:200]}. {_AS_CSV}")
    if done.returncode > 0:
        raise InvalidInput(f"{file.path} cannot be read: {done.stderr.decode(errors='replace')[-200:]}")
    if "written" not in answer:
        raise InvalidInput(
            f"{file.path} spans over {MAX_CELLS:,} cells, or needs over {MAX_MEMORY_BYTES / 1e9:g} GB of"
            f" memory. Delete any stray cell far from the table. {_AS_CSV}"
        )
    return answer["names"], answer["written"]
