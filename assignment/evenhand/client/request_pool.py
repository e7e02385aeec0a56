"""The threads that carry a remote client's questions, so that a caller can stop waiting at any moment."""

import threading
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue

from evenhand.client.http import PATIENCE_S, Connection, Endpoint, Reply
from evenhand.errors import Unavailable

MAX_THREADS = 32
MAX_WAITING = 10_000


class RequestPool:
    """Not a ThreadPoolExecutor, whose queue has no bound and whose stuck threads would hold up the exit."""

    def __init__(self, endpoint: Endpoint, deadline_s: float) -> None:
        self._endpoint, self._patience_s = endpoint, max(PATIENCE_S, deadline_s)
        self._errands: SimpleQueue[tuple[str, bytes, Future[Reply | Unavailable]] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def post(self, path: str, body: bytes) -> Future[Reply | Unavailable]:
        """Cancel the future to have a request that has not left stay unsent."""
        future: Future[Reply | Unavailable] = Future()
        with self._lock:
            if self._closed or self._unfinished >= MAX_WAITING:
                why = "the client is closed" if self._closed else f"{MAX_WAITING} calls are already waiting"
                future.set_result(Unavailable(why))
                return future
            self._unfinished += 1
            self._errands.put((path, body, future))
            short_handed = self._threads < min(self._unfinished, MAX_THREADS)
            self._threads += short_handed
        if short_handed:
            threading.Thread(target=self._run, name="evenhand-courier", daemon=True).start()
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._threads):
                self._errands.put(None)

    def _run(self) -> None:
        with closing(Connection(self._endpoint, self._patience_s)) as connection:
            while errand := self._errands.get():
                path, body, future = errand
                outcome: Reply | Unavailable | None = None
                if future.set_running_or_notify_cancel():
                    try:
                        outcome = connection.request("POST", path, body)
                    except Unavailable as failure:
                        outcome = failure
                # First, so that the caller's next question finds this thread free.
                with self._lock:
                    self._unfinished -= 1
                if outcome is not None:
                    future.set_result(outcome)
