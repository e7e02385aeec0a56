"""Writing an export as Parquet or CSV. A file is renamed into place only once it is complete."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from evenhand_service.history import property_cells
from evenhand_service.tables.formulas import escape_formulas, map_text

FORMAT = 1
_CONTROL = r"\p{Cc}", "\ufffd"


def write_file(tables: Iterator[pa.Table], path: Path) -> int:
    """Returns the number of rows."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        if path.suffix.lower() == ".parquet":
            first = next(tables)
            schema = first.schema.with_metadata({"evenhand.export": str(FORMAT)})
            with pq.ParquetWriter(partial, schema, compression="zstd") as writer:
                rows = _write(writer, chain([first], tables))
        else:
            with pa.output_stream(partial) as sink:
                rows = _write_csv(map(_with_cells, tables), sink)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return rows


def write_standard_output(tables: Iterator[pa.Table]) -> int:
    """A terminal would obey the escapes in users' text. A pipe or a file gets them as they are."""
    tables = map(_with_cells, tables)
    if sys.stdout.isatty():
        tables = map(_printable, tables)
    return _write_csv(tables, sys.stdout.buffer)


def _printable(table: pa.Table) -> pa.Table:
    names = pc.replace_substring_regex(pa.array(table.column_names), *_CONTROL)
    table = map_text(table, lambda column: pc.replace_substring_regex(column, *_CONTROL))
    return table.rename_columns(names.to_pylist())


def _with_cells(table: pa.Table) -> pa.Table:
    """With the properties as CSV holds them."""
    columns = map(property_cells.as_cells, table.column_names, table.columns)
    return pa.table(list(columns), names=table.column_names)


def _write_csv(tables: Iterator[pa.Table], sink: object) -> int:
    first = next(tables)
    with pyarrow.csv.CSVWriter(sink, first.schema) as writer:
        return _write(writer, map(escape_formulas, chain([first], tables)))


def _write(writer: pq.ParquetWriter | pyarrow.csv.CSVWriter, tables: Iterable[pa.Table]) -> int:
    rows = 0
    for table in filter(len, tables):
        writer.write_table(table)
        rows += len(table)
    return rows
