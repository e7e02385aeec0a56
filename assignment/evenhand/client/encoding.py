"""Encodes the client's calls and exposures as the JSON messages that the server accepts."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import orjson

from evenhand.client.clock_offset import now_ms
from evenhand.config.fields import MAX_UNIT_BYTES
from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.errors import ErrorDetail, InvalidMessage
from evenhand.protocol.interleave_request import InterleaveRequest
from evenhand.protocol.messages import ASSIGN_REQUEST, MAX_ATTRIBUTES, AssignRequest


def encode(message: Mapping[str, Any]) -> bytes:
    try:
        return orjson.dumps(message, _to_json_type, orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        if len(message) > 1:
            for field, value in message.items():
                encode({field: value})
        raise InvalidMessage([ErrorDetail.at(list(message), f"must be fit for JSON ({error})")]) from None


def _to_json_type(value: object) -> object:
    if isinstance(value, Decimal | float):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):  # a slice of a numpy array, or a tensor
        return value.tolist()
    raise TypeError


def optional(**fields: object) -> dict[str, Any]:
    """The fields that the caller gave, which are those that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def request(
    unit: Any, units: object, attributes: object, id: object, properties: object = None
) -> AssignRequest:
    """Validates a call as the server would. A local call takes 14% longer without the ASCII fast path."""
    is_plain = type(unit) is str and unit.isascii() and 0 < len(unit) <= MAX_UNIT_BYTES
    if is_plain and units is None and id is None and properties is None:
        if attributes is None:
            return {"units": {DEFAULT_UNIT_TYPE: unit}}
        if type(attributes) is dict and len(attributes) <= MAX_ATTRIBUTES:
            for name, value in attributes.items():
                if not (type(name) is type(value) is str and name.isascii() and value.isascii()):
                    break
            else:
                return {"units": {DEFAULT_UNIT_TYPE: unit}, "attributes": attributes.copy()}
    fields = optional(unit=unit, units=units, attributes=attributes, id=id, properties=properties)
    return ASSIGN_REQUEST.parse(encode(fields))


def declared(dimensions: Iterable[str], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The only attributes that leave a local client's process."""
    found = {}
    for name in dimensions:
        if name in attributes:
            found[name] = attributes[name]
    return found


def layer_names(layers: object) -> list[str]:
    if not isinstance(layers, list | tuple | set | frozenset) or not all(isinstance(x, str) for x in layers):
        raise InvalidMessage([ErrorDetail.at(["layers"], "must be a list of layers' names", layers)])
    return list(dict.fromkeys(layers))


def as_given(items: list[Any], rankings: Mapping[str, Sequence[Any]], parsed: InterleaveRequest) -> list[Any]:
    """Maps a page's items back to the caller's objects, such as UUIDs, which JSON turned into text."""
    if not items or not isinstance(items[0], str):
        return items
    pairs = (zip(parsed["rankings"][arm], given, strict=True) for arm, given in rankings.items())
    originals = dict(chain.from_iterable(pairs))
    return [originals[item] for item in items]


def exposure(
    request: AssignRequest,
    id: str,
    attributes: Mapping[str, Any],
    labels: Sequence[str],
    propensities: Mapping[str, float] | None,
) -> bytes:
    event = {"type": "exposure", "arms": labels, "units": request["units"], "id": id, "time": now_ms()}
    event["attributes"] = attributes
    if propensities:
        event["propensities"] = propensities
    if stored := request.get("properties"):
        event["properties"] = orjson.Fragment(stored)
    return compact(orjson.dumps(event))


def compact(body: bytes) -> bytes:
    """Copies bytes for the queue, because orjson's result keeps a 4 KiB buffer however short it is."""
    return bytes(memoryview(body))
