"""The routes that a recommender calls: the fast path's routes as FastAPI serves them, the snapshot and
the weights."""

import hashlib
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response

from evenhand.assign.engine import Snapshot
from evenhand.assign.weights import Weights
from evenhand.errors import InvalidMessage
from evenhand.versions.model import Version
from evenhand.versions.public_snapshot import for_callers
from evenhand_service.api.dependencies import CALLER, Worker, read_body, worker_of
from evenhand_service.api.handlers import FAST_ROUTES, FastRoute
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.runtime.clock import now_ms

router = APIRouter(tags=["Assignment and events"], dependencies=[CALLER])
BODIES = {route.name: RequestBody(route.request.adapter) for route in FAST_ROUTES}


async def answer_with(route: FastRoute, worker: WorkerState, body: bytes) -> Response:
    arrival_ms = now_ms()
    try:
        answer = route.handle(worker.current.require(), body, arrival_ms)
    except InvalidMessage as invalid:
        # Another worker may have served a phase that this worker's config does not have yet.
        if not any(detail.config_may_lag for detail in invalid.details):
            raise
        await worker.current.catch_up()
        answer = route.handle(worker.current.require(), body, arrival_ms)
    failure = worker.recorder.append(answer.hashes, answer.bodies)
    if problem := worker.recorder.count(route, answer, failure):
        raise problem
    return Response(answer.reply, route.status, media_type="application/json")


def _endpoint(route: FastRoute) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return await answer_with(route, await worker_of(request), await read_body(request))

    return endpoint


for _route in FAST_ROUTES:
    router.add_api_route(
        _route.path,
        _endpoint(_route),
        methods=["POST"],
        name=_route.name,
        summary=(_route.handle.__doc__ or "").removesuffix("."),
        status_code=_route.status,
        response_model=_route.reply,
    )


@router.get("/v1/snapshot", response_model=Version, responses={304: {"description": "The same as before."}})
def get_snapshot(worker: Worker, if_none_match: Annotated[str, Header()] = "") -> Response:
    """All that deciding locally needs."""
    return unless_unchanged(*_etag_and_body(worker.current.require()), if_none_match)


@router.get("/v1/weights", response_model=Weights, responses={304: {"description": "The same as before."}})
def get_weights(worker: Worker, if_none_match: Annotated[str, Header()] = "") -> Response:
    """The running bandits' weights, which deciding locally also needs."""
    body = worker.current.weights.current.model_dump_json().encode()
    return unless_unchanged(f'"{hashlib.sha256(body).hexdigest()[:16]}"', body, if_none_match)


def unless_unchanged(etag: str, body: bytes, if_none_match: str) -> Response:
    headers = {"etag": etag, "cache-control": "no-cache"}
    if {etag, "*"} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type="application/json")


@lru_cache(maxsize=1)
def _etag_and_body(snapshot: Snapshot) -> tuple[str, bytes]:
    body = for_callers(snapshot.version)
    return f'"{snapshot.version.version}-{hashlib.sha256(body).hexdigest()[:16]}"', body
