"""Turning a JSON body into a valid message, or into faults that name field, value and remedy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from evenhand.problems import MAX_ERRORS_READ, Problem, show

T = TypeVar("T")

MAX_JSON_VALUES = 600_000
"""More than the largest valid batch holds. Parsing costs memory for each, however short it is."""
_FAULTS_IN_FULL = 100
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


class Objection(ValueError):
    """Raised by a validator. The text completes a sentence that begins with the field's name."""

    def __init__(self, phrase: str, field: str | None = None) -> None:
        super().__init__(phrase)
        self.field = field


class NotYetKnown(Objection):
    """An objection that a newer config may lift."""


@dataclass(frozen=True)
class Fault:
    field: str
    index: int | None
    """The position in the batch, if the field is inside one."""
    value: str | None
    """What was sent, as JSON, cut short if long."""
    detail: str
    config_may_lag: bool = False

    @classmethod
    def at(
        cls, path: Sequence[str | int], phrase: str, *sent: object, config_may_lag: bool = False
    ) -> "Fault":
        field = Problem(tuple(path), phrase).field or "body"
        value = _show(*sent) if sent else None
        detail = f"{field} {phrase}." if value is None else f"{field} {phrase}. Got {value}."
        index = path[1] if len(path) > 1 and isinstance(path[1], int) else None
        return cls(field, index, value, detail, config_may_lag)


class InvalidMessage(ValueError):
    """Has at least one fault for each bad index of a batch."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list(faults)
        others = len(self.faults) - 1
        super().__init__(self.faults[0].detail + (f" See errors for {others} more." if others else ""))


class Parser(Generic[T]):
    def __init__(self, adapter: TypeAdapter[T]) -> None:
        self.adapter = adapter
        self._validate = adapter.validator.validate_json

    def parse(self, body: bytes, context: object = None) -> T:
        if len(body) > MAX_JSON_VALUES and body.count(b",") + body.count(b"[") > MAX_JSON_VALUES:
            raise InvalidMessage([Fault.at((), f"must hold at most {MAX_JSON_VALUES:,} values: send fewer")])
        try:
            return self._validate(body, context=context)  # type: ignore[no-any-return]
        except ValidationError as error:
            if error.error_count() > MAX_ERRORS_READ:
                phrase = f"has {error.error_count():,} faults, too many to list: send one entry to see them"
                raise InvalidMessage([Fault.at((), phrase)]) from None
            raise InvalidMessage(faults_of(error.errors(include_url=False))) from None


def faults_of(errors: Iterable[ErrorDetails]) -> list[Fault]:
    """Every fault at first, and then one an index, so that the answer stays small."""
    faults: list[Fault] = []
    for error in errors:
        index = error["loc"][1] if len(error["loc"]) > 1 else None
        if len(faults) < _FAULTS_IN_FULL or (isinstance(index, int) and index != faults[-1].index):
            faults.append(_fault(error))
    return faults


def _fault(error: ErrorDetails) -> Fault:
    path = [step for step in error["loc"] if step != "[key]"]
    context, sent = error.get("ctx", {}), [error["input"]]
    cause = context.get("error")
    if isinstance(cause, Objection):
        if cause.field is not None:
            path.append(cause.field)
            sent = [error["input"][cause.field]] if cause.field in error["input"] else []
        return Fault.at(path, str(cause), *sent, config_may_lag=isinstance(cause, NotYetKnown))
    if error["type"] in ("missing", "json_invalid"):
        sent = []
    if error["type"] in _PHRASES:
        return Fault.at(path, _PHRASES[error["type"]].format_map(context), *sent)
    _, should, rest = error["msg"].partition(" should ")
    return Fault.at(path, f"must {rest}" if should else f"is not valid: {cause or error['msg']}", *sent)


def _show(value: Any) -> str:
    if isinstance(value, list | dict) and value:
        return f"{'an array' if isinstance(value, list) else 'an object'} of {len(value):,}"
    return show(value)
