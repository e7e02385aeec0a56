"""Serves an interleave request: checks enrolment, merges the rankings and builds the page's exposure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from mmh3 import mmh3_x64_128_digest

from evenhand.assign.engine import Reason, Snapshot
from evenhand.errors import ErrorDetail, InvalidMessage
from evenhand.formatting import show
from evenhand.interleaving import Page, coin, length, merge
from evenhand.protocol import records
from evenhand.protocol.interleave_request import InterleaveRequest, Item
from evenhand.protocol.messages import Event, fitting_a_record
from evenhand.protocol.parsing import InvalidField
from evenhand.versions.model import Phase


@dataclass(slots=True)
class Served:
    page: Page[Item]
    reason: Reason
    exposure: Event | None = None
    """What to log, as an event that `POST /v1/events` takes. None unless the page is analysed."""


def unmerged(ranking: Sequence[Item], k: int, offset: int) -> Page[Item]:
    items = list(dict.fromkeys(ranking))[offset : offset + k]
    return Page(items, [None] * len(items))


def serve_page(snapshot: Snapshot, request: InterleaveRequest, now_ms: int) -> Served:
    """Answers a request that `INTERLEAVE_REQUEST` has parsed. Raises `InvalidMessage`."""
    name, rankings, arms = request["experiment"], request["rankings"], _arms(snapshot, request)
    offset, k = request.get("offset", 0), request.get("k") or max(map(len, rankings.values()))
    phase, reason, arm = _enrolment(snapshot, request)
    if phase is None:
        return Served(unmerged(rankings[arm or arms[0]], k, offset), reason)

    unit, request_id = request["units"][phase.unit_type], request["request"]
    first, second = arms[::-1] if coin(name, phase.phase, unit, request_id) else arms
    page = merge(rankings, first, k, offset)
    if "time" in request and request["time"] < phase.started_ms:
        return Served(page, reason)
    pairs: list[Any] = page.pairs
    try:
        pairs = fitting_a_record([*map(str, pairs)] if pairs and type(pairs[0]) is int else pairs)
    except InvalidField as invalid:
        raise InvalidMessage(
            [ErrorDetail.at(["k"], f"is too high: a page's credited items {invalid}", k)]
        ) from None
    exposure: Event = {
        "type": records.EXPOSURE,
        "units": {phase.unit_type: unit},
        "time": request.get("time", now_ms),
        # A retry of this page counts once, and no id of the caller's own collides with it.
        "id": mmh3_x64_128_digest(f"page:{offset}:{k}:{request_id}".encode()).hex(),
        "request": request_id,
        "experiment": name,
        "phase": phase.phase,
        "arm": first,
        "pairs": pairs,
    }
    if stored := request.get("properties"):
        exposure["properties"] = orjson.loads(stored)
    lengths = [length(rankings[first], offset + k), length(rankings[second], offset + k)]
    if lengths[0] != lengths[1] or not lengths[0]:
        exposure["lengths"] = lengths
    return Served(page, reason, exposure)


def _arms(snapshot: Snapshot, request: InterleaveRequest) -> tuple[str, ...]:
    name, rankings = request["experiment"], request["rankings"]
    known = snapshot.version.interleavings
    if (arms := known.get(name)) is None:
        phrase = f"must be an experiment with `kind: interleaving`: the config has {show(list(known))}"
        raise InvalidMessage([ErrorDetail.at(["experiment"], phrase, name, config_may_lag=True)])
    if arms[0] not in rankings or arms[1] not in rankings:
        phrase = (
            f"must have the keys {show(arms)}, with [] for a ranker that did not run, not {show([*rankings])}"
        )
        raise InvalidMessage([ErrorDetail.at(["rankings"], phrase, config_may_lag=True)])
    return arms


def _enrolment(snapshot: Snapshot, request: InterleaveRequest) -> tuple[Phase | None, Reason, str | None]:
    """Returns the phase if the unit gets a merged list, the reason, and the arm of any override."""
    phase = snapshot.version.phase(request["experiment"])
    if not (phase and phase.layer and phase.rankers) or phase.status == "stopped":
        return None, "no_experiment", None
    if phase.status == "halted":
        return None, "halted", None
    (decision,) = snapshot.decide(request["units"], request.get("attributes", {}), (phase.layer,))
    if decision.experiment != phase.experiment:
        return None, "no_experiment" if decision.experiment else decision.reason, None
    return (phase, decision.reason, None) if decision.rankers else (None, decision.reason, decision.arm)
