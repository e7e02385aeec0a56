"""The event file format: records as Parquet, with the consumer's resume cursor in the metadata."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from evenhand_service.pipeline.archive.schema import COLUMNS_BY_FORMAT, SCHEMA
from evenhand_service.runtime.format_versions import require_format

FORMAT = 4
GROUP_RECORDS = 65_536
REPETITIVE = [
    *("source", "type", "unit_type"),
    *(f"{name}.list.element" for name in ("arms", "dimensions", "linked_arms", "other_unit_types")),
]
DICTIONARY = [*REPETITIVE, "properties", "propensities.list.element"]
"""Properties repeat only where their values are few. Elsewhere Parquet falls back to plain pages."""


def coded(schema: pa.Schema) -> pa.Schema:
    """With the repetitive columns dictionary-encoded, which makes rows about twice as fast to move."""
    text = pa.dictionary(pa.int32(), pa.string())
    types = {path.partition(".")[0]: pa.list_(text) if "." in path else text for path in REPETITIVE}
    return pa.schema((field.name, types.get(field.name, field.type)) for field in schema)


def as_coded(table: pa.Table) -> pa.Table:
    return table.cast(coded(table.schema))


def repeated(text: str, rows: int) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text], safe=False)


def without_unused_values(table: pa.Table) -> pa.Table:
    """For writing. A dictionary is written whole, and may hold the values of rows that were removed."""
    for index, field in enumerate(table.schema):
        listed = pa.types.is_list(field.type)
        if pa.types.is_dictionary(field.type.value_type if listed else field.type):
            column = table.column(index).combine_chunks()
            values = column.values if listed else column
            used = np.zeros(len(values.dictionary), bool)
            used[values.indices.drop_null().to_numpy()] = True
            if not used.all():
                codes = pa.array(np.cumsum(used, dtype=np.int32) - 1).take(values.indices)
                values = pa.DictionaryArray.from_arrays(codes, values.dictionary.filter(used), safe=False)
                column = (
                    pa.ListArray.from_arrays(column.offsets, values, mask=column.is_null())
                    if listed
                    else values
                )
            table = table.set_column(index, field, column)
    return table


class DamagedFile(Exception):
    """The file was read, but its bytes are not what was written."""


class Cursor(BaseModel, frozen=True):
    """Where a partition stood at the end of a file."""

    base: int | None = 0
    """Position minus Kafka's offset. None where the records came straight from a journal."""
    anchor: int | None = None
    """A checksum of the last Kafka record, to detect a recreated or truncated topic."""
    latest_ms: int = 0
    """The latest time of any record so far."""
    set_aside: int = 0
    set_aside_ms: int = 0
    """When a message was last set aside."""
    opened_ms: int = 0
    """When the file's first record was read."""


def encode(tables: Iterable[pa.Table], cursor: Cursor) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        SCHEMA.with_metadata({"evenhand.format": str(FORMAT), "evenhand.cursor": cursor.model_dump_json()}),
        compression="zstd",
        use_dictionary=DICTIONARY,
        column_encoding={"seq": "DELTA_BINARY_PACKED", "time": "DELTA_BINARY_PACKED"},
        write_statistics=["time"],
        write_page_checksum=True,
    ) as writer:
        for group in _regroup(tables):
            writer.write_table(group, row_group_size=2 * GROUP_RECORDS)
    data: bytes = sink.getvalue().to_pybytes()
    return data


class Contents:
    """An event file in memory. Every error here therefore means corruption, and not a failure of I/O."""

    def __init__(self, name: str, data: bytes) -> None:
        self._name, self._data = name, data
        with self._decoding():
            metadata = pq.read_schema(pa.BufferReader(data)).metadata or {}
            found = int(metadata[b"evenhand.format"])
            require_format(f"The archive file {name}", found, FORMAT)
            self._columns = COLUMNS_BY_FORMAT[found]
            self.cursor = Cursor.model_validate_json(metadata[b"evenhand.cursor"])

    def tables(self, *, coded: bool = False) -> Iterator[pa.Table]:
        """With `coded`, the repetitive columns stay dictionary-encoded, which is faster.

        The columns that an earlier format lacks are null.
        """
        held = [path for path in REPETITIVE if path.partition(".")[0] in self._columns]
        with self._decoding():
            file = pq.ParquetFile(
                pa.BufferReader(self._data),
                page_checksum_verification=True,
                read_dictionary=held if coded else None,
            )
            if file.schema_arrow.names != self._columns:
                raise ValueError("its columns are not a record's")
            left = file.metadata.num_rows
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, use_threads=False)
                left -= table.num_rows
                for field in list(SCHEMA)[len(self._columns) :]:
                    table = table.append_column(field, pa.nulls(table.num_rows, field.type))
                yield table if coded else table.cast(SCHEMA)
            # Pages have checksums. The footer, which says where they are, has none.
            if left:
                raise ValueError("its footer miscounts its records")

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, pa.ArrowNotImplementedError) as error:
            raise DamagedFile(f"The archive file {self._name} is damaged: {error}") from error


def _regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Small row groups compress badly and are slow to read."""
    held, records = [], 0
    for table in tables:
        held.append(table)
        records += table.num_rows
        if records >= GROUP_RECORDS:
            yield pa.concat_tables(held)
            held, records = [], 0
    if records:
        yield pa.concat_tables(held)
