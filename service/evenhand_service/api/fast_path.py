"""The fast path: answers ordinary requests to its routes directly in the HTTP protocol, without ASGI.

It calls the same handlers as the FastAPI routes, and creates no ASGI scope or task. Any unusual request,
and any request that fails, is passed to the app, which can serve everything without the fast path.
"""

import asyncio
from collections.abc import Sequence
from time import monotonic, time_ns

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from evenhand_service.api import ofrep
from evenhand_service.api.connection import Connection
from evenhand_service.api.counters import FAST_PATH_REQUESTS
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.handlers import FAST_ROUTES, Answer, FastRoute
from evenhand_service.api.head_cache import HeadCache
from evenhand_service.api.worker_state import WorkerState

MAX_BODY_BYTES = 64 * 1024
_MAX_WAITING_BYTES = 256 * 1024
_MAX_CACHE_MISSES = 100
_SPECIAL_HEADERS = frozenset((b"expect", b"content-encoding", b"if-none-match"))
_ROUTES = {route.path.encode(): route for route in (*FAST_ROUTES, ofrep.BULK_ROUTE)}
_REPLY = b"%b%b%bcontent-length: %d\r\ncontent-type: application/json\r\n\r\n%b"


class Replies:
    """Batches the answers of one event loop iteration: one journal write, and then all their replies."""

    def __init__(self, worker: WorkerState) -> None:
        self.worker = worker
        self._waiting: list[tuple[FastPath, FastRoute, Answer, float, bool]] = []
        self._waiting_bytes = 0

    def add(
        self, connection: "FastPath", route: FastRoute, answer: Answer, began: float, keep_alive: bool
    ) -> None:
        if not self._waiting:
            connection.loop.call_soon(self.flush)
        self._waiting.append((connection, route, answer, began, keep_alive))
        self._waiting_bytes += len(answer.reply)
        # One iteration can read megabytes of pipelined requests, and only a write triggers backpressure.
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return
        recorder, counters = self.worker.recorder, self.worker.counters
        hashes: list[int] = []
        bodies: list[bytes] = []
        for _, _, answer, _, _ in waiting:
            hashes += answer.hashes
            bodies += answer.bodies
        failure = recorder.append(hashes, bodies)
        counters.own[FAST_PATH_REQUESTS] += len(waiting)
        default_fields = waiting[0][0].default_fields()
        now = monotonic()
        for connection, route, answer, began, keep_alive in waiting:
            problem = recorder.count(route, answer, failure)
            status = route.status if problem is None else problem.status
            counters.observe(route.name, status, now - began)
            if (transport := connection.transport).is_closing():
                continue
            if problem is None:
                reply, fields = answer.reply, default_fields
                if answer.etag:
                    fields += b"etag: %b\r\ncache-control: no-cache\r\n" % answer.etag.encode()
                closing = b"" if keep_alive else b"connection: close\r\n"
                transport.write(_REPLY % (STATUS_LINE[status], fields, closing, len(reply), reply))
            else:
                connection.send_problem(problem, keep_alive)
            if not keep_alive:
                transport.close()


def shared_state(worker: WorkerState) -> dict[str, object]:
    """The state that a worker's connections share, through the app's lifespan."""
    return {"replies": Replies(worker), "head_cache": HeadCache(worker.access.accepted_heads)}


class FastPath(Connection):
    """Replies stay in request order. The fast path takes no request while the app has one from the same
    connection, and it flushes its replies before the app gets a request or the connection ends."""

    __slots__ = (
        "_answered",
        "_body_bytes",
        "_cache_misses",
        "_chunks",
        "_head_cache",
        "_keep_alive",
        "_last_is_answered",
        "_replies",
        "_route",
    )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._replies: Replies = self.app_state["replies"]
        self._head_cache: HeadCache = self.app_state["head_cache"]
        self._route: FastRoute | None = None
        self._cache_misses, self._last_is_answered = 0, False

    def data_received(self, data: bytes) -> None:
        """A whole request with a known head needs neither this connection's parser nor the checks."""
        if self._last_is_answered:
            return
        if (
            self._cache_misses >= _MAX_CACHE_MISSES
            or self._receiving
            or len(data) > MAX_BODY_BYTES
            or (self._uvicorn_is_set_up and (self._unanswered or self.timeout_keep_alive_task is not None))
        ):
            Connection.data_received(self, data)
            return
        if found := self._head_cache.look_up(data):
            (route, keep_alive), body = found
            self._since, self._cache_misses = monotonic(), 0
            if self._answer(route, body, keep_alive):
                return
        # A caller that always misses, as one does that offers an upgrade, soon stops paying for the cache.
        self._cache_misses += 1
        self._answered: FastRoute | None = None
        Connection.data_received(self, data)
        if self._answered is not None:
            self._head_cache.add(data, (self._answered, self._keep_alive))

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return  # `Connection` declines the offer, and parses the request again.
        route = _ROUTES.get(self._target) or ofrep.fast_route(self._target)
        if route is not None and not self._unanswered and self._is_eligible():
            self._route, self._body_bytes = route, 0
            self._chunks: list[bytes] = []
        else:
            self._pass_to_app()

    def on_body(self, body: bytes) -> None:
        if self._route is None:
            super().on_body(body)
            return
        self._bytes_outside_body = 0
        self._chunks.append(body)
        self._body_bytes += len(body)
        if self._body_bytes > MAX_BODY_BYTES:
            self._pass_to_app(self._chunks)

    def on_message_complete(self) -> None:
        if (route := self._route) is not None:
            # A trailer can close the connection too.
            self._keep_alive: bool = self._keep_alive and self.parser.should_keep_alive()
            if self._answer(route, b"".join(self._chunks), self._keep_alive):
                self._route, self._answered, self._receiving = None, route, False
                return
            self._pass_to_app(self._chunks)
        super().on_message_complete()

    def eof_received(self) -> None:
        self._replies.flush()

    def shutdown(self) -> None:
        self._replies.flush()
        super().shutdown()

    def close_with(self, problem: HttpProblem) -> None:
        self._replies.flush()
        super().close_with(problem)

    def _is_eligible(self) -> bool:
        parser, headers = self.parser, dict(self._fields)
        self._keep_alive = parser.should_keep_alive()
        if (
            parser.get_method() != b"POST"
            # uvicorn lets no HTTP/1.0 connection keep alive. The version is slow to get, so it comes last.
            or (b"connection" in headers and self._keep_alive and parser.get_http_version() != "1.1")
            or not _SPECIAL_HEADERS.isdisjoint(headers)
            # The parser has made sure that this is a number.
            or int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES
        ):
            return False
        try:
            self._replies.worker.access.check_caller(headers)
        except HttpProblem:
            return False
        return True

    def _answer(self, route: FastRoute, body: bytes, keep_alive: bool) -> bool:
        snapshot = self._replies.worker.current.snapshot
        # The app handles backpressure, and adds "Connection: close" during shutdown.
        if snapshot is None or (self._uvicorn_is_set_up and (self.flow.write_paused or not self.deadline)):
            return False
        try:
            answer = route.handle(snapshot, body, time_ns() // 1_000_000)
        except Exception:
            return False  # Handlers are pure, so the app can call it again and report the error.
        self._replies.add(self, route, answer, self._since, keep_alive)
        self._last_is_answered = not keep_alive
        return True

    def _pass_to_app(self, chunks: Sequence[bytes] = ()) -> None:
        self._route = None
        self._replies.flush()
        super().on_headers_complete()
        if chunks:
            super().on_body(b"".join(chunks))
