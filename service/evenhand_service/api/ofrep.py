"""OpenFeature's remote evaluation protocol (OFREP 0.3), as pure handlers. A flag is a parameter."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Annotated, Any

import mmh3
import orjson
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from evenhand.assign.engine import Decision, Snapshot
from evenhand.config.fields import MAX_NAME_LENGTH, is_name
from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.errors import ErrorDetail, InvalidMessage
from evenhand.formatting import show, suggest
from evenhand.protocol.messages import MAX_UNIT_TYPES, AssignRequest, Identifier, Units, identifier
from evenhand.protocol.parsing import InvalidField, Parser
from evenhand.versions.model import Phase
from evenhand_service.api.counters import ASSIGNMENTS
from evenhand_service.api.handlers import Answer, FastRoute, expose, new_id

BULK_PATH = "/ofrep/v1/evaluate/flags"
_PREFIX = f"{BULK_PATH}/".encode()
_MAX_CACHED_TARGET_BYTES = 256
_ALWAYS_USABLE = frozenset((str, bool, int, list))
_REASONS = {"assigned": "SPLIT", "holdout": "SPLIT", "override": "TARGETING_MATCH"}


@with_config(ConfigDict(extra="allow", strict=True))
class Context(TypedDict, total=False):
    """Any other field is an attribute, and so is a `units` or `exposureId` of another type."""

    targetingKey: Annotated[Identifier, Field(description="The user. Required, unless `units` is sent.")]
    units: Units | Any
    exposureId: Annotated[
        Identifier | Any, Field(description="Evaluations that share it are one exposure, and one draw.")
    ]


@with_config(ConfigDict(json_schema_extra={"examples": [{"context": {"targetingKey": "u1"}}]}))
class EvaluationRequest(TypedDict, total=False):
    context: Context


class _SharedRequest(TypedDict, total=False):
    context: dict[str, Any] | None


class Evaluation(TypedDict, total=False):
    key: str
    value: Any
    reason: str
    variant: str
    metadata: dict[str, str | int | float]


EVALUATION_REQUEST = Parser(TypeAdapter(EvaluationRequest))
"""Only the OpenAPI document uses this. Requests are parsed more leniently, by `_SHARED_REQUEST`."""
_SHARED_REQUEST = Parser(TypeAdapter(_SharedRequest))


class OfrepError(Exception):
    """An error in the protocol's own terms, which providers turn into the caller's default."""

    def __init__(self, code: str, details: str, status: int = 400) -> None:
        super().__init__(details)
        self.code, self.status = code, status


@dataclass(frozen=True, slots=True)
class _Flag:
    key: str
    layer: str
    is_float: bool
    """Typed providers refuse 1 for a float, so a parameter that is ever 0.5 is always sent as a float."""
    encoded: dict[bytes, bytes] = field(default_factory=dict)
    """Its evaluation as JSON, by the JSON of each decision so far. A bandit's differ by request."""


