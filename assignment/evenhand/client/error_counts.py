"""Counting what goes wrong, and logging it without a line for each request."""

import logging
import threading
from time import monotonic

QUIET_S = 10.0

log = logging.getLogger("evenhand")


class ErrorCount:
    """One kind of trouble. The first case is logged at once, and later ones at most every `QUIET_S`."""

    def __init__(self, what: str) -> None:
        self.count = 0
        self._what = what
        self._why = ""
        self._logged = 0
        self._quiet_until = float("-inf")
        self._lock = threading.RLock()

    def add(self, why: object, count: int = 1) -> None:
        self.note(why, count)
        self.report()

    def note(self, why: object, count: int) -> None:
        """Without logging, for the holder of a lock: a log handler may itself call the client."""
        with self._lock:
            self.count += count
            self._why = str(why)

    def report(self, *, at_once: bool = False) -> None:
        with self._lock:
            if self.count == self._logged or (monotonic() < self._quiet_until and not at_once):
                return
            self._logged, self._quiet_until = self.count, monotonic() + QUIET_S
        log.warning("Evenhand %s (%d so far): %s", self._what, self._logged, self._why)
