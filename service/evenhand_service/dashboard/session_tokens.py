"""The dashboard's sign-in codes and session tokens: expiry times, signed by HMAC with the admin token.

Nothing is stored, so any node accepts them even while the store is down. A new admin token revokes them all.
"""

import hmac
import re
import secrets
import time
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from typing import Literal

Purpose = Literal["code", "session"]
LIFE_S: dict[Purpose, int] = {"code": 10 * 60, "session": 12 * 3600}

_TOKEN = re.compile(r"(([0-9]{1,12})\.[0-9a-f]{8})\.([\w-]+)", re.ASCII)


@dataclass(frozen=True, repr=False)
class SessionTokens:
    token: str

    def issue(self, purpose: Purpose, now_s: float) -> str:
        claim = f"{int(now_s) + LIFE_S[purpose]}.{secrets.token_hex(4)}"
        return f"{claim}.{self._sign(purpose, claim)}"

    def accepts(self, purpose: Purpose, text: str, now_s: float) -> bool:
        if not (match := _TOKEN.fullmatch(text)):
            return False
        return _same(match[3], self._sign(purpose, match[1])) and now_s < int(match[2])

    def may_sign_in(self, secret: str, now_s: float) -> bool:
        """Whether this signs in: a fresh code, or the token itself."""
        return self.accepts("code", secret, now_s) or _same(secret, self.token)

    def write_key(self, session: str) -> str:
        """The CSRF token that a write needs besides the session.

        A browser sends a cookie to every port of its host, so any other server there learns the session.
        This key is kept in the page's storage, which belongs to one port, and no page ever holds it.
        """
        return self._sign("write", session)

    def may_write(self, session: str, key: str) -> bool:
        return _same(key, self.write_key(session))

    def _sign(self, purpose: str, claim: str) -> str:
        digest = hmac.digest(self.token.encode(), f"evenhand:{purpose}:{claim}".encode(), "sha256")
        return urlsafe_b64encode(digest[:18]).decode()


def sign_in_link(url: str, code: str) -> str:
    """The code is in the URL's fragment, which browsers send neither to the server nor in a Referer."""
    return f"{url.rstrip('/')}/#code={code}"


def fresh_link(url: str, token: str) -> str:
    return sign_in_link(url, SessionTokens(token).issue("code", time.time()))


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
