"""The routes for named tokens and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, TypeAdapter

from evenhand.protocol.parsing import Parser
from evenhand_service.api.dependencies import ADMIN, VIEWER, Author, Body, Who, Worker
from evenhand_service.api.openapi import RequestBody
from evenhand_service.people.audit import AuditPage, Topic
from evenhand_service.people.principal import Principal
from evenhand_service.people.tokens import NewToken, Revoked, TokenInfo, TokenRequest

router = APIRouter(tags=["People"], dependencies=[VIEWER])

TOKEN_REQUEST = Parser(TypeAdapter(TokenRequest))
BODIES = {"create_token": RequestBody(TOKEN_REQUEST.adapter)}


class TokenList(BaseModel):
    tokens: list[TokenInfo]


@router.get("/v1/me")
def get_principal(who: Who) -> Principal:
    """The name, role and groups of this request's token."""
    return who


@router.post("/v1/tokens", status_code=201, dependencies=[ADMIN])
def create_token(worker: Worker, author: Author, body: Body, response: Response) -> NewToken:
    """Make a named token. Its secret is in this reply, and nowhere else."""
    response.headers["cache-control"] = "no-store"
    return worker.tokens.create(TOKEN_REQUEST.parse(body), author)


@router.get("/v1/tokens", dependencies=[ADMIN])
def list_tokens(worker: Worker) -> TokenList:
    """Every named token, oldest first, including those that have ended."""
    return TokenList(tokens=worker.tokens.all())


@router.delete("/v1/tokens/{name:path}", dependencies=[ADMIN])
def revoke_token(worker: Worker, author: Author, name: str) -> Revoked:
    """End the token and the dashboard sessions of this name, on every node within a second."""
    return worker.tokens.revoke(name, author)


@router.get("/v1/audit", dependencies=[ADMIN])
def get_audit_log(
    worker: Worker,
    topic: Topic | None = None,
    before: Annotated[str | None, Query(description="The `next` of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> AuditPage:
    """Who changed the config, erased, imported, or created or revoked a token, and when."""
    worker.current.refresh()
    return worker.audit.page(worker.config_sync.revisions(), topic=topic, before=before, limit=limit)
