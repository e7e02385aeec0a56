"""Signing in and out."""

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel

from evenhand_service.api.dependencies import ADMIN, Service
from evenhand_service.dashboard.routes.common import (
    Form,
    PageRoute,
    cookie_name,
    session_tokens_of,
    signed_out,
)
from evenhand_service.dashboard.session_tokens import LIFE_S

router = APIRouter(route_class=PageRoute)
codes = APIRouter(tags=["Operations"], dependencies=[ADMIN])


class SignInCode(BaseModel):
    code: str


@codes.post("/v1/sign-in-code")
async def issue_code(runtime: Service) -> SignInCode:
    """For ten minutes, `/#code=CODE` signs a browser in to the dashboard."""
    return SignInCode(code=session_tokens_of(runtime).issue("code", time.time()))


@router.post("/sign-in")
async def sign_in(request: Request, runtime: Service, form: Form) -> Response:
    passes = session_tokens_of(runtime)
    if not passes.admits(form.get("secret", "").strip(), time.time()):
        raise signed_out()
    session = passes.issue("session", time.time())
    response = JSONResponse({"key": passes.write_key(session)})
    response.set_cookie(
        cookie_name(request),
        session,
        max_age=LIFE_S["session"],
        httponly=True,
        # Lax lets a link from a chat or an alert open a page. No page changes anything by being read.
        samesite="lax",
        # A proxy ends TLS, so only the browser knows the scheme.
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request, _: Form) -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(cookie_name(request), httponly=True)
    return response
