"""uvicorn's HTTP connection, with timeouts and size limits added.

No client can hold a connection or memory for ever by sending slowly, sending endless headers or not
reading. Only this file and `fast_path.py` depend on uvicorn's internals.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from evenhand_service.api.errors import MEDIA_TYPE, HttpProblem

MAX_HEAD_BYTES = 64 * 1024


class _Flow(FlowControl):
    """Keeps reading paused while pipelined requests wait. uvicorn would resume after every reply."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    timeout_s = 10.0
    """How long a request may take to arrive, and a client may go without reading its reply."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._receiving = False
        self._with_app = False
        self._since = monotonic()
        self._bytes_outside_body = 0
        self._unsent_bytes = 0
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._fatal_error: HttpProblem | None = None
        self._check_timeouts()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._unanswered:
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task is not None:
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
        self._fields = []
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
        self._unanswered.popleft()
        if self._fatal_error is not None:
            self.close_with(self._fatal_error)
        super().on_response_complete()

    def shutdown(self) -> None:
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
            self._fatal_error.headers["connection"] = "close"
            self.send_problem(self._fatal_error)
        for cycle in self._unanswered:
            cycle.disconnected = True
        self.transport.close()

    def send_problem(self, problem: HttpProblem) -> None:
        fields = {**problem.headers, "content-length": len(problem.body), "content-type": MEDIA_TYPE}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()
        self.transport.write(
            STATUS_LINE[problem.status] + self.default_fields() + head + b"\r\n" + problem.body
        )

    def default_fields(self) -> bytes:
        return b"".join([b"%b: %b\r\n" % field for field in self.server_state.default_headers])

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
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        fields = b"".join(b"%b: %b\r\n" % field for field in self._fields if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, fields)

    def _check_timeouts(self) -> None:
        """Runs periodically, because one timer for each connection costs less than one for each request."""
        self._timer: asyncio.TimerHandle = self.loop.call_later(self.timeout_s / 5, self._check_timeouts)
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
        elif waited_s > self.timeout_keep_alive:
            self.transport.close()
