"""OpenFeature's remote evaluation protocol (OFREP 0.3), as pure handlers. A flag is a parameter."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any

import orjson
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from evenhand.config import DEFAULT_UNIT_TYPE
from evenhand.engine import Decision, Snapshot
from evenhand.messages import MAX_ATTRIBUTES, AssignRequest, Identifier, Units
from evenhand.parsing import InvalidMessage, Parser
from evenhand.problems import show, suggest
from evenhand_service.api import tallies
from evenhand_service.api.hot import Answer, HotRoute, expose

BULK_PATH = "/ofrep/v1/evaluate/flags"
_PREFIX = f"{BULK_PATH}/".encode()
_OWN_FIELDS = frozenset(("targetingKey", "units", "exposureId"))
_REASONS = {"assigned": "SPLIT", "holdout": "SPLIT", "override": "TARGETING_MATCH"}


@with_config(ConfigDict(extra="allow", strict=True))
class Context(TypedDict, total=False):
    """Any other field is an attribute."""

    targetingKey: Annotated[Identifier, Field(description="The user. Required, unless `units` is sent.")]
    units: Units
    exposureId: Annotated[Identifier, Field(description="Evaluations that share it are one exposure.")]


@with_config(ConfigDict(json_schema_extra={"examples": [{"context": {"targetingKey": "u1"}}]}))
class EvaluationRequest(TypedDict, total=False):
    context: Context


class Evaluation(TypedDict, total=False):
    key: str
    value: Any
    reason: str
    variant: str
    metadata: dict[str, str | int]


EVALUATION_REQUEST = Parser(TypeAdapter(EvaluationRequest))


class Refusal(Exception):
    """An error in the protocol's own terms, which providers turn into the caller's default."""

    def __init__(self, code: str, details: str, status: int = 400) -> None:
        super().__init__(details)
        self.code, self.status = code, status


@dataclass(frozen=True, slots=True)
class _Flag:
    layer: str
    is_float: bool
    """Typed providers refuse 1 for a float, so a parameter that is ever 0.5 is always sent as a float."""


def evaluate(key: str, snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Logs what an assign for the parameter's layer alone would."""
    flags = _flags(snapshot)
    if key not in flags:
        details = f"{show(key)} is not a parameter of any layer. {suggest(key, flags)}"
        raise Refusal("FLAG_NOT_FOUND", details, 404)
    request, flag = _request(body), flags[key]
    decisions = snapshot.decide(request["units"], request["attributes"], (flag.layer,))
    answer = Answer(orjson.dumps(_evaluation(key, flag, decisions[0])), 1, [], [])
    expose(snapshot, request, decisions, now_ms, answer)
    return answer


def evaluate_all(snapshot: Snapshot, body: bytes) -> bytes:
    """A prefetch, which says nothing of what was used, and so logs nothing."""
    request = _request(body)
    decisions = {each.layer: each for each in snapshot.decide(request["units"], request["attributes"])}
    flags = [_evaluation(key, flag, decisions[flag.layer]) for key, flag in _flags(snapshot).items()]
    return orjson.dumps({"flags": flags, "metadata": {"config_version": snapshot.version.version}})


def route_for(key: str) -> HotRoute:
    handle = partial(evaluate, key)
    return HotRoute("ofrep", BULK_PATH, "", handle, EVALUATION_REQUEST, Evaluation, 200, tallies.ASSIGNMENTS)


def plain_route(target: bytes) -> HotRoute | None:
    """For the lane, which leaves a target that needs decoding to the app."""
    key = target.removeprefix(_PREFIX)
    if key == target or not key.isascii() or any(mark in key for mark in b"%?#"):
        return None
    return route_for(key.decode())


def _request(body: bytes) -> AssignRequest:
    try:
        context: Any = EVALUATION_REQUEST.parse(body).get("context", {})
    except InvalidMessage as invalid:
        fault = invalid.faults[0]
        if fault.field == "context.targetingKey" and fault.value in ('""', "null"):
            raise Refusal("TARGETING_KEY_MISSING", fault.detail) from None
        raise Refusal("PARSE_ERROR" if fault.field == "body" else "INVALID_CONTEXT", fault.detail) from None
    units, user = context.get("units", {}), context.get("targetingKey")
    if user and units.setdefault(DEFAULT_UNIT_TYPE, user) != user:
        details = f"context.targetingKey must equal units.{DEFAULT_UNIT_TYPE} when both are sent."
        raise Refusal("INVALID_CONTEXT", details)
    if not units:
        raise Refusal("TARGETING_KEY_MISSING", "context.targetingKey is required: set it to the user's id.")
    # A context is shared with other tools, so what no rule could match is passed over and not refused.
    attributes = {name: value for name, value in context.items() if _is_attribute(name, value)}
    if len(attributes) > MAX_ATTRIBUTES:
        details = f"context must hold at most {MAX_ATTRIBUTES} attributes: send fewer. Got {len(attributes)}."
        raise Refusal("INVALID_CONTEXT", details)
    request: AssignRequest = {"units": units, "attributes": attributes}
    if "exposureId" in context:
        request["id"] = context["exposureId"]
    return request


def _is_attribute(name: str, value: object) -> bool:
    scalar = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return scalar and name not in _OWN_FIELDS


def _evaluation(key: str, flag: _Flag, decision: Decision) -> Evaluation:
    metadata: dict[str, str | int] = {"layer": decision.layer, "reason": decision.reason}
    if decision.experiment and decision.phase:
        metadata |= {"experiment": decision.experiment, "phase": decision.phase}
    # With no value, the provider serves the default in the caller's code.
    found: Evaluation = {
        "key": key,
        "reason": "DISABLED",
        "variant": decision.arm or "default",
        "metadata": metadata,
    }
    if (value := decision.params.get(key)) is not None:
        found["value"] = float(value) if flag.is_float and type(value) is int else value
        found["reason"] = _REASONS.get(decision.reason, "STATIC")
    return found


@lru_cache(maxsize=1)
def _flags(snapshot: Snapshot) -> dict[str, _Flag]:
    config, flags = snapshot.version.config, dict[str, _Flag]()
    held = config.holdout.params if config.holdout else {}
    for name, layer in config.layers.items():
        arms = [arm for experiment in layer.experiments.values() for arm in experiment.arms]
        every = [layer.defaults, held, *(arm.params for arm in arms)]
        floats = {key for params in every for key, value in params.items() if type(value) is float}
        flags |= {key: _Flag(name, key in floats) for key in sorted(layer.parameters)}
    return flags
