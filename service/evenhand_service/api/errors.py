"""Turns exceptions into HTTP error responses, as RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from evenhand.errors import (
    InvalidConfig,
    InvalidInput,
    InvalidMessage,
    NotFound,
    Unavailable,
    UnsafeEdit,
    VersionConflict,
)
from evenhand.formatting import show
from evenhand.protocol.parsing import details_of
from evenhand_service.people.principal import Forbidden
from evenhand_service.runtime.format_versions import NewerFormat

MEDIA_TYPE = "application/problem+json"
RETRY_SOON = {"retry-after": "1"}


class FieldError(BaseModel):
    field: str
    detail: str
    index: int | None = Field(None, description="The position in the batch.")
    line: int | None = Field(None, description="The line of the config.")
    value: str | None = Field(None, description="What was sent, as JSON, cut short if long.")


class ProblemDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="A stable name for this kind of problem.")
    detail: str
    errors: list[FieldError] | None = None


class HttpProblem(Exception):
    """An error response, with its status, a stable code and a message that says what to do."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        *,
        errors: Sequence[FieldError] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = dict(headers or {})
        self.details = ProblemDetails(
            title=HTTPStatus(status).phrase,
            status=status,
            code=code,
            detail=detail,
            errors=list(errors) or None,
        )
        self.body = self.details.model_dump_json(exclude_none=True).encode()


EXPECTED = (InvalidInput, Unavailable, HttpProblem, RequestValidationError, HTTPException, ClientDisconnect)
"""Any other exception is a bug."""


def add_error_handlers(app: FastAPI) -> None:
    # Starlette logs only the exceptions that reach the handler for `Exception`.
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    problem = problem_of(request, error)
    return Response(problem.body, problem.status, problem.headers, MEDIA_TYPE)


def problem_of(request: Request, error: Exception) -> HttpProblem:
    match error:
        case HttpProblem():
            return error
        case RequestValidationError():
            return problem_of(request, InvalidMessage(details_of(error.errors())))
        case InvalidMessage():
            errors = [
                FieldError(field=each.field, detail=each.message, index=each.index, value=each.value)
                for each in error.details
            ]
            return HttpProblem(422, "invalid_request", str(error), errors=errors)
        case InvalidConfig():
            status, code = (409, "unsafe_edit") if isinstance(error, UnsafeEdit) else (422, "invalid_config")
            errors = [
                FieldError(field=each.field, line=each.line, detail=each.message) for each in error.details
            ]
            return HttpProblem(status, code, str(error), errors=errors)
        case Forbidden():
            return HttpProblem(403, "forbidden", str(error))
        case NotFound():
            return HttpProblem(404, "not_found", str(error))
        case VersionConflict():
            return HttpProblem(412 if "if-match" in request.headers else 409, "version_conflict", str(error))
        case InvalidInput():
            return HttpProblem(422, "invalid_request", str(error))
        case NewerFormat():
            return HttpProblem(503, "newer_format", str(error))
        case Unavailable():  # The store is the only server that a route waits for.
            return HttpProblem(503, "store_unavailable", str(error), headers=RETRY_SOON)
        case HTTPException():
            path, allowed = show(request.scope["path"]), (error.headers or {}).get("Allow")
            other = f" That path takes {allowed}." if allowed else ""
            detail = f"There is no route {request.method} {path}.{other} /docs lists them all."
            return HttpProblem(error.status_code, "no_route", detail, headers=error.headers)
        case ClientDisconnect():
            return HttpProblem(400, "disconnected", "The connection ended before the body did.")
        case _:
            return HttpProblem(500, "internal", "Evenhand failed. The server's log has the cause.")
