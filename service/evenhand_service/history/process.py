"""The history process: it maintains the archive, and answers the queries that the live tier does not.

It is a child of the consumer that owns partition 0. Its one argument is a pipe for its heartbeats.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from evenhand_service.runtime import logs, memory
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.supervisor import CHECK_S, Watchdog, die_with_supervisor
from evenhand_service.runtime.threads import PeriodicTask
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import StoreUnavailable, open_store
from evenhand_service.state.stores.sqlite_file import write_progress

log = logging.getLogger("evenhand_service.history.process")  # `__name__` is "__main__" here.

NICENESS = 10
"""Serving and the live tier come first, when cores are few."""
RETURN_MEMORY_S = 2.0
_STOP_S = 0.3


def main(heartbeats_fd: int) -> None:
    # On Linux, niceness passes only to the threads that start after it is set.
    os.nice(NICENESS)
    memory.share_one_arena()
    threading.Thread(target=die_with_supervisor, daemon=True).start()
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda caught, _: signals.append(caught))
    # Ctrl-C reaches the whole group, and the consumer answers it by stopping this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    settings = Settings.load()
    logs.configure(settings)
    on_exit = ExitStack()
    tasks = list(_periodic_tasks(settings, on_exit))
    beats = 0
    writes = Watchdog(lambda: write_progress() or beats)
    while not signals:
        if writes.frozen():
            log.error("The history process is frozen in a write to the store: ending it.")
            os._exit(1)
        with suppress(BrokenPipeError):
            beats += os.write(heartbeats_fd, b".")
        time.sleep(CHECK_S)
    deadline = time.monotonic() + _STOP_S
    for task in tasks:
        task.stop()
    for task in tasks:
        task.stop(max(0.0, deadline - time.monotonic()))
    with suppress(StoreUnavailable):
        on_exit.close()
    # A query may still be running, and the engine's threads would hold up an ordinary exit.
    os._exit(0)


def _periodic_tasks(settings: Settings, on_exit: ExitStack) -> Iterator[PeriodicTask]:
    # The slow imports are here, so that they run at low priority.
    with memory.importing():
        from evenhand_service.history.answering.scheduler import Scheduler
        from evenhand_service.history.duckdb_engine import return_freed_memory
        from evenhand_service.history.maintenance import STEP_S, Maintenance
        from evenhand_service.pipeline.archive.files import Archive

    store = open_store(settings)
    config_sync = ConfigSync(settings, store)
    archive = Archive(settings)
    scheduler = Scheduler(settings, store, config_sync, archive)
    on_exit.callback(scheduler.heartbeats.stop)
    yield PeriodicTask("Refreshing the config", 0.25, config_sync.refresh)
    yield PeriodicTask("Maintenance", STEP_S, Maintenance(settings, store, config_sync, archive).step)
    yield PeriodicTask("Returning freed memory", RETURN_MEMORY_S, return_freed_memory)
    yield from scheduler.tasks()


if __name__ == "__main__":
    main(int(sys.argv[1]))
