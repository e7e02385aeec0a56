"""Blocking HTTP requests to the server. The standard library's client uses the least CPU."""

import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

import orjson

from evenhand.errors import Unavailable
from evenhand.formatting import show

SOCKET_TIMEOUT_S = 5.0
"""The socket timeout. A request continues after its caller's deadline, so that the connection is kept."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes
    etag: str | None

    def error(self) -> Unavailable:
        with suppress(ValueError, LookupError, TypeError):
            detail = orjson.loads(self.body)["detail"]
            return Unavailable(f"the server answered {self.status}: {detail!r:.500}")
        return Unavailable(f"the server answered {self.status}")


class Endpoint:
    """The server's address and credentials, which are validated when the client is created."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if "@" in url or parts.query:
            raise ValueError("url must hold no credentials or query. Pass the key as api_key.")
        if parts.scheme not in ("http", "https") or not parts.hostname or not _is_token(url):
            raise ValueError(f"url must be like http://127.0.0.1:8000. Got {show(url)}.")
        if api_key and not _is_token(api_key):
            raise ValueError("api_key must be printable ASCII, with no space or line end. Strip it.")
        self.host, self.prefix = parts.hostname, parts.path.rstrip("/")
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.port = parts.port or (443 if self.tls else 80)
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"


class Connection:
    """A keep-alive connection, for use by one thread."""

    def __init__(self, endpoint: Endpoint, timeout_s: float = SOCKET_TIMEOUT_S) -> None:
        self._endpoint = endpoint
        self._http = (
            HTTPSConnection(endpoint.host, endpoint.port, timeout=timeout_s, context=endpoint.tls)
            if endpoint.tls
            else HTTPConnection(endpoint.host, endpoint.port, timeout=timeout_s)
        )

    def request(
        self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Raises `Unavailable`. A request may be sent twice, so it must be safe to repeat."""
        endpoint, reused = self._endpoint, self._http.sock is not None
        try:
            self._http.request(method, endpoint.prefix + path, body, {**endpoint.headers, **(headers or {})})
            response = self._http.getresponse()
            return Reply(response.status, response.read(), response.getheader("etag"))
        except (OSError, HTTPException, ValueError) as error:
            self.close()
            # The server may have closed the idle connection, so retry once on a new one.
            if reused and not isinstance(error, TimeoutError):
                return self.request(method, path, body, headers)
            raise Unavailable(f"{endpoint.host}:{endpoint.port} gave no answer: {error!r:.200}") from None

    def close(self) -> None:
        self._http.close()


def _is_token(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
