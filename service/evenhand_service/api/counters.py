"""A node's request counters and gauges, in shared memory that all its processes map.

Each worker writes only its own row, so counting needs no lock, and any worker can answer a Prometheus
scrape for the whole node. A restarted worker continues in the same row. The layout is fixed, so nothing
that a caller sends can become a label.
"""

import mmap
import tempfile
from bisect import bisect_left
from pathlib import Path
from typing import IO

ROUTES = ("assign", "assign_batch", "events", "interleave", "ofrep", "other")
BOUNDS_S = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)

(
    ASSIGNMENTS,
    PAGES,
    FAST_PATH_REQUESTS,
    EVENTS_ACCEPTED,
    EVENTS_REFUSED,
    EVENTS_DROPPED,
    EXPOSURES_UNLOGGED,
    RECORDS_JOURNALLED,
    RECORDS_SHIPPED,
    CONFIG_VERSION,
    CONFIG_CONFIRMED_AT_S,
    JOURNAL_BACKLOG_BYTES,
    HEARTBEATS,
    # The supervisor writes these two.
    WORKER_RESTARTS,
    CONSUMER_RESTARTS,
    _FIRST_ROUTE,
) = range(16)

# Within a route's block: the time spent, a count for each of 1xx to 5xx, then the histogram.
SECONDS = 0
FIRST_BUCKET = 6
_BLOCK = FIRST_BUCKET + len(BOUNDS_S) + 1
BLOCKS = {route: _FIRST_ROUTE + number * _BLOCK for number, route in enumerate(ROUTES)}
_ROW = _FIRST_ROUTE + len(ROUTES) * _BLOCK


def allocate(directory: Path, workers: int) -> IO[bytes]:
    """An unnamed file leaves nothing to clean up. It is filled now, so a full disk cannot fail a write."""
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    file.write(bytes(8 * _ROW * workers))
    file.flush()
    return file


class Counters:
    def __init__(self, descriptor: int, worker: int = 0) -> None:
        cells = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self.rows = [cells[start : start + _ROW] for start in range(0, len(cells), _ROW)]
        self.own = self.rows[worker]

    def observe(self, route: str, status: int, seconds: float) -> None:
        own, block = self.own, BLOCKS[route]
        own[block + SECONDS] += seconds
        own[block + status // 100] += 1
        own[block + FIRST_BUCKET + bisect_left(BOUNDS_S, seconds)] += 1

    def total(self, cell: int) -> float:
        return sum(row[cell] for row in self.rows)
