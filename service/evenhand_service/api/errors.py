"""The problem that each kind of exception stands for."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from evenhand.edits import UnknownExperiment
from evenhand.parsing import InvalidMessage, faults_of
from evenhand.problems import ConfigError, UnsafeEdit, show
from evenhand_service.api.problems import MEDIA_TYPE, RETRY_SOON, FieldError, HttpProblem
from evenhand_service.formats import NewerFormat
from evenhand_service.keeper import UnknownVersion, VersionConflict
from evenhand_service.stores import StoreUnavailable

EXPECTED = (
    HttpProblem,
    InvalidMessage,
    RequestValidationError,
    ConfigError,
    UnknownExperiment,
    UnknownVersion,
    VersionConflict,
    StoreUnavailable,
    NewerFormat,
    HTTPException,
    ClientDisconnect,
)


def answer_errors(app: FastAPI) -> None:
    # Starlette answers an expected exception and is done. Any other it answers, and then logs.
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
            return _invalid(InvalidMessage(faults_of(error.errors())))
        case InvalidMessage():
            return _invalid(error)
        case ConfigError():
            status, code = (409, "unsafe_edit") if isinstance(error, UnsafeEdit) else (422, "invalid_config")
            errors = [
                FieldError(field=each.field, line=each.line, detail=each.message) for each in error.problems
            ]
            return HttpProblem(status, code, str(error), errors=errors)
        case UnknownExperiment() | UnknownVersion():
            return HttpProblem(404, "not_found", str(error))
        case VersionConflict():
            return HttpProblem(412 if "if-match" in request.headers else 409, "version_conflict", str(error))
        case StoreUnavailable():
            return HttpProblem(503, "store_unavailable", str(error), headers=RETRY_SOON)
        case NewerFormat():
            return HttpProblem(503, "newer_format", str(error))
        case HTTPException():
            path, allowed = show(request.scope["path"]), (error.headers or {}).get("Allow")
            other = f" That path takes {allowed}." if allowed else ""
            detail = f"There is no route {request.method} {path}.{other} /docs lists them all."
            return HttpProblem(error.status_code, "no_route", detail, headers=error.headers)
        case ClientDisconnect():
            return HttpProblem(400, "disconnected", "The connection ended before the body did.")
        case _:
            return HttpProblem(500, "internal", "Evenhand failed. The server's log has the cause.")


def _invalid(error: InvalidMessage) -> HttpProblem:
    errors = [FieldError.model_validate(fault, from_attributes=True) for fault in error.faults]
    return HttpProblem(422, "invalid_request", str(error), errors=errors)
