"""Runs the history process as a child of the consumer that owns partition 0."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from evenhand_service.runtime.disk import remove_abandoned
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.supervisor import CHECK_S, Child, stop
from evenhand_service.runtime.threads import PeriodicTask

_MODULE = "evenhand_service.history.process"
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
_EXIT_S = 1.0
"""All its work is safe under kill -9, so it is not given long."""
_JOINING_S = 30.0
"""A cluster's consumer that has no partition this soon after its start may yet be given partition 0."""


@contextmanager
def supervising_history(
    settings: Settings, wanted: Callable[[], bool], owned: Callable[[], Collection[int]]
) -> Iterator[None]:
    """While `wanted`, the process is kept running, and replaced if it dies or freezes."""
    heartbeats, childs_end = os.pipe()
    os.set_blocking(heartbeats, False)
    environment = _ENVIRONMENT | os.environ | settings.environ()
    children: list[Child] = []
    lock, closed, beats = threading.Lock(), False, 0

    joined_s = time.monotonic() + _JOINING_S

    def activity(pid: int) -> object:
        nonlocal beats
        with suppress(BlockingIOError):
            beats += len(os.read(heartbeats, 4096))
        # A long call can keep the GIL from the heartbeat, so CPU time also counts as activity.
        with suppress(psutil.Error):
            return beats, psutil.Process(pid).cpu_times()[:2]
        return None

    def another_leads() -> bool:
        partitions = owned()
        return 0 not in partitions and bool(partitions or children or time.monotonic() > joined_s)

    def step() -> None:
        with lock:
            if closed or not wanted():
                stop(children, _EXIT_S, hurried=lambda: False)
                # Its working files may hold ids, which the next leader's erasures would not reach.
                if children:
                    remove_abandoned(settings.data_dir / "scratch")
                if not closed and another_leads():
                    remove_abandoned(settings.members_root)
                children.clear()
                return
            if not children:
                passed = [childs_end]
                children.append(
                    Child("history process", _MODULE, passed, environment, passed, lambda _: None, activity)
                )
            children[0].keep_alive()

    task = PeriodicTask("Running the history process", CHECK_S, step)
    try:
        yield
    finally:
        task.stop()
        closed = True
        step()
        os.close(heartbeats)
        os.close(childs_end)
