"""The options and the HTTP client of every command that talks to a running server."""

import getpass
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from evenhand.errors import InvalidInput
from evenhand.formatting import show

if TYPE_CHECKING:
    import httpx

_TIMEOUT_S = 60
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_WHICH_TOKEN = (
    "Set EVENHAND_TOKEN to a token of your own, or EVENHAND_ADMIN_TOKEN to the server's, "
    "or leave both unset and give a local server's --data-dir."
)

Url = Annotated[
    str | None,
    typer.Option(envvar="EVENHAND_URL", help="The server.", show_default="http://127.0.0.1:8000"),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        help="Where a local server keeps its admin token, unless a variable gives a token.",
        show_default=".evenhand",
    ),
]
Author = Annotated[
    str | None,
    typer.Option(
        envvar="EVENHAND_AUTHOR",
        help="Who the history names, as self-declared. A named token gives its own name.",
        show_default="your login",
    ),
]


class ErrorResponse(InvalidInput):
    """The server answered with an error, as RFC 9457 problem details."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(problem["detail"])
        self.problem = problem


def experiment_path(name: str, action: str) -> str:
    from evenhand.config.fields import is_name

    if not is_name(name):
        raise InvalidInput(f"{show(name)} is not an experiment's name. Give it as the config spells it.")
    return f"/v1/experiments/{name}/{action}"


class Admin:
    def __init__(self, url: str | None, data_dir: Path | None, author: str | None = None) -> None:
        from evenhand_service.runtime.settings import Settings

        settings = Settings.load(data_dir=data_dir)
        self._url = _parsed(url or f"http://127.0.0.1:{settings.port}")
        self._local = self._url.host in _LOOPBACK
        self._headers = {b"evenhand-author": quote(author or login(), errors="replace").encode()}
        self._named = settings.token is not None
        if settings.token:
            self._headers[b"authorization"] = f"Bearer {settings.token.get_secret_value()}".encode()
            self._unauthorized = "does not take the token in EVENHAND_TOKEN"
        # A token that a local server generated is never sent to another machine.
        elif (self._local or settings.admin_token) and (token := settings.find_admin_token()):
            if not token.isprintable():
                raise InvalidInput("The admin token holds a line break or a control character. Remove it.")
            self._headers[b"authorization"] = f"Bearer {token.strip()}".encode()
            source = "EVENHAND_ADMIN_TOKEN" if settings.admin_token else settings.admin_token_path
            self._unauthorized = f"does not take the admin token in {source}"
        else:
            searched = f", and there is no {settings.admin_token_path}" if self._local else ""
            self._unauthorized = f"needs its admin token{searched}"

    @property
    def url(self) -> str:
        """Without any user name or password."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}"

    def call(
        self, method: str, path: str, *, headers: Mapping[str, str] | None = None, **request: Any
    ) -> Any:
        """Returns the reply's JSON. `request` takes httpx's `params`, `json` and `content`."""
        import httpx

        server = self._url.netloc.decode()
        try:
            with httpx.Client(
                base_url=self._url, headers=self._headers, timeout=_TIMEOUT_S, trust_env=not self._local
            ) as client:
                response = client.request(method, path, headers=headers, **request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise InvalidInput(
                f"Cannot reach {server}: {error}. Run `evenhand serve`, or give --url."
            ) from None
        except httpx.HTTPError as error:
            hint = "" if method == "GET" else " See `evenhand config history` for whether anything changed."
            raise InvalidInput(f"No full answer came from {server} ({type(error).__name__}).{hint}") from None
        kind = response.headers.get("content-type", "").partition(";")[0]
        if response.is_success and kind == "application/json":
            return response.json()
        if kind == "application/problem+json":
            if response.status_code == 401:
                advice = response.json()["detail"] if self._named else _WHICH_TOKEN
                raise InvalidInput(f"{server} {self._unauthorized}. {advice}")
            raise ErrorResponse(response.json())
        raise InvalidInput(
            f"{server} answered {response.status_code}, but not as Evenhand does. Check --url."
        )


def _parsed(text: str) -> "httpx.URL":
    import httpx

    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except httpx.InvalidURL:
        pass
    # The value is not repeated, as a URL may hold a password.
    raise InvalidInput("--url must look like http://HOST:PORT or https://HOST.")


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
