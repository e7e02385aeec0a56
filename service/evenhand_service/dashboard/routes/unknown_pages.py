"""What a browser gets at an address that no route has."""

from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from evenhand.errors import NotFound
from evenhand.formatting import show
from evenhand_service.api.errors import MEDIA_TYPE, problem_of
from evenhand_service.dashboard.routes.common import problem_page


async def not_found(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if request.method == "GET" and not path.startswith(("/v1/", "/ofrep/", "/static/")):
        if path.endswith("/") and path.strip("/"):
            query = f"?{request.url.query}" if request.url.query else ""
            return RedirectResponse(f"/{quote(path.strip('/'))}{query}")
        if "text/html" in request.headers.get("accept", ""):
            return problem_page(request, NotFound(f"There is no page at {show(path)}."))
    problem = problem_of(request, error)
    return Response(problem.body, problem.status, problem.headers, MEDIA_TYPE)
