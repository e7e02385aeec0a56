"""The OpenAPI document and its page.

Routes parse their own bodies, for speed and for better errors, so FastAPI has to be told their schemas.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from fastapi import FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import TypeAdapter
from starlette.routing import Route

from evenhand.config.json_schema import allow_applied_state
from evenhand_service.api.dependencies import ANYONE
from evenhand_service.api.errors import MEDIA_TYPE, ProblemDetails
from evenhand_service.api.links import add_links
from evenhand_service.people.principal import Role


@dataclass(frozen=True)
class RequestBody:
    adapter: TypeAdapter[Any]
    media_types: tuple[str, ...] = ("application/json",)
    required: bool = True


def document(app: FastAPI, bodies: Mapping[str, RequestBody]) -> None:
    """`bodies` is keyed by operation id. Swagger UI's scripts are served locally, not from a CDN."""
    generate = app.openapi

    @cache
    def openapi() -> dict[str, Any]:
        spec = generate()
        schemas = spec["components"]["schemas"]
        problem = {MEDIA_TYPE: {"schema": _include(TypeAdapter(ProblemDetails), schemas)}}
        for operations in spec["paths"].values():
            for operation in operations.values():
                operation["responses"]["default"]["content"] = problem
                add_links(operation)
                if body := bodies.get(operation["operationId"]):
                    schema = _include(body.adapter, schemas)
                    content = {media_type: {"schema": schema} for media_type in body.media_types}
                    operation["requestBody"] = {"required": body.required, "content": content}
        allow_applied_state(schemas["Config"], schemas["Experiment"])
        return spec

    app.openapi = openapi  # type: ignore[method-assign]
    _serve_from_a_thread(app)
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    app.add_api_route("/docs", _page, include_in_schema=False, dependencies=[ANYONE])


def add_roles(app: FastAPI, roles: Mapping[tuple[str, str], Role | None]) -> None:
    """Gives each operation its least role, as `x-role`. `roles` is keyed by method and path."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        spec = generate()
        for path, operations in spec["paths"].items():
            for method, operation in operations.items():
                operation["x-role"] = roles[method.upper(), path] or "anyone"
        return spec

    app.openapi = openapi  # type: ignore[method-assign]


def _serve_from_a_thread(app: FastAPI) -> None:
    """FastAPI's own route generates the document on the event loop, while every assignment waits."""
    path, generating = app.openapi_url or "", threading.Lock()

    def serve(_: Request) -> JSONResponse:
        with generating:
            return JSONResponse(app.openapi())

    app.routes[:] = [each for each in app.routes if not (isinstance(each, Route) and each.path == path)]
    app.add_route(path, serve, include_in_schema=False)


async def _page() -> HTMLResponse:
    return get_swagger_ui_html(
        title="Evenhand",
        openapi_url="openapi.json",
        swagger_js_url="swagger/swagger-ui-bundle.js",
        swagger_css_url="swagger/swagger-ui.css",
        swagger_favicon_url="swagger/favicon-32x32.png",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


def _include(adapter: TypeAdapter[Any], schemas: dict[str, Any]) -> dict[str, Any]:
    schema = adapter.json_schema(ref_template="#/components/schemas/{model}")
    schemas.update(schema.pop("$defs", {}))
    return schema
