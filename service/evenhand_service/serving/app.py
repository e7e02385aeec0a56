"""The ASGI app of one worker: the API and the dashboard, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from time import monotonic

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evenhand_service.api import ofrep, openapi
from evenhand_service.api.counters import Counters
from evenhand_service.api.errors import add_error_handlers
from evenhand_service.api.fast_path import shared_state
from evenhand_service.api.handlers import FAST_ROUTES
from evenhand_service.api.route_roles import least_roles
from evenhand_service.api.routes import (
    archive,
    arriving_events,
    callers,
    config,
    erasures,
    openfeature,
    operators,
    people,
    results,
)
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.dashboard.routes import add_dashboard

_ROUTE_NAMES = {route.path: route.name for route in FAST_ROUTES}


def create_app(worker: WorkerState) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        async with worker.running():
            yield shared_state(worker)

    app = FastAPI(
        title="Evenhand",
        version=version("evenhand"),
        summary="The experiment service for recommender and search teams",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"description": "A problem, with the way forward."}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.worker = worker
    for module in (
        callers,
        openfeature,
        config,
        results,
        arriving_events,
        archive,
        erasures,
        operators,
        people,
    ):
        app.include_router(module.router)
    add_dashboard(app)
    add_error_handlers(app)
    app.exception_handler(ofrep.OfrepError)(openfeature.error_response)
    openapi.document(
        app,
        callers.BODIES
        | openfeature.BODIES
        | config.BODIES
        | archive.BODIES
        | erasures.BODIES
        | people.BODIES,
    )
    openapi.add_roles(app, least_roles(app))
    app.add_middleware(_CountRequests, counters=worker.counters)
    return app


class _CountRequests:
    """Counts each request just before its reply is sent, so that the client's next scrape includes it."""

    def __init__(self, app: ASGIApp, counters: Counters) -> None:
        self._app = app
        self._counters = counters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, began = scope["path"], monotonic()
        route = _ROUTE_NAMES.get(path) or ("ofrep" if path.startswith(ofrep.BULK_PATH) else "other")

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._counters.observe(route, message["status"], monotonic() - began)
            await send(message)

        try:
            return await self._app(scope, receive, count_and_send)
        except Exception:
            self._counters.observe(route, 500, monotonic() - began)
            raise
