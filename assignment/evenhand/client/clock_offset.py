"""Estimates the offset between this machine's clock and the server's.

`sent_at` alone cannot tell a slow clock from a slow delivery, so it could move an exposure past a click that
travels in a faster batch. A round trip bounds the offset on both sides, as in NTP. The server moves
exposures by the lower bound and outcomes by the upper, which keeps them in order whatever the delays.
"""

from math import ceil
from time import get_clock_info, monotonic, time_ns

TOLERANCE_MS = 100
REMEASURE_S = 60.0
_TICK_MS = ceil(1000 * get_clock_info("time").resolution)  # 16 on Windows before Python 3.13, otherwise 1


def now_ms() -> int:
    return time_ns() // 1_000_000


class ClockOffset:
    """The server's clock minus this machine's."""

    def __init__(self) -> None:
        self._bounds: tuple[int, int] | None = None
        self._measured_at = float("-inf")
        self._measured_ms = 0

    def is_stale(self) -> bool:
        """Whether the clock may have drifted, or has been set, since it was measured."""
        age_s = monotonic() - self._measured_at
        if abs(now_ms() - self._measured_ms - 1000 * age_s) > TOLERANCE_MS:
            self._bounds = None
        return self._bounds is None or age_s > REMEASURE_S

    def measure(self, sent_ms: int, received_ms: int) -> None:
        """Call this when a reply arrives. `received_ms` is the server's time on receiving the request."""
        self._measured_at, self._measured_ms = monotonic(), now_ms()
        # A reading lags its clock by up to one tick here, and by up to a millisecond on the server.
        low, high = received_ms - self._measured_ms - _TICK_MS, received_ms - sent_ms + 1
        known = self._bounds
        if known and low <= known[1] and known[0] <= high:
            low, high = max(low, known[0]), min(high, known[1])
        self._bounds = (low, high) if low <= high else None

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The lowest and highest offset. Small ones become zero, unless this clock is certainly slow."""
        known = self._bounds
        if known and -TOLERANCE_MS <= known[0] <= 0:
            return 0, 0 if known[1] <= TOLERANCE_MS else known[1]
        return known
