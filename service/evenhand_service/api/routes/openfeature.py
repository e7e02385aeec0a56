"""The routes that OpenFeature's providers call."""

import hashlib
from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Response

from evenhand_service.api import ofrep
from evenhand_service.api.dependencies import CALLER, Body, Service
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.routes.callers import answer_with, unless_unchanged

router = APIRouter(tags=["OpenFeature"], dependencies=[CALLER])
BODIES = dict.fromkeys(("evaluate_flag", "evaluate_flags"), RequestBody(ofrep.EVALUATION_REQUEST.adapter))


@router.post(ofrep.BULK_PATH + "/{key:path}", response_model=ofrep.Evaluation)
async def evaluate_flag(runtime: Service, key: str, body: Body) -> Response:
    """One parameter's value. It logs the exposure of that parameter's layer."""
    try:
        return await answer_with(ofrep.route_for(key), runtime, body)
    except ofrep.OfrepError as refusal:
        return _refuse(refusal, key=key)


@router.post(ofrep.BULK_PATH, responses={304: {"description": "The same as before."}})
async def evaluate_flags(
    runtime: Service, body: Body, if_none_match: Annotated[str, Header()] = ""
) -> Response:
    """Every parameter's value. It logs nothing."""
    try:
        reply = ofrep.evaluate_all(runtime.live.require(), body)
    except ofrep.OfrepError as refusal:
        return _refuse(refusal)
    return unless_unchanged(f'"{hashlib.sha256(body + reply).hexdigest()[:32]}"', reply, if_none_match)


def _refuse(refusal: ofrep.OfrepError, **fields: str) -> Response:
    body = orjson.dumps(fields | {"errorCode": refusal.code, "errorDetails": str(refusal)})
    return Response(body, refusal.status, media_type="application/json")
