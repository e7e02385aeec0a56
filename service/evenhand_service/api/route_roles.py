"""The least role of each of an app's routes, as their dependencies declare it."""

from collections.abc import Iterator

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from evenhand_service.api.dependencies import LeastRole
from evenhand_service.people.principal import Role

_LEAST_FIRST: tuple[Role | None, ...] = (None, "caller", "viewer", "editor", "admin")


def least_roles(app: FastAPI) -> dict[tuple[str, str], Role | None]:
    """By method and path. None is for a route that anyone may use. Raises if a route declares nothing."""
    return dict(_declared(app))


def _declared(app: FastAPI) -> Iterator[tuple[tuple[str, str], Role | None]]:
    for route in iter_route_contexts(app.routes):
        original = route.original_route
        is_files = isinstance(original, Mount) and isinstance(original.app, StaticFiles)
        if is_files or route.path == app.openapi_url:
            continue
        declared = [each.dependency for each in getattr(route, "dependencies", ())]
        if not (roles := [each.role for each in declared if isinstance(each, LeastRole)]):
            raise TypeError(
                f"The route {route.path} declares no least role. Add ANYONE, CALLER, VIEWER, EDITOR or ADMIN "
                "to its `dependencies`. A page goes on an `authenticated_router`, with WRITES if it posts."
            )
        for method in route.methods or ():
            yield (method, route.path_format or ""), max(roles, key=_LEAST_FIRST.index)
