"""The protocol lane: plain requests to the hot routes, answered without ASGI.

The lane calls the same handlers as the routes do, and needs no scope or task. It takes only what it
is sure of. Everything else, and every error, goes on to the app, which is complete without it.
"""

import asyncio
from time import monotonic, time_ns

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from evenhand_service.api import ofrep
from evenhand_service.api.connection import Connection
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.handlers import FAST_ROUTES, Answer, FastRoute
from evenhand_service.api.worker_state import WorkerState

MAX_BODY_BYTES = 64 * 1024
_MAX_WAITING_BYTES = 256 * 1024
_MAX_HEADS = 1024
_MAX_HEAD_BYTES = 2048
_SPECIAL_HEADERS = frozenset((b"expect", b"upgrade", b"content-encoding"))
_ROUTES = {route.path.encode(): route for route in FAST_ROUTES}
_REPLY = b"%b%bcontent-length: %d\r\ncontent-type: application/json\r\n\r\n%b"


class Replies:
    """The answers of one turn of the event loop: one journal write for them all, and then their replies."""

    def __init__(self, runtime: WorkerState) -> None:
        self.runtime = runtime
        self._waiting: list[tuple[FastPath, FastRoute, Answer, float]] = []
        self._waiting_bytes = 0

    def add(self, lane: "FastPath", route: FastRoute, answer: Answer, began: float) -> None:
        if not self._waiting:
            lane.loop.call_soon(self.flush)
        self._waiting.append((lane, route, answer, began))
        self._waiting_bytes += len(answer.reply)
        # One turn can read megabytes of pipelined requests, and only a write finds out that nobody reads.
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return
        recorder, observe = self.runtime.recorder, self.runtime.counters.observe
        hashes: list[int] = []
        bodies: list[bytes] = []
        for _, _, answer, _ in waiting:
            hashes += answer.hashes
            bodies += answer.bodies
        failure = recorder.append(hashes, bodies)
        default_fields = waiting[0][0].default_fields()
        now = monotonic()
        for lane, route, answer, began in waiting:
            problem = recorder.settle(route, answer, failure)
            status = route.status if problem is None else problem.status
            observe(route.name, status, now - began)
            if lane.transport.is_closing():
                continue
            if problem is None:
                reply = answer.reply
                lane.transport.write(_REPLY % (STATUS_LINE[status], default_fields, len(reply), reply))
            else:
                lane.send_problem(problem)


def shared_state(runtime: WorkerState) -> dict[str, object]:
    """What a worker's lanes share. The app's lifespan hands it to them."""
    return {"replies": Replies(runtime), "plain_heads": {}}


class FastPath(Connection):
    """Replies keep their requests' order: the lane takes nothing while the app owes this connection a
    reply, and waiting replies are flushed before the app gets a request or the connection ends."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._replies: Replies = self.app_state["replies"]
        self._live, self._access = self._replies.runtime.live, self._replies.runtime.access
        self._plain_heads: dict[bytes, tuple[FastRoute, int]] = self.app_state["plain_heads"]
        self._route: FastRoute | None = None
        self._answered: FastRoute | None = None
        self._body = b""

    def data_received(self, data: bytes) -> None:
        """Clients repeat their heads byte for byte, so one that was parsed and found plain is remembered.

        Looking a head up takes a keyed hash of all of it, which tells nothing about the key inside.
        """
        if self._receiving or self._unanswered or self.timeout_keep_alive_task is not None:
            super().data_received(data)
            return
        head, _, body = data.partition(b"\r\n\r\n")
        known = self._plain_heads.get(head)
        if known is not None and known[1] == len(body):
            self._since = monotonic()
            if self._answer(known[0], body):
                return
        self._answered = None
        super().data_received(data)
        # Only if the data was one whole request, and no more, is its head's meaning certain.
        if self._answered is not None and not self._receiving and self._body == body:
            self._remember(head, self._answered)

    def on_headers_complete(self) -> None:
        route = _ROUTES.get(self._target) or ofrep.plain_route(self._target)
        if route is not None and not self._unanswered and self._is_plain():
            self._route, self._body = route, b""
        else:
            self._hand_over()

    def on_body(self, body: bytes) -> None:
        if self._route is None:
            super().on_body(body)
        else:
            self._bytes_outside_body = 0
            self._body += body

    def on_message_complete(self) -> None:
        route, self._route = self._route, None
        if route is not None:
            if self._answer(route, self._body):
                self._answered, self._receiving = route, False
                return
            self._hand_over()
            super().on_body(self._body)
        super().on_message_complete()

    def eof_received(self) -> None:
        self._replies.flush()

    def shutdown(self) -> None:
        self._replies.flush()
        super().shutdown()

    def refuse(self, problem: HttpProblem) -> None:
        self._replies.flush()
        super().refuse(problem)

    def _remember(self, head: bytes, route: FastRoute) -> None:
        if len(self._plain_heads) >= _MAX_HEADS:
            self._plain_heads.clear()
        if len(head) <= _MAX_HEAD_BYTES:
            self._plain_heads[head] = route, len(self._body)

    def _is_plain(self) -> bool:
        parser, headers = self.parser, dict(self._fields)
        if (
            parser.get_method() != b"POST"
            or not parser.should_keep_alive()
            # Only with this header can HTTP/1.0 keep alive, and asking for the version is slow.
            or (b"connection" in headers and parser.get_http_version() != "1.1")
            or not _SPECIAL_HEADERS.isdisjoint(headers)
            # The parser has made sure that this is a number, and that the body is not also chunked.
            or not 0 < int(headers.get(b"content-length", 0)) <= MAX_BODY_BYTES
        ):
            return False
        try:
            self._access.check_caller(headers)
        except HttpProblem:
            return False
        return True

    def _answer(self, route: FastRoute, body: bytes) -> bool:
        snapshot = self._live.snapshot
        # The app knows how to wait for a client that does not read, and how to say "close" in a drain.
        if snapshot is None or self.flow.write_paused or not self.deadline:
            return False
        try:
            answer = route.handle(snapshot, body, time_ns() // 1_000_000)
        except Exception:
            return False  # Handlers change nothing, so the app can call it again and explain what it raises.
        self._replies.add(self, route, answer, self._since)
        return True

    def _hand_over(self) -> None:
        self._replies.flush()
        super().on_headers_complete()
