"""A client's options and per-process threads, with the hooks for fork and exit. A child starts its own."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import util

from evenhand.client.config_poller import Poller
from evenhand.client.error_counts import ErrorCount
from evenhand.client.event_queue import EventQueue
from evenhand.client.http import Endpoint
from evenhand.client.request_pool import RequestPool


@dataclass(frozen=True)
class Options:
    endpoint: Endpoint
    local: bool
    deadline_s: float
    poll_interval_s: float
    flush_interval_s: float
    max_queue_bytes: int

    def __post_init__(self) -> None:
        for name in ("deadline_s", "poll_interval_s", "flush_interval_s"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 < value <= 86_400:
                raise ValueError(f"{name} must be a number of seconds above 0, up to a day. Got {value!r}.")
        if not isinstance(self.max_queue_bytes, int) or self.max_queue_bytes < 1:
            raise ValueError(f"max_queue_bytes must be a positive integer. Got {self.max_queue_bytes!r}.")


class Threads:
    def __init__(self, options: Options, parent: "Threads | None") -> None:
        endpoint = options.endpoint
        self.event_queue = EventQueue(endpoint, options.flush_interval_s, options.max_queue_bytes)
        self.request_pool = RequestPool(endpoint, options.deadline_s)
        inherited = parent.poller if parent else None
        self.poller: Poller | None = None
        if options.local:
            self.poller = Poller(endpoint, options.poll_interval_s, inherited)
        self.fallbacks = ErrorCount("served the caller's defaults")

    def start(self) -> None:
        self.event_queue.thread.start()
        if self.poller:
            self.poller.thread.start()

    def close(self, timeout_s: float) -> None:
        if self.poller:
            self.poller.close()
        self.request_pool.close()
        self.event_queue.close(timeout_s)
        self.fallbacks.report(at_once=True)


EXIT_TIMEOUT_S = 5.0

OPEN: dict[Callable[[], object], Callable[[], None]] = {}
"""For each open client: how to start its threads in this process, and how to close it."""


def _close_all() -> None:
    for close in list(OPEN.values()):
        close()


def _start_all() -> None:
    """Runs just after a fork, so that a worker's config stays current before its first request."""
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
