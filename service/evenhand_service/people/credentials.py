"""Named tokens and dashboard sessions. Only hashes of their secrets are stored.

A credential is valid while its record is present and its revocation is not. Neither is ever changed, so
merging any two copies keeps every valid credential and revives none.
"""

import hashlib
import logging
import secrets
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError, field_validator

from evenhand.durations import DAY_MS
from evenhand_service.people.principal import Principal
from evenhand_service.people.replicated_set import ReplicatedSet
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import NewerFormat, require_format
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

FORMAT = 1
KIND = "credentials"
TOKEN_PREFIX = "evh_"
POLL_S = 0.25
_REVOKED = ".revoked"
_SESSION = "session-"
_KEEP_SESSIONS_MS = DAY_MS
"""After they expire, so that nodes whose clocks differ agree that they have."""

Status = Literal["active", "expired", "revoked"]


class Credential(BaseModel, frozen=True):
    format: int = FORMAT
    kind: Literal["token", "session"]
    hash: str
    principal: Principal
    created_ms: int
    created_by: str = ""
    expires_ms: int | None = None
    token_hash: str | None = None
    """The named token that a session was opened with. The session ends with it."""
    state: str | None = None
    """The OpenID Connect `state` that a session was opened with, which no other may use."""

    @property
    def key(self) -> str:
        return self.hash if self.kind == "token" else f"{_SESSION}{self.expires_ms}-{self.hash}"

    def has_expired(self) -> bool:
        return self.expires_ms is not None and now_ms() >= self.expires_ms

    @field_validator("format")
    @classmethod
    def _is_readable(cls, number: int) -> int:
        require_format("A token or session", number, FORMAT)
        return number


def new_token() -> str:
    return TOKEN_PREFIX + secrets.token_urlsafe(32)


def hash_of(secret: bytes) -> str:
    """The secrets are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class Credentials:
    """`find`, `status` and `all` answer from memory. The other methods block."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._records = ReplicatedSet(settings, store, KIND, _is_obsolete)
        self._lock = threading.Lock()
        self._parsed_keys: frozenset[str] = frozenset()
        self._by_hash: dict[str, Credential] = {}
        self.polls = 0
        """How many calls of `poll` have ended."""
        self._parse()

    def find(self, hash: str) -> Credential | None:
        return self._by_hash.get(hash)

    def all(self) -> list[Credential]:
        return sorted(self._by_hash.values(), key=lambda each: each.created_ms)

    def status(self, credential: Credential) -> Status:
        if credential.key + _REVOKED in self._records.keys:
            return "revoked"
        if credential.has_expired():
            return "expired"
        if credential.token_hash is not None:
            return self.status(token) if (token := self.find(credential.token_hash)) else "revoked"
        return "active"

    def add(self, credential: Credential) -> None:
        try:
            self._records.add({credential.key: credential.model_dump_json().encode()})
        finally:
            self._parse()

    def revoke(self, credentials: Iterable[Credential]) -> None:
        """A revocation is read from its key alone, so no damage to its record can undo it."""
        self._records.add({each.key + _REVOKED: b'{"format":%d}' % FORMAT for each in credentials})

    def poll(self) -> None:
        try:
            self._records.refresh()
        finally:
            self._parse()
            self.polls += 1

    def confirm(self) -> None:
        """Catch up with every change that was made before this call, or raise `StoreUnavailable`."""
        self._records.confirm()
        self._parse()

    def _parse(self) -> None:
        with self._lock:
            if (keys := self._records.keys) is self._parsed_keys:
                return
            by_hash = {hash: each for hash, each in self._by_hash.items() if each.key in keys}
            for key in keys - self._parsed_keys:
                if not key.endswith(_REVOKED):
                    try:
                        credential = Credential.model_validate_json(self._records.read(key) or b"")
                        by_hash[credential.hash] = credential
                    except (ValidationError, NewerFormat) as error:
                        log.error("The credential %s cannot be read, so it is refused: %s", key, error)
            self._by_hash, self._parsed_keys = by_hash, keys


def is_lasting(key: str) -> bool:
    """A backup holds the tokens and their revocations, but no sessions."""
    return not key.startswith(_SESSION)


def valid_names(records: Mapping[str, str]) -> list[str]:
    """The names of those tokens among the records that are neither revoked nor expired."""
    names = set()
    for key, record in records.items():
        with suppress(ValidationError, NewerFormat):
            token = Credential.model_validate_json(record)
            if key + _REVOKED not in records and not token.has_expired():
                names.add(token.principal.name)
    return sorted(names)


def _is_obsolete(key: str) -> bool:
    expires = key.removeprefix(_SESSION).partition("-")[0]
    return key.startswith(_SESSION) and expires.isdigit() and int(expires) + _KEEP_SESSIONS_MS < now_ms()
