"""The process that `workbooks` starts, which has calamine read a workbook within a limit on memory."""

import csv
import json
import resource
import sys
from contextlib import suppress
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum


def convert(path: Path, folder: Path, asked: str, decimal: str, cells_left: int) -> dict[str, object]:
    """Writes each sheet that is asked for, and is not empty, to a file that is named by its place."""
    written = []
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        for index, about in enumerate(book.sheets_metadata):
            shown = about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet
            if not (shown if asked == "*" else about.name.casefold() == asked.casefold()):
                continue
            sheet = book.get_sheet_by_index(index)
            if (cells_left := cells_left - sheet.height * sheet.width) < 0:
                return {}
            if sheet.height:
                with (folder / str(index)).open("w", encoding="utf-8", newline="") as out:
                    rows = sheet.iter_rows(preserve_errors=True)
                    csv.writer(out).writerows([_text(cell, decimal) for cell in row] for row in rows)
                written.append(index)
        return {"names": book.sheet_names, "written": written}


def _text(cell: object, decimal: str) -> object:
    if isinstance(cell, float):
        # Excel keeps 15 digits, so a longer whole number is written as one that has lost some.
        return (repr(cell).removesuffix(".0") if abs(cell) < 1e15 else f"{cell:.16e}").replace(".", decimal)
    return cell.value if isinstance(cell, CellError) else cell


def main() -> None:
    path, folder, sheet, decimal, cells, memory_bytes = sys.argv[1:]
    for kind, limit in ((resource.RLIMIT_AS, int(memory_bytes)), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
            resource.setrlimit(kind, (limit, limit))
    try:
        answer = convert(Path(path), Path(folder), sheet, decimal, int(cells))
    except CalamineError as error:
        answer = {"error": str(error)}
    except MemoryError:
        answer = {}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
