"""Reading CSV and TSV with Arrow. The `csv` module finds line numbers, and rows that Arrow rejects."""

import csv
import io
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evenhand.errors import InvalidInput
from evenhand_service.tables.source import BATCH_ROWS, Cells, normalised_name, without_empty

_DELIMITERS = ",;\t|"
_HEAD_BYTES = 1 << 20
_HEAD_ROWS = 50
_BLOCK_BYTES = 2 << 20
_NOT_UTF8 = "is not UTF-8 text. Save it as CSV in UTF-8"


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    last_line: int


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Delimited:
    """A file that holds `exact_header` in its first line was written by a program that quotes all text."""

    share_read: float | None = None

    def __init__(self, path: Path, expected: Sequence[str], exact_header: bytes | None = None) -> None:
        self.path = path
        with pa.input_stream(path) as stream:
            lines = stream.read(_HEAD_BYTES).splitlines(keepends=True)
        header = _find_header([line.decode("utf-8-sig", "replace") for line in lines[:1000]], expected)
        if header is None:
            raise InvalidInput(f"{path} is empty. It needs a header and a row.")
        if not _named(header.names, expected) and {"\0", "\ufffd"} & set("".join(header.names)):
            raise InvalidInput(f"{path} {_NOT_UTF8}, or give a file that ends in .parquet or .gz.")
        self.names, self._delimiter, self._header_lines = header
        self._header_bytes = sum(map(len, lines[: header.last_line]))
        self._has_rows = len(lines) > header.last_line
        # Spreadsheets write semicolons where the comma is decimal, and there a point groups thousands.
        self.point_is_decimal = self._delimiter != ";"
        self.text_is_exact = exact_header is not None and exact_header in lines[0]
        self._cursor: Iterator[_Row] | None = None
        self._next_index = 0

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        if not self._has_rows:
            return
        start, last_cell, self._cursor = 0, None, None
        size_bytes = None if self.path.suffix.lower() == ".gz" else self.path.stat().st_size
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
        stream = pa.input_stream(self.path)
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
        columns[:checked] = map(_exact if self.text_is_exact else _trimmed, columns[:checked])
        indices: Sequence[int] = range(start, start + len(columns[0]))
        if all(column.null_count for column in columns[:checked]):
            keep = np.any([np.asarray(column.is_valid()) for column in columns[:checked]], axis=0)
            for row in np.flatnonzero(~keep).tolist():
                keep[row] = any(cell.strip() for cell in self._row(start + row).cells)
            columns = [column.filter(keep) for column in columns]
            indices = (start + np.flatnonzero(keep)).tolist()
        return Cells(columns, partial(self._place, indices))

    def _place(self, indices: Sequence[int], row: int) -> str:
        return f"{self.path}, line {self._row(indices[row]).line}"

    def _row(self, index: int) -> _Row:
        """The row at this index in Arrow's numbering. Calls with rising indices share one pass."""
        if self._cursor is None or index < self._next_index:
            self._cursor, self._next_index = self._rows(strict=False), 0
        row = next(islice(self._cursor, index - self._next_index, None))
        self._next_index = index + 1
        return row

    def _rows(self, *, strict: bool) -> Iterator[_Row]:
        stream = pa.input_stream(self.path, buffer_size=1 << 16)
        stream.read(self._header_bytes)
        with io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="") as text:
            reader = csv.reader(text, delimiter=self._delimiter, strict=strict)
            line = self._header_lines + 1
            try:
                for cells in reader:
                    if len(cells) == len(self.names) or any(cell.strip() for cell in cells):
                        yield _Row(line, cells)
                    line = self._header_lines + reader.line_num + 1
            except csv.Error:
                raise InvalidInput(
                    f"{self.path}, line {line}: a quoted cell does not close where it should."
                    ' Close it, and write a quote inside a cell as "".'
                ) from None

    def _checked_rows(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[list[bytes]]:
        for line, cells in self._rows(strict=True):
            if len(cells) != len(self.names):
                raise InvalidInput(
                    f"{self.path}, line {line}: the header has {len(self.names)} cells and this row has"
                    f" {len(cells)}. Mend or remove it, and quote any cell that holds {self._delimiter!r}."
                )
            try:
                wanted = [cells[i].encode() for i in positions]
            except UnicodeEncodeError:
                raise InvalidInput(f"{self.path}, line {line}: this {_NOT_UTF8}.") from None
            yield wanted + [cells[i].encode(errors="surrogateescape") for i in unchecked]


def _find_header(lines: list[str], expected: Sequence[str]) -> _Header | None:
    """The earliest row that names most of the expected columns, and so not a title above the table."""
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter)
        try:
            for cells in islice(reader, _HEAD_ROWS):
                if any(cell.strip() for cell in cells):
                    candidates.append(_Header(cells, delimiter, reader.line_num))
        except csv.Error:
            continue

    def rank(header: _Header) -> tuple[int, int, int]:
        if named := _named(header.names, expected):
            return named, -header.last_line, len(header.names)
        # With no expected name, the header is the first row with the most cells that start with a letter.
        words = sum(cell.strip()[:1].isalpha() for cell in header.names)
        return 0, words, -header.last_line

    return max(candidates, key=rank, default=None)


def _named(cells: Sequence[str], expected: Sequence[str]) -> int:
    return len({*map(normalised_name, cells)} & {*map(normalised_name, expected)})


def _exact(cells: pa.Array) -> pa.Array:
    return without_empty(cells.cast(pa.string()))


def _trimmed(cells: pa.Array) -> pa.Array:
    return without_empty(pc.ascii_trim_whitespace(cells.cast(pa.string())))
