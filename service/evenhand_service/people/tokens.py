"""Creating, listing and revoking named tokens, for the API and the dashboard alike."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, StrictStr

from evenhand.config.fields import Duration, Model, Name, duration_ms
from evenhand.errors import InvalidInput, NotFound
from evenhand.formatting import show
from evenhand_service.people.audit import AuditLog
from evenhand_service.people.credentials import Credential, Credentials, Status, hash_of, new_token
from evenhand_service.people.principal import Principal, Role, is_reserved, same_name
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import StoreUnavailable

_Group = Annotated[StrictStr, Field(min_length=1, max_length=256)]


class TokenRequest(Model):
    name: Name
    role: Role
    groups: Annotated[tuple[_Group, ...], Field(max_length=100, description="For a layer's `owners`.")] = ()
    expires: Annotated[Duration | None, Field(description="Such as 90d. By default, never.")] = None


class TokenInfo(BaseModel):
    name: str
    role: Role
    groups: tuple[str, ...]
    status: Status
    created_ms: int
    created_by: str
    expires_ms: int | None


class NewToken(TokenInfo):
    token: str = Field(description="The secret. It is not stored, so it cannot be shown again.")


class Revoked(BaseModel):
    name: str
    tokens: int
    sessions: int


@dataclass(frozen=True)
class Tokens:
    credentials: Credentials
    audit: AuditLog

    def create(self, asked: TokenRequest, author: str) -> NewToken:
        if is_reserved(asked.name):
            raise InvalidInput(f"The history uses the name {asked.name} for Evenhand itself. Choose another.")
        if asked.expires and not duration_ms(asked.expires):
            raise InvalidInput("That token would expire at once. Give a longer time, such as 90d, or none.")
        if any(same_name(each.name, asked.name) and each.status == "active" for each in self.all()):
            raise InvalidInput(f"There is already a token {asked.name}. Revoke it, or choose another name.")
        secret, created_ms = new_token(), now_ms()
        credential = Credential(
            kind="token",
            hash=hash_of(secret.encode()),
            principal=Principal(name=asked.name, role=asked.role, groups=asked.groups),
            created_ms=created_ms,
            created_by=author,
            expires_ms=created_ms + duration_ms(asked.expires) if asked.expires else None,
        )
        groups = f" in {', '.join(asked.groups)}" if asked.groups else ""
        life = f"for {asked.expires}" if asked.expires else "with no expiry"
        self.audit.record(author, "token", "create", f"{asked.name}: {asked.role}{groups}, {life}")
        self.credentials.add(credential)
        return NewToken(**dict(self._info(credential)), token=secret)

    def all(self) -> list[TokenInfo]:
        self.credentials.confirm()
        return [self._info(each) for each in self.credentials.all() if each.kind == "token"]

    def revoke(self, name: str, author: str) -> Revoked:
        """Also ends the sessions of that name, so that someone who has left can be signed out."""
        with suppress(StoreUnavailable):
            self.credentials.confirm()
        named = [each for each in self.credentials.all() if same_name(each.principal.name, name)]
        if not named:
            self.credentials.confirm()
            raise NotFound(f"No token or session has the name {show(name)}. `evenhand token list` has them.")
        active = [each for each in named if self.credentials.status(each) == "active"]
        tokens = sum(each.kind == "token" for each in active)
        if active:
            self.audit.record(author, "token", "revoke", name if tokens else f"the sessions of {name}")
        try:
            # Expired ones too, which a node with a slow clock would still take.
            self.credentials.revoke(named)
        except StoreUnavailable as error:
            raise StoreUnavailable(
                f"{name} is revoked on this node only. The others will follow when the store is back. {error}"
            ) from error
        return Revoked(name=name, tokens=tokens, sessions=len(active) - tokens)

    def _info(self, credential: Credential) -> TokenInfo:
        who = credential.principal
        return TokenInfo(
            name=who.name,
            role=who.role,
            groups=who.groups,
            status=self.credentials.status(credential),
            created_ms=credential.created_ms,
            created_by=credential.created_by,
            expires_ms=credential.expires_ms,
        )
