"""The routes that OpenFeature's providers call."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Request, Response

from evenhand_service.api import ofrep
from evenhand_service.api.dependencies import CALLER, Body, Worker
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.routes.callers import answer_with, unless_unchanged
from evenhand_service.runtime.clock import now_ms

router = APIRouter(tags=["OpenFeature"], dependencies=[CALLER])
BODIES = dict.fromkeys(("evaluate_flag", "evaluate_flags"), RequestBody(ofrep.EVALUATION_REQUEST.adapter))


@router.post(ofrep.BULK_PATH + "/{key:path}", response_model=ofrep.Evaluation)
async def evaluate_flag(worker: Worker, key: str, body: Body) -> Response:
    """One parameter's value. It logs the exposure of that parameter's layer."""
    return await answer_with(ofrep.route_for(key), worker, body)


@router.post(ofrep.BULK_PATH, responses={304: {"description": "The same as before."}})
async def evaluate_flags(
    worker: Worker, body: Body, if_none_match: Annotated[str, Header()] = ""
) -> Response:
    """Every parameter's value. It logs nothing."""
    answer = ofrep.evaluate_all(worker.current.require(), body, now_ms())
    return unless_unchanged(answer.etag, answer.reply, if_none_match)


async def error_response(request: Request, error: ofrep.OfrepError) -> Response:
    """OFREP has its own error body, which repeats the flag's key if the path has one."""
    body = orjson.dumps(request.path_params | {"errorCode": error.code, "errorDetails": str(error)})
    return Response(body, error.status, media_type="application/json")
