"""Counts the client's errors, and logs them at a limited rate."""

import logging
import threading
from time import monotonic

LOG_INTERVAL_S = 10.0

log = logging.getLogger("evenhand")


class ErrorCount:
    """Counts one kind of error. It logs the first at once, and then at most once in `LOG_INTERVAL_S`."""

    def __init__(self, what: str) -> None:
        self.count = 0
        self._what = what
        self._reason = ""
        self._logged = 0
        self._next_log_at = float("-inf")
        self._lock = threading.RLock()

    def add(self, reason: object, count: int = 1) -> None:
        self.note(reason, count)
        self.report()

    def note(self, reason: object, count: int) -> None:
        """Counts without logging. Use it while holding a lock, since a log handler may call the client."""
        with self._lock:
            self.count += count
            self._reason = str(reason)

    def report(self, *, at_once: bool = False) -> None:
        with self._lock:
            if self.count == self._logged or (monotonic() < self._next_log_at and not at_once):
                return
            self._logged, self._next_log_at = self.count, monotonic() + LOG_INTERVAL_S
        log.warning("Evenhand %s (%d so far): %s", self._what, self._logged, self._reason)
