"""Where running phases' members wait between queries: Parquet files on the local disk."""

import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from evenhand_service.history.spill import spill_directory
from evenhand_service.history.sql import text
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import Manifest

MAX_BYTES = 4 << 30


class LocalTable:
    """Its file lasts for as long as it is referenced."""

    def __init__(self, directory: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        path = directory / f"{secrets.token_hex(8)}.parquet"
        weakref.finalize(self, path.unlink, missing_ok=True)
        options = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}
        with pq.ParquetWriter(path, schema, **options) as writer:
            for batch in batches:
                writer.write_batch(batch.cast(schema))
        self.size_bytes = path.stat().st_size
        self.sql = f"read_parquet({text(str(path))}, hive_partitioning = false)"


class Stored(NamedTuple):
    """What some compacted files say of a phase's members. The files never change, so it stays true."""

    phase: str
    rules: str
    """Stands for all else that decides who the members are."""
    files: frozenset[str]
    exposures: LocalTable
    unskewed: LocalTable
    """The members that have no early event with a request, each with the time of its first exposure."""
    requests: LocalTable
    """Every unit's exposures in the spans before the phase, since it may yet become a member."""

    @property
    def size_bytes(self) -> int:
        return self.exposures.size_bytes + self.unskewed.size_bytes + self.requests.size_bytes


class MemberCache:
    """For DuckDB, since a Spark cluster cannot read local files. Threads may share it."""

    def __init__(self, parent: Path) -> None:
        claim = spill_directory(parent)
        weakref.finalize(self, claim.remove)
        self._directory, self._lock = claim.path, threading.Lock()
        self._entries: list[Stored] = []
        """The least recently used first."""

    def table(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> LocalTable:
        return LocalTable(self._directory, schema, batches)

    def get(self, phase: str, rules: str, files: frozenset[str]) -> Stored | None:
        """What was stored for some of these files."""
        with self._lock:
            for entry in self._entries:
                if (entry.phase, entry.rules) == (phase, rules) and entry.files <= files:
                    self._entries.remove(entry)
                    self._entries.append(entry)
                    return entry
        return None

    def put(self, new: Stored) -> None:
        self._discard(lambda each: each.phase == new.phase and not each.files.isdisjoint(new.files))
        with self._lock:
            self._entries.append(new)
            while sum(each.size_bytes for each in self._entries) > MAX_BYTES:
                del self._entries[0]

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

    def _discard(self, chosen: Callable[[Stored], bool]) -> None:
        with self._lock:
            self._entries = [each for each in self._entries if not chosen(each)]
