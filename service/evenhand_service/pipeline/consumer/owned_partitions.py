"""The partitions that a consumer owns: rebuilt in the background when gained, closed when lost."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import cycle
from pathlib import Path

from evenhand.versions.model import Version
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.consumer.archiver import Archiver
from evenhand_service.pipeline.consumer.checkpoints import Checkpoints
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.pipeline.consumer.replay_archive import rebuild
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.threads import JobThread, RetryLog

log = logging.getLogger(__name__)

RETRY_S = 1.0
MAX_REBUILDERS = 3
"""Arrow and numpy release the GIL for most of a rebuild, but not for all of it."""
REFILL_BYTES = 32 << 20


class _Abandoned(Exception):
    """The partition was lost before it was ready."""


class OwnedPartitions:
    def __init__(
        self,
        archive: Archive,
        archiver: Archiver,
        feed: Feed,
        scratch: Path,
        checkpoints: Checkpoints,
        fences: Callable[[], list[int]],
    ) -> None:
        self.ready: dict[int, Partition] = {}
        self._archive, self._archiver, self._feed = archive, archiver, feed
        self._scratch, self._checkpoints = scratch, checkpoints
        self._fences = fences
        self._threads = [JobThread("rebuilder") for _ in range(min(MAX_REBUILDERS, os.cpu_count() or 1))]
        self._opening: dict[int, tuple[Future[Partition], threading.Event]] = {}

    def update(self, owned: frozenset[int], version: Version | None) -> None:
        """Open and close partitions to match `owned`. A partition that stays is not touched."""
        for number in self.ready.keys() - owned:
            self.ready.pop(number).close()
        for number, (opening, abandoned) in list(self._opening.items()):
            if number not in owned:
                abandoned.set()
                del self._opening[number]
                opening.add_done_callback(_close_if_opened)
            elif opening.done():
                self.ready[number] = opening.result()
                del self._opening[number]
        if gained := sorted(owned - self.ready.keys() - self._opening.keys()):
            fences = self._threads[0].submit(self._fences)
            for number, thread in zip(gained, cycle(self._threads)):
                abandoned = threading.Event()
                job = partial(self._open, number, version, fences, abandoned)
                self._opening[number] = thread.submit(job), abandoned

    def close(self) -> None:
        self.update(frozenset(), None)
        for thread in self._threads:
            thread.stop(RETRY_S / len(self._threads))

    def _open(
        self, number: int, version: Version | None, fences: Future[list[int]], abandoned: threading.Event
    ) -> Partition:
        retry_log = RetryLog(f"Rebuilding partition {number}")
        while not abandoned.is_set():
            try:
                partition = self._rebuild(number, version, abandoned)
            except OSError as error:
                retry_log.failed(error)
                time.sleep(RETRY_S)
            else:
                if partition.position:
                    start, end = partition.checkpointed_position, partition.position
                    log.info("Rebuilt partition %d from position %d to %d", number, start, end)
                partition.fence = fences.result()[number]
                return partition
        raise _Abandoned

    def _rebuild(self, number: int, version: Version | None, abandoned: threading.Event) -> Partition:
        """Each attempt starts a new rollup, since after an error the old one may hold part of a batch."""

        def pace() -> None:
            if abandoned.is_set():
                raise _Abandoned
            if partition.pending and partition.pending.size_bytes > REFILL_BYTES:
                partition.flush()
                self._archiver.barrier().result()

        # This consumer may have held the partition a moment ago, with its last file still on the way.
        self._archiver.barrier().result()
        checkpoint = self._checkpoints.load(number, self._archive)
        rollup = checkpoint[0] if checkpoint else Rollup(self._scratch / secrets.token_hex(8))
        partition = Partition(number, rollup, self._archiver)
        try:
            if checkpoint:
                partition.resume(checkpoint[1])
            if version is not None:
                partition.rollup.configure(version)
            rebuild(partition, self._archive, self._feed, pace)
            # The first refresh is the long one. Here it keeps no other partition waiting.
            partition.refresh(now_ms())
        except Exception:
            partition.close()
            raise
        return partition


def _close_if_opened(opening: Future[Partition]) -> None:
    if opening.exception() is None:
        opening.result().close()
