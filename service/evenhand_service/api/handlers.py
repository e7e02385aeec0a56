"""The handlers of the fast path's routes: assign, batch assign, events and interleave.

Each is a pure function from a snapshot and a request body to a reply and the records for the journal.
Both `fast_path` and the FastAPI app call them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import getrandbits
from typing import Any

import orjson

from evenhand.assign import exposure_labels
from evenhand.assign.engine import Decision, Snapshot
from evenhand.config.kinds import kind_of
from evenhand.errors import ErrorDetail, InvalidMessage
from evenhand.interleaving import Page
from evenhand.pages import serve_page
from evenhand.protocol import records
from evenhand.protocol.interleave_request import INTERLEAVE_REQUEST
from evenhand.protocol.messages import (
    ASSIGN_BATCH,
    ASSIGN_REQUEST,
    EVENT_BATCH,
    Arrival,
    AssignRequest,
    Event,
    Losses,
)
from evenhand.protocol.parsing import Parser
from evenhand.protocol.records import unit_hash
from evenhand.versions.model import Version
from evenhand_service.api.counters import ASSIGNMENTS, EVENTS_ACCEPTED, PAGES
from evenhand_service.api.schemas import Accepted, Assignment, Assignments, Interleaved

MAX_REPLY_BYTES = 64 * 2**20
"""Each result repeats the params, so without a limit a small batch could ask for gigabytes."""


@dataclass(slots=True)
class Dropped:
    """The events that a batch's sender reports having dropped."""

    events: int
    losses: Losses | None
    config_ms: int
    """When the config last changed. No phase has begun or ended since."""


@dataclass(slots=True)
class Answer:
    """A reply, and the unit hash and body of each record to journal before it is sent."""

    reply: bytes
    size: int
    """How many requests or events it answers."""
    hashes: list[int]
    bodies: list[bytes]
    dropped: Dropped | None = None
    etag: str = ""


Handler = Callable[[Snapshot, bytes, int], Answer]


@dataclass(slots=True)
class FastRoute:
    name: str
    """Its label in Prometheus, which must be in `counters.ROUTES`."""
    path: str
    handle: Handler
    request: Parser[Any]
    reply: type
    counter: int
    """The counter that each answer's size is added to."""
    status: int = 200
    needs_journal: bool = False
    """Whether a full journal rejects the request. Otherwise it is answered, and counted as unlogged."""


