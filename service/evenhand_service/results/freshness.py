"""Asking history for answers, and waiting for them where that is quick."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from evenhand_service.results.queries import Query
from evenhand_service.results.refits import AwaitedFit
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import partition_status
from evenhand_service.state.history_answers import Answer
from evenhand_service.state.history_status import (
    REQUESTS,
    SMALL_RECORDS,
    TINY_RECORDS,
    Heartbeat,
    read_heartbeat,
)
from evenhand_service.state.history_unit_ids import WANTED, read_unit_ids
from evenhand_service.state.stores import Store

FRESH_MS = 3_000
POLLED_MS = 5_000
"""How old an answer may be for a page that asks again every few seconds."""
REFRESH_WAIT_S = 3.0
SHORT_WAIT_S = 1.5
"""Beyond a tiny archive, a refresh may hold a report only so long that an event still shows within 2 s."""
FIRST_WAIT_S = 5.0
MAX_WAITING = 8
"""Each waits in one of a worker's 40 threads. Any more take what there is."""
_POLL_S = 0.04
_QUIET_S = 0.4
_AGAIN_S = 1.2
"""Events that come this early in a wait are waited for too, if no more follow them for `_QUIET_S`."""
_CLOSING_MS = 1_000
"""How far the clock of a tiny archive's windowed metrics may trail the live tier's."""


T = TypeVar("T")


class _Progress(NamedTuple):
    """How far the consumers have read."""

    positions: list[int]
    as_of_ms: int


class Freshness:
    """One for each worker."""

    def __init__(self, store: Store, partitions: Callable[[], int]) -> None:
        self._store, self._partitions = store, partitions
        self._waiting = threading.BoundedSemaphore(MAX_WAITING)

    def read(
        self, queries: list[Query], read: Callable[[], T], *, polling: bool = False, adjusted: bool = False
    ) -> T:
        """Asks for whatever is missing or old, waits as the archive's size allows, and then calls `read`.

        With `adjusted`, that includes the live tier's predictions for the queries' phase.
        """
        heartbeat, started_s = read_heartbeat(self._store), time.monotonic()
        awaited: list[_Awaited | AwaitedFit] = [
            _Awaited(self._store, q, heartbeat) for q in queries if q.needed
        ]
        if adjusted and queries and queries[0].phase.ended_ms is None and heartbeat.records <= SMALL_RECORDS:
            awaited.append(AwaitedFit(self._store, queries[0], heartbeat))
        if not (awaited and heartbeat.alive(now_ms())):
            return read()
        exact = heartbeat.records <= TINY_RECORDS and not polling
        allowed_ms = 0 if exact else POLLED_MS if polling else FRESH_MS
        refresh_s = _refresh_wait_s(heartbeat.records)
        target = self._live()
        with self._permission_to_wait() as may_wait:
            while True:
                # An answer is asked for before it is too old, so that a steady reader seldom waits.
                ask_ms = min(allowed_ms, FRESH_MS // 2 if refresh_s else FRESH_MS)
                behind = [each for each in awaited if not each.is_fresh(target, ask_ms)]
                for each in behind:
                    each.ask()
                while may_wait and _is_answering(heartbeat := read_heartbeat(self._store)):
                    coming = (each for each in behind if each.query.key not in heartbeat.failing)
                    behind = [each for each in coming if not each.is_fresh(target, allowed_ms)]
                    waited_s = time.monotonic() - started_s
                    if all(waited_s >= (FIRST_WAIT_S if each.is_absent else refresh_s) for each in behind):
                        break
                    time.sleep(_POLL_S)
                found, live = read(), self._live()
                again = exact and may_wait and not behind and time.monotonic() < started_s + _AGAIN_S
                if not (again and live.positions != target.positions and self._stays_at(live)):
                    return found
                target = live

    def keep_up(self, query: Query, *, urgent: bool = False) -> None:
        """Asks for an old answer. Unless it is `urgent`, that of a large archive waits its turn."""
        heartbeat = read_heartbeat(self._store)
        awaited = _Awaited(self._store, query, heartbeat)
        if urgent or (heartbeat.records <= SMALL_RECORDS and not awaited.is_fresh(self._live(), FRESH_MS)):
            awaited.ask()

    def await_unit_ids(self, query: Query, keys: list[str], *, polling: bool = False) -> bool:
        """Asks for the ids of these outliers. True if they have come."""
        heartbeat, deadline = read_heartbeat(self._store), time.monotonic() + REFRESH_WAIT_S / 2
        if not heartbeat.alive(now_ms()):
            return False
        for key in keys:
            self._store.put_note(WANTED, key, query.phase.key.encode())
        if polling or heartbeat.records > SMALL_RECORDS or heartbeat.stalled:
            return False
        with self._permission_to_wait() as may_wait:
            while may_wait and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                if read_unit_ids(self._store, heartbeat.erasures).ids.keys() >= set(keys):
                    return True
        return False

    def _stays_at(self, live: _Progress) -> bool:
        deadline = time.monotonic() + _QUIET_S
        while time.monotonic() < deadline:
            time.sleep(_POLL_S)
            if self._live().positions != live.positions:
                return False
        return True

    def _live(self) -> _Progress:
        found = partition_status.statuses(self._store, self._partitions())
        as_of_ms = min((each.as_of_ms or 0) if each else 0 for each in found)
        return _Progress([each.position if each else 0 for each in found], as_of_ms)

    @contextmanager
    def _permission_to_wait(self) -> Iterator[bool]:
        granted = self._waiting.acquire(blocking=False)
        try:
            yield granted
        finally:
            if granted:
                self._waiting.release()


def _refresh_wait_s(records: int) -> float:
    if records <= TINY_RECORDS:
        return REFRESH_WAIT_S
    return SHORT_WAIT_S if records <= SMALL_RECORDS else 0


def _is_answering(heartbeat: Heartbeat) -> bool:
    return heartbeat.alive(now_ms()) and not heartbeat.stalled


class _Awaited:
    def __init__(self, store: Store, query: Query, heartbeat: Heartbeat) -> None:
        self._store, self.query, self._heartbeat = store, query, heartbeat
        self._note: bytes | None = None
        self._answer: Answer | None = None

    @property
    def is_absent(self) -> bool:
        """Whether the report would have nothing to show of its topic, or of its ended phase.

        In a large archive, a running phase's verdict and counts do not wait for what only accompanies them.
        """
        query, large = self.query, self._heartbeat.records > SMALL_RECORDS
        beside = query.topic in ("trend", "interactions", "catalogue") and not query.tried
        return query.lacks_main_part(self._answer) and not (large and beside and query.phase.ended_ms is None)

    def ask(self) -> None:
        self._store.put_note(REQUESTS, self.query.key, str(self.query.version.version).encode())

    def is_fresh(self, live: _Progress, allowed_ms: int) -> bool:
        query, (positions, as_of_ms) = self.query, live
        if (note := query.note(self._store)) != self._note:
            self._note, self._answer = note, query.answer_in(note, self._heartbeat)
        answer = self._answer
        if answer is None or not query.is_answered(answer) or not answer.follows(self._heartbeat):
            return False
        return answer.settled or all(
            now_ms() - part.as_of_ms < allowed_ms
            or (part.reaches(positions) and not (query.ages and part.as_of_ms < as_of_ms - _CLOSING_MS))
            for part in query.used_parts(answer)
        )
