"""The relying party of OpenID Connect: the authorization code flow with PKCE, on Authlib."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from evenhand.formatting import show
from evenhand_service.people.principal import Principal, Role, is_reserved
from evenhand_service.runtime.settings import Settings, variable

CALLBACK_PATH = "/sign-in/callback"
_TIMEOUT_S = 5
_DISCOVERY_S = 300
_CLOCK_LEEWAY_S = 60
_MAX_NAME = 254


class SignInFailed(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, repr=False)
class Flow:
    """The secrets of one attempt to sign in."""

    state: str
    nonce: str
    code_verifier: str


def role_of(settings: Settings, groups: Collection[str]) -> Role | None:
    """The highest role that any of the groups has."""
    roles: tuple[Role, ...] = ("admin", "editor", "viewer")
    for role in roles:
        mapped = {name.strip() for name in getattr(settings, f"oidc_{role}_groups").split(",")} - {""}
        if "*" in mapped or not mapped.isdisjoint(groups):
            return role
    return None


def principal_of(settings: Settings, claims: Mapping[str, Any]) -> Principal:
    claim = settings.oidc_name_claim
    name = claims.get(claim)
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _MAX_NAME):
        raise SignInFailed(
            403,
            f"The provider sent no usable `{claim}` claim, so the history could not name you. An admin "
            f"should check {variable('oidc_scopes')} and {variable('oidc_name_claim')}.",
        )
    if is_reserved(name):
        raise SignInFailed(403, f"The history uses the name {name} for Evenhand itself. Use another account.")
    if claim == "email" and claims.get("email_verified") in (False, "false"):
        raise SignInFailed(403, f"The provider has not verified the address {name}. Verify it there first.")
    given = claims.get(settings.oidc_groups_claim)
    groups = tuple(each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str))
    if (role := role_of(settings, groups)) is None:
        found = f"Your groups are {', '.join(groups)}." if groups else "The provider named no groups for you."
        raise SignInFailed(
            403,
            f"You signed in as {name}, but you are in no group that has a role in Evenhand. {found} "
            "Ask an admin to add you to one.",
        )
    return Principal(name=name, role=role, groups=groups)


class RelyingParty:
    """Its calls block, and raise `SignInFailed`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._redirect_uri = f"{settings.public_url}{CALLBACK_PATH}"
        self._cached: Any = None
        self._cached_until = 0.0

    def authorization_url(self, flow: Flow) -> str:
        with self._errors():
            made = self._client().create_authorization_url(
                self._redirect_uri, state=flow.state, nonce=flow.nonce, code_verifier=flow.code_verifier
            )
        return str(made["url"])

    def finish(self, flow: Flow, code: str) -> Principal:
        settings = self._settings
        with self._errors():
            client = self._client()
            token = client.fetch_access_token(self._redirect_uri, code=code, code_verifier=flow.code_verifier)
            # Fetched every time, so that a new key works at once, and a withdrawn one does not.
            client.fetch_jwk_set(force=True)
            if (claims := client.parse_id_token(token, flow.nonce, leeway=_CLOCK_LEEWAY_S)) is None:
                raise SignInFailed(502, "The provider sent no ID token.")
            incomplete = {settings.oidc_name_claim, settings.oidc_groups_claim} - claims.keys()
            if incomplete and "userinfo_endpoint" in client.server_metadata:
                claims = {**client.userinfo(token={**token, "userinfo": claims}), **claims}
        return principal_of(settings, claims)

    def _client(self) -> Any:
        """Authlib is imported late, so that a worker that signs nobody in does not hold it."""
        from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
        from authlib.integrations.httpx_client import OAuth2Client

        class Client(OAuth2Mixin, OpenIDMixin, BaseApp):
            client_cls = OAuth2Client

        if time.monotonic() > self._cached_until:
            settings, issuer = self._settings, self._settings.oidc_issuer or ""
            secret = settings.oidc_client_secret
            client = Client(
                FrameworkIntegration("evenhand"),
                client_id=settings.oidc_client_id,
                client_secret=secret.get_secret_value() if secret else None,
                server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
                client_kwargs={
                    "scope": settings.oidc_scopes,
                    "code_challenge_method": "S256",
                    "timeout": _TIMEOUT_S,
                },
            )
            # Authlib checks a token's issuer against this one, and not at all if there is none.
            stated = client.load_server_metadata().get("issuer")
            if str(stated).rstrip("/") != issuer.rstrip("/"):
                raise SignInFailed(
                    502,
                    f"The provider at {issuer} says that its issuer is {show(stated)}. "
                    f"An admin should check {variable('oidc_issuer')}.",
                )
            self._cached, self._cached_until = client, time.monotonic() + _DISCOVERY_S
        return self._cached

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from authlib.common.errors import AuthlibBaseError
        from httpx2 import HTTPError
        from joserfc.errors import JoseError

        try:
            yield
        except (AuthlibBaseError, JoseError) as error:
            raise SignInFailed(
                401,
                f"The provider's answer was refused, so you are not signed in: {str(error).rstrip(': .')}. "
                "Try again, and tell an admin if it goes on.",
            ) from error
        except (HTTPError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise SignInFailed(
                502,
                f"The provider at {self._settings.oidc_issuer} cannot be reached, or does not answer as "
                f"OpenID Connect: {show(str(error) or type(error).__name__)}. A token still signs you in.",
            ) from error
