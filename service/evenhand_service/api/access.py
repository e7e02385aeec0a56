"""Authentication and same-origin checks, for both the fast path and the FastAPI routes."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from hmac import compare_digest
from urllib.parse import urlsplit

from pydantic import SecretStr

from evenhand_service.api.errors import HttpProblem
from evenhand_service.runtime.settings import Settings, variable

Headers = Mapping[bytes, bytes]
"""By lower-case name."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    """Each check returns, or raises the `HttpProblem` to answer with."""

    def __init__(self, settings: Settings) -> None:
        self._api_key = _secret_bytes(settings.api_key)
        self._admin_token = _secret_bytes(settings.admin_token)

    def check_caller(self, headers: Headers) -> None:
        if b"origin" in headers or b"sec-fetch-site" in headers:
            check_same_origin(headers)
        if self._api_key is not None:
            if not _has_bearer_token(headers, self._api_key):
                raise _unauthorized("the API key", "api_key")
        elif not _is_loopback_host(headers.get(b"host", b"localhost")):
            # This stops DNS rebinding, where a page whose name resolves to 127.0.0.1 is same-origin.
            raise HttpProblem(
                403,
                "foreign_host",
                "Without an API key, the Host header must be localhost or a loopback address. "
                f"Set {variable('api_key')} to serve other names.",
            )

    def check_admin(self, headers: Headers) -> None:
        check_same_origin(headers)
        if not self.is_admin(headers):
            raise _unauthorized("the admin token", "admin_token")

    def is_admin(self, headers: Headers) -> bool:
        return _has_bearer_token(headers, self._admin_token)

    def may_scrape_results(self, headers: Headers) -> bool:
        """Per-arm results are open to the admin, and to local callers of a server that has no API key."""
        local = self._api_key is None and _is_loopback_host(headers.get(b"host", b"localhost"))
        return local or self.is_admin(headers)


def check_same_origin(headers: Headers) -> None:
    """Stops cross-site request forgery. Browsers send these headers with every request that can write."""
    origin = headers.get(b"origin")
    site = headers.get(b"sec-fetch-site")
    if site is not None:
        foreign = site not in (b"same-origin", b"none")
    else:
        foreign = origin is not None and origin.partition(b"://")[2] != headers.get(b"host")
    if foreign:
        raise HttpProblem(
            403,
            "foreign_origin",
            "Web pages on other origins may not call Evenhand. Call it from your server.",
        )


def _has_bearer_token(headers: Headers, secret: bytes | None) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return secret is not None and scheme.lower() == b"bearer" and compare_digest(token.strip(), secret)


@lru_cache(maxsize=16)  # Saves 2 µs, an eighth of an assign request.
def _is_loopback_host(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header.decode()}").hostname or "")
    except ValueError:
        return False


def _unauthorized(secret: str, setting: str) -> HttpProblem:
    detail = f"This route needs {secret} ({variable(setting)}). Send it as `Authorization: Bearer ...`."
    return HttpProblem(401, "unauthorized", detail, headers={"www-authenticate": "Bearer"})


def _secret_bytes(secret: SecretStr | None) -> bytes | None:
    return secret.get_secret_value().encode() if secret else None
