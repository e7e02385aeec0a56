"""The compacted file format: one partition's rows of one date, sorted by type, unit key and time."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.manifest import FORMAT, DatedFile
from evenhand_service.pipeline.archive.parquet import DICTIONARY, REPETITIVE, DamagedFile
from evenhand_service.pipeline.archive.schema import DATED

T = TypeVar("T")
GROUP_RECORDS = 131_072
LARGE_TYPE_RECORDS = 2_048
"""A type with this many rows in a file has row groups of its own, which a query for another type skips."""
_DATE = re.compile(r"[=/](\d{4}-\d\d-\d\d)[/-]")


class Written(NamedTuple):
    records: int
    first_ms: int
    last_ms: int
    has_ids: bool


def times_ms(table: pa.Table) -> Ints:
    times: Ints = table["time"].cast(pa.int64()).to_numpy()
    return times


def replaced_name(name: str) -> str:
    """Where a file stays for a while after a compaction has replaced it, for readers that still need it."""
    return f"replaced/{name.partition('=')[2].replace('/', '-')}"


def is_dated_before(name: str, midnight_ms: int) -> bool:
    """Of a compacted file, at either of its names."""
    midnight = date(1970, 1, 1) + timedelta(milliseconds=midnight_ms)
    return bool((match := _DATE.search(name)) and match[1] < midnight.isoformat())


def at_either_name(name: str, use: Callable[[str], T]) -> T:
    try:
        return use(name)
    except FileNotFoundError:
        return use(replaced_name(name))


def checksum(source: pa.NativeFile) -> str:
    digest = hashlib.sha256()
    while chunk := source.read_buffer(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


def verify(source: pa.NativeFile, file: DatedFile, uri: str) -> None:
    if checksum(source) != file.checksum:
        raise DamagedFile(f"The archive file {uri} is damaged: it fails its checksum")


def open_coded(source: pa.NativeFile | str, **options: Any) -> pq.ParquetFile:
    """It gives the repetitive columns dictionary-encoded."""
    metadata = pq.read_metadata(source)
    # `metadata.schema` would make a reference cycle, which keeps the footer until a full collection.
    names = pq.ParquetSchema(metadata).to_arrow_schema().names
    held = [path for path in REPETITIVE if path.partition(".")[0] in names]
    return pq.ParquetFile(source, metadata=metadata, read_dictionary=held, **options)


def row_groups(
    source: pa.NativeFile | str, columns: Sequence[str] | None = None, *, coded: bool = False
) -> Iterator[pa.Table]:
    file = open_coded(source) if coded else pq.ParquetFile(source)
    for group in range(file.num_row_groups):
        yield completed(file.read_row_group(group, columns, use_threads=False), columns)


def completed(table: pa.Table, columns: Sequence[str] | None = None) -> pa.Table:
    """With nulls for the columns that were wanted of a file of events whose format lacks them."""
    names = table.column_names
    wanted = columns or (DATED.names if "repeat" in names else names)
    for index, name in enumerate(wanted):
        if name in ("properties", "propensities") and name not in names:
            table = table.add_column(index, name, pa.nulls(len(table), DATED.field(name).type))
    return table


def batches(path: str, records: int) -> Iterator[pa.Table]:
    """Small tables, with the repetitive columns dictionary-encoded."""
    with open_coded(path, pre_buffer=False, buffer_size=1 << 16) as file:
        for batch in file.iter_batches(records, use_threads=False):
            yield completed(pa.Table.from_batches([batch]))


def write(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> Written:
    """The tables come in the file's order."""
    records, first_ms, last_ms, has_ids = 0, 2**63, 0, False
    schema = parquet.coded(schema)
    with pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=DICTIONARY,
        column_encoding={"seq": "DELTA_BINARY_PACKED", "time": "DELTA_BINARY_PACKED"},
        # Statistics quote values, so no column that can identify a unit has them.
        write_statistics=["type", "time"],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.add_key_value_metadata({"evenhand.format": str(FORMAT)})
        for group in _by_type(table.cast(schema) for table in tables):
            writer.write_table(parquet.without_unused_values(group), row_group_size=len(group))
            times = times_ms(group)
            records += len(group)
            first_ms, last_ms = min(first_ms, int(times.min())), max(last_ms, int(times.max()))
            has_ids |= group["id_key"].null_count < len(group)
    return Written(records, first_ms, last_ms, has_ids)


def _by_type(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Row groups. The last is always held back, since the next table may continue its type."""
    held = None
    for table in filter(len, tables):
        held = table if held is None else pa.concat_tables([held, table])
        changes = np.flatnonzero(np.diff(held["type"].combine_chunks().indices.to_numpy())) + 1
        starts, ends = np.append(0, changes), np.append(changes, len(held))
        large = ends - starts >= LARGE_TYPE_RECORDS
        edges = sorted({0, len(held), *starts[large].tolist(), *ends[large].tolist()})
        cuts = [
            cut
            for start, end in pairwise(edges)
            for cut in range(start, max(start + 1, end - LARGE_TYPE_RECORDS), GROUP_RECORDS)
        ]
        yield from (held[start:end] for start, end in pairwise(cuts))
        held = held[cuts[-1] :]
    if held is not None:
        yield held
