"""The client's bounded event queue, and the thread that sends it in batches, with retries.

Each event is queued as JSON with an id and a time, so a retry or a delay changes no result.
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
"""This is under the usual body limits of proxies, and takes a server a few milliseconds."""
_MIN_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_LAST_REPORT_S = 1.0
"""The longest time that `close` reserves for reporting dropped events to the server."""


class EventQueue:
    def __init__(self, endpoint: Endpoint, interval_s: float, limit_bytes: int) -> None:
        self.sent = 0
        self.dropped = ErrorCount("dropped events")
        self._failures = ErrorCount("failed to send events, and will try again")
        self._endpoint, self._connection = endpoint, Connection(endpoint)
        self._offset, self._losses = ClockOffset(), Losses()
        self._reporting = False
        self._interval_s, self._limit_bytes = interval_s, limit_bytes
        self._trigger_bytes = min(BATCH_BYTES, limit_bytes // 2)
        self._id_prefix, self._numbers = token_urlsafe(9), count()
        # An event stays in the queue until the server has accepted or rejected it.
        self._events: deque[bytes] = deque()
        self._bytes = 0
        self._completed = 0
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
        """Queues an event, or drops it if the queue is full or closed. It never waits for the network."""
        with self._lock:
            before, after = self._bytes, self._bytes + len(event)
            if after <= self._limit_bytes and not self._closed:
                self._events.append(event)
                self._bytes = after
                if before < self._trigger_bytes <= after:
                    self._changed.notify_all()
                return
        self.drop("the client is closed" if self._closed else "the queue is at max_queue_bytes")

    def drop(self, reason: object) -> None:
        """Count an event that will never be sent."""
        with self._lock:
            self._lose(reason, 1)
        self.dropped.report()

    def flush(self, timeout_s: float) -> bool:
        """Waits until the server has confirmed the events and losses so far. Returns False on timeout."""
        with self._lock:
            if self._closed:
                return False
            self._flush_to = goal = self._completed + len(self._events)
            self._flush_losses_to = lost = self._losses.total
            self._changed.notify_all()

            def answered() -> bool:
                return self._completed >= goal and self._losses.confirmed >= lost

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

    def _lose(self, reason: object, count: int) -> None:
        self._losses.add(count)
        self.dropped.note(reason, count)
        if self._closed:
            self._report_after_closing()

    def _has_reported(self) -> bool:
        return self._losses.confirmed == self._losses.total

    def _report_after_closing(self) -> None:
        """Reports losses from a new thread, since the sending thread has ended or may be stuck."""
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
        backoff_s = _MIN_BACKOFF_S
        with closing(self._connection):
            while not self._closed:
                self.dropped.report()
                try:
                    batch = self._next_batch()
                    # An empty batch measures the clock offset, and reports dropped events.
                    if not self._closed and (self._offset.is_stale() if batch else not self._has_reported()):
                        reply = self._post(self._connection, [])
                        if reply.status != 202:
                            raise reply.error()
                    self._send(batch)
                    backoff_s = _MIN_BACKOFF_S
                except Unavailable as failure:
                    self._failures.add(failure)
                    # Jitter keeps clients from all retrying at once. A flush ends the backoff.
                    with self._lock:
                        self._changed.wait(backoff_s * random.uniform(0.5, 1))
                    longest_s = _MAX_BACKOFF_S / 10 if self._is_flushing() else _MAX_BACKOFF_S
                    backoff_s = min(2 * backoff_s, longest_s)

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
        return self._closed or self._bytes >= self._trigger_bytes or self._is_flushing()

    def _is_flushing(self) -> bool:
        return self._flush_to > self._completed or self._flush_losses_to > self._losses.confirmed

    def _post(self, connection: Connection, events: list[bytes]) -> Reply:
        """Posts a batch once. Raises `Unavailable`."""
        with self._lock:
            losses = self._losses.fields()
        encoded, sent_ms = [*map(orjson.Fragment, events)], now_ms()
        batch = {"sent_at": sent_ms, "clock_offset": self._offset.bounds, **losses, "events": encoded}
        reply = connection.request("POST", "/v1/events", orjson.dumps(batch))
        if reply.status == 202:
            with self._lock:
                with suppress(ValueError, LookupError, TypeError):
                    self._offset.measure(sent_ms, int(orjson.loads(reply.body)["received_at"]))
                self._losses.confirm(losses)
                self._changed.notify_all()
        return reply

    def _send(self, batch: list[bytes]) -> None:
        """The server accepts all of a batch or none, so this resends it without the rejected events."""
        valid, reasons = batch, list[object]()
        while valid and not self._closed:
            reply = self._post(self._connection, valid)
            if reply.status == 202:
                break
            if reply.status not in (413, 422):
                raise reply.error()
            rejected = _rejected_indexes(reply, len(valid)) or ({0} if len(valid) == 1 else set())
            if not rejected:
                self._send(batch[: len(batch) // 2])
                self._send(batch[len(batch) // 2 :])
                return
            valid = [event for index, event in enumerate(valid) if index not in rejected]
            reasons.append(reply.error())
        with self._lock:
            if self._closed:
                return
            for _ in batch:
                self._bytes -= len(self._events.popleft())
            self.sent += len(valid)
            self._completed += len(batch)
            if reasons:
                self._lose(reasons[0], len(batch) - len(valid))
            self._changed.notify_all()


def _rejected_indexes(reply: Reply, size: int) -> set[int]:
    with suppress(ValueError, LookupError, TypeError):
        return {error["index"] for error in orjson.loads(reply.body)["errors"]} & set(range(size))
    return set()


class Losses:
    """Counts dropped events, and how many of them the server knows of. The caller must hold a lock."""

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
        """The loss fields of the next batch. The running total lets the server deduplicate a retry."""
        dropped = min(self.total - self.confirmed, MAX_DROPPED)
        if not dropped:
            return {"dropped": 0}
        span = {"since": self._since_ms, "until": self._until_ms}
        return {
            "dropped": dropped,
            "losses": {"sender": self._sender, "total": self.confirmed + dropped} | span,
        }

    def confirm(self, fields: dict[str, Any]) -> None:
        """Records that the server has accepted a batch with these fields."""
        if (losses := fields.get("losses")) and losses["total"] > self.confirmed:
            self.confirmed, self._since_ms = losses["total"], losses["until"]
