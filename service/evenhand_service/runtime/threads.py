"""Background threads and their retry logging. They are daemons, so a stalled server never delays an exit."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
LOG_EVERY_S = 30.0


class RetryLog:
    """Logs a lasting failure now and then, rather than at every retry, and says when it is over."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._last: tuple[str, float] | None = None

    def failed(self, error: BaseException) -> None:
        message = str(error) or type(error).__name__
        if self._last is None or self._last[0] != message or time.monotonic() > self._last[1]:
            log.warning("%s failed, and will be tried again: %s", self._task, message)
            self._last = message, time.monotonic() + LOG_EVERY_S

    def succeeded(self) -> None:
        if self._last is not None:
            log.info("%s works again", self._task)
            self._last = None


class PeriodicTask:
    """Calls a function in a thread, at once and then at intervals. Exceptions are logged."""

    def __init__(self, task: str, interval_s: float, step: Callable[[], object]) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(RetryLog(task), interval_s, step), name=task, daemon=True
        )
        self._thread.start()

    def stop(self, wait_s: float = 0.0) -> None:
        self._stopping.set()
        self._thread.join(wait_s)

    def _run(self, retry_log: RetryLog, interval_s: float, step: Callable[[], object]) -> None:
        while not self._stopping.is_set():
            try:
                step()
            except Exception as error:
                retry_log.failed(error)
            else:
                retry_log.succeeded()
            self._stopping.wait(interval_s)


class JobThread:
    """Runs jobs one at a time, in the order they were given."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def stop(self, wait_s: float) -> None:
        """The jobs given so far are finished first, if that takes no longer than `wait_s`."""
        self._jobs.put(None)
        self._thread.join(wait_s)

    def _run(self) -> None:
        while item := self._jobs.get():
            job, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            # A job may hold a great deal of memory.
            del item, job, future
