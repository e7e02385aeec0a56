"""The bodies of assign requests and events: their shapes, limits and rules.

They are typed dictionaries rather than models, which halves the cost of validating them. Once
parsed, each has `units`, its identifiers are text, its `properties` are as a record holds them, and any
`time` is in epoch milliseconds by the server's clock.

Fields are validated in the order declared, so those that correct a time come before it.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Annotated, Any

import orjson
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    with_config,
)
from typing_extensions import NotRequired, Required, TypedDict, get_type_hints

from evenhand.bucketing import BUCKETS
from evenhand.config.fields import MAX_UNIT_BYTES, Name
from evenhand.config.model import DEFAULT_UNIT_TYPE, MAX_LAYERS
from evenhand.durations import DAY_MS
from evenhand.formatting import show
from evenhand.protocol import properties
from evenhand.protocol.parsing import InvalidField, Parser, has_too_many_values
from evenhand.protocol.records import EXPOSURE
from evenhand.versions.model import Version

MAX_BATCH = 5_000
MAX_ATTRIBUTES = 100
MAX_LIST_ENTRIES = 1_000
MAX_UNIT_TYPES = 10
MAX_ARMS_EXPOSED = MAX_LAYERS + 1  # and the holdout
MAX_PAIRS_BYTES = 256 * 1024  # so that a record fits a Kafka message
MAX_RANKING = 10_000
MAX_VALUE = 1e15
MAX_AGE_MS = 7 * DAY_MS
MAX_LEAD_MS = 5 * 60_000
MAX_DROPPED = 10**9

_LATEST_MS = 2**48
_CLOCK_STEP_MS = 1_000
_LISTED_LAYERS = 10
_SAMPLED_BYTES = 4096
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_EPOCH = datetime.fromtimestamp(0, timezone.utc)
STRICT = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


def identifier(value: object) -> str:
    if type(value) is int:
        value = str(value)
    if type(value) is str and 0 < len(value.encode()) <= MAX_UNIT_BYTES:
        return value
    raise InvalidField(f"must be a string of 1 to {MAX_UNIT_BYTES} bytes, or an integer")


def epoch_ms(value: object) -> int | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str) and (match := _RFC_3339.fullmatch(value.upper())):
        # Python 3.10 reads neither "Z" nor fractions of any length.
        seconds, fraction, offset = match.groups("")
        time = datetime.fromisoformat(seconds + offset.replace("Z", "+00:00"))
        return (time - _EPOCH) // timedelta(milliseconds=1) + int(fraction[:3].ljust(3, "0"))
    raise InvalidField("must be epoch milliseconds, or RFC 3339 with an offset, as in 2027-01-02T10:00:00Z")


def _clock_ms(value: object) -> int:
    if not 0 <= (time_ms := epoch_ms(value)) < _LATEST_MS:
        raise InvalidField("must be a time from 1970 on, in epoch milliseconds or RFC 3339")
    return int(time_ms)


def _time_ms(value: object, info: ValidationInfo) -> int:
    time_ms, arrival = epoch_ms(value), _arrival(info)
    # This is the present time on the sender's clock.
    now_ms: int = info.data.get("sent_at", arrival.time_ms - arrival.offset_ms)
    if not now_ms - MAX_AGE_MS <= time_ms <= now_ms + MAX_LEAD_MS:
        now = "arrival" if now_ms == arrival.time_ms else "sent_at"
        raise InvalidField(
            f"must lie between 7 days before and 5 minutes after {now}, {now_ms} in epoch milliseconds"
        )
    return int(time_ms) + arrival.time_ms - now_ms


def _correct_batch(sent_ms: int, info: ValidationInfo) -> int:
    arrival = _arrival(info)
    arrival.offset_ms = arrival.time_ms - sent_ms
    return sent_ms


def _bound_offset(bounds: list[int] | None, info: ValidationInfo) -> list[int] | None:
    if bounds is None:
        return None
    if len(bounds) != 2 or bounds[0] > bounds[1] or "sent_at" not in info.data:
        raise InvalidField("must be [lowest, highest] in milliseconds, in a batch with sent_at")
    (low, high), arrival = bounds, _arrival(info)
    # A delay cannot put the offset below its lower bound, so that means the clock was set since.
    if arrival.offset_ms >= low - _CLOCK_STEP_MS:
        arrival.offset_ms, arrival.uncertainty_ms = high, min(high - low, MAX_LEAD_MS)
    return bounds


def _known_layers(names: list[str], info: ValidationInfo) -> list[str]:
    known = _arrival(info).version.config.layers
    for name in names:
        if name not in known:
            choices = ", ".join(islice(known, _LISTED_LAYERS)) or "none"
            raise InvalidField(f"must not hold {show(name)}: the config's layers include {choices}")
    return list(dict.fromkeys(names))


def fitting_a_record(pairs: list[str]) -> list[str]:
    if len(orjson.dumps(pairs)) > MAX_PAIRS_BYTES:
        raise InvalidField(f"must come to at most {MAX_PAIRS_BYTES >> 10} KiB: serve shorter pages")
    return pairs


def _attribute(source: Any, handler: Any) -> Any:
    """Gives the union a single error, where pydantic would give one for each member.

    In strict mode the first member that fits is the right one. Trying the rest too makes parsing 60% slower.
    """
    message = "Input should be a string, a finite number, a boolean, null, or an array of up to "
    message += f"{MAX_LIST_ENTRIES:,} strings, numbers and booleans"
    schema = handler(source)
    schema["schema"] |= {
        "mode": "left_to_right",
        "custom_error_type": "scalar",
        "custom_error_message": message,
    }
    return schema


def documented_as(input_type: Any) -> WithJsonSchema:
    """The JSON Schema of what a `PlainValidator` accepts, which pydantic cannot infer."""
    return WithJsonSchema(TypeAdapter(input_type).json_schema(), mode="validation")


_IdentifierInput = Annotated[str, Field(min_length=1, max_length=MAX_UNIT_BYTES)] | int
Identifier = Annotated[str, PlainValidator(identifier), documented_as(_IdentifierInput)]
Time = Annotated[
    int,
    PlainValidator(_time_ms),
    documented_as(int | datetime),
    Field(description="From 7 days before arrival to 5 minutes after. Arrival by default."),
]
_Clock = Annotated[int, PlainValidator(_clock_ms), documented_as(int | datetime)]
SentAt = Annotated[
    _Clock,
    Field(description="The sender's clock as it sends. Times move by its difference from the server's."),
]
_BatchSentAt = Annotated[SentAt, AfterValidator(_correct_batch)]
Units = Annotated[dict[Name, Identifier], Field(min_length=1, max_length=MAX_UNIT_TYPES)]
_Entries = Annotated[list[str | bool | int | float], Field(max_length=MAX_LIST_ENTRIES, fail_fast=True)]
_Attribute = Annotated[str | bool | int | float | _Entries | None, GetPydanticSchema(_attribute)]
Attributes = Annotated[dict[str, _Attribute], Field(max_length=MAX_ATTRIBUTES)]
_PropertyText = Annotated[str, Field(max_length=properties.MAX_BYTES)]
_PropertiesInput = Annotated[
    dict[str, _PropertyText | bool | float | None], Field(max_length=properties.MAX_PROPERTIES)
]
Properties = Annotated[
    Any,
    PlainValidator(properties.stored),
    documented_as(_PropertiesInput),
    Field(description="Logged with the event, for metrics' filters and for breakdowns."),
]


@with_config(STRICT | ConfigDict(json_schema_extra={"examples": [{"unit": "u1"}]}))
class AssignRequest(TypedDict, total=False):
    """Needs `unit`, which is short for `"units": {"user": ...}`, or `units`."""

    unit: Identifier
    units: Units
    attributes: Attributes
    properties: Properties
    layers: Annotated[
        list[str], Field(fail_fast=True, description="All by default."), AfterValidator(_known_layers)
    ]
    expose: Annotated[bool, Field(description="Whether to log the exposure. True by default.")]
    id: Annotated[Identifier, Field(description="A retry with it counts once. Bandits draw by it.")]
    sent_at: SentAt
    time: Time


@with_config(STRICT | ConfigDict(json_schema_extra={"examples": [{"type": "click", "unit": "u1"}]}))
class Event(TypedDict, total=False):
    """Needs `unit` or `units`. An exposure also needs `arms`, or `experiment`, `phase` and `arm`."""

    type: Required[Name]
    unit: Identifier
    units: Units
    value: Annotated[float, Field(ge=-MAX_VALUE, le=MAX_VALUE)]
    id: Identifier
    time: Time
    request: Identifier
    item: Identifier
    propensity: Annotated[
        float,
        Field(gt=0, le=1, description="The chance that `item` had of being shown, or a bandit's `arm`."),
    ]
    attributes: Attributes
    properties: Properties
    experiment: Name | None
    phase: int | None
    arm: Name | None
    arms: Annotated[
        list[str],
        Field(max_length=MAX_ARMS_EXPOSED, description='"experiment:phase:arm" for each layer assigned.'),
    ]
    propensities: Annotated[
        dict[str, Annotated[float, Field(ge=1 / BUCKETS, le=1)]],
        Field(max_length=MAX_ARMS_EXPOSED, description="For each bandit's label in `arms`, its propensity."),
    ]
    pairs: Annotated[
        list[Identifier],
        Field(fail_fast=True, description="An interleaved page's credited items. `arm` went first."),
        AfterValidator(fitting_a_record),
    ]
    lengths: Annotated[
        list[Annotated[int, Field(ge=0, le=MAX_RANKING)]],
        Field(max_length=2, description="With `pairs`: how many items `arm` had, then the other ranker."),
    ]


@dataclass(slots=True)
class Arrival:
    """The context for validating a message: its arrival time and the current config."""

    time_ms: int
    version: Version
    offset_ms: int = 0
    """The correction to a batch's times: the upper bound on the server's clock minus the sender's."""
    uncertainty_ms: int = 0
    """Exposures are corrected by this much less, so that none moves past an outcome that followed it."""


