"""The events that wait to be sent, and the thread that sends them.

Each is queued as finished JSON with an id and a time, so sending it again or late changes no result.
Every event that is offered ends up counted as sent or as dropped, and the server is told of those dropped.
"""

import random
import threading
from collections import deque
from contextlib import closing, suppress
from itertools import count
from secrets import token_urlsafe
from time import monotonic, sleep
from typing import Any

import orjson

from evenhand.client.clock_offset import ClockOffset, now_ms
from evenhand.client.error_counts import ErrorCount
from evenhand.client.http import Connection, Endpoint, Reply
from evenhand.errors import Unavailable
from evenhand.protocol.messages import MAX_DROPPED

BATCH_BYTES = 256 * 1024
"""Under the usual limits of proxies, and a few milliseconds of a server's time."""
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_LAST_REPORT_S = 1.0
"""The most of its time that closing keeps back, to tell the server what it could not deliver."""


class EventQueue:
    def __init__(self, endpoint: Endpoint, interval_s: float, limit_bytes: int) -> None:
        self.sent = 0
        self.dropped = ErrorCount("dropped events")
        self._failures = ErrorCount("failed to send events, and will try again")
        self._endpoint, self._connection = endpoint, Connection(endpoint)
        self._offset, self._losses = ClockOffset(), Losses()
        self._reporting = False
        self._interval_s, self._limit_bytes = interval_s, limit_bytes
        self._hurry_bytes = min(BATCH_BYTES, limit_bytes // 2)
        self._id_prefix, self._numbers = token_urlsafe(9), count()
        # An event leaves only once the server has answered for it.
        self._events: deque[bytes] = deque()
        self._bytes = 0
        self._settled = 0
        self._flush_to = self._flush_losses_to = 0
        self._closed = False
        # Reentrant, because a signal handler may close the client in the middle of `offer`.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self.thread = threading.Thread(target=self._run, name="evenhand-events", daemon=True)

    def __len__(self) -> int:
        return len(self._events)

    def new_id(self) -> str:
        return f"{self._id_prefix}{next(self._numbers)}"

    def offer(self, event: bytes) -> None:
        """Never waits for the network."""
        with self._lock:
            before, after = self._bytes, self._bytes + len(event)
            if after <= self._limit_bytes and not self._closed:
                self._events.append(event)
                self._bytes = after
                if before < self._hurry_bytes <= after:
                    self._changed.notify_all()
                return
        self.drop("the client is closed" if self._closed else "the queue is at max_queue_bytes")

    def drop(self, why: object) -> None:
        """Count an event that will never be sent."""
        with self._lock:
            self._lose(why, 1)
        self.dropped.report()

    def flush(self, timeout_s: float) -> bool:
        """Whether the server answered in time for every event that was queued or dropped before now."""
        with self._lock:
            if self._closed:
                return False
            self._flush_to = goal = self._settled + len(self._events)
            self._flush_losses_to = lost = self._losses.total
            self._changed.notify_all()

            def answered() -> bool:
                return self._settled >= goal and self._losses.confirmed >= lost

            self._changed.wait_for(lambda: answered() or self._closed, timeout_s)
            return answered()

    def close(self, timeout_s: float) -> None:
        deadline = monotonic() + timeout_s
        self.flush(timeout_s - min(_LAST_REPORT_S, timeout_s / 5))
        with self._lock:
            self._closed = True
            left, self._events = len(self._events), deque()
            if left:
                self._lose("the client closed before the server had confirmed them", left)
            self._report_after_closing()
            self._changed.notify_all()
            self._changed.wait_for(self._has_reported, min(_LAST_REPORT_S, deadline - monotonic()))
        self.dropped.report(at_once=True)

    def _lose(self, why: object, count: int) -> None:
        self._losses.add(count)
        self.dropped.note(why, count)
        if self._closed:
            self._report_after_closing()

    def _has_reported(self) -> bool:
        return self._losses.confirmed == self._losses.total

    def _report_after_closing(self) -> None:
        """From a thread of its own, since the usual one has ended, or may be stuck in a request."""
        if not self._reporting and not self._has_reported():
            self._reporting = True
            with suppress(RuntimeError):  # The interpreter is shutting down.
                threading.Thread(target=self._report, name="evenhand-losses", daemon=True).start()

    def _report(self) -> None:
        while True:
            total = self._losses.total
            with suppress(Unavailable), closing(Connection(self._endpoint)) as connection:
                self._post(connection, [])
            sleep(_LAST_REPORT_S)
            with self._lock:
                if self._losses.total == total:
                    self._reporting = False
                    return

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        with closing(self._connection):
            while not self._closed:
                self.dropped.report()
                try:
                    batch = self._next_batch()
                    # An empty batch measures the clock's offset, and says what was dropped.
                    if not self._closed and (self._offset.is_stale() if batch else not self._has_reported()):
                        reply = self._post(self._connection, [])
                        if reply.status != 202:
                            raise reply.refusal()
                    self._send(batch)
                    pause_s = _FIRST_PAUSE_S
                except Unavailable as failure:
                    self._failures.add(failure)
                    # At random, so that a fleet does not return all at once. A flush ends the pause.
                    with self._lock:
                        self._changed.wait(pause_s * random.uniform(0.5, 1))
                    longest_s = _LONGEST_PAUSE_S / 10 if self._is_flushing() else _LONGEST_PAUSE_S
                    pause_s = min(2 * pause_s, longest_s)

    def _next_batch(self) -> list[bytes]:
        batch: list[bytes] = []
        with self._lock:
            self._changed.wait_for(self._is_due, self._interval_s)
            room_bytes = BATCH_BYTES
            for event in self._events:
                room_bytes -= len(event)
                if room_bytes < 0 and batch:
                    break
                batch.append(event)
        return batch

    def _is_due(self) -> bool:
        return self._closed or self._bytes >= self._hurry_bytes or self._is_flushing()

    def _is_flushing(self) -> bool:
        return self._flush_to > self._settled or self._flush_losses_to > self._losses.confirmed

    def _post(self, connection: Connection, events: list[bytes]) -> Reply:
        """One attempt. Raises `Unavailable`."""
        with self._lock:
            losses = self._losses.fields()
        joined, sent_ms = b",".join(events), now_ms()
        head = orjson.dumps({"sent_at": sent_ms, "clock_offset": self._offset.bounds} | losses)
        reply = connection.request("POST", "/v1/events", b'%b,"events":[%b]}' % (head[:-1], joined))
        if reply.status == 202:
            with self._lock:
                with suppress(ValueError, LookupError, TypeError):
                    self._offset.measure(sent_ms, int(orjson.loads(reply.body)["received_at"]))
                self._losses.confirm(losses)
                self._changed.notify_all()
        return reply

    def _send(self, batch: list[bytes]) -> None:
        """The server takes all of a batch or none, so it goes again without those that were refused."""
        good, reasons = batch, list[object]()
        while good and not self._closed:
            reply = self._post(self._connection, good)
            if reply.status == 202:
                break
            if reply.status not in (413, 422):
                raise reply.refusal()
            bad = _named_events(reply, len(good)) or ({0} if len(good) == 1 else set())
            if not bad:
                self._send(batch[: len(batch) // 2])
                self._send(batch[len(batch) // 2 :])
                return
            good = [event for index, event in enumerate(good) if index not in bad]
            reasons.append(reply.refusal())
        with self._lock:
            if self._closed:
                return
            for _ in batch:
                self._bytes -= len(self._events.popleft())
            self.sent += len(good)
            self._settled += len(batch)
            if reasons:
                self._lose(reasons[0], len(batch) - len(good))
            self._changed.notify_all()


def _named_events(reply: Reply, size: int) -> set[int]:
    with suppress(ValueError, LookupError, TypeError):
        return {error["index"] for error in orjson.loads(reply.body)["errors"]} & set(range(size))
    return set()


class Losses:
    """Its owner holds a lock around each use."""

    def __init__(self) -> None:
        self.total = 0
        self.confirmed = 0
        self._sender = token_urlsafe(9)
        self._since_ms = self._until_ms = 0

    def add(self, count: int) -> None:
        self._until_ms = now_ms()
        if self.total == self.confirmed:
            self._since_ms = self._until_ms
        self.total += count

    def fields(self) -> dict[str, Any]:
        """What the next batch says. The running total lets the server count a repeat once."""
        dropped = min(self.total - self.confirmed, MAX_DROPPED)
        if not dropped:
            return {"dropped": 0}
        span = {"since": self._since_ms, "until": self._until_ms}
        return {
            "dropped": dropped,
            "losses": {"sender": self._sender, "total": self.confirmed + dropped} | span,
        }

    def confirm(self, fields: dict[str, Any]) -> None:
        """The server has taken a batch with these fields."""
        if (said := fields.get("losses")) and said["total"] > self.confirmed:
            self.confirmed, self._since_ms = said["total"], said["until"]
