"""uvicorn's HTTP connection, with timeouts and size limits added.

No client can hold a connection or memory for ever by sending slowly, sending endless headers or not
reading. Only this file and `fast_path.py` depend on uvicorn's internals.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from evenhand_service.api.errors import MEDIA_TYPE, HttpProblem

MAX_HEAD_BYTES = 64 * 1024
_TIMER = "timeout_timer"


class _Flow(FlowControl):
    """Keeps reading paused while pipelined requests wait. uvicorn would resume after every reply."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """uvicorn's own set-up takes longer than an assignment, so it waits until a request needs the app."""

    # With slots, reading these stays fast however many attributes uvicorn adds.
    __slots__ = (
        "_bytes_outside_body",
        "_fatal_error",
        "_fields",
        "_receiving",
        "_since",
        "_target",
        "_unanswered",
        "_unsent_bytes",
        "_uvicorn_is_set_up",
        "_with_app",
        "app_state",
        "config",
        "loop",
        "parser",
        "server_state",
        "transport",
    )
    timeout_s = 10.0
    """How long a request may take to arrive, and a client may go without reading its reply."""

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.config, self.server_state, self.app_state = config, server_state, app_state
        self.loop = _loop or asyncio.get_running_loop()
        self._start_parser()
        self._uvicorn_is_set_up = self._receiving = self._with_app = False
        self._bytes_outside_body = self._unsent_bytes = 0
        self._since = monotonic()
        self._unanswered: list[RequestResponseCycle] = []
        self._fatal_error: HttpProblem | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self.server_state.connections.add(self)
        if _TIMER not in self.app_state:
            _check_timeouts(self.loop, self.server_state, self.app_state, self.timeout_s / 5)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._uvicorn_is_set_up:
            for cycle in self._unanswered:
                cycle.disconnected = True
            super().connection_lost(exc)
        else:
            self.server_state.connections.discard(self)
            del self.parser  # It refers to this object, which would otherwise wait for a garbage collection.

    def pause_writing(self) -> None:
        self._set_up_uvicorn()
        super().pause_writing()

    def data_received(self, data: bytes) -> None:
        if self._uvicorn_is_set_up:
            self._unset_keepalive_if_required()
        self._bytes_outside_body += len(data)
        while data and self._fatal_error is None:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self.close_with(HttpProblem(400, "malformed_http", "The request is not valid HTTP/1.1."))
        if self._bytes_outside_body > MAX_HEAD_BYTES:
            self.close_with(
                HttpProblem(431, "headers_too_large", f"Headers may take {MAX_HEAD_BYTES} bytes. Send fewer.")
            )

    def on_message_begin(self) -> None:
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._receiving = True
        self._with_app = False
        self._since = monotonic()
        self._bytes_outside_body = 0

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        """Give the request to the ASGI app."""
        if self.parser.should_upgrade():
            return
        self._set_up_uvicorn()
        super().on_message_begin()
        super().on_url(self._target)
        for name, value in self._fields:
            super().on_header(name, value)
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._with_app = True

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving = False
        if self._with_app:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.pop(0)
        if self._fatal_error is not None:
            self.close_with(self._fatal_error)
        super().on_response_complete()

    def shutdown(self) -> None:
        self._set_up_uvicorn()
        if self._receiving and not self._with_app:
            # A partly received request is still answered. The past deadline adds "Connection: close".
            self.deadline = 0
        else:
            super().shutdown()

    def close_with(self, problem: HttpProblem) -> None:
        """Send this error and close the connection, once the earlier requests have been answered."""
        self._fatal_error = self._fatal_error or problem
        if self._is_reply_pending() or self.transport.is_closing():
            return
        if not (self._receiving and self._with_app and self.cycle.response_started):
            self.send_problem(self._fatal_error, keep_alive=False)
        for cycle in self._unanswered:
            cycle.disconnected = True
        self.transport.close()

    def send_problem(self, problem: HttpProblem, keep_alive: bool) -> None:
        fields = {**problem.headers, "content-length": len(problem.body), "content-type": MEDIA_TYPE}
        if not keep_alive:
            fields["connection"] = "close"
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()
        self.transport.write(
            STATUS_LINE[problem.status] + self.default_fields() + head + b"\r\n" + problem.body
        )

    def default_fields(self) -> bytes:
        return b"".join([b"%b: %b\r\n" % field for field in self.server_state.default_headers])

    def _start_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _set_up_uvicorn(self) -> None:
        if not self._uvicorn_is_set_up:
            self._uvicorn_is_set_up = True
            parser, transport = self.parser, self.transport
            super().__init__(self.config, self.server_state, self.app_state, self.loop)
            super().connection_made(transport)
            self.parser, self.flow = parser, _Flow(transport, self.pipeline)

    def _is_reply_pending(self) -> bool:
        """Whether a request that has wholly arrived awaits its reply."""
        return bool(self._unanswered) and not self._unanswered[0].more_body

    def _decline_upgrade(self) -> bytes:
        """The request's head without its offer to upgrade, for a new parser.

        Java's client offers HTTP/2 with every request, and the parser would then skip the body.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.close_with(
                HttpProblem(400, "malformed_http", "Evenhand is not a proxy, and takes no CONNECT.")
            )
        self._start_parser()
        fields = b"".join(b"%b: %b\r\n" % field for field in self._fields if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, fields)

    def check_timeouts(self) -> None:
        unsent_bytes, waited_s = self.transport.get_write_buffer_size(), monotonic() - self._since
        if unsent_bytes != self._unsent_bytes or (self._is_reply_pending() and not unsent_bytes):
            self._unsent_bytes, self._since = unsent_bytes, monotonic()
        elif unsent_bytes:
            if waited_s > self.timeout_s:
                self.transport.abort()
        elif self._receiving:
            if waited_s > self.timeout_s:
                detail = (
                    f"The request did not arrive within {self.timeout_s:g} s. Send it faster, or in parts."
                )
                self.close_with(HttpProblem(408, "too_slow", detail))
        elif waited_s > self.config.timeout_keep_alive:
            self.transport.close()


def _check_timeouts(
    loop: asyncio.AbstractEventLoop, server: ServerState, shared: dict[str, Any], interval_s: float
) -> None:
    """One timer serves all connections, and runs while there are any."""
    if not server.connections:
        del shared[_TIMER]
        return
    shared[_TIMER] = loop.call_later(interval_s, _check_timeouts, loop, server, shared, interval_s)
    for connection in list(server.connections):
        cast(Connection, connection).check_timeouts()
