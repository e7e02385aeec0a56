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
_CHECKED = CALLER_HEADERS | {b"connection", b"proxy-connection", b"content-length"}
"""With the length among them, the first head of each length is added, and may come again byte for byte."""
_BLANK_LINE = b"\r\n\r\n"
_REQUEST_LINE = b""
_BEGIN, _END = object(), object()


class HeadCache:
    """It belongs to one event loop. A lookup uses a keyed hash, so its timing says nothing of the API key."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        """`entries` may be emptied at any time.

        Its keys are whole heads, headers' names, and the checked headers' values with their getter.
        """
        self._entries = entries
        self._headers: dict[bytes, bytes] = {}
        self._names: list[bytes] = []
        self._parts: list[Any] = []
        self._start_parser()

    def look_up(self, data: bytes) -> tuple[Accepted, bytes] | None:
        """With the body, if the data is exactly one request and its head is known."""
        head, _, rest = data.partition(_BLANK_LINE)
        entries = self._entries
        if (found := entries.get(head)) and found[1] == len(rest):
            return found[0], rest
        if (
            rest
            and (checked := entries.get(self._parse(data, head)))
            and (accepted := entries.get((checked, checked(self._headers))))
        ):
            return accepted, self._parts[1]
        return None

    def add(self, data: bytes, accepted: Accepted) -> None:
        """Does nothing unless the data is exactly one request."""
        head, _, rest = data.partition(_BLANK_LINE)
        if head.startswith(b"POST ") and len(head) <= _MAX_HEAD_BYTES and (names := self._parse(data, head)):
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries.clear()
            # One name in two spellings keeps both of its values.
            getter = itemgetter(_REQUEST_LINE, *(name for name in names if name.lower() in _CHECKED))
            checked = self._entries.setdefault(names, getter)
            self._entries[checked, checked(self._headers)] = accepted
            if rest == self._parts[1]:
                self._entries[head] = accepted, len(rest)

    def _parse(self, data: bytes, head: bytes) -> tuple[bytes, ...] | None:
        """The headers' names, if the data is one whole request that repeats none of them."""
        headers, names, parts = self._headers, self._names, self._parts
        headers.clear()
        names.clear()
        parts.clear()
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            parts.clear()
        if len(parts) != 3 or parts[2] is not _END:
            self._start_parser()
            return None
        headers[_REQUEST_LINE] = head.partition(b"\r")[0]
        return tuple(names) if head.count(b"\n") == len(names) else None

    def _start_parser(self) -> None:
        # A chunked body's trailers come as headers too. They neither replace a value nor add a name.
        callbacks = SimpleNamespace(
            on_message_begin=partial(self._parts.append, _BEGIN),
            on_header=self._headers.setdefault,
            on_headers_complete=partial(self._names.extend, self._headers),
            on_body=self._parts.append,
            on_message_complete=partial(self._parts.append, _END),
        )
        parser = httptools.HttpRequestParser(callbacks)
        # It serves every connection, so it must go on after a request that closes its own.
        parser.set_dangerous_leniencies(lenient_keep_alive=True)
        self._feed = parser.feed_data
