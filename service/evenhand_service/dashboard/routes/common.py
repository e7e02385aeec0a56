"""What all pages share: authentication, security headers, form parsing and error pages."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from string import punctuation
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic_core import Url

from evenhand.errors import InvalidInput
from evenhand_service.api.access import bearer_token, check_same_origin, require_role, unauthorized
from evenhand_service.api.dependencies import LeastRole, Worker, headers_of, read_up_to
from evenhand_service.api.errors import EXPECTED, HttpProblem, problem_of
from evenhand_service.api.routes.config import Editor
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.dashboard.rendering import render
from evenhand_service.dashboard.session_tokens import SessionTokens
from evenhand_service.people.credentials import hash_of
from evenhand_service.people.openid import role_of
from evenhand_service.people.owners import not_owned
from evenhand_service.people.principal import Principal, Role, lacking_role

_MAX_SIGN_IN_BYTES = 32_768
_MAX_FORM_BYTES = 2**20
_MAX_CONFIG_FORM_BYTES = 13 * 2**20
"""Enough for the largest config, percent-encoded."""
_MAX_FIELDS = 5000
_MAX_AUTHOR = 100
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    # With no-referrer, browsers would also hide the Origin header that writes are checked against.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


_request: ContextVar[Request] = ContextVar("request")


def page(template: str, code: int = 200, /, **context: object) -> Response:
    """Besides `context`, the template gets `principal`, `may` and `why_not`."""
    request = _request.get()
    worker: WorkerState = request.app.state.worker
    principal: Principal | None = getattr(request.state, "principal", None)

    def why_not(role: Role, layer: str | None = None) -> str:
        if principal is None:
            return "Sign in first."
        snapshot = worker.current.snapshot
        foreign = not_owned(principal, snapshot.version.config, layer) if snapshot and layer else ""
        return lacking_role(principal, role) or foreign

    shared = {"principal": principal, "why_not": why_not, "may": lambda *asked: not why_not(*asked)}
    return HTMLResponse(render(template, **shared | context), code)


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            _request.set(request)
            try:
                response = await handle(request)
            except EXPECTED as error:
                return problem_page(request, error)
            response.headers.update(_HEADERS)
            return response

        return handle_page


def problem_page(request: Request, error: Exception) -> Response:
    _request.set(request)
    problem = problem_of(request, error)
    if problem.status == 401:
        response = sign_in_page(request, 401, str(problem))
    else:
        response = page("problem", problem.status, problem=problem, reading=request.method == "GET")
    response.headers.update(problem.headers | _HEADERS)
    return response


def sign_in_page(request: Request, code: int, notice: str = "") -> Response:
    settings = request.app.state.worker.settings
    start = f"{settings.public_url}/sign-in/start" if settings.oidc_issuer else None
    return page("sign_in", code, notice=notice, single_sign_on=start)


async def _form(request: Request) -> dict[str, str]:
    """Every write depends on this, so every write gets the same-origin check."""
    check_same_origin(headers_of(request))
    limit_bytes = _MAX_CONFIG_FORM_BYTES if request.scope["route"].path == "/config" else _MAX_FORM_BYTES
    signed_in = hasattr(request.state, "principal")
    body = await read_up_to(request, limit_bytes if signed_in else _MAX_SIGN_IN_BYTES)
    if body.count(b"&") >= _MAX_FIELDS:
        raise InvalidInput(f"The form has over {_MAX_FIELDS:,} fields, so nothing was changed.")
    # `parse_qsl` takes 250 bytes of memory for each escape, which comes to a gigabyte for the largest config.
    query = Url(f"form:?{quote(body, safe=punctuation.replace('#', ''))}").query_params()
    return {name: text for name, text in query if text}


Form = Annotated[dict[str, str], Depends(_form)]


def tokens_of(worker: Worker) -> SessionTokens:
    if (token := worker.settings.admin_token) is None:
        raise signed_out()
    return SessionTokens(token.get_secret_value())


def cookie_name(request: Request) -> str:
    """Servers on one host share their cookies, so each port has its own name."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"evenhand_{port}" if port.isascii() and port.isdigit() else "evenhand"


def signed_out(detail: str = "") -> HttpProblem:
    return unauthorized(detail)


def session_of(request: Request, worker: WorkerState) -> str | None:
    """The session cookie, if this service issued it. It may have ended since."""
    session = request.cookies.get(cookie_name(request), "")
    return session if tokens_of(worker).is_session(session) else None


async def _identify(request: Request, worker: WorkerState) -> Principal:
    session = session_of(request, worker)
    if secret := bearer_token(headers_of(request)):
        # A proxy in front may add a bearer token of its own.
        with suppress(HttpProblem):
            principal = await worker.access.identify(secret)
            request.state.by_bearer = True
            return principal
    credential = await worker.access.confirmed(hash_of(session.encode())) if session else None
    if credential and worker.credentials.status(credential) == "active":
        if credential.state is None:
            return credential.principal
        # The groups are those at sign-in, but the role follows the settings as they are now.
        if role := role_of(worker.settings, credential.principal.groups):
            return credential.principal.model_copy(update={"role": role})
    if request.method != "GET":
        raise signed_out("You are signed out, so nothing was changed. Sign in, and then confirm it again.")
    raise signed_out("Your session has ended." if session else "")


class _SignedIn(LeastRole):
    role: Role

    def __init__(self, role: Role) -> None:
        self.role = role

    async def __call__(self, request: Request) -> None:
        if not hasattr(request.state, "principal"):
            request.state.principal = await _identify(request, request.app.state.worker)
        require_role(request.state.principal, self.role)


async def _has_write_key(request: Request, worker: Worker, form: Form) -> None:
    session = request.cookies.get(cookie_name(request), "")
    if not (hasattr(request.state, "by_bearer") or tokens_of(worker).may_write(session, form.get("key", ""))):
        raise signed_out("Nothing was changed. To make changes from this browser, sign in again.")


WRITES = [Depends(_SignedIn("editor")), Depends(_has_write_key)]
ADMIN_READS = [Depends(_SignedIn("admin"))]
ADMIN_WRITES = [*ADMIN_READS, Depends(_has_write_key)]


def authenticated_router() -> APIRouter:
    """Its pages need at least a viewer."""
    return APIRouter(route_class=PageRoute, dependencies=[Depends(_SignedIn("viewer"))])


def author_of(who: Principal, form: dict[str, str]) -> str:
    return who.author(form.get("author", "").strip()[:_MAX_AUTHOR])


def editor_of(worker: WorkerState, who: Principal, form: dict[str, str]) -> Editor:
    """It commits only if the config is still at the form's `version`."""
    return Editor(worker, who, author_of(who, form), if_match=f'"{form.get("version", "")}"')
