"""Where a supervised process starts: `worker NUMBER LISTENER_FD TALLIES_FD`, or `consumer TALLIES_FD`."""

import logging
import os
import signal
import sys
import threading
import time

from evenhand_service.api.counters import HEARTBEATS, Counters
from evenhand_service.serving.supervisor import CHECK_S, Watchdog
from evenhand_service.state.stores.sqlite_file import write_progress


def main(role: str, *numbers: str) -> None:
    # First of all, since the imports below take a while.
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    # Ctrl-C reaches the whole group, and the supervisor answers it by stopping everything in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    from evenhand_service.runtime import logs
    from evenhand_service.runtime.settings import Settings

    settings = Settings.load()
    logs.configure(settings)
    if role == "consumer":
        from evenhand_service.pipeline.consumer import process
        from evenhand_service.serving.child import beat

        threading.Thread(target=beat, args=tuple(map(int, numbers)), daemon=True).start()
        process.run(settings)
    else:
        from evenhand_service.serving import worker

        worker.run(settings, *map(int, numbers))


def _die_with_supervisor() -> None:
    """Standard input is a pipe that only the supervisor holds, so it ends however the supervisor does.

    There is nothing to save first: what was acknowledged is in the journal.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])


log = logging.getLogger(__name__)


def beat(counters_fd: int) -> None:
    """Ends the process if another thread freezes with the store's write lock, which blocks every halt."""
    row = Counters(counters_fd).own
    writes = Watchdog(lambda: write_progress() or row[HEARTBEATS])
    while not writes.frozen():
        row[HEARTBEATS] += 1
        time.sleep(CHECK_S)
    log.error("The consumer is frozen in a write to the store: ending it.")
    os._exit(1)
