"""The routes that erase units, and that show the state of the archive."""

import asyncio
import re
import time
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, TypeAdapter

from evenhand.config.fields import Model, Name
from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.errors import NotFound
from evenhand.formatting import show
from evenhand.protocol.messages import Identifier
from evenhand.protocol.parsing import Parser
from evenhand_service.api.dependencies import ADMIN, VIEWER, Author, Worker, read_up_to
from evenhand_service.api.errors import RETRY_SOON, HttpProblem
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import erasures
from evenhand_service.state.archive_status import ArchiveStatus, is_maintained, read_archive_status
from evenhand_service.state.erasures import ErasureProgress, ErasureRequest
from evenhand_service.state.stores import StoreUnavailable

router = APIRouter(tags=["Data"], dependencies=[VIEWER])

MAX_BODY_BYTES = 32 * 2**20
"""Enough for the most units, at their longest."""
WAIT_S = 25
"""Within the 30 s at which many clients and proxies give up."""
_POLL_S = 0.1
_NO_HISTORY_PROCESS = "the consumer of partition 0, whose history process is not running"
_ID = re.compile("[0-9a-f]{24}")


class UnitsToErase(Model):
    units: Annotated[list[Identifier], Field(min_length=1, max_length=erasures.MAX_UNITS)]
    unit_type: Name = DEFAULT_UNIT_TYPE


class ArchiveState(BaseModel):
    archive: ArchiveStatus | None = Field(description="Null until the history process has reported.")
    erasures: list[ErasureProgress] = Field(description="Those under way, oldest first.")


_UNITS = Parser(TypeAdapter(UnitsToErase))
BODIES = {"erase": RequestBody(_UNITS.adapter)}
Wait = Annotated[float, Query(ge=0, le=3600, description="The most seconds to wait until it is done.")]
_UNDER_WAY = {"model": ErasureProgress, "description": "It is accepted and goes on, but is not done yet."}


@router.post("/v1/erasures", responses={202: _UNDER_WAY}, dependencies=[ADMIN])
async def erase(
    worker: Worker,
    author: Author,
    request: Request,
    response: Response,
    wait: Wait = WAIT_S,
    idempotency_key: Annotated[str | None, Header(description="Makes a retry the same erasure.")] = None,
) -> ErasureProgress:
    """Remove every event of these units that was acknowledged before this request."""
    body = await read_up_to(request, MAX_BODY_BYTES)
    progress = await run_in_threadpool(_submit, worker, author, body, idempotency_key)
    return await _follow(worker, progress, wait, response)


@router.get("/v1/erasures/{id}", responses={202: _UNDER_WAY}, dependencies=[ADMIN])
async def get_erasure(worker: Worker, id: str, response: Response, wait: Wait = 0) -> ErasureProgress:
    """How far an erasure has got."""
    if not _ID.fullmatch(id) or (progress := await run_in_threadpool(_progress, worker, id)) is None:
        raise NotFound(f"There is no erasure {show(id)}. Send its request again, which is always safe.")
    return await _follow(worker, progress, wait, response)


@router.get("/v1/archive/status")
def get_archive_status(worker: Worker) -> ArchiveState:
    """What the archive holds, and the erasures under way."""
    found = (_progress(worker, id) for id in worker.store.note_keys(erasures.REQUESTS))
    under_way = sorted((each for each in found if each and not each.done), key=lambda e: e.requested_ms)
    return ArchiveState(archive=read_archive_status(worker.store), erasures=under_way)


class Forgotten(BaseModel):
    node: str
    host: str


@router.delete("/v1/nodes/{name}", dependencies=[ADMIN])
def forget_node(worker: Worker, author: Author, name: str) -> Forgotten:
    """Declare that a node and its journal are gone for good, so that erasures no longer wait for it."""
    if (node := erasures.read_nodes(worker.store).get(name)) is None:
        raise NotFound(f"There is no node {show(name)}. `evenhand status` names any that an erasure awaits.")
    if now_ms() - node.seen_ms < erasures.SILENT_MS:
        detail = f"Node {name} on {node.host} was running a moment ago, so it cannot be forgotten."
        raise HttpProblem(409, "node_running", detail)
    worker.store.drop_note(erasures.NODES, name)
    worker.audit.record(author, "erasure", "forget node", f"{name} on {node.host}")
    return Forgotten(node=name, host=node.host)


def _submit(worker: WorkerState, author: str, body: bytes, idempotency_key: str | None) -> ErasureProgress:
    asked = _UNITS.parse(body)
    request = ErasureRequest.of(asked.unit_type, asked.units, idempotency_key, now_ms())
    if progress := _progress(worker, request.id):
        return progress
    count = len(set(request.keys))
    what = f"{count:,} {'unit' if count == 1 else 'units'} of type {request.unit_type}, as {request.id}"
    # First, so that no erasure can happen without its entry.
    worker.audit.record(author, "erasure", "erase", what)
    try:
        worker.erasure_agent.submit(request)
    except OSError as error:
        detail = f"Nothing was erased, as the node cannot save the request on its disk: {error.strerror}."
        raise HttpProblem(503, "disk_unavailable", detail, headers=RETRY_SOON) from None
    return _progress(worker, request.id) or ErasureProgress.of(request)


def _progress(worker: WorkerState, id: str) -> ErasureProgress | None:
    # In this order, since a request is dropped only after its progress says that it is done.
    pending = id in worker.store.note_keys(erasures.REQUESTS) or worker.erasure_agent.kept(id) is not None
    progress = erasures.read_progress(worker.store, id)
    if progress and progress.done:
        return progress
    if not pending:
        return None
    if progress is None:
        request = worker.erasure_agent.kept(id) or erasures.read_request(worker.store, id)
        return _naming_a_stopped_process(worker, ErasureProgress.of(request)) if request else None
    return _naming_a_stopped_process(worker, progress)


def _naming_a_stopped_process(worker: WorkerState, progress: ErasureProgress) -> ErasureProgress:
    if is_maintained(worker.store, now_ms()):
        return progress
    return progress.model_copy(update={"waiting_for": _NO_HISTORY_PROCESS})


async def _follow(
    worker: WorkerState, progress: ErasureProgress, wait_s: float, response: Response
) -> ErasureProgress:
    deadline = time.monotonic() + wait_s
    while not progress.done and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
        try:
            latest = await run_in_threadpool(_progress, worker, progress.id)
            progress = latest or progress
        except StoreUnavailable as error:
            progress = progress.model_copy(update={"waiting_for": f"the store. {error}"})
    if not progress.done:
        response.status_code = 202
        response.headers.update(RETRY_SOON | {"location": f"/v1/erasures/{progress.id}"})
    return progress
