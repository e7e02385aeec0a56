"""Signing in and out."""

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel

from evenhand_service.api.dependencies import ADMIN, Worker
from evenhand_service.dashboard.routes.common import Form, PageRoute, cookie_name, signed_out, tokens_of
from evenhand_service.dashboard.session_tokens import LIFE_S

router = APIRouter(route_class=PageRoute)
codes = APIRouter(tags=["Operations"], dependencies=[ADMIN])


class SignInCode(BaseModel):
    code: str


@codes.post("/v1/sign-in-code")
async def issue_code(worker: Worker) -> SignInCode:
    """For ten minutes, `/#code=CODE` signs a browser in to the dashboard."""
    return SignInCode(code=tokens_of(worker).issue("code", time.time()))


@router.post("/sign-in")
async def sign_in(request: Request, worker: Worker, form: Form) -> Response:
    tokens = tokens_of(worker)
    if not tokens.may_sign_in(form.get("secret", "").strip(), time.time()):
        raise signed_out()
    session = tokens.issue("session", time.time())
    response = JSONResponse({"key": tokens.write_key(session)})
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
