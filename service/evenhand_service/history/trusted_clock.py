"""The time by which events are deleted. A clock that leaps ahead is believed only a day later.

A wrong clock looks just like a long outage, so the last reading is kept in the store, across restarts.
"""

import logging
from contextlib import suppress

from pydantic import BaseModel

from evenhand.durations import DAY_MS
from evenhand_service.state.stores import Store, StoreUnavailable

log = logging.getLogger(__name__)

LEAP_MS = DAY_MS * 3 // 2
_NOTE = ("retention", "clock")
_SAVE_EVERY_MS = 3_600_000


class _Readings(BaseModel, frozen=True):
    trusted_ms: int
    doubted_ms: int | None = None
    """The earliest reading since the leap."""

    def after(self, time_ms: int) -> "_Readings":
        trusted_ms, doubted_ms = self.trusted_ms, self.doubted_ms
        if doubted_ms is not None and time_ms >= doubted_ms + DAY_MS:
            trusted_ms, doubted_ms = doubted_ms, None
        if time_ms <= trusted_ms + LEAP_MS:
            return _Readings(trusted_ms=time_ms)
        return _Readings(trusted_ms=trusted_ms, doubted_ms=min(time_ms, doubted_ms or time_ms))


class TrustedClock:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._readings: _Readings | None = None
        self._saved: tuple[int, int | None] | None = None

    def read(self, time_ms: int) -> int:
        """`time_ms`, or the last time before it leapt. The first call raises if the store is down."""
        if self._readings is None:
            note = self._store.note(*_NOTE)
            self._readings = _Readings.model_validate_json(note) if note else _Readings(trusted_ms=time_ms)
        before, readings = self._readings, self._readings.after(time_ms)
        self._readings = readings
        if readings.doubted_ms and not before.doubted_ms:
            days = (time_ms - readings.trusted_ms) / DAY_MS
            log.warning(
                "The clock has moved on by %.1f days. In case it is wrong, retention waits a day", days
            )
        if (saving := (readings.trusted_ms // _SAVE_EVERY_MS, readings.doubted_ms)) != self._saved:
            # The store may be on the full disk that retention is about to free.
            with suppress(StoreUnavailable):
                self._store.put_note(*_NOTE, readings.model_dump_json().encode())
                self._saved = saving
        return readings.trusted_ms
