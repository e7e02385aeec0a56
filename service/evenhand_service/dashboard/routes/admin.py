"""The admin's pages: named tokens and the audit log."""

import orjson
from fastapi import Response
from fastapi.responses import RedirectResponse

from evenhand.errors import InvalidInput, InvalidMessage
from evenhand_service.api.dependencies import Who, Worker
from evenhand_service.api.routes.people import TOKEN_REQUEST, get_audit_log
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.dashboard.routes.common import (
    ADMIN_READS,
    ADMIN_WRITES,
    Form,
    authenticated_router,
    author_of,
    page,
)
from evenhand_service.people.audit import Topic
from evenhand_service.people.tokens import NewToken

router = authenticated_router()

_ENTRIES_A_PAGE = 50


@router.get("/tokens", dependencies=ADMIN_READS)
def show_tokens(worker: Worker, revoke: str = "") -> Response:
    return _tokens_page(worker, revoking=revoke)


@router.post("/tokens", dependencies=ADMIN_WRITES)
def change_tokens(worker: Worker, who: Who, form: Form) -> Response:
    if "revoke" in form:
        worker.tokens.revoke(form["revoke"], author_of(who, form))
        return RedirectResponse("/tokens", 303)
    asked = {
        "name": form.get("name", "").strip(),
        "role": form.get("role"),
        "groups": [name.strip() for name in form.get("groups", "").split(",") if name.strip()],
        "expires": form.get("expires"),
    }
    try:
        created = worker.tokens.create(TOKEN_REQUEST.parse(orjson.dumps(asked)), author_of(who, form))
    except InvalidMessage as invalid:
        return _tokens_page(worker, form=form, errors=tuple(each.message for each in invalid.details))
    except InvalidInput as invalid:
        return _tokens_page(worker, form=form, errors=(str(invalid),))
    return _tokens_page(worker, created=created)


@router.get("/audit", dependencies=ADMIN_READS)
def show_audit_log(worker: Worker, topic: Topic | None = None, before: str | None = None) -> Response:
    return page(
        "audit", log=get_audit_log(worker, topic, before, _ENTRIES_A_PAGE), topic=topic, before=before
    )


def _tokens_page(
    worker: WorkerState,
    *,
    form: dict[str, str] | None = None,
    errors: tuple[str, ...] = (),
    created: NewToken | None = None,
    revoking: str = "",
) -> Response:
    tokens = sorted(worker.tokens.all(), key=lambda each: (each.status != "active", -each.created_ms))
    return page(
        "tokens",
        422 if errors else 200,
        tokens=tokens,
        form=form or {},
        errors=errors,
        created=created,
        revoking=next((each for each in tokens if each.name == revoking and each.status == "active"), None),
    )
