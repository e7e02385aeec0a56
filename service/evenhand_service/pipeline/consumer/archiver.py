"""Writes event files to the archive in a background thread, in order, retrying until each succeeds."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import pyarrow as pa

from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.threads import JobThread, RetryLog
from evenhand_service.state.loss_log import Missing

RETRY_S = 1.0


@dataclass
class PendingFile:
    """An event file that is still gathering records in memory."""

    start: int
    opened_ms: int = field(default_factory=now_ms)
    tables: list[pa.Table] = field(default_factory=list)
    set_aside: list[bytes] = field(default_factory=list)
    size_bytes: int = 0


class Archiver:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._thread = JobThread("archiver")
        self._retry_log = RetryLog("Writing to the archive")
        self._queued_bytes: dict[Future[None], int] = {}

    @property
    def queued_bytes(self) -> int:
        return sum(self._queued_bytes.copy().values())

    def submit(self, file: EventFile, pending: PendingFile, cursor: parquet.Cursor) -> Future[None]:
        written = self._thread.submit(lambda: self._persist(lambda: self._write(file, pending, cursor)))
        self._queued_bytes[written] = pending.size_bytes
        written.add_done_callback(self._queued_bytes.pop)
        return written

    def submit_gap(self, file: EventFile, gap: Missing) -> None:
        self._thread.submit(lambda: self._persist(lambda: self._archive.write_gap(file, gap)))

    def barrier(self) -> Future[None]:
        """Done once every file submitted so far is in the archive."""
        return self._thread.submit(lambda: None)

    def _write(self, file: EventFile, pending: PendingFile, cursor: parquet.Cursor) -> None:
        if pending.set_aside:
            self._archive.write_set_aside(file, pending.set_aside)
        self._archive.write(file, parquet.encode(pending.tables, cursor))

    def _persist(self, write: Callable[[], None]) -> None:
        # No later file may overtake a failed one: its success would release this one's records too.
        while True:
            try:
                write()
            except Exception as error:
                self._retry_log.failed(error)
                time.sleep(RETRY_S)
            else:
                self._retry_log.succeeded()
                return

    def close(self) -> None:
        self._thread.stop(0)
