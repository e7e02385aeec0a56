"""The baseline: an ASGI app that does nothing, with Evenhand's uvicorn options. Takes the port."""

import sys

import uvicorn
from starlette.types import Receive, Scope, Send

from evenhand_service.serving.worker import UVICORN_OPTIONS

HEADERS = [(b"content-length", b"2"), (b"content-type", b"application/json")]


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": b"{}"})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), http="httptools", **UVICORN_OPTIONS | {"lifespan": "off"})
