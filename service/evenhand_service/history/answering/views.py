"""Snapshots of the archive, each with the time up to which it is known to be complete."""

import threading
import time
from dataclasses import dataclass

from evenhand.errors import Unavailable
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.results.assembly import completeness_of
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.archive_location import request_flush
from evenhand_service.state.history_status import SMALL_RECORDS
from evenhand_service.state.loss_log import Missing, read_missing
from evenhand_service.state.partition_status import Status, statuses
from evenhand_service.state.stores import Store

BACKGROUND_AGE_S = 15.0
LARGE_BACKGROUND_AGE_S = 60.0
"""Work that nobody is waiting for has the consumers flush no more often than this."""
MAX_INBOX_RECORDS = 2_000_000
"""A query holds a partition's inbox in memory, at about 900 bytes a record. With more, it waits."""
_FLUSH_S = 10.0
_SLOW_FLUSH_S = 3.0
_POLL_S = 0.03


class NotReady(Unavailable):
    """Some partition has yet to be read to its end, so nothing says how complete the archive is."""


@dataclass(frozen=True)
class View:
    snapshot: Snapshot
    statuses: list[Status | None]
    """The snapshot holds all that the consumers had read when they published these."""
    losses: list[Missing]
    time_ms: int

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.snapshot.positions.get(number, 0) for number in range(len(self.statuses)))

    def completeness(self, phase: Phase | None) -> Completeness:
        return completeness_of(self.statuses, self.losses, self.snapshot.missing, phase, self.time_ms)

    def as_of_ms(self, phase: Phase | None) -> int:
        return self.completeness(phase).as_of_ms or 0


class Views:
    """Safe from any thread."""

    def __init__(self, archive: Archive, store: Store) -> None:
        self._archive, self._store = archive, store
        self._lock = threading.Lock()
        self._view: View | None = None
        self._snapshot: tuple[Snapshot, float] | None = None
        self._behind_since_s: float | None = None
        self._ready = True

    @property
    def stalled(self) -> bool:
        """Whether the last attempt found the consumers not ready, or they are failing to flush."""
        since_s = self._behind_since_s
        return not self._ready or (since_s is not None and time.monotonic() > since_s + _SLOW_FLUSH_S)

    def snapshot(self, max_age_s: float) -> Snapshot:
        """One with the current manifest. It may lack the inbox's newest files."""
        last = self._snapshot
        if (
            last is None
            or time.monotonic() >= last[1] + max_age_s
            or last[0].manifest != self._archive.manifest()
        ):
            taken_s = time.monotonic()
            last = self._snapshot = Snapshot(self._archive), taken_s
        return last[0]

    def forget(self) -> None:
        """After an erasure, or once a snapshot has proved to have a file that is damaged or gone."""
        self._snapshot = self._view = None

    def recent(self) -> View:
        """For work that nobody is waiting for."""
        if view := self._view:
            small = view.snapshot.records <= SMALL_RECORDS
            if now_ms() < view.time_ms + 1000 * (BACKGROUND_AGE_S if small else LARGE_BACKGROUND_AGE_S):
                snapshot = self.snapshot(LARGE_BACKGROUND_AGE_S)
                if _holds(snapshot, view.statuses):
                    return View(snapshot, view.statuses, view.losses, view.time_ms)
        return self.current()

    def current(self) -> View:
        """With all that the consumers have read. They are asked to flush only if the archive lacks some."""
        partitions = self._archive.partitions() or 0
        with self._lock:
            time_ms, found = now_ms(), statuses(self._store, partitions)
            losses = list(read_missing(self._store).values())
            self._ready = bool(found) and all(each and each.as_of_ms is not None for each in found)
            if not self._ready:
                raise NotReady("the consumers have yet to read every partition to its end")
            waiting = (
                sum(file.end - file.start for file in own) for own in self._archive.all_files().values()
            )
            if max(waiting, default=0) > MAX_INBOX_RECORDS:
                self._ready = False
                raise NotReady("a long inbox is being compacted")
            snapshot = self.snapshot(BACKGROUND_AGE_S)
            if not _holds(snapshot, found) and not _holds(snapshot := self.snapshot(0), found):
                snapshot = self._flushed(found)
            self._behind_since_s = None
            view = self._view = View(snapshot, found, losses, time_ms)
            return view

    def _flushed(self, found: list[Status | None]) -> Snapshot:
        started_s = time.monotonic()
        self._behind_since_s = self._behind_since_s or started_s
        request_flush(self._store)
        while (waited_s := time.monotonic() - started_s) < _FLUSH_S:
            time.sleep(max(_POLL_S, waited_s / 10))
            if _holds(snapshot := self.snapshot(0), found):
                return snapshot
        raise Unavailable(f"the consumers did not flush to the archive within {_FLUSH_S:g} s")


def _holds(snapshot: Snapshot, found: list[Status | None]) -> bool:
    return all(
        snapshot.positions.get(number, 0) >= each.position for number, each in enumerate(found) if each
    )
