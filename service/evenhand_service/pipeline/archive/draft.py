"""The next manifest, with its new files in a local scratch directory until it is committed."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_service.pipeline.archive import backlog, dated, sorting
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import FORMAT, DatedFile, Manifest
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.repeats import Resolved, remove_repeats
from evenhand_service.pipeline.archive.schema import DATED, REPEATS

log = logging.getLogger(__name__)

CHUNK_RECORDS = 262_144
CHUNK_BYTES = 64 << 20
"""About this much is sorted in memory at once."""
THREADS = 2
"""For imports and erasures, which someone waits for."""


def chunks(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, records, size_bytes = [], 0, 0
    for table in tables:
        for start in range(0, len(table), CHUNK_RECORDS):
            held.append(part := table[start : start + CHUNK_RECORDS])
            records, size_bytes = records + len(part), size_bytes + part.nbytes
            if records >= CHUNK_RECORDS or size_bytes >= CHUNK_BYTES:
                yield pa.concat_tables(held)
                held, records, size_bytes = [], 0, 0
    if held:
        yield pa.concat_tables(held)


class Draft:
    """Several threads may work on it, each on partitions or files of its own."""

    def __init__(self, archive: Archive, base: Manifest, next_stamp: Callable[[], str]) -> None:
        self.archive, self.base, self._next_stamp = archive, base, next_stamp
        self.held = archive.copies.hold()
        self.partitions = dict(base.partitions)
        self.new: dict[str, Path] = {}
        """The files to upload, by name."""
        self.removed: list[DatedFile] = []
        self._first_exposures_ms = dict(base.first_exposures_ms)
        self._lock = threading.Lock()
        self._files: dict[int, dict[str, DatedFile]] = defaultdict(dict)
        for file in (*base.files, *base.repeats):
            self._files[file.partition][file.name] = file

    def manifest(self, **changes: Any) -> Manifest:
        files = self.files()
        drafted = {
            "files": tuple(file for file in files if file.has_events),
            "repeats": tuple(file for file in files if not file.has_events),
            "partitions": self.partitions,
            "first_exposures_ms": self._first_exposures_ms,
        }
        return self.base.model_copy(update=drafted | changes | {"format": FORMAT})

    def files(self) -> list[DatedFile]:
        """Of events and of repeats, damaged or not."""
        return [file for partition in sorted(self._files) for file in self._files[partition].values()]

    def events(self, partition: int, since_ms: int, until_ms: int) -> list[DatedFile]:
        files = self._files[partition].values()
        return [file for file in files if file.has_events and file.overlaps(since_ms, until_ms)]

    def locate(self, files: Iterable[DatedFile], *, afresh: bool = False) -> dict[str, str]:
        """The local paths of those that are sound, by name. Any that proves damaged is marked.

        A file that is to be rewritten is verified `afresh`, lest recent damage get a valid checksum.
        """
        paths = {}
        for file in files:
            try:
                if not file.damaged:
                    path = self.held.add(file)
                    if afresh:
                        self.archive.copies.verify(file, Path(path))
                    paths[file.name] = path
            except (FileNotFoundError, DamagedFile):
                self.held.drop(file.name)
                self.mark_damaged(file)
        return paths

    def read(self, files: Iterable[DatedFile], columns: list[str]) -> Iterator[pa.Table]:
        for path in self.locate(files).values():
            yield from dated.row_groups(path, columns)

    def mark_damaged(self, file: DatedFile) -> None:
        log.error(
            "The archive file %s is missing or damaged, and its %d rows count as lost until it is put back",
            *(self.archive.storage.uri(file.name), file.records),
        )
        self._files[file.partition][file.name] = file.model_copy(update={"damaged": True})

    def add(self, partition: int, rows: pa.Table, position: int, *, imported: bool = False) -> Resolved:
        """The rows have the schema DATED. Their repeats go, as do stored rows that they make repeats of."""
        # Arrow would otherwise join the chunks again each time that rows are taken.
        rows = rows.combine_chunks()
        with self._lock:
            backlog.lower_first_exposures(self._first_exposures_ms, rows)
        own = self._files[partition]
        events = [file for file in own.values() if file.has_events]
        repeats = [file for file in own.values() if not file.has_events]
        resolved = remove_repeats(rows, events, repeats, self.locate, imported=imported)
        changed = [own[name] for name in resolved.superseded["name"].unique().to_pylist()]
        if len(paths := self.locate(changed, afresh=True)) < len(changed):
            return self.add(partition, rows, position, imported=imported)
        for name, path in paths.items():
            gone = resolved.superseded.filter(pc.field("name") == name)["row"].to_numpy()
            position = max(position, own[name].position)
            self.replace([own[name]], _without_rows(dated.row_groups(path, coded=True), gone))
        for kind, table in (("events", resolved.rows), ("repeats", resolved.repeats)):
            for day, part in sorting.by_date(table):
                self._write(f"{kind}/date={date(1970, 1, 1) + timedelta(day)}", partition, position, [part])
        return resolved

    def merge(self, files: list[DatedFile]) -> None:
        paths = self.locate(files, afresh=True)
        if len(paths) > 1:
            records = max(1, CHUNK_RECORDS // 2 // len(paths))
            merged = sorting.merge((dated.batches(path, records) for path in paths.values()), records)
            self.replace([file for file in files if file.name in paths], merged)

    def replace(self, files: list[DatedFile], tables: Iterable[pa.Table]) -> None:
        """Replace files of one date and partition by one, with these sorted rows."""
        self._write(files[0].directory, files[0].partition, max(file.position for file in files), tables)
        for file in files:
            self.remove(file)

    def remove(self, file: DatedFile) -> None:
        del self._files[file.partition][file.name]
        self.held.drop(file.name)
        if self.new.pop(file.name, None) is None:
            self.removed.append(file)

    def let_go(self, partition: int) -> None:
        """Free the local copies of a partition's stored files."""
        for name in self._files[partition].keys() - set(self.new):
            self.held.drop(name)

    def _write(self, directory: str, partition: int, position: int, tables: Iterable[pa.Table]) -> None:
        name = f"{directory}/{partition:02d}-{self._next_stamp()}.parquet"
        path = self.held.path_for(name)
        written = dated.write(path, DATED if directory.startswith("events/") else REPEATS, tables)
        if written.records:
            with pa.OSFile(str(path)) as source:
                size_bytes, checksum = source.size(), dated.checksum(source)
            self._files[partition][name] = DatedFile(
                name=name,
                partition=partition,
                size_bytes=size_bytes,
                checksum=checksum,
                position=position,
                **written._asdict(),
            )
            self.new[name], self.held.paths[name] = path, str(path)


def _without_rows(tables: Iterable[pa.Table], rows: pa.Array) -> Iterator[pa.Table]:
    start = 0
    for table in tables:
        yield table.filter(np.isin(np.arange(start, start + len(table)), rows, invert=True))
        start += len(table)
