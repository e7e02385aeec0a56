"""The entry point of a supervised process.

Its arguments are `worker NUMBER LISTENER_FD COUNTERS_FD` or `consumer COUNTERS_FD`.
"""

import logging
import os
import signal
import sys
import threading
import time

from evenhand_service.api.counters import HEARTBEATS, Counters
from evenhand_service.runtime import memory
from evenhand_service.runtime.supervisor import CHECK_S, Watchdog, die_with_supervisor
from evenhand_service.state.stores.sqlite_file import write_progress

log = logging.getLogger("evenhand_service.serving.child")  # `__name__` is "__main__" here.


def main(role: str, *numbers: str) -> None:
    memory.share_one_arena()
    # This comes early, because the imports below are slow.
    threading.Thread(target=die_with_supervisor, daemon=True).start()
    # Ctrl-C reaches the whole group, and the supervisor answers it by stopping everything in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    from evenhand_service.runtime import logs
    from evenhand_service.runtime.settings import Settings

    settings = Settings.load()
    logs.configure(settings)
    if role == "consumer":
        with memory.importing():
            from evenhand_service.pipeline.consumer import process

        threading.Thread(target=_send_heartbeats, args=tuple(map(int, numbers)), daemon=True).start()
        process.run(settings)
    else:
        with memory.importing():
            from evenhand_service.serving import worker

        worker.run(settings, *map(int, numbers))


def _send_heartbeats(counters_fd: int) -> None:
    """Exits if another thread hangs while it holds the store's write lock, which would block every halt."""
    row = Counters(counters_fd).own
    writes = Watchdog(lambda: write_progress() or row[HEARTBEATS])
    while not writes.frozen():
        row[HEARTBEATS] += 1
        time.sleep(CHECK_S)
    log.error("The consumer is frozen in a write to the store: ending it.")
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
