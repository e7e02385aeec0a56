"""An import's checked rows, waiting in the archive for its writer.

imports/ID/PARTITION-NUMBER-ROWS-ERASURES.arrow    rows, from which that many erasures have been removed
imports/ID/staged.json                             written last: without it, nothing is imported
imports/ID.json                                    the writer's progress, and then its outcome
"""

import re
import secrets
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.parquet import coded, repeated, without_unused_values
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.storage import Entry
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import require_format

FORMAT = 1
ABANDONED_AFTER_S = 3600
_MARKER = "staged.json"
_FILE = re.compile(r"(\d+)-(\d+)-(\d+)-(\d+)\.arrow")
_ID = re.compile(r"\d{13}-[0-9a-f]{8}")
_CHECKSUM_BYTES = 8
"""The checksum needs 4, but Arrow reads faster from an aligned address."""


class DamagedStaging(Exception):
    """The staged rows are not all that were written."""


class Marker(BaseModel, frozen=True):
    format: int = FORMAT
    files: int


class Outcome(BaseModel, frozen=True):
    share_done: float | None = None
    """None until the writer has begun."""
    finished: bool = False
    error: str | None = None
    """Unless it is finished, the writer will try again."""
    rows: int = 0
    """Those that no erasure had removed."""
    new: int = 0


class StagedFile(NamedTuple):
    partition: int
    number: int
    rows: int
    erasures: int


class Staging:
    ROOT = "imports"

    def __init__(self, archive: Archive, id: str) -> None:
        self.id, self._archive, self._storage = id, archive, archive.storage
        self._directory = f"{self.ROOT}/{id}"

    @classmethod
    def new(cls, archive: Archive) -> Self:
        return cls(archive, f"{now_ms():013d}-{secrets.token_hex(4)}")

    def write(self, partition: int, number: int, rows: pa.Table) -> None:
        """`rows` has some of a record's columns. Those of erased units are never written."""
        manifest = self._archive.manifest()
        if manifest.erasures:
            rows = (
                Tombstones.of(self._archive, manifest)
                .filter(with_keys(_records(rows)))
                .select(rows.column_names)
            )
        sink, rows = pa.BufferOutputStream(), without_unused_values(rows.combine_chunks())
        with pa.ipc.new_stream(sink, rows.schema) as stream:
            stream.write_table(rows)
        data = sink.getvalue()
        file = StagedFile(partition, number, len(rows), len(manifest.erasures))
        self._put(self._name(file), _checksum(data) + memoryview(data))
        # An erasure since then may have looked for staged files just before this one appeared.
        if len(self._archive.manifest().erasures) > file.erasures:
            self.write(partition, number, rows)
            self._storage.delete(self._name(file))

    def read(self, file: StagedFile) -> pa.Table:
        """As dictionary-encoded records, whose source is the import."""
        rows = self._read(file).append_column("source", repeated(self.id, file.rows))
        return _records(rows.append_column("seq", pa.array(np.arange(file.rows) + (file.number << 32))))

    def files(self) -> list[StagedFile]:
        """Of a file that an interrupted erasure left twice, the later."""
        return list({file[:2]: file for file in self._listed()}.values())

    def apply_erasures(self) -> None:
        erasures = len(self._archive.manifest().erasures)
        for file in self._listed() if erasures else ():
            if file.erasures < erasures:
                # A damaged file is only deleted, and the marker's count then fails the import.
                with suppress(FileNotFoundError, DamagedStaging):
                    self.write(file.partition, file.number, self._read(file))
                self._storage.delete(self._name(file))

    def delete_partial_files(self) -> None:
        """A command that was killed as it wrote leaves rows that cannot be read, and so not filtered."""
        for entry in self._storage.list(self._directory):
            if entry.name.endswith(".partial"):
                self._storage.delete(entry.name)

    def complete(self, files: int) -> None:
        self._put(f"{self._directory}/{_MARKER}", Marker(files=files).model_dump_json().encode())

    def marker(self) -> Marker | None:
        """A damaged marker counts as none."""
        try:
            marker = Marker.model_validate_json(self._storage.read(f"{self._directory}/{_MARKER}"))
        except (FileNotFoundError, ValidationError):
            return None
        require_format(f"The import {self.id}", marker.format, FORMAT)
        return marker

    def outcome(self) -> Outcome:
        try:
            return Outcome.model_validate_json(self._storage.read(f"{self._directory}.json"))
        except (FileNotFoundError, ValidationError):
            return Outcome()

    def report(self, outcome: Outcome) -> None:
        self._storage.write(f"{self._directory}.json", outcome.model_dump_json().encode())

    def remove(self) -> None:
        """The marker goes last, so that a writer that is killed here finishes the job when it restarts."""
        for entry in sorted(self._storage.list(self._directory), key=lambda each: each.base_name == _MARKER):
            self._storage.delete(entry.name)
        if self._storage.is_local:
            with suppress(OSError):
                Path(self._storage.uri(self._directory)).rmdir()

    def forget_outcome(self) -> None:
        self._storage.delete(f"{self._directory}.json")

    def _put(self, name: str, data: bytes) -> None:
        try:
            self._storage.write(name, data)
        except FileNotFoundError:  # `delete_partial_files` has taken it for a killed command's.
            self._storage.write(name, data)

    def _listed(self) -> list[StagedFile]:
        found = (_FILE.fullmatch(entry.base_name) for entry in self._storage.list(self._directory))
        files = [StagedFile(*map(int, match.groups())) for match in found if match]
        return sorted(files, key=lambda file: (file.partition, file.number, file.erasures))

    def _read(self, file: StagedFile) -> pa.Table:
        data = memoryview(self._storage.read(self._name(file)))
        if data[:_CHECKSUM_BYTES] != _checksum(data[_CHECKSUM_BYTES:]):
            raise DamagedStaging(f"{self._storage.uri(self._name(file))} fails its checksum.")
        return pa.ipc.open_stream(data[_CHECKSUM_BYTES:]).read_all()

    def _name(self, file: StagedFile) -> str:
        return f"{self._directory}/{file.partition:02d}-{file.number:06d}-{file.rows}-{file.erasures}.arrow"


def stagings(archive: Archive, entries: Iterable[Entry]) -> list[Staging]:
    """Those that have files among `entries`, oldest first."""
    ids = {parts[1] for parts in (entry.name.split("/") for entry in entries) if len(parts) == 3}
    return [Staging(archive, id) for id in sorted(filter(_ID.fullmatch, ids))]


def sweep(archive: Archive, entries: list[Entry]) -> None:
    """Delete the stagings and outcomes of commands that were killed. A running one writes often."""
    touched_s: dict[str, float] = {}
    for entry in entries:
        if id := _ID.search(entry.name):
            touched_s[id[0]] = max(touched_s.get(id[0], 0), entry.mtime_ns / 1e9)
    for abandoned in (id for id, at_s in touched_s.items() if at_s < time.time() - ABANDONED_AFTER_S):
        if (staging := Staging(archive, abandoned)).marker() is None:
            staging.remove()
            staging.forget_outcome()


def _records(rows: pa.Table) -> pa.Table:
    held = dict(zip(rows.column_names, rows.columns, strict=True))
    schema = coded(SCHEMA)
    columns = [held[each.name] if each.name in held else pa.nulls(len(rows), each.type) for each in schema]
    return pa.table(columns, schema.names).cast(schema)


def _checksum(data: pa.Buffer | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
