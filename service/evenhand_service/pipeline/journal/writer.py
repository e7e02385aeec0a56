"""Appending records to the journal before their request is answered."""

import asyncio
import logging
import os
import secrets
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evenhand.errors import Unavailable
from evenhand.protocol.records import FORMAT
from evenhand_service.pipeline.journal import frames
from evenhand_service.pipeline.journal.paths import seal_requests, segment_path, used_bytes
from evenhand_service.runtime.disk import Claim, sync
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.loss_log import LossLog

log = logging.getLogger(__name__)

SEGMENT_BYTES = 16 << 20
SPARE_DISK_BYTES = 64 << 20
"""Left free, so that the archive and the store can still write, and so make room again."""
MEASURE_EVERY_S = 0.25
SYNC_EVERY = 4


class JournalFull(Unavailable):
    """Nothing was written. The same records may be offered again later."""


class Journal:
    """One source: the records of one process, numbered from 0. Use it from one thread."""

    def __init__(self, settings: Settings) -> None:
        self.source = secrets.token_hex(8)
        self.next_seq = 0
        self.backlog_bytes = 0
        """What all of this node's sources hold on disk, as last measured."""
        self.loss_log = LossLog(settings)
        self._root = settings.journal_root
        self.directory = self._root / self.source
        self._quota_bytes = settings.journal_quota_bytes
        self._segment_bytes = min(SEGMENT_BYTES, self._quota_bytes // 16)
        self._line = b'{"format":%d,"source":"%s","seq":%%d,%%b' % (FORMAT, self.source.encode())
        self._claim: Claim | None = None
        self._descriptor: int | None = None
        self._segment = self.directory
        self._size = 0
        self._sealed: deque[Path] = deque()
        self._synced_seq = 0
        self._written_bytes = 0
        self._limit_bytes = 0
        self._seals_requested: set[Path] = set()
        self._seals_done: set[Path] = set()
        self._measure()

    def append(self, hashes: Sequence[int], bodies: Sequence[bytes]) -> None:
        """Write the records as one frame, all or none. Afterwards they survive this process."""
        if not bodies:
            return
        lines = [self._line % pair for pair in enumerate(bodies, self.next_seq)]
        frame = frames.encode(self.next_seq, hashes, lines)
        if self._written_bytes + len(frame) > self._limit_bytes:
            # Only a sealed segment can be deleted to make room.
            self.seal()
            raise JournalFull(
                f"the journal holds {self.backlog_bytes} bytes and has reached its quota "
                f"({self._quota_bytes} bytes) or filled its disk"
            )
        try:
            self._write(frame)
        except OSError as error:
            raise JournalFull(f"the journal cannot be written: {error.strerror}") from error
        self.next_seq += len(bodies)
        self._size += len(frame)
        self._written_bytes += len(frame)
        if self._size >= self._segment_bytes:
            self.seal()

    def count_unlogged(self, exposures: int) -> None:
        """Tell the reports that this many exposures were served but could not be appended."""
        self.loss_log.count_unlogged(self.source, exposures)

    def seal(self) -> None:
        """Begin a new segment, unless this one is empty. If that fails, the old one stays open."""
        if self._size:
            with suppress(OSError):
                self._begin_segment()

    async def run(self) -> None:
        """Measure disk use, seal on request, sync segments and publish the loss log, until cancelled."""
        with self.loss_log.publishing():
            while True:
                for _ in range(SYNC_EVERY):
                    await asyncio.sleep(MEASURE_EVERY_S)
                    await asyncio.to_thread(self._measure)
                    self._seal_on_request()
                if self._synced_seq != self.next_seq:
                    await asyncio.to_thread(self._sync)

    def close(self) -> None:
        """Leave whatever is undelivered for another process to adopt."""
        self._sync()
        self._limit_bytes = self._size = 0
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._claim is not None:
            self._claim.release()
        self._descriptor = self._claim = None
        self.loss_log.close()

    def _seal_on_request(self) -> None:
        if self._seals_requested - self._seals_done:
            self.seal()
            if not self._size:
                self._seals_done = self._seals_requested

    def _write(self, frame: bytes) -> None:
        descriptor = self._begin_segment() if self._descriptor is None else self._descriptor
        try:
            done = os.pwrite(descriptor, frame, self._size)
            while done < len(frame):
                done += os.pwrite(descriptor, frame[done:], self._size + done)
        except OSError:
            # The next frame takes this one's place and its seq, so a gap in seq always means loss.
            os.ftruncate(descriptor, self._size)
            raise

    def _begin_segment(self) -> int:
        if self._claim is None:
            self._claim = Claim.fresh(self._root, self.source)
        path = segment_path(self.directory, self.next_seq)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._sealed.append(self._segment)
        self._descriptor, self._segment, self._size = descriptor, path, 0
        return descriptor

    def _measure(self) -> None:
        written = self._written_bytes
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            self._seals_requested = seal_requests(self._root)
            self.backlog_bytes = used_bytes(self._root)
            disk = shutil.disk_usage(self._root)
        except OSError:
            # The next append meets the same error, and reports it.
            self._limit_bytes = written + self._quota_bytes - self.backlog_bytes
            return
        spare = min(SPARE_DISK_BYTES, disk.total // 8)
        self._limit_bytes = written + min(self._quota_bytes - self.backlog_bytes, disk.free - spare)

    def _sync(self) -> None:
        self._synced_seq = self.next_seq
        paths = [self._segment, self.directory, self._root]
        with suppress(IndexError):
            while True:
                paths.insert(0, self._sealed.pop())
        for path in paths:
            try:
                sync(path)
            except FileNotFoundError:
                pass  # Delivered and deleted already.
            except OSError as error:
                log.error("Cannot flush %s to the disk: %s", path, error.strerror)
