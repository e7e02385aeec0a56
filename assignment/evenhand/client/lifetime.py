"""What happens to open clients when the process forks or exits."""

import atexit
import os
from collections.abc import Callable
from multiprocessing import util

EXIT_TIMEOUT_S = 5.0

OPEN: dict[Callable[[], object], Callable[[], None]] = {}
"""For each open client: how to start its threads in this process, and how to close it."""


def _close_all() -> None:
    for close in list(OPEN.values()):
        close()


def _start_all() -> None:
    """At once, so that a worker's config stays current while it waits for its first request."""
    for start in list(OPEN):
        start()


def _close_with_child(close: Callable[[], None]) -> None:
    """A child that `multiprocessing` forks ends without running `atexit`."""
    util.Finalize(None, close, exitpriority=0)


atexit.register(_close_all)
_close_with_child(_close_all)
util.register_after_fork(_close_all, _close_with_child)
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_start_all)
