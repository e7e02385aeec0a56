"""Builds a partition from a checkpoint and the archive. It runs in a background thread."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile
from evenhand_service.pipeline.archive.parquet import Cursor, DamagedFile
from evenhand_service.pipeline.consumer.archiver import Archiver
from evenhand_service.pipeline.consumer.checkpoints import Checkpoints
from evenhand_service.pipeline.consumer.coverage import Coverage, live_horizon_ms
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.fit_loader import FitLoader
from evenhand_service.pipeline.consumer.manifest_watch import Archived
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.pipeline.consumer.replay_archive import Replay
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.threads import RetryLog

log = logging.getLogger(__name__)

RETRY_S = 1.0
REFILL_BYTES = 32 << 20


class Abandoned(Exception):
    """The partition was no longer wanted before it was ready."""


class Builder:
    def __init__(
        self,
        archive: Archive,
        archiver: Archiver,
        feed: Feed,
        scratch: Path,
        checkpoints: Checkpoints,
        fits: FitLoader,
    ) -> None:
        self._archive, self._archiver, self._feed = archive, archiver, feed
        self._scratch, self._checkpoints, self._fits = scratch, checkpoints, fits
        self.running: list[PhaseSpec] | None = None
        """The running phases, once there is a config. The main loop keeps them current."""

    def build(self, number: int, abandoned: threading.Event, *, resume: bool) -> Partition:
        """Each attempt starts a new rollup, since after an error the old one may hold part of a batch."""
        retry_log = RetryLog(f"Rebuilding partition {number}")
        while not abandoned.is_set():
            try:
                return self._attempt(number, abandoned, resume)
            except VanishedFile:
                continue
            except (OSError, DamagedFile) as error:
                retry_log.failed(error)
                time.sleep(RETRY_S)
        raise Abandoned

    def catch_up(
        self, partition: Partition, flushed: int, cursor: Cursor, abandoned: threading.Event
    ) -> Partition:
        """Read on to a position that has been flushed, with this cursor. Closes the partition on failure."""
        try:
            self._archiver.barrier().result()
            replay = Replay(partition, self._archive, self._feed, self._pacer(partition, abandoned))
            replay.run(Archived.read(self._archive))
            if partition.position < flushed:
                # No later file says when the gap ended, and this cursor says when its last file began.
                after = cursor.model_copy(update={"opened_ms": now_ms()})
                replay.refill(EventFile(partition.number, flushed, flushed), after)
        except Exception:
            partition.close()
            raise
        return partition

    def _attempt(self, number: int, abandoned: threading.Event, resume: bool) -> Partition:
        # This consumer may have held the partition a moment ago, with its last file still on the way.
        self._archiver.barrier().result()
        archived = Archived.read(self._archive)
        manifest = archived.manifest
        horizon_ms = live_horizon_ms(self.running or [], manifest, now_ms())
        checkpoint = self._checkpoints.load(number, self._archive, manifest, horizon_ms) if resume else None
        rollup = checkpoint[0] if checkpoint else Rollup(self._scratch / secrets.token_hex(8))
        partition = Partition(number, rollup, self._archiver, archived.tombstones)
        pace = self._pacer(partition, abandoned)
        replay = Replay(partition, self._archive, self._feed, pace)
        try:
            if checkpoint:
                partition.resume(checkpoint[1])
                self._configure(rollup)
            else:
                partition.coverage = Coverage(horizon_ms, len(manifest.imports), len(manifest.erasures))
                replay.read_compacted(manifest, everything=True)
            replay.run(archived)
            while not checkpoint and rollup.merge():
                pace()
            self._configure(rollup)
            # The first refresh is the long one. Here it keeps no other partition waiting.
            partition.refresh(now_ms())
            self._fits.load_now(partition)
        except Exception:
            partition.close()
            raise
        if partition.position:
            start, end = partition.checkpointed_position, partition.position
            log.info("Rebuilt partition %d from position %d to %d", number, start, end)
        return partition

    def _configure(self, rollup: Rollup) -> None:
        if self.running is not None:
            rollup.configure(self.running)

    def _pacer(self, partition: Partition, abandoned: threading.Event) -> Callable[[], None]:
        def pace() -> None:
            if abandoned.is_set():
                raise Abandoned
            if partition.pending and partition.pending.size_bytes > REFILL_BYTES:
                partition.flush()
                self._archiver.barrier().result()

        return pace