def _arrival(info: ValidationInfo) -> Arrival:
    return info.context  # type: ignore[return-value]


def with_units(message: Any) -> Any:
    if "units" not in message:
        if "unit" not in message:
            raise InvalidField('is required: send "unit", or "units" by unit type', "unit")
        message["units"] = {DEFAULT_UNIT_TYPE: message["unit"]}
    elif (
        "unit" in message
        and message["units"].setdefault(DEFAULT_UNIT_TYPE, message["unit"]) != message["unit"]
    ):
        raise InvalidField(f"must equal units.{DEFAULT_UNIT_TYPE} when both are sent", "unit")
    return message


def _check_event(event: Event, info: ValidationInfo) -> Event:
    with_units(event)
    arrival: Arrival = info.context  # type: ignore[assignment]
    kind, version = event["type"], arrival.version
    if arrival.uncertainty_ms and kind == EXPOSURE and "time" in event:
        event["time"] -= arrival.uncertainty_ms
    if "value" not in event and kind in version.valued_events:
        raise InvalidField(f"is required, because a metric reads the values of {kind} events", "value")
    if "pairs" in event:
        _check_pairs(event, version)
    elif "lengths" in event:
        raise InvalidField("is only for an interleaved page's exposure, which has pairs", "lengths")
    if "arms" in event:
        _check_arms(event, version)
    elif kind == EXPOSURE:
        _check_exposure(event, version)
    elif event.get("experiment") or event.get("phase") or event.get("arm"):
        raise InvalidField("must be exposure, or else leave out experiment, phase and arm", "type")
    if "propensities" in event:
        _check_propensities(event, version)
    if "propensity" in event and not ("request" in event and "item" in event):
        raise InvalidField("needs request and item, by which its reward is found", "propensity")
    return event


