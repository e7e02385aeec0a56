"""A thread pool for a remote client's requests, so that a caller can stop waiting at its deadline."""

import threading
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue

from evenhand.client.http import SOCKET_TIMEOUT_S, Connection, Endpoint, Reply
from evenhand.errors import Unavailable

MAX_THREADS = 32
MAX_WAITING = 10_000


class RequestPool:
    """Replaces ThreadPoolExecutor, whose queue is unbounded and whose stuck threads would delay the exit."""

    def __init__(self, endpoint: Endpoint, deadline_s: float) -> None:
        self._endpoint, self._timeout_s = endpoint, max(SOCKET_TIMEOUT_S, deadline_s)
        self._requests: SimpleQueue[tuple[str, bytes, Future[Reply | Unavailable]] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def post(self, path: str, body: bytes) -> Future[Reply | Unavailable]:
        """Queues a request. Cancelling the future discards the request, if it has not been sent yet."""
        future: Future[Reply | Unavailable] = Future()
        with self._lock:
            if self._closed or self._unfinished >= MAX_WAITING:
                error = "the client is closed" if self._closed else f"{MAX_WAITING} calls are already waiting"
                future.set_result(Unavailable(error))
                return future
            self._unfinished += 1
            self._requests.put((path, body, future))
            needs_thread = self._threads < min(self._unfinished, MAX_THREADS)
            self._threads += needs_thread
        if needs_thread:
            threading.Thread(target=self._run, name="evenhand-request", daemon=True).start()
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._threads):
                self._requests.put(None)

    def _run(self) -> None:
        with closing(Connection(self._endpoint, self._timeout_s)) as connection:
            while request := self._requests.get():
                path, body, future = request
                outcome: Reply | Unavailable | None = None
                if future.set_running_or_notify_cancel():
                    try:
                        outcome = connection.request("POST", path, body)
                    except Unavailable as failure:
                        outcome = failure
                # This precedes the result, so that the caller's next request finds this thread idle.
                with self._lock:
                    self._unfinished -= 1
                if outcome is not None:
                    future.set_result(outcome)
