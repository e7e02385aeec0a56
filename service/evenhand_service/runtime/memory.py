"""Keeps a long-running process's memory close to what it uses.

The allocator's settings are glibc's. With another C library they do nothing.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from evenhand_service.runtime.threads import PeriodicTask

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_LIBC = ctypes.CDLL(None)
COLLECT_S = 5.0
_FULL_COLLECTION_GROWTH = 1.25
_IMPORTING_THRESHOLD = 50_000


def keep_freed_memory(size_bytes: int) -> None:
    """Keeps freed memory in the process, because returning it to the kernel causes page faults later."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_TRIM_THRESHOLD, size_bytes)
        mallopt(_MMAP_THRESHOLD, 4 << 20)


@contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the process, so collections need not walk them, now or later."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_IMPORTING_THRESHOLD)
    yield
    gc.freeze()
    gc.set_threshold(*thresholds)


def share_one_arena() -> None:
    """Call it before threads start and Arrow is imported.

    Each thread would otherwise keep the most memory that it has ever needed, as Arrow's own allocator does.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Includes the free pages between blocks in use, which the allocator never returns by itself."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def collect_by_time(threshold: int) -> PeriodicTask:
    """Has garbage collected every few seconds, and between those only after `threshold` new objects.

    A high threshold spares short-lived objects a collection, but alone it leaves cycles for many minutes.
    """
    # A full collection would otherwise walk every imported module.
    gc.freeze()
    gc.set_threshold(threshold)
    return PeriodicTask("Collecting garbage", COLLECT_S, Collector().step)


class Collector:
    """Chooses generations as the interpreter does, so the oldest is walked only once it has grown."""

    def __init__(self) -> None:
        self._blocks = sys.getallocatedblocks()

    def step(self) -> None:
        if gc.get_count()[1] < gc.get_threshold()[1]:
            gc.collect(0)
            return
        gc.collect(1)
        if sys.getallocatedblocks() > self._blocks * _FULL_COLLECTION_GROWTH:
            gc.collect()
            self._blocks = sys.getallocatedblocks()