def assign(snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Decide for a unit, and log its exposure."""
    request = ASSIGN_REQUEST.parse(body, Arrival(now_ms, snapshot.version))
    answer = Answer(b"", 1, [], [])
    answer.reply = _assign(snapshot, request, now_ms, answer)
    return answer


def assign_batch(snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Decide for many units."""
    requests = ASSIGN_BATCH.parse(body, Arrival(now_ms, snapshot.version))["requests"]
    answer = Answer(b"", len(requests), [], [])
    results: list[bytes] = []
    room_bytes = MAX_REPLY_BYTES
    for request in requests:
        result = _assign(snapshot, request, now_ms, answer)
        if (room_bytes := room_bytes - len(result)) < 0:
            limit = (
                f"must be answerable in {MAX_REPLY_BYTES >> 20} MiB, which holds the first {len(results):,}"
            )
            raise InvalidMessage([ErrorDetail.at(["requests"], f"{limit}: send fewer, or name fewer layers")])
        results.append(result)
    answer.reply = b'{"results":[%b]}' % b",".join(results)
    return answer


def accept_events(snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Log events, all or none."""
    version = snapshot.version
    batch = EVENT_BATCH.parse(body, Arrival(now_ms, version))
    events = batch["events"]
    reply = {"accepted": len(events)}
    if "clock_offset" in batch:
        reply["received_at"] = now_ms
    answer = _answer_with_records(version, events, now_ms, orjson.dumps(reply), len(events))
    if dropped := batch.get("dropped"):
        answer.dropped = Dropped(dropped, batch.get("losses"), version.time_ms)
    return answer


def interleave(snapshot: Snapshot, body: bytes, now_ms: int) -> Answer:
    """Merge two rankers' lists, and log who gave what."""
    request = INTERLEAVE_REQUEST.parse(body, Arrival(now_ms, snapshot.version))
    served = serve_page(snapshot, request, now_ms)
    reply: dict[str, Any] = {"items": _items(served.page, request["rankings"], body), "reason": served.reason}
    events = [served.exposure] if served.exposure else []
    if not request.get("expose", True):
        reply["exposure"], events = served.exposure, []
        if served.exposure and "sent_at" in request:
            # Convert back to the caller's clock, because /v1/events will correct the time again.
            served.exposure["time"] += request["sent_at"] - now_ms
    elif served.exposure and "properties" in served.exposure:
        served.exposure["properties"] = request["properties"]
    return _answer_with_records(snapshot.version, events, now_ms, orjson.dumps(reply), 1)


def _items(page: Page[Any], arms: Iterable[str], body: bytes) -> object:
    """Joining strings that need no escaping is faster: with orjson, a page of 100 takes 7% longer."""
    if not page.items or type(page.items[0]) is int or b"\\" in body:
        return [{"item": item, "arm": arm} for item, arm in zip(page.items, page.arms, strict=True)]
    opening = ',{"item":"'
    endings: dict[str | None, str] = {arm: f'","arm":"{arm}"}}{opening}' for arm in arms}
    endings[None] = f'","arm":null}}{opening}'
    parts = page.items * 2
    parts[::2], parts[1::2] = page.items, map(endings.get, page.arms)
    return orjson.Fragment(f'[{{"item":"{"".join(parts).removesuffix(opening)}]')


def _answer_with_records(
    version: Version, events: list[Event], now_ms: int, reply: bytes, size: int
) -> Answer:
    """Builds one record for each unit of each event. It modifies the events."""
    hashes, bodies = [], []
    # Fields that are not popped below are copied into the event's records unchanged.
    event: Any
    for event in events:
        kind, units, time_ms = event.pop("type"), event.pop("units"), event.pop("time", now_ms)
        event.pop("unit", None)
        labels = None
        if event:
            experiment, arm = event.pop("experiment", None), event.pop("arm", None)
            number = event.pop("phase", 0)
            phase = version.phase(experiment, number) if experiment else None
            drawn = event.pop("propensities", None)
            if phase and kind_of(phase.definition).enrols(event):
                event.pop("arms", None)
                labels = exposure_labels.of_arm(version, units, phase, arm, time_ms)
            elif kind == records.EXPOSURE:
                labels = exposure_labels.of_arms(version, units, event.pop("arms", ()), time_ms)
            attributes = event.pop("attributes", None)
            if attributes and (dimensions := records.dimensions(version.config.dimensions, attributes)):
                event["dimensions"] = dimensions
        for unit_type in labels or units:
            if labels:
                details = event | {"arms": labels[unit_type]} if labels[unit_type] else event
                if drawn and (own := [label for label in labels[unit_type] if label in drawn]):
                    details = details | {"propensities": [records.propensity(x, drawn[x]) for x in own]}
                if len(labels) > 1 and (linked := exposure_labels.linked(labels, unit_type)):
                    details = details | {"linked_arms": linked}
            elif len(units) > 1:
                details = event | {"other_unit_types": [other for other in units if other != unit_type]}
            else:
                details = event
            hashes.append(unit_hash(units[unit_type]))
            bodies.append(records.body(kind, unit_type, units[unit_type], time_ms, details))
    return Answer(reply, size, hashes, bodies)


def _assign(snapshot: Snapshot, request: AssignRequest, now_ms: int, answer: Answer) -> bytes:
    """Returns the request's result, and adds its exposures to the answer."""
    id = (request.get("id") or new_id()) if snapshot.bandits else ""
    decisions = snapshot.decide(request["units"], request.get("attributes", {}), request.get("layers"), id)
    drawn = []
    if id:
        for decision in decisions:
            if decision.propensity:
                drawn.append(decision.logged_propensity)
                request["id"] = id
    if request.get("expose", True):
        expose(snapshot, request, decisions, now_ms, answer, drawn)
    # Prebuilt JSON: calling orjson instead makes a request 10% slower, and a batch 26%.
    members = b",".join([decision.json for decision in decisions])
    if drawn:
        reply = b'{"config_version":%d,"id":%b,"layers":{%b}}'
        return reply % (snapshot.version.version, orjson.dumps(id), members)
    return b'{"config_version":%d,"layers":{%b}}' % (snapshot.version.version, members)


def new_id() -> str:
    """For a request that came without one. Bandits draw by it, and its rewards name it."""
    return f"{getrandbits(64):016x}"


def expose(
    snapshot: Snapshot,
    request: AssignRequest,
    decisions: list[Decision],
    now_ms: int,
    answer: Answer,
    drawn: Sequence[str],
) -> None:
    """Adds to the answer a record for each unit type, enrolled or not. `drawn` is logged propensities."""
    units, time_ms = request["units"], request.get("time", now_ms)
    id, attributes, properties = request.get("id"), request.get("attributes"), request.get("properties")
    dimensions = records.dimensions(snapshot.dimensions, attributes) if attributes else ()
    holdout_unit_type = snapshot.holdout_unit_type
    if "time" in request:
        # A request that is dated before a phase began does not enrol the unit in that phase.
        phases = snapshot.version.latest_phases
        decisions = [
            each for each in decisions if each.experiment and phases[each.experiment].started_ms <= time_ms
        ]
        if (holdout := snapshot.version.holdout) and time_ms < holdout.started_ms:
            holdout_unit_type = None
    for unit_type, unit in units.items():
        labels = []
        for decision in decisions:  # A comprehension's call would cost 1% of a request.
            if decision.label and decision.unit_type == unit_type:
                labels.append(decision.label)
        if unit_type == holdout_unit_type:
            labels.append(snapshot.holdout_label(units))
        own = drawn
        if drawn and (len(units) > 1 or "time" in request):
            own = [entry for entry in drawn if entry.partition("=")[0] in labels]
        linked = []
        if len(units) > 1:
            linked = [each.label for each in decisions if each.label and each.unit_type != unit_type]
            if unit_type != holdout_unit_type and holdout_unit_type in units:
                linked.append(snapshot.holdout_label(units))
        body = records.exposure(unit_type, unit, time_ms, id, labels, dimensions, properties, own, linked)
        answer.hashes.append(unit_hash(unit))
        answer.bodies.append(body)


FAST_ROUTES = (
    FastRoute("assign", "/v1/assign", assign, ASSIGN_REQUEST, Assignment, ASSIGNMENTS),
    FastRoute("assign_batch", "/v1/assign/batch", assign_batch, ASSIGN_BATCH, Assignments, ASSIGNMENTS),
    FastRoute(
        "events", "/v1/events", accept_events, EVENT_BATCH, Accepted, EVENTS_ACCEPTED, 202, needs_journal=True
    ),
    FastRoute("interleave", "/v1/interleave", interleave, INTERLEAVE_REQUEST, Interleaved, PAGES),
)
