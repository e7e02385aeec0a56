"""What the dashboard signs by HMAC with the admin token: sign-in codes, and the hashes and keys of sessions.

So a new admin token ends every code and every session.
"""

import hmac
import re
import secrets
import time
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from typing import Literal

Purpose = Literal["code", "flow"]
"""A code signs a browser in. A flow is one browser's attempt at single sign-on."""
LIFE_S = {"code": 10 * 60, "flow": 10 * 60, "session": 12 * 3600}

_TOKEN = re.compile(r"(([0-9]{1,12})\.[0-9a-f]{32}\.([0-9a-f]*))\.([\w-]+)", re.ASCII)


@dataclass(frozen=True, repr=False)
class SessionTokens:
    token: str

    def issue(self, purpose: Purpose, now_s: float, token_hash: str = "") -> str:
        """A code stands for the named token with that hash, or else for the admin token."""
        claim = f"{int(now_s) + LIFE_S[purpose]}.{secrets.token_hex(16)}.{token_hash}"
        return f"{claim}.{self.sign(purpose, claim)}"

    def read(self, purpose: Purpose, text: str, now_s: float) -> str | None:
        """The `token_hash` that it was issued with, or None if it is forged or has expired."""
        match = _TOKEN.fullmatch(text)
        if match and _same(match[4], self.sign(purpose, match[1])) and now_s < int(match[2]):
            return match[3]
        return None

    def new_session(self) -> str:
        """The cookie's value. It is signed, so that a node knows a forged one without asking the store."""
        secret = secrets.token_hex(32)
        return f"{secret}.{self.sign('session', secret)}"

    def is_session(self, text: str) -> bool:
        secret, _, signature = text.partition(".")
        return _same(signature, self.sign("session", secret))

    def write_key(self, session: str) -> str:
        """The CSRF token that a write needs besides the session.

        A browser sends a cookie to every port of its host, so any other server there learns the session.
        This key is kept in the page's storage, which belongs to one port, and is sent only at sign-in.
        """
        return self.sign("write", session)

    def may_write(self, session: str, key: str) -> bool:
        return _same(key, self.write_key(session))

    def sign(self, purpose: str, claim: str) -> str:
        message = f"evenhand:{purpose}:{claim}".encode(errors="replace")
        return urlsafe_b64encode(hmac.digest(self.token.encode(), message, "sha256")).decode().rstrip("=")


def sign_in_link(url: str, code: str) -> str:
    """The code is in the URL's fragment, which browsers send neither to the server nor in a Referer."""
    return f"{url.rstrip('/')}/#code={code}"


def fresh_link(url: str, token: str) -> str:
    return sign_in_link(url, SessionTokens(token).issue("code", time.time()))


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
