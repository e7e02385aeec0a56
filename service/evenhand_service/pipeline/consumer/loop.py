"""The consumer's main loop: read records, update the rollups, publish summaries and flush to the archive."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from evenhand.versions.model import Version
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.consumer.archiver import Archiver
from evenhand_service.pipeline.consumer.builder import Builder
from evenhand_service.pipeline.consumer.checkpoints import Checkpoints
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.fit_loader import FitLoader
from evenhand_service.pipeline.consumer.manifest_watch import Archived, ManifestWatch
from evenhand_service.pipeline.consumer.owned_partitions import OwnedPartitions
from evenhand_service.pipeline.consumer.publisher import Publisher
from evenhand_service.pipeline.consumer.rebuilds import Rebuilds
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import Store

FLUSH_BYTES = 128 << 20
FLUSH_MS = 120_000
QUEUED_BYTES = 128 << 20
"""With more than this waiting for the archive, records stay where they are safe: in the journal or Kafka."""
BEHIND_PUBLISH_S = 1.0
"""While records are waiting, catching up comes before publishing each round."""
PURGE_S = 0.15
REFRESH_SHARE, BEHIND_REFRESH_SHARE = 0.5, 0.2
REFRESH_BURST_S = 0.4
REFRESH_DEBT_S = 0.5
"""Refreshes draw on a token bucket. Its debt is capped, so that one long refresh cannot delay halts."""


class Consumer:
    """Only the thread that calls `step` touches a partition that is ready."""

    def __init__(
        self, archive: Archive, feed: Feed, store: Store, partitions: int, scratch: Path, checkpoints: Path
    ) -> None:
        self._feed = feed
        self._archiver = Archiver(archive)
        self._publisher = Publisher(store, partitions)
        self._checkpoints = Checkpoints(checkpoints, scratch, self._archiver)
        self.fits = FitLoader(archive.storage, store)
        """Another thread has it watch the store."""
        self._builder = Builder(archive, self._archiver, feed, scratch, self._checkpoints, self.fits)
        self._owned = OwnedPartitions(self._builder, self._publisher.fences)
        self._rebuilds = Rebuilds(self._builder)
        self.manifest_watch = ManifestWatch(archive, store)
        """Another thread steps it."""
        self._version: Version | None = None
        self._discards: dict[int, Future[None]] = {}
        self.partitions = self._owned.ready
        self._releases: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self._delivering = False
        self._consistent = True
        """False while a round is under way, and so after one that failed."""
        self.flush_request: bytes | None = None
        """Any thread may change it, to have the next round archive what is in memory."""
        self._request_met: bytes | None = None
        self._refresh_credit_s = REFRESH_BURST_S
        self._credited_at = self._published_at = time.monotonic()

    def step(self, version: Version | None) -> bool:
        """One round. True if records are waiting, so that the next should follow at once."""
        self._consistent = False
        if version is not None and version is not self._version:
            self._builder.running = [PhaseSpec.of(phase, version) for phase in version.running_phases]
            self._version = version
        self._owned.update(self._feed.owned())
        if archived := self.manifest_watch.latest:
            self._rebuilds.step(self.partitions, archived.manifest, self.manifest_watch.repairs)
            self._erase(archived)
            self._checkpoints.trim(archived.manifest.trimmed_before_ms)
        if (running := self._builder.running) is not None:
            for partition in self.partitions.values():
                partition.configure(running)
        self._delivering = True
        more = self._archiver.queued_bytes <= QUEUED_BYTES and self._feed.deliver(self.partitions)
        self._delivering = False
        if version is not None and (not more or time.monotonic() >= self._published_at + BEHIND_PUBLISH_S):
            self._published_at = time.monotonic()
            self.fits.step(self.partitions.values(), version.version)
            self._refresh(BEHIND_REFRESH_SHARE if more else REFRESH_SHARE)
            self._publisher.offer(self.partitions.values(), version.version)
        if (request := self.flush_request) != self._request_met or self._flush_due():
            self._request_met = request
            self._flush()
        self._release()
        self._merge_once()
        if archived:
            self._checkpoints.offer(self.partitions.values(), archived.manifest)
        self._consistent = True
        return more

    def publish_last(self, version: Version, wait_s: float) -> None:
        self._publisher.wait(wait_s / 2)
        self._publisher.offer(self.partitions.values(), version.version)
        self._publisher.wait(wait_s / 2)

    def close(self, wait_s: float) -> None:
        """Archive what is in memory. If time runs out it is not released, and so is read again."""
        deadline = time.monotonic() + wait_s
        wait([self._flush()], wait_s)
        self._release()
        if self._consistent and (archived := self.manifest_watch.latest):
            within_s = (deadline - time.monotonic()) / 2
            self._checkpoints.save(self.partitions.values(), archived.manifest, within_s)
        self._checkpoints.close(max(0.0, deadline - time.monotonic()))
        self._rebuilds.close()
        self._owned.close()
        self.fits.close()
        self._publisher.close()
        self._archiver.close()

    def _erase(self, archived: Archived) -> None:
        """Results change at once. Files are rewritten a few at a time, so that results keep coming."""
        for partition in self.partitions.values():
            partition.erase(archived)
        erasures, deadline = len(archived.manifest.erasures), time.monotonic() + PURGE_S
        if erasures not in self._discards:
            self._discards = {erasures: self._checkpoints.discard_before(archived.manifest.erasures)}
        for partition in self.partitions.values():
            while partition.erasures_done < erasures and time.monotonic() < deadline:
                if not partition.rollup.purge():
                    if self._discards[erasures].done() and not partition.rollup.counts_erased:
                        partition.erasures_done = erasures
                    break

    def _merge_once(self) -> None:
        """One partition's merge is finished before the next begins, since each takes extra disk space."""
        for partition in self.partitions.values():
            if partition.rollup.merge():
                return

    def _flush_due(self) -> bool:
        pending = [partition.pending for partition in self.partitions.values() if partition.pending]
        return (
            sum(file.size_bytes for file in pending) >= FLUSH_BYTES
            or any(now_ms() - file.opened_ms >= FLUSH_MS for file in pending)
            or self._feed.wants_flush()
        )

    def _flush(self) -> Future[None]:
        for partition in self.partitions.values():
            partition.flush()
        archived = self._archiver.barrier()
        # After an error part way through a delivery, the feed has read records that no partition took.
        if not self._delivering:
            self._releases.append((archived, self._feed.prepare_release(self.partitions)))
        return archived

    def _release(self) -> None:
        while self._releases and self._releases[0][0].done():
            self._releases.popleft()[1]()

    def _refresh(self, share: float) -> None:
        now = time.monotonic()
        earned_s = (now - self._credited_at) * share
        self._refresh_credit_s = min(REFRESH_BURST_S, self._refresh_credit_s + earned_s)
        self._credited_at = now
        for partition in sorted(self.partitions.values(), key=lambda partition: partition.refreshed_ms):
            if self._refresh_credit_s > 0 and partition.publishable:
                started = time.monotonic()
                partition.refresh(now_ms())
                spent_s = time.monotonic() - started
                self._refresh_credit_s = max(-REFRESH_DEBT_S, self._refresh_credit_s - spent_s)
