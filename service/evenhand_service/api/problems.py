"""Errors as RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from pydantic import BaseModel, Field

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
    """A refusal that the caller can act on."""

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
