"""Where running phases' members wait between queries, and across restarts: Parquet files on the local disk.

Each entry has a JSON file that lists its tables with their checksums, and is named by its own. Whatever fails
a check is deleted and made again, so nothing needs to be flushed to the disk.
"""

import hashlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from evenhand_service.history.sql import text
from evenhand_service.pipeline.archive import dated
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import Manifest
from evenhand_service.runtime.disk import Claim, claimable, remove_abandoned

MAX_BYTES = 4 << 30
_REPETITIVE = ["arm", "dimensions.list.element"]


class LocalTable:
    """Its file is deleted once it is no longer referenced, unless it is `kept`."""

    def __init__(self, path: Path) -> None:
        self.path, self.size_bytes = path, path.stat().st_size
        self.sql = f"read_parquet({text(str(path))}, hive_partitioning = false)"
        self.kept = threading.Event()
        weakref.finalize(self, _delete_unless, self.kept, path)

    def checksum(self) -> str:
        with pa.OSFile(str(self.path)) as source:
            return dated.checksum(source)


def _delete_unless(kept: threading.Event, path: Path) -> None:
    if not kept.is_set():
        path.unlink(missing_ok=True)


class Members(NamedTuple):
    """What some of a shard's files say of a phase's members."""

    enrolled: LocalTable
    """Each member's arm, first exposure, dimensions and number of exposures."""
    first_hour: LocalTable
    """Each member's exposures in the hour from its first, for the rule on clock skew."""
    early: LocalTable
    """For each unit, the span of its outcomes that name a request and come before any exposure."""
    requests: LocalTable
    """Every unit's exposures in the spans before the phase, since it may yet become a member."""


class Stored(NamedTuple):
    """Compacted files never change, so it stays true."""

    phase: str
    rules: str
    """Stands for all else that decides what the tables hold."""
    files: frozenset[str]
    members: Members


class _Listing(BaseModel):
    phase: str
    rules: str
    files: frozenset[str]
    checksums: dict[str, str]
    """By the name of each table's file, in the order of `Members`."""


@dataclass(eq=False)
class _Entry:
    stored: Stored
    listing: Path
    unverified: dict[str, str]
    """The checksums of an earlier process's tables, until their first use."""

    @classmethod
    def read(cls, path: Path) -> "_Entry | None":
        with suppress(OSError, ValidationError, TypeError):
            if path.stem == hashlib.sha256(data := path.read_bytes()).hexdigest():
                found = _Listing.model_validate_json(data)
                members = Members(*(LocalTable(path.parent / name) for name in found.checksums))
                return cls(Stored(found.phase, found.rules, found.files, members), path, found.checksums)
        return None

    @classmethod
    def write(cls, directory: Path, stored: Stored) -> "_Entry":
        checksums = {table.path.name: table.checksum() for table in stored.members}
        listing = _Listing(phase=stored.phase, rules=stored.rules, files=stored.files, checksums=checksums)
        data = listing.model_dump_json().encode()
        path = directory / f"{hashlib.sha256(data).hexdigest()}.json"
        path.write_bytes(data)
        return cls(stored, path, {})

    def is_sound(self) -> bool:
        if checksums := self.unverified:
            try:
                if checksums != {table.path.name: table.checksum() for table in self.stored.members}:
                    return False
            except OSError:
                return False
            self.unverified = {}
        return True


class MemberCache:
    """For DuckDB, since a Spark cluster cannot read local files. Threads may share it."""

    def __init__(self, parent: Path) -> None:
        """Takes over the directory that an earlier process left in `parent`, if any."""
        left = next(filter(None, map(Claim.attempt, claimable(parent))), None)
        claim = left or Claim.fresh(parent, secrets.token_hex(8))
        weakref.finalize(self, claim.release)
        claim.path.chmod(0o700)
        remove_abandoned(parent)
        self._directory, self._lock = claim.path, threading.Lock()
        self._entries: list[_Entry] = []
        """The least recently used first."""
        for path in sorted(claim.path.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
            if entry := _Entry.read(path):
                self._add(entry)
        used = {table.path for each in self._entries for table in each.stored.members}
        for path in set(claim.path.iterdir()) - used - {each.listing for each in self._entries}:
            path.unlink(missing_ok=True)

    def table(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> LocalTable:
        path = self._directory / f"{secrets.token_hex(8)}.parquet"
        options = {"compression": "lz4", "use_dictionary": _REPETITIVE, "write_statistics": False}
        try:
            with pq.ParquetWriter(path, schema, **options) as writer:
                for batch in batches:
                    writer.write_batch(batch.cast(schema))
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return LocalTable(path)

    def get(self, phase: str, rules: str, files: frozenset[str]) -> Stored | None:
        """What was stored for some of these files."""
        with self._lock:
            for entry in self._entries:
                if entry.stored[:2] == (phase, rules) and entry.stored.files <= files:
                    self._entries.remove(entry)
                    self._entries.append(entry)
                    break
            else:
                return None
        if entry.is_sound():
            return entry.stored
        self._discard(lambda each: each is entry.stored)
        return None

    def put(self, new: Stored) -> None:
        self._discard(lambda each: each.phase == new.phase and not each.files.isdisjoint(new.files))
        self._add(_Entry.write(self._directory, new))

    def discard_phase(self, phase: str) -> None:
        self._discard(lambda each: each.phase == phase)

    def follow(self, archive: Archive) -> None:
        """Call it often, so that an erased unit does not stay here until the next query."""
        if self._entries:
            self.discard_stale(archive.manifest())

    def discard_stale(self, manifest: Manifest) -> None:
        """Deletes what came from files that are gone. An erasure replaces every file that had its units."""
        current = {file.name for file in manifest.files if not file.damaged}
        self._discard(lambda each: not each.files <= current)

    def _add(self, entry: _Entry) -> None:
        with self._lock:
            for table in entry.stored.members:
                table.kept.set()
            self._entries.append(entry)
            while (
                sum(table.size_bytes for each in self._entries for table in each.stored.members) > MAX_BYTES
            ):
                self._remove(self._entries[0])

    def _discard(self, chosen: Callable[[Stored], bool]) -> None:
        with self._lock:
            for entry in [each for each in self._entries if chosen(each.stored)]:
                self._remove(entry)

    def _remove(self, entry: _Entry) -> None:
        """Its tables go when the last query lets go of them."""
        self._entries.remove(entry)
        for table in entry.stored.members:
            table.kept.clear()
        entry.listing.unlink(missing_ok=True)
