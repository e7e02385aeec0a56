"""Reading CSV and TSV with Arrow. The `csv` module finds line numbers, and rows that Arrow rejects.

DuckDB takes half as long again to parse the same file, and refuses one whose lines end in two ways.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evenhand.errors import InvalidInput
from evenhand_service.tables.header import DELIMITERS, Header, find_header
from evenhand_service.tables.source import BATCH_ROWS, Cells, text_bytes, without_empty
from evenhand_service.tables.streams import NOT_UTF8, LocalFile

_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 2 << 20
_LONGEST_LINE = 2 * _BLOCK_BYTES
"""Arrow reads no row that spans more than two blocks."""


class _Row(NamedTuple):
    position: str
    cells: list[str]


class Delimited:
    """A file that holds `exact_header` in its first line was written by a program that quotes all text."""

    share_read: float | None = None
    sheet: str | None = None

    def __init__(
        self,
        file: LocalFile,
        expected: Sequence[str],
        delimiter: str | None = None,
        exact_header: bytes | None = None,
        place: str | None = None,
        decimal: str | None = None,
    ) -> None:
        self.path, self.place = file.path, place or str(file.path)
        lines, header = self._head(file, expected, delimiter)
        if place is None and _is_quoted_whole(header, expected, delimiter):
            file = self._unquoted(file, header.delimiter)
            lines, header = self._head(file, expected, delimiter)
        if len(header.names) == 1 and decimal == "," and not delimiter:
            header = header._replace(delimiter=";")
        self.file, self.names, self._delimiter = file, header.names, header.delimiter
        self.header = header
        self._header_bytes = sum(map(len, lines[: header.last_line]))
        self._has_rows = len(lines) > header.last_line
        # Spreadsheets write semicolons where the comma is decimal, and there a point groups thousands.
        self.point_is_decimal = (
            decimal == "."
            if decimal
            else self._delimiter != ";" and not _has_decimal_comma(lines[header.last_line :], self._delimiter)
        )
        self.text_is_exact = exact_header is not None and exact_header in lines[0]
        self._cursor: Iterator[_Row] | None = None
        self._next_index = 0

    def _head(
        self, file: LocalFile, expected: Sequence[str], delimiter: str | None
    ) -> tuple[list[bytes], Header]:
        with file.bytes() as stream:
            lines = stream.read(_HEAD_BYTES).splitlines(keepends=True)[:1000]
        texts = [line.decode("utf-8-sig", "replace") for line in lines]
        if (header := find_header(texts, expected, delimiter or DELIMITERS)) is None:
            raise InvalidInput(f"{self.place} is empty. It needs a header and a row.")
        odd = {"\0", "\ufffd"} & set("".join(header.names))
        if lines[0].startswith((b"PK\3\4", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
            raise InvalidInput(
                f"{self.place} is not text. End its name in what it is: .xlsx, .xls, .zip, .parquet or .gz."
            )
        if odd and (not header.expected or "\0" in odd):
            raise InvalidInput(f"{self.place} {NOT_UTF8}.")
        return lines, header

    def _unquoted(self, file: LocalFile, delimiter: str) -> LocalFile:
        copy = file.blank_copy()
        with file.text() as text, copy.location.open("w", -1, "utf-8", "surrogateescape", "") as out:
            rows = csv.reader(self._lines(text, 1), delimiter=delimiter, strict=True)
            try:
                out.writelines(delimiter.join(cells) + "\n" for cells in rows)
            except csv.Error:
                raise self._unclosed(f"line {rows.line_num}") from None
        return copy

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        if not self._has_rows:
            return
        start, last_cell, self._cursor = 0, None, None
        size_bytes = None if self.file.compression else self.file.location.stat().st_size
        try:
            for blocks, batch in enumerate(self._batches([*positions, *unchecked]), 1):
                self.share_read = size_bytes and min(1.0, blocks * _BLOCK_BYTES / size_bytes)
                if batch.num_rows:
                    yield self._cells(
                        [batch[str(i)] for i in (*positions, *unchecked)], len(positions), start
                    )
                    start += batch.num_rows
                    last_cell = batch[str(len(self.names) - 1)][-1].as_py()
        except pa.ArrowInvalid:
            # Either a row is malformed and the error must name it, or a blank row had the wrong width.
            rest = islice(self._checked_rows(positions, unchecked), start, None)
            while rows := list(islice(rest, BATCH_ROWS)):
                yield self._cells(list(map(pa.array, zip(*rows, strict=True))), len(positions), start)
                start += len(rows)
            return
        if last_cell and (b"\n" in last_cell or b"\r" in last_cell):
            # Arrow takes a quote that never closes for one cell, holding the rest of the file.
            deque(self._checked_rows(positions), maxlen=0)

    def _batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Passes Arrow no Python object, such as a handler of bad rows.

        An Arrow thread may hold the last reference, and releasing it while Python exits aborts the process.
        """
        wanted = [str(i) for i in sorted({*positions, len(self.names) - 1})]
        stream = self.file.bytes(buffer_bytes=0)
        stream.read(self._header_bytes)
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(len(self.names))], block_size=_BLOCK_BYTES
            ),
            pyarrow.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.binary())
            ),
        )

    def _cells(self, columns: list[pa.Array], checked: int, start: int) -> Cells:
        """Trims the cells, and drops the wholly empty rows that a spreadsheet leaves between others."""
        columns[:checked] = [_text(each, trimmed=not self.text_is_exact) for each in columns[:checked]]
        indices: Sequence[int] = range(start, start + len(columns[0]))
        if checked and all(column.null_count for column in columns[:checked]):
            keep = np.any([np.asarray(column.is_valid()) for column in columns[:checked]], axis=0)
            for row in np.flatnonzero(~keep).tolist():
                keep[row] = any(cell.strip() for cell in self._row(start + row).cells)
            columns = [column.filter(keep) for column in columns]
            indices = (start + np.flatnonzero(keep)).tolist()
        return Cells(columns, partial(self._place, indices))

    def _place(self, indices: Sequence[int], row: int) -> str:
        return f"{self.place}, {self._row(indices[row]).position}"

    def _position(self, line: int, row: int) -> str:
        """They differ once a cell has held a line break."""
        return f"line {line}"

    def _row(self, index: int) -> _Row:
        """The row at this index in Arrow's numbering. Calls with rising indices share one pass."""
        if self._cursor is None or index < self._next_index:
            self._cursor, self._next_index = self._rows(strict=False), 0
        row = next(islice(self._cursor, index - self._next_index, None))
        self._next_index = index + 1
        return row

    def _rows(self, *, strict: bool) -> Iterator[_Row]:
        stream, line = self.file.bytes(), self.header.last_line + 1
        stream.read(self._header_bytes)
        with io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="") as text:
            reader = csv.reader(self._lines(text, line), delimiter=self._delimiter, strict=strict)
            try:
                for row, cells in enumerate(reader, self.header.row + 1):
                    if len(cells) == len(self.names) or any(cell.strip() for cell in cells):
                        yield _Row(self._position(line, row), cells)
                    line = self.header.last_line + reader.line_num + 1
            except csv.Error:
                raise self._unclosed(f"line {line}") from None

    def _lines(self, text: io.TextIOWrapper, first: int) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, _LONGEST_LINE + 1), ""), first):
            if len(line) > _LONGEST_LINE:
                raise InvalidInput(
                    f"{self.place}, line {number} is over {_LONGEST_LINE >> 20} MB. Remove it."
                )
            yield line

    def _unclosed(self, position: str) -> InvalidInput:
        return InvalidInput(
            f"{self.place}, {position}: a quoted cell does not close where it should."
            ' Close it, and write a quote inside a cell as "".'
        )

    def _checked_rows(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[list[bytes]]:
        for position, cells in self._rows(strict=True):
            if len(cells) != len(self.names):
                alone = len(self.names) == 1 and self._delimiter == ","
                raise InvalidInput(
                    f"{self.place}, {position}: the header has {len(self.names)} cells and this row has"
                    f" {len(cells)}. Mend or remove it, and quote any cell that holds {self._delimiter!r}."
                    + (" If that is a decimal mark, give --decimal ','." if alone else "")
                )
            try:
                wanted = [cells[i].encode() for i in positions]
            except UnicodeEncodeError:
                raise InvalidInput(f"{self.place}, {position}: this {NOT_UTF8}.") from None
            yield wanted + [cells[i].encode(errors="surrogateescape") for i in unchecked]


def _has_decimal_comma(lines: Sequence[bytes], delimiter: str) -> bool:
    """Whether a cell in any column is a number such as 0,5. Between commas it is in quotes."""
    edge, quote = re.escape(delimiter), '"' if delimiter == "," else '"?'
    number = r"-?\d[\d.]*,(\d\d?|\d{4,})"
    pattern = re.compile(rf"(^|{edge}){quote}{number}{quote}({edge}|\s*$)".encode())
    return any(map(pattern.search, lines))


def _is_quoted_whole(header: Header, expected: Sequence[str], delimiter: str | None) -> bool:
    """A spreadsheet that opened a file with the wrong delimiter saves each line as one quoted cell."""
    if len(header.names) > 1 or header.expected:
        return False
    inner = find_header(header.names, expected, delimiter or DELIMITERS)
    return bool(inner and inner.expected)


def _text(cells: pa.Array, trimmed: bool) -> pa.Array:
    """Most columns hold only printable ASCII with no space, and need neither checking nor trimming."""
    if cells.type == pa.binary() and text_bytes(cells).view(np.int8).min(initial=127) > ord(" "):
        return without_empty(cells.view(pa.string()))
    text = cells.cast(pa.string())
    return without_empty(pc.ascii_trim_whitespace(text) if trimmed else text)