def _check_propensities(event: Event, version: Version) -> None:
    arms = set(event.get("arms", ()))
    for label in event["propensities"]:
        if label not in arms or not version.phases_by_label[label].draws_per_request:
            raise InvalidField(f"must hold only bandits' labels in arms, not {show(label)}", "propensities")
    if event["propensities"] and "id" not in event:
        raise InvalidField("is required of a bandit's exposure: send the id that assign drew by", "id")


def _check_pairs(event: Event, version: Version) -> None:
    phase = version.phase(event.get("experiment") or "", event.get("phase"))
    if not event.get("experiment") or (phase and event.get("phase") and not phase.rankers):
        raise InvalidField("is only for an exposure to an experiment with `kind: interleaving`", "pairs")
    if "request" not in event:
        raise InvalidField("is required with pairs, since clicks are credited by it", "request")
    if len(event["pairs"]) % 2:
        raise InvalidField(
            "must hold whole pairs: leave out an item whose partner is on another page", "pairs"
        )
    if "lengths" in event and len(event["lengths"]) != 2:
        raise InvalidField(
            "must hold two lengths: that of the ranker that went first, then the other's", "lengths"
        )


def _check_arms(event: Event, version: Version) -> None:
    if event["type"] != EXPOSURE or "experiment" in event or "phase" in event or "arm" in event:
        raise InvalidField("is only for an exposure, in place of experiment, phase and arm", "arms")
    seen = set()
    for label in event["arms"]:
        if (phase := version.phases_by_label.get(label)) is None:
            phrase = (
                f'must hold "experiment:phase:arm" of A/B or bandit phases that have run, not {show(label)}'
            )
            raise InvalidField(phrase, "arms", config_may_lag=label.count(":") == 2)
        if phase.experiment in seen:
            raise InvalidField(f"must name {phase.experiment} only once", "arms")
        if phase.unit_type not in event["units"]:
            raise InvalidField(f"must hold a {phase.unit_type}, the unit type of {phase.experiment}", "units")
        seen.add(phase.experiment)


