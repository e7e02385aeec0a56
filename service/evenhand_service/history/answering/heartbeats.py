"""The history process's heartbeat, and what an erasure does to its notes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evenhand_service.history.answering.views import Views
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.results.queries import Query
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.arriving_events import discard_listings
from evenhand_service.state.history_answers import ANSWERS, SETTLED_ANSWERS
from evenhand_service.state.history_status import HEARTBEAT, Heartbeat, read_heartbeat
from evenhand_service.state.history_unit_ids import UNIT_IDS, UnitIds
from evenhand_service.state.partition_status import MANIFEST_CHANGED
from evenhand_service.state.stores import Store

BEAT_S = 1.0
_SNAPSHOT_S = 10.0
FORGOTTEN_S = 600.0
"""A failed query that nobody has tried again for this long is no longer listed."""


class Erased(Exception):
    """Units were erased while a query ran, so its result is discarded."""


class Heartbeats:
    def __init__(
        self, archive: Archive, store: Store, views: Views, on_erasure: Callable[[], None] = lambda: None
    ) -> None:
        """`on_erasure` deletes what was made from erased files, once no query can make more."""
        self._on_erasure = on_erasure
        self._archive, self._store, self._views = archive, store, views
        self.last = Heartbeat()
        self.generation = 0
        """It grows whenever notes may have gone: at the start, at an erasure, or by a loss of data."""
        self.failing: dict[str, float] = {}
        """The queries that failed, each with the time until which it is not tried again."""
        self._lock = threading.Lock()
        self._erasures = 0
        self._reading: list[int] = []
        """For each running query, how many erasures its snapshot has had whole."""
        self._seen: object = None
        self._due_s = 0.0

    def step(self) -> None:
        """Call it often. It beats when one is due, and at once when there is news."""
        for name, retry_s in self.failing.copy().items():
            if time.monotonic() > retry_s + FORGOTTEN_S:
                self.failing.pop(name, None)
        seen = self._store.note(*MANIFEST_CHANGED), self._views.stalled, tuple(self.failing)
        if seen == self._seen and time.monotonic() < self._due_s:
            return
        stored, erasures = read_heartbeat(self._store), len(self._archive.manifest().erasures)
        if erasures != stored.erasures or erasures != self._erasures:
            self._apply(erasures, discard=erasures != stored.erasures)
        if stored != self.last or not self.generation:
            self.generation += 1
        # While two processes overlap, the older one may write back what this one has discarded.
        if (note := self._store.note(*UNIT_IDS)) and UnitIds.model_validate_json(note).erasures < erasures:
            self._store.drop_note(*UNIT_IDS)
        snapshot = self._views.snapshot(_SNAPSHOT_S)
        released = min([erasures, _finished(snapshot), *self._reading.copy()])
        if released != self.last.released_erasures:
            self._views.forget()
            self._on_erasure()
        beat = Heartbeat(
            time_ms=now_ms(),
            imports=len(snapshot.manifest.imports),
            erasures=erasures,
            released_erasures=released,
            records=snapshot.records,
            missing=tuple(snapshot.missing),
            stalled=seen[1],
            failing=seen[2],
        )
        self._store.put_note(*HEARTBEAT, beat.model_dump_json().encode())
        self.last, self._seen, self._due_s = beat, seen, time.monotonic() + BEAT_S

    def stop(self) -> None:
        """Readers stop waiting at once."""
        if self.last.time_ms:
            self._store.put_note(
                *HEARTBEAT, self.last.model_copy(update={"time_ms": 0}).model_dump_json().encode()
            )

    @contextmanager
    def reading(self, snapshot: Snapshot) -> Iterator[None]:
        """For running a query. No erasure is done while one that began before its end goes on."""
        self._reading.append(_finished(snapshot))
        try:
            yield
        finally:
            self._reading.remove(_finished(snapshot))

    @contextmanager
    def writing(self, snapshot: Snapshot) -> Iterator[None]:
        """For storing what was read from this snapshot. Raises `Erased` if an erasure has come since."""
        with self._lock:
            self.check(snapshot)
            yield

    def check(self, snapshot: Snapshot) -> None:
        if len(snapshot.manifest.erasures) < self._erasures:
            raise Erased

    def _apply(self, erasures: int, *, discard: bool) -> None:
        with self._lock:
            self._erasures = erasures
            self._views.forget()
            if discard:
                discard_listings(self._store)
                self._store.drop_note(*UNIT_IDS)
                for key in self._store.note_keys(ANSWERS):
                    self._store.drop_note(ANSWERS, key)
                for key in filter(Query.is_ad_hoc, self._store.note_keys(SETTLED_ANSWERS)):
                    self._store.drop_note(SETTLED_ANSWERS, key)
            self.generation += 1


def _finished(snapshot: Snapshot) -> int:
    return len(snapshot.manifest.erasures) - len(snapshot.manifest.unfinished_erasures)
