"""Authentication and same-origin checks, for both the fast path and the FastAPI routes."""

import asyncio
from collections.abc import Mapping
from functools import lru_cache
from hmac import compare_digest
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from fastapi.concurrency import run_in_threadpool
from pydantic import SecretStr

from evenhand_service.api.errors import HttpProblem
from evenhand_service.people.credentials import POLL_S, TOKEN_PREFIX, Credential, Credentials, hash_of
from evenhand_service.people.principal import SHARED_ADMIN, SHARED_CALLER, Principal, Role, lacking_role
from evenhand_service.runtime.settings import Settings, is_loopback, variable
from evenhand_service.state.stores import StoreUnavailable

Headers = Mapping[bytes, bytes]
"""By lower-case name."""
CALLER_HEADERS = frozenset((b"authorization", b"host", b"origin", b"sec-fetch-site"))
"""All that `check_caller` reads."""
_PREFIX = TOKEN_PREFIX.encode()
_HOW = "Send it as `Authorization: Bearer ...`."
_HEADS_KEPT_S = 60.0
"""A header may name a unit, which may be erased."""


class Access:
    """Each check returns the principal, or raises the `HttpProblem` to answer with."""

    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self._api_key = _secret_bytes(settings.api_key)
        self._admin_token = _secret_bytes(settings.admin_token)
        self._usual_authorization = self._api_key and b"Bearer " + self._api_key
        self._credentials = credentials
        self._took_named_caller, self._heads_expire_at = False, monotonic() + _HEADS_KEPT_S
        self.accepted_heads: dict[Any, Any] = {}
        """The fast path's cache of request heads that have passed `check_caller`."""

    def check_caller(self, headers: Headers) -> Principal:
        """Answers from memory, so assignment goes on with the last known tokens while the store is down."""
        if b"origin" in headers or b"sec-fetch-site" in headers:
            check_same_origin(headers)
        # Most requests end here, without taking the header apart.
        if (usual := self._usual_authorization) and compare_digest(headers.get(b"authorization", b""), usual):
            return SHARED_CALLER
        secret = bearer_token(headers)
        if _matches(secret, self._api_key):
            return SHARED_CALLER
        if secret.startswith(_PREFIX) and not _matches(secret, self._admin_token):
            self._took_named_caller = True
            return require_role(self.active(self._credentials.find(hash_of(secret))), "caller")
        if self._api_key is not None:
            if _matches(secret, self._admin_token):
                require_role(SHARED_ADMIN, "caller")
            raise unauthorized(
                f"This route needs the API key ({variable('api_key')}) or a caller token. {_HOW}"
            )
        if not _is_loopback_host(headers.get(b"host", b"localhost")):
            # This stops DNS rebinding, where a page whose name resolves to 127.0.0.1 is same-origin.
            raise HttpProblem(
                403,
                "foreign_host",
                "Without an API key, the Host header must be localhost or a loopback address. "
                f"Set {variable('api_key')} to serve other names.",
            )
        return SHARED_CALLER

    def expire_heads(self) -> None:
        """Call it often, on the event loop. A cached head is not checked again, and a named token can end."""
        if self._took_named_caller or monotonic() >= self._heads_expire_at:
            self._took_named_caller, self._heads_expire_at = False, monotonic() + _HEADS_KEPT_S
            self.accepted_heads.clear()

    async def identify(self, secret: bytes) -> Principal:
        """Whoever holds this bearer token. A named one is confirmed with the store."""
        if _matches(secret, self._admin_token):
            return SHARED_ADMIN
        if _matches(secret, self._api_key):
            return SHARED_CALLER
        if not secret.startswith(_PREFIX):
            raise unauthorized(
                f"This route needs a token, or the admin token ({variable('admin_token')}). {_HOW}"
            )
        return self.active(await self.confirmed(hash_of(secret)))

    async def confirmed(self, hash: str) -> Credential | None:
        """Raises `StoreUnavailable`: a node that is cut off cannot know what has been revoked."""
        credential = await self._known(hash)
        if credential and self._credentials.status(credential) == "active":
            await run_in_threadpool(self._credentials.confirm)
        return credential

    async def wait_for_new_token(self, headers: Headers) -> None:
        """Lets a token that another worker has just created work at once."""
        secret = bearer_token(headers)
        if secret.startswith(_PREFIX) and not _matches(secret, self._api_key):
            await self._known(hash_of(secret))

    def active(self, credential: Credential | None) -> Principal:
        if credential is None:
            raise unauthorized("This server has no such token.")
        if (status := self._credentials.status(credential)) != "active":
            ended = "has expired" if status == "expired" else "was revoked"
            raise unauthorized(f"The token {credential.principal.name} {ended}. Ask an admin for a new one.")
        return credential.principal

    async def may_scrape_results(self, headers: Headers) -> bool:
        """Per-arm results are open to viewers, and to local callers of a server that has no API key."""
        if self._api_key is None and _is_loopback_host(headers.get(b"host", b"localhost")):
            return True
        try:
            return (await self.identify(bearer_token(headers))).has("viewer")
        except (HttpProblem, StoreUnavailable):
            return False

    async def _known(self, hash: str) -> Credential | None:
        """Waits for a whole poll, so that a flood of unknown secrets puts no load on the store."""
        polls, deadline = self._credentials.polls + 2, monotonic() + 3 * POLL_S
        while (found := self._credentials.find(hash)) is None:
            if self._credentials.polls >= polls or monotonic() > deadline:
                break
            await asyncio.sleep(POLL_S / 10)
        return found


def require_role(principal: Principal, role: Role) -> Principal:
    if reason := lacking_role(principal, role):
        raise HttpProblem(403, "forbidden", reason)
    return principal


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


def bearer_token(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _matches(given: bytes, secret: bytes | None) -> bool:
    return secret is not None and compare_digest(given, secret)


@lru_cache(maxsize=16)  # Saves 2 µs, an eighth of an assign request.
def _is_loopback_host(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header.decode()}").hostname or "")
    except ValueError:
        return False


def unauthorized(detail: str) -> HttpProblem:
    return HttpProblem(401, "unauthorized", detail, headers={"www-authenticate": "Bearer"})


def _secret_bytes(secret: SecretStr | None) -> bytes | None:
    return secret.get_secret_value().encode() if secret else None