def _check_exposure(event: Event, version: Version) -> None:
    for field in ("experiment", "phase", "arm"):
        if field not in event:
            raise InvalidField("is required of an exposure: send it as assign gave it", field)
    experiment, number, arm = event["experiment"], event["phase"], event["arm"]
    if experiment is None and number is None and arm is None:
        return  # The unit was in no experiment, but later experiments use its history.
    if experiment is None or number is None or arm is None:
        raise InvalidField(
            "must be null only together with phase and arm, as assign gives them", "experiment"
        )
    phase = version.phase(experiment, number)
    if phase is None:
        latest = version.phase(experiment)
        if latest is None:
            raise InvalidField(
                "must be an experiment that has run: see GET /v1/experiments",
                "experiment",
                config_may_lag=True,
            )
        raise InvalidField(
            f"must be a phase of {experiment} that has run; its latest is {latest.phase}",
            "phase",
            config_may_lag=True,
        )
    arms = [each.name for each in phase.definition.arms]
    if arm not in arms:
        raise InvalidField(f"must be an arm of {experiment} in phase {number}: {', '.join(arms)}", "arm")
    if phase.unit_type not in event["units"]:
        raise InvalidField(f"must hold a {phase.unit_type}, the unit type of {experiment}", "units")
    if phase.draws_per_request:
        if event.get("propensity", 0) < 1 / BUCKETS:
            raise InvalidField("is required of a bandit's exposure: send it as assign gave it", "propensity")
        event["arms"] = [label := phase.label(arm)]
        event["propensities"] = {label: event.pop("propensity")}


