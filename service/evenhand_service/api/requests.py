"""What routes take from a request: the runtime, the caller's right to be there, and a bounded body."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from evenhand_service.api.access import Headers
from evenhand_service.api.problems import Problem
from evenhand_service.api.runtime import Runtime

MAX_BODY_BYTES = 4 * 2**20


async def runtime_of(request: HTTPConnection) -> Runtime:
    return request.app.state.runtime  # type: ignore[no-any-return]


def headers_of(request: HTTPConnection) -> Headers:
    return dict(request.scope["headers"])


class _Caller(HTTPBearer):
    async def __call__(self, request: HTTPConnection) -> None:
        (await runtime_of(request)).access.check_caller(headers_of(request))


class _Admin(HTTPBearer):
    async def __call__(self, request: HTTPConnection) -> None:
        (await runtime_of(request)).access.check_admin(headers_of(request))


async def read_body(request: Request) -> bytes:
    """Whatever its content type says, so that `curl -d` works."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Problem(415, "compressed_body", "The body must not have a Content-Encoding. Send it as it is.")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        detail = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at a time."
        raise Problem(413, "body_too_large", detail)


CALLER = Depends(_Caller(scheme_name="apiKey", description="EVENHAND_API_KEY"))
ADMIN = Depends(_Admin(scheme_name="adminToken", description="EVENHAND_ADMIN_TOKEN"))
Service = Annotated[Runtime, Depends(runtime_of)]
Body = Annotated[bytes, Depends(read_body)]
