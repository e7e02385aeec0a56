"""What all pages share: authentication, security headers, form parsing and error pages."""

import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute

from evenhand_service.api.access import check_same_origin
from evenhand_service.api.dependencies import Worker, headers_of, read_up_to
from evenhand_service.api.errors import EXPECTED, HttpProblem, problem_of
from evenhand_service.dashboard.rendering import render
from evenhand_service.dashboard.session_tokens import SessionTokens

_MAX_FORM_BYTES = 32_768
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


def page(template: str, code: int = 200, /, **context: object) -> Response:
    return HTMLResponse(render(template, **context), code)


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                response = await handle(request)
            except EXPECTED as error:
                problem = problem_of(request, error)
                template = "sign_in" if problem.status == 401 else "problem"
                response = page(template, problem.status, problem=problem, reading=request.method == "GET")
                response.headers.update(problem.headers)
            response.headers.update(_HEADERS)
            return response

        return handle_page


async def _form(request: Request) -> dict[str, str]:
    """Every write depends on this, so every write gets the same-origin check."""
    check_same_origin(headers_of(request))
    body = await read_up_to(request, _MAX_FORM_BYTES)
    return dict(parse_qsl(body.decode(errors="replace")))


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
    return HttpProblem(401, "unauthorized", detail, headers={"www-authenticate": "Bearer"})


async def _may_read(request: Request, worker: Worker) -> None:
    session = request.cookies.get(cookie_name(request), "")
    if not (
        worker.access.is_admin(headers_of(request))
        or tokens_of(worker).accepts("session", session, time.time())
    ):
        raise signed_out()


async def _may_write(request: Request, worker: Worker, form: Form) -> None:
    session = request.cookies.get(cookie_name(request), "")
    if not (
        worker.access.is_admin(headers_of(request))
        or tokens_of(worker).may_write(session, form.get("key", ""))
    ):
        raise signed_out("Nothing was changed. To make changes from this browser, sign in again.")


WRITES = [Depends(_may_write)]


def authenticated_router() -> APIRouter:
    return APIRouter(route_class=PageRoute, dependencies=[Depends(_may_read)])