_Request = Annotated[AssignRequest, AfterValidator(with_units)]
_Event = Annotated[Event, AfterValidator(_check_event)]


@with_config(STRICT)
class AssignBatch(TypedDict):
    sent_at: NotRequired[_BatchSentAt]
    requests: Annotated[list[_Request], Field(max_length=MAX_BATCH)]


@with_config(STRICT)
class Losses(TypedDict):
    """Which losses `dropped` counts, so that a retry counts once, and when they happened."""

    sender: Identifier
    total: Annotated[int, Field(ge=0, le=1000 * MAX_DROPPED, description="In the sender's life, with these.")]
    since: _Clock
    until: _Clock


def _check_losses(losses: Losses, info: ValidationInfo) -> Losses:
    if losses["total"] < info.data.get("dropped", 0):
        raise InvalidField("must be at least dropped, which it includes", "total")
    arrival = _arrival(info)
    now_ms, offset_ms = arrival.time_ms, arrival.offset_ms
    # The times are clamped, because rejecting one would hide the loss.
    losses["until"] = max(now_ms - MAX_AGE_MS, min(now_ms, losses["until"] + offset_ms))
    losses["since"] = max(now_ms - MAX_AGE_MS, min(losses["until"], losses["since"] + offset_ms))
    return losses


@with_config(STRICT)
class EventBatch(TypedDict, total=False):
    sent_at: _BatchSentAt
    clock_offset: Annotated[
        Annotated[list[Annotated[int, Field(ge=-_LATEST_MS, le=_LATEST_MS)]], Field(max_length=2)] | None,
        Field(description="Bounds on the server's clock minus the sender's. The reply has `received_at`."),
        AfterValidator(_bound_offset),
    ]
    dropped: Annotated[
        int, Field(ge=0, le=MAX_DROPPED, description="Events that the sender has lost since it last said.")
    ]
    losses: Annotated[Losses, AfterValidator(_check_losses)]
    events: Required[Annotated[list[_Event], Field(max_length=MAX_BATCH)]]


def _with_fields(message: Any, **fields: Any) -> Any:
    own = get_type_hints(message, include_extras=True)
    return with_config(STRICT)(TypedDict(message.__name__, own | fields, total=False))  # type: ignore[operator]


# orjson reads an integer beyond 64 bits as a float, so large floats are left to the general parser.
_SmallAttributes = Annotated[
    dict[str, str | bool | int | Annotated[float, Field(gt=-1e18, lt=1e18)] | None],
    Field(max_length=MAX_ATTRIBUTES),
]
_RawEvent: Any = Annotated[
    _with_fields(Event, properties=Any, attributes=_SmallAttributes), AfterValidator(_check_event)
]
_RawBatch = _with_fields(
    EventBatch, events=Required[Annotated[list[_RawEvent], Field(max_length=MAX_BATCH, fail_fast=True)]]
)


class _BatchParser(Parser[EventBatch]):
    """Checks a whole batch's properties at once. The general parser handles other batches, and all errors."""

    def __init__(self) -> None:
        super().__init__(TypeAdapter(EventBatch))
        self._raw = TypeAdapter(_RawBatch).validator.validate_python

    def parse(self, body: bytes, context: Any = None) -> EventBatch:
        if body.find(b'"properties"', 0, _SAMPLED_BYTES) >= 0 and not has_too_many_values(body):
            with suppress(ValueError, TypeError):
                batch: EventBatch = self._raw(orjson.loads(body), context=replace(context))
                properties.store_all(batch["events"])
                return batch
        return super().parse(body, context)


ASSIGN_REQUEST: Parser[AssignRequest] = Parser(TypeAdapter(_Request))
ASSIGN_BATCH = Parser(TypeAdapter(AssignBatch))
EVENT: Parser[Event] = Parser(TypeAdapter(_Event))
EVENT_BATCH = _BatchParser()
