"""Asking history which events are arriving, and waiting for it where that is quick."""

import threading
import time

from pydantic import BaseModel, Field

from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.arriving_events import REQUESTS, Listing, Span, read_listing
from evenhand_service.state.history_status import SMALL_RECORDS, read_heartbeat
from evenhand_service.state.stores import Store

WAIT_S = 5.0
POLLED_WAIT_S = 1.5
POLLED_MS = 10_000
LARGE_MS = 60_000
"""How old a listing may be for a page that keeps asking, and in a large archive."""
_POLL_S = 0.05
_WAITING = threading.BoundedSemaphore(4)
"""Each waits in one of a worker's threads. Any more take what there is."""


class ArrivingEvents(BaseModel):
    span: Span
    listing: Listing | None = Field(description="Null until the first has been computed.")
    pending: bool = Field(description="Whether a newer listing has been asked for. Ask again to get it.")
    notice: str | None = Field(description="Why none is coming for now, if so.")


def arriving_events(
    store: Store, span: Span, config_version: int, *, polling: bool = False
) -> ArrivingEvents:
    """In a small archive, it has every event acknowledged before the call, unless that takes too long."""
    heartbeat, deadline = read_heartbeat(store), time.monotonic() + (POLLED_WAIT_S if polling else WAIT_S)
    small = heartbeat.records <= SMALL_RECORDS
    wanted_ms = now_ms() - (LARGE_MS if not small else POLLED_MS if polling else 0)
    may_wait = _WAITING.acquire(blocking=False)
    try:
        while True:
            listing = read_listing(store, span, heartbeat.erasures)
            pending = not (
                listing
                and listing.as_of.timestamp() * 1000 >= wanted_ms
                and listing.config_version >= config_version
            )
            if pending and store.note(REQUESTS, span) is None:
                store.put_note(REQUESTS, span, b"1")
            notice = None
            if pending and not heartbeat.alive(now_ms()):
                notice = "The history process is not running. Check that a consumer is, and read its log."
            elif pending and heartbeat.stalled:
                notice = "The history process is waiting for the consumers. See `evenhand status`."
            elif pending and any(name.startswith(REQUESTS) for name in heartbeat.failing):
                notice = "Reading the archive failed, and will be tried again. The consumer's log says why."
            # A history process that is still starting has had no heartbeat yet, and is worth waiting for.
            hopeless = notice is not None and heartbeat.time_ms > 0 and not heartbeat.stalled
            worth_waiting = may_wait and not hopeless and (listing is None or (small and not polling))
            if not (pending and worth_waiting and time.monotonic() < deadline):
                return ArrivingEvents(span=span, listing=listing, pending=pending, notice=notice)
            time.sleep(_POLL_S)
            heartbeat = read_heartbeat(store)
    finally:
        if may_wait:
            _WAITING.release()
