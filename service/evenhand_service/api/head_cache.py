"""Remembers the request heads (a request line and headers) that the fast path has accepted.

A head that comes again byte for byte is not parsed. One that differs in values that nothing checks, such as a
trace's id, is parsed by llhttp with built-in methods as its callbacks, since calls into Python cost the most.
"""

from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import httptools

from evenhand_service.api.access import CALLER_HEADERS
from evenhand_service.api.handlers import FastRoute

Accepted = tuple[FastRoute, bool]
"""The route, and whether the connection stays open."""

_MAX_ENTRIES = 2048
_MAX_HEAD_BYTES = 2048
_REQUEST_LINE = b""
_CHECKED = CALLER_HEADERS | {_REQUEST_LINE, b"connection", b"proxy-connection", b"content-length"}
"""With the length among them, the first head of each length is added, and may come again byte for byte."""
_BLANK_LINE = b"\r\n\r\n"
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_BEGIN, _END = object(), object()


class HeadCache:
    """It belongs to one event loop. A lookup uses a keyed hash, so its timing says nothing of the API key."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        """`entries` may be emptied at any time.

        Its keys are whole heads, headers' names, and the checked headers' values with their getter.
        """
        self._entries = entries
        self._headers: dict[bytes, bytes] = {}
        self._parts: list[Any] = []
        self._start_parser()

    def look_up(self, data: bytes) -> tuple[Accepted, bytes] | None:
        """With the body, if the data is exactly one request and its head is known."""
        head, _, rest = data.partition(_BLANK_LINE)
        entries = self._entries
        if (found := entries.get(head)) and found[1] == len(rest):
            return found[0], rest
        if rest and (parsed := self._parse(data, head, rest)):
            headers, body = parsed
            checked = entries.get(tuple(headers))
            if checked and (accepted := entries.get((checked, checked(headers)))):
                return accepted, body
        return None

    def add(self, data: bytes, accepted: Accepted) -> None:
        """Does nothing unless the data is exactly one request."""
        head, _, rest = data.partition(_BLANK_LINE)
        if not head.startswith(b"POST ") or len(head) > _MAX_HEAD_BYTES:
            return
        if parsed := self._parse(data, head, rest):
            headers, body = parsed
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries.clear()
            # One name in two spellings keeps both of its values.
            getter = itemgetter(*(name for name in headers if name.lower() in _CHECKED))
            checked = self._entries.setdefault(tuple(headers), getter)
            self._entries[checked, checked(headers)] = accepted
            if rest == body:
                self._entries[head] = accepted, len(rest)

    def _parse(self, data: bytes, head: bytes, rest: bytes) -> tuple[dict[bytes, bytes], bytes] | None:
        """The headers and the body, if the data is one whole request, with no repeated header or trailer."""
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parts.clear()
        if len(self._parts) != 3 or self._parts[2] is not _END:
            self._start_parser()
            return None
        headers, body = self._headers.copy(), self._parts[1]
        self._headers.clear()
        self._parts.clear()
        if head.count(b"\n") != len(headers) or not (len(rest) == len(body) or rest.endswith(_LAST_CHUNK)):
            return None
        headers[_REQUEST_LINE] = head.partition(b"\r")[0]
        return headers, body

    def _start_parser(self) -> None:
        self._headers.clear()
        self._parts.clear()
        callbacks = SimpleNamespace(
            on_message_begin=partial(self._parts.append, _BEGIN),
            on_header=self._headers.setdefault,
            on_body=self._parts.append,
            on_message_complete=partial(self._parts.append, _END),
        )
        parser = httptools.HttpRequestParser(callbacks)
        # It serves every connection, so it must go on after a request that closes its own.
        parser.set_dangerous_leniencies(lenient_keep_alive=True)
        self._feed = parser.feed_data
