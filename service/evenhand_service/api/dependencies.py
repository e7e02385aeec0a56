"""FastAPI dependencies: the worker's state, authentication, and request bodies with size limits."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Header, Request
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from evenhand_service.api.access import Headers, bearer_token, check_same_origin, require_role
from evenhand_service.api.errors import RETRY_SOON, HttpProblem
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.people.principal import Principal, Role

MAX_BODY_BYTES = 4 * 2**20
MAX_ARRIVING_BYTES = 128 * 2**20
"""The limit on all the large bodies that a worker is receiving at once. Small bodies do not count."""
_SMALL_BODY_BYTES = 64 * 1024
_AUTHOR = "Percent-encoded. It counts only with the admin token, and is marked as self-declared."


async def worker_of(request: HTTPConnection) -> WorkerState:
    return request.app.state.worker  # type: ignore[no-any-return]


def headers_of(request: HTTPConnection) -> Headers:
    return dict(request.scope["headers"])


class LeastRole:
    """A dependency that declares the least role of a route, and enforces it. None lets anyone in."""

    role: Role | None = None

    async def __call__(self, request: Request) -> None:
        pass


class _Bearer(HTTPBearer, LeastRole):
    role: Role

    def __init__(self, role: Role) -> None:
        if role == "caller":
            super().__init__(scheme_name="apiKey", description="EVENHAND_API_KEY, or a caller token")
        else:
            super().__init__(scheme_name="adminToken", description="EVENHAND_ADMIN_TOKEN, or a named token")
        self.role = role

    async def __call__(self, request: HTTPConnection) -> None:
        access, headers = (await worker_of(request)).access, headers_of(request)
        if self.role == "caller":
            await access.wait_for_new_token(headers)
            request.state.principal = access.check_caller(headers)
            return
        check_same_origin(headers)
        if not hasattr(request.state, "principal"):
            request.state.principal = await access.identify(bearer_token(headers))
        require_role(request.state.principal, self.role)


async def _principal(request: HTTPConnection) -> Principal:
    """The route's `LeastRole` has run by now, since FastAPI solves `dependencies` before parameters."""
    return request.state.principal  # type: ignore[no-any-return]


async def _author(
    who: "Who", evenhand_author: Annotated[str, Header(max_length=600, description=_AUTHOR)] = ""
) -> str:
    return who.author(unquote(evenhand_author))


async def read_body(request: Request) -> bytes:
    """Ignores the content type, so that `curl -d` works."""
    return await read_up_to(request, MAX_BODY_BYTES)


async def read_up_to(request: Request, limit_bytes: int) -> bytes:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpProblem(
            415, "compressed_body", "The body must not have a Content-Encoding. Send it as it is."
        )
    _check_size(int(request.headers.get("content-length", 0)), limit_bytes)
    worker, body, held_bytes = await worker_of(request), bytearray(), 0
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body), limit_bytes)
            if len(body) > _SMALL_BODY_BYTES:
                worker.arriving_bytes += len(body) - held_bytes
                held_bytes = len(body)
                if worker.arriving_bytes > MAX_ARRIVING_BYTES:
                    detail = "Too many large bodies are arriving at once. Send this one again."
                    raise HttpProblem(503, "busy", detail, headers=RETRY_SOON)
        return bytes(body)
    finally:
        worker.arriving_bytes -= held_bytes
        # An exception's traceback would keep it until the next garbage collection.
        body.clear()


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        limit = f"{limit_bytes >> 20} MiB" if limit_bytes >> 20 else f"{limit_bytes >> 10} KiB"
        raise HttpProblem(
            413, "body_too_large", f"The body is over the limit of {limit}. Send less at a time."
        )


ANYONE = Depends(LeastRole())
CALLER = Depends(_Bearer("caller"))
VIEWER = Depends(_Bearer("viewer"))
EDITOR = Depends(_Bearer("editor"))
ADMIN = Depends(_Bearer("admin"))
Who = Annotated[Principal, Depends(_principal)]
Author = Annotated[str, Depends(_author)]
Worker = Annotated[WorkerState, Depends(worker_of)]
Body = Annotated[bytes, Depends(read_body)]
