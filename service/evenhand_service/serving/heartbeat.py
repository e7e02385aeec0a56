"""The embedded consumer's heartbeat. It has a thread of its own, since a round may rightly take minutes."""

import logging
import os
import time

from evenhand_service.api.tallies import HEARTBEATS, Tallies
from evenhand_service.serving.supervisor import CHECK_S, Watchdog
from evenhand_service.stores.sqlite_file import write_progress

log = logging.getLogger(__name__)


def beat(tallies_fd: int) -> None:
    """Ends the process if another thread freezes with the store's write lock, which blocks every halt."""
    row = Tallies(tallies_fd).own
    writes = Watchdog(lambda: write_progress() or row[HEARTBEATS])
    while not writes.frozen():
        row[HEARTBEATS] += 1
        time.sleep(CHECK_S)
    log.error("The consumer is frozen in a write to the store: ending it.")
    os._exit(1)
