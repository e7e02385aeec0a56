"""Parses a JSON body into a valid message, or into errors that name the field, value and remedy."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from evenhand.errors import MAX_ERRORS_READ, ErrorDetail, InvalidMessage

T = TypeVar("T")

MAX_JSON_VALUES = 700_000
"""This exceeds the largest valid batch without lists. Parsing costs memory for each value, however short."""
_DETAILS_IN_FULL = 100
_PHRASES = {
    "missing": "is required",
    "extra_forbidden": "is not a field of this message: check its spelling, or remove it",
    "dict_type": "must be an object",
    "list_type": "must be an array",
    "string_pattern_mismatch": "must be a name: a letter or digit, then letters, digits, '_', '.' or '-'",
    "too_long": "must hold at most {max_length} entries: send fewer at a time",
    "too_short": "must not be empty",
    "json_invalid": "must be valid JSON in UTF-8: {error}",
}


class InvalidField(ValueError):
    """Raised by a validator. The text completes a sentence that begins with the field's name."""

    def __init__(self, phrase: str, field: str | None = None, *, config_may_lag: bool = False) -> None:
        super().__init__(phrase)
        self.field, self.config_may_lag = field, config_may_lag


class Parser(Generic[T]):
    def __init__(self, adapter: TypeAdapter[T]) -> None:
        self.adapter = adapter
        self._validate = adapter.validator.validate_json

    def parse(self, body: bytes, context: object = None) -> T:
        if has_too_many_values(body):
            raise InvalidMessage(
                [ErrorDetail.at((), f"must hold at most {MAX_JSON_VALUES:,} values: send fewer")]
            )
        try:
            return self._validate(body, context=context)  # type: ignore[no-any-return]
        except ValidationError as error:
            if error.error_count() > MAX_ERRORS_READ:
                phrase = f"has {error.error_count():,} faults, too many to list: send one entry to see them"
                raise InvalidMessage([ErrorDetail.at((), phrase)]) from None
            raise InvalidMessage(details_of(error.errors(include_url=False))) from None


def has_too_many_values(body: bytes) -> bool:
    return len(body) > MAX_JSON_VALUES and body.count(b",") + body.count(b"[") > MAX_JSON_VALUES


def details_of(errors: Iterable[ErrorDetails]) -> list[ErrorDetail]:
    """Keeps the first errors in full, and then one for each batch index, so that the reply stays small."""
    details: list[ErrorDetail] = []
    for error in errors:
        index = error["loc"][1] if len(error["loc"]) > 1 else None
        if len(details) < _DETAILS_IN_FULL or (isinstance(index, int) and index != details[-1].index):
            details.append(_detail(error))
    return details


def _detail(error: ErrorDetails) -> ErrorDetail:
    path = [step for step in error["loc"] if step != "[key]"]
    context, sent = error.get("ctx", {}), [error["input"]]
    cause = context.get("error")
    if isinstance(cause, InvalidField):
        if cause.field is not None:
            path.append(cause.field)
            sent = [error["input"][cause.field]] if cause.field in error["input"] else []
        return ErrorDetail.at(path, str(cause), *sent, config_may_lag=cause.config_may_lag)
    if error["type"] in ("missing", "json_invalid"):
        sent = []
    if error["type"] in _PHRASES:
        return ErrorDetail.at(path, _PHRASES[error["type"]].format_map(context), *sent)
    _, should, rest = error["msg"].partition(" should ")
    return ErrorDetail.at(path, f"must {rest}" if should else f"is not valid: {cause or error['msg']}", *sent)