def evaluate(key: str, snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Evaluates one flag, and logs the same exposure as an assign request for that flag's layer."""
    flags = _flags(snapshot)
    if key not in flags:
        details = f"{show(key)} is not a parameter of any layer. {suggest(key, flags)}"
        raise OfrepError("FLAG_NOT_FOUND", details, 404)
    request, flag = _request(snapshot, body), flags[key]
    id = (request.get("id") or new_id()) if snapshot.bandits else ""
    [decision] = decisions = snapshot.decide(request["units"], request["attributes"], (flag.layer,), id)
    if decision.propensity and "id" not in request:
        if _draws_alone(key, snapshot.bandits[decision.experiment or ""].phase):
            request["id"] = id
        else:
            decision, decisions = (
                Decision(flag.layer, decision.unit_type, "no_experiment", decision.params),
                [],
            )
    answer = Answer(_encode(flag, decision, id), 1, [], [])
    drawn = [decision.logged_propensity] if decision.propensity else []
    expose(snapshot, request, decisions, now_ms, answer, drawn)
    return answer


def _draws_alone(key: str, bandit: Phase) -> bool:
    """Whether a flag with no `exposureId` is a draw. It is not if every arm has the same value for it."""
    parameters = bandit.definition.parameters
    if key in parameters and len(parameters) > 1:
        raise OfrepError(
            "INVALID_CONTEXT",
            f"context.exposureId is required: the bandit {bandit.experiment} sets several flags, and they "
            "come from one arm only if they share it. Set it to the request's id.",
        )
    return key in parameters


def evaluate_all(snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Bulk evaluation is a prefetch that does not say which flags were used, so it logs no exposure."""
    request, flags = _request(snapshot, body), _flags_by_layer(snapshot)
    id = (request.get("id") or new_id()) if snapshot.bandits else ""
    found = [
        flag.encoded.get(decision.json) or _encode(flag, decision, id)
        for decision in snapshot.decide(request["units"], request["attributes"], None, id)
        for flag in flags[decision.layer]
    ]
    reply = b'{"flags":[%b],"metadata":{"config_version":%d}}' % (b",".join(found), snapshot.version.version)
    return Answer(reply, 0, [], [], etag=f'"{mmh3.mmh3_x64_128_digest(body + reply).hex()}"')


BULK_ROUTE = FastRoute("ofrep", BULK_PATH, evaluate_all, EVALUATION_REQUEST, dict, ASSIGNMENTS)


def route_for(key: str) -> FastRoute:
    return FastRoute("ofrep", BULK_PATH, partial(evaluate, key), EVALUATION_REQUEST, Evaluation, ASSIGNMENTS)


def fast_route(target: bytes) -> FastRoute | None:
    """The route for a request target on the fast path. A target that needs decoding goes to the app."""
    if target.startswith(_PREFIX) and len(target) <= _MAX_CACHED_TARGET_BYTES:
        return _route_of(target)
    return None


@lru_cache(maxsize=4096)
def _route_of(target: bytes) -> FastRoute | None:
    key = target.removeprefix(_PREFIX)
    if not key.isascii() or any(character in key for character in b"%?#"):
        return None
    return route_for(key.decode())


def _request(snapshot: Snapshot, body: bytes) -> AssignRequest:
    """The context is shared with other tools, so fields that Evenhand cannot use are ignored."""
    try:
        context: Any = _SHARED_REQUEST.parse(body).get("context") or {}
    except InvalidMessage as invalid:
        code = "PARSE_ERROR" if invalid.details[0].field == "body" else "INVALID_CONTEXT"
        raise OfrepError(code, invalid.details[0].message) from None
    units = _units(snapshot, context["units"]) if type(context.get("units")) is dict else {}
    if (key := context.pop("targetingKey", None)) not in (None, ""):
        user = _identifier("targetingKey", key)
        if units.setdefault(DEFAULT_UNIT_TYPE, user) != user:
            details = f"context.targetingKey must equal units.{DEFAULT_UNIT_TYPE} when both are sent."
            raise OfrepError("INVALID_CONTEXT", details)
    if not units:
        raise OfrepError(
            "TARGETING_KEY_MISSING", "context.targetingKey is required: set it to the user's id."
        )
    request: AssignRequest = {"units": units}
    if _could_identify(context.get("exposureId")):
        request["id"] = _identifier("exposureId", context.pop("exposureId"))
    request["attributes"] = {
        name: [*filter(_is_scalar, value)] if type(value) is list else value
        for name, value in context.items()
        if type(value) in _ALWAYS_USABLE or _is_scalar(value)
    }
    return request


def _units(snapshot: Snapshot, sent: dict[str, Any]) -> dict[str, str]:
    """An id of a configured unit type must be valid. An id of another type is kept only if it is."""
    configured, units = _unit_types(snapshot), {}
    for name, unit in sent.items():
        if name in configured:
            if _could_identify(unit):
                units[name] = _identifier(f"units.{name}", unit)
        elif len(units) < MAX_UNIT_TYPES and len(name) <= MAX_NAME_LENGTH and is_name(name):
            with suppress(InvalidField):
                units[name] = identifier(unit)
    return units


def _could_identify(value: object) -> bool:
    return type(value) in (str, int) and value != ""


def _identifier(name: str, value: object) -> str:
    try:
        return identifier(value)
    except InvalidField as invalid:
        detail = ErrorDetail.at(["context", name], str(invalid), value)
        raise OfrepError("INVALID_CONTEXT", detail.message) from None


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


@lru_cache(maxsize=1)
def _unit_types(snapshot: Snapshot) -> frozenset[str | None]:
    layers = snapshot.version.config.layers.values()
    return frozenset((DEFAULT_UNIT_TYPE, snapshot.holdout_unit_type, *(layer.unit_type for layer in layers)))


def _encode(flag: _Flag, decision: Decision, id: str) -> bytes:
    if (encoded := flag.encoded.get(decision.json)) is None:
        # orjson's own bytes would hold on to its whole buffer.
        encoded = bytes(memoryview(orjson.dumps(_evaluation(flag, decision, id))))
        if not decision.propensity:
            flag.encoded[decision.json] = encoded
    return encoded


def _evaluation(flag: _Flag, decision: Decision, id: str) -> Evaluation:
    metadata: dict[str, str | int | float] = {"layer": decision.layer, "reason": decision.reason}
    if decision.experiment and decision.phase:
        metadata |= {"experiment": decision.experiment, "phase": decision.phase}
    if decision.propensity:
        metadata |= {"propensity": decision.propensity, "exposureId": id}
    # With no value, the provider serves the default in the caller's code.
    found: Evaluation = {
        "key": flag.key,
        "reason": "DISABLED",
        "variant": decision.arm or "default",
        "metadata": metadata,
    }
    if (value := decision.params.get(flag.key)) is not None:
        found["value"] = float(value) if flag.is_float and type(value) is int else value
        found["reason"] = _REASONS.get(decision.reason, "STATIC")
    return found


@lru_cache(maxsize=1)
def _flags(snapshot: Snapshot) -> dict[str, _Flag]:
    return {flag.key: flag for own in _flags_by_layer(snapshot).values() for flag in own}


@lru_cache(maxsize=1)
def _flags_by_layer(snapshot: Snapshot) -> dict[str, list[_Flag]]:
    config, flags = snapshot.version.config, {}
    holdout_params = config.holdout.params if config.holdout else {}
    for name, layer in config.layers.items():
        arms = [arm for experiment in layer.experiments.values() for arm in experiment.arms]
        all_params = [layer.defaults, holdout_params, *(arm.params for arm in arms)]
        floats = {key for params in all_params for key, value in params.items() if type(value) is float}
        flags[name] = [_Flag(key, name, key in floats) for key in sorted(layer.parameters)]
    return flags
