"""Signing in with a token, a link or single sign-on, and signing out."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel

from evenhand.errors import NotFound
from evenhand.formatting import show
from evenhand_service.api.access import bearer_token, require_role
from evenhand_service.api.dependencies import ANYONE, VIEWER, Who, Worker, headers_of
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.dashboard.routes.common import (
    Form,
    PageRoute,
    cookie_name,
    page,
    session_of,
    sign_in_page,
    tokens_of,
)
from evenhand_service.dashboard.session_tokens import LIFE_S, SessionTokens
from evenhand_service.people.credentials import Credential, hash_of
from evenhand_service.people.openid import CALLBACK_PATH, Flow, RelyingParty, SignInFailed
from evenhand_service.people.principal import SHARED_ADMIN, Principal
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import StoreUnavailable

log = logging.getLogger(__name__)

router = APIRouter(route_class=PageRoute, dependencies=[ANYONE])
codes = APIRouter(tags=["People"], dependencies=[VIEWER])

_PROVIDER_CALLS = ThreadPoolExecutor(4, "Single sign-on")
"""Apart from FastAPI's threads, so that a slow provider holds up nothing else."""


class SignInCode(BaseModel):
    code: str


@codes.post("/v1/sign-in-code")
async def issue_code(request: Request, worker: Worker, who: Who) -> SignInCode:
    """For ten minutes, `/#code=CODE` signs a browser in to the dashboard, as the holder of this token."""
    token_hash = hash_of(bearer_token(headers_of(request))) if who.verified else ""
    return SignInCode(code=tokens_of(worker).issue("code", time.time(), token_hash))


@router.get("/sign-in")
async def show_sign_in(request: Request) -> Response:
    return sign_in_page(request, 200)


@router.post("/sign-in")
async def sign_in(request: Request, worker: Worker, form: Form) -> Response:
    tokens, secret = tokens_of(worker), form.get("secret", "").strip()
    if (token_hash := tokens.read("code", secret, time.time())) is None:
        principal = await worker.access.identify(secret.encode())
        token_hash = hash_of(secret.encode()) if principal.verified else ""
    elif token_hash:
        principal = worker.access.active(await worker.access.confirmed(token_hash))
    else:
        principal = SHARED_ADMIN
    session = await _open_session(
        request, worker, require_role(principal, "viewer"), token_hash=token_hash or None
    )
    # A proxy ends TLS, so only the browser knows the scheme.
    secure = request.headers.get("origin", "").startswith("https:")
    response = JSONResponse({"key": tokens.write_key(session)})
    _set_cookie(response, cookie_name(request), session, LIFE_S["session"], secure)
    return response


@router.get("/sign-in/start")
async def start_single_sign_on(request: Request, worker: Worker) -> Response:
    """The flow's secrets are derived from a cookie, so any node can finish it, and only for this browser."""
    party, tokens = _relying_party(worker.settings), tokens_of(worker)
    flow = _flow_of(tokens, cookie := tokens.issue("flow", time.time()))
    try:
        url = await asyncio.wrap_future(_PROVIDER_CALLS.submit(party.authorization_url, flow))
    except SignInFailed as failure:
        return _failed(request, failure)
    response = RedirectResponse(url, 303)
    _set_cookie(response, _flow_cookie(flow.state), cookie, LIFE_S["flow"], _is_https(worker), CALLBACK_PATH)
    return response


@router.get(CALLBACK_PATH)
async def finish_single_sign_on(
    request: Request, worker: Worker, state: str = "", code: str = ""
) -> Response:
    party, tokens = _relying_party(worker.settings), tokens_of(worker)
    cookie = request.cookies.get(_flow_cookie(state), "")
    flow = _flow_of(tokens, cookie)
    try:
        if tokens.read("flow", cookie, time.time()) is None or flow.state != state:
            raise SignInFailed(
                401, "This sign-in was already used, took too long, or began in another browser."
            )
        await run_in_threadpool(worker.credentials.confirm)
        if any(each.state == state for each in worker.credentials.all()):
            raise SignInFailed(401, "This sign-in was already used. Start again.")
        if not code:
            said = request.query_params.get("error_description") or request.query_params.get("error", "")
            raise SignInFailed(401, f"The provider did not sign you in. It said {show(said)}.")
        principal = await asyncio.wrap_future(_PROVIDER_CALLS.submit(party.finish, flow, code))
    except SignInFailed as failure:
        response = _failed(request, failure)
    else:
        session = await _open_session(request, worker, principal, state=state)
        response = page("signed_in", key=tokens.write_key(session))
        _set_cookie(response, cookie_name(request), session, LIFE_S["session"], _is_https(worker))
    response.delete_cookie(_flow_cookie(state), CALLBACK_PATH, httponly=True)
    return response


@router.post("/sign-out")
async def sign_out(request: Request, worker: Worker, _: Form) -> Response:
    if session := session_of(request, worker):
        await run_in_threadpool(_end_session, worker, hash_of(session.encode()))
    response = RedirectResponse("/", 303)
    response.delete_cookie(cookie_name(request), httponly=True)
    return response


async def _open_session(
    request: Request,
    worker: WorkerState,
    principal: Principal,
    *,
    token_hash: str | None = None,
    state: str | None = None,
) -> str:
    """It ends the browser's earlier session, which signing out would otherwise leave valid."""
    session = tokens_of(worker).new_session()
    credential = Credential(
        kind="session",
        hash=hash_of(session.encode()),
        principal=principal,
        created_ms=now_ms(),
        expires_ms=now_ms() + 1000 * LIFE_S["session"],
        token_hash=token_hash,
        state=state,
    )
    await run_in_threadpool(worker.credentials.add, credential)
    if earlier := session_of(request, worker):
        await run_in_threadpool(_end_session, worker, hash_of(earlier.encode()))
    return session


def _end_session(worker: WorkerState, hash: str) -> None:
    """While the store is down no node accepts a session, and this one passes the revocation on afterwards."""
    with suppress(StoreUnavailable):
        worker.credentials.confirm()
    if credential := worker.credentials.find(hash):
        with suppress(StoreUnavailable):
            worker.credentials.revoke([credential])


@cache
def _relying_party(settings: Settings) -> RelyingParty:
    if settings.oidc_issuer is None:
        raise NotFound("Single sign-on is not set up on this server. Sign in with a token.")
    return RelyingParty(settings)


def _flow_of(tokens: SessionTokens, cookie: str) -> Flow:
    return Flow(*(tokens.sign(purpose, cookie) for purpose in ("state", "nonce", "code-verifier")))


def _flow_cookie(state: str) -> str:
    """Each flow has its own, so that two tabs can sign in at once."""
    return f"evenhand_flow_{hash_of(state.encode(errors='replace'))[:12]}"


def _failed(request: Request, failure: SignInFailed) -> Response:
    log.warning("A single sign-on failed: %s", failure)
    return sign_in_page(request, failure.status, str(failure))


def _is_https(worker: WorkerState) -> bool:
    return (worker.settings.public_url or "").startswith("https:")


def _set_cookie(
    response: Response, name: str, value: str, life_s: int, secure: bool, path: str = "/"
) -> None:
    # Lax lets a link from a chat or an alert open a page. No page changes anything by being read.
    response.set_cookie(name, value, life_s, path=path, httponly=True, samesite="lax", secure=secure)
