"""An interleave request: its shape, the page that answers it, and what is logged of that page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Required

from mmh3 import mmh3_x64_128_digest
from pydantic import AfterValidator, ConfigDict, Field, GetPydanticSchema, TypeAdapter, with_config
from typing_extensions import TypedDict

from evenhand import records
from evenhand.engine import Reason, Snapshot
from evenhand.fields import MAX_UNIT_BYTES, Name
from evenhand.interleaving import Page, coin, merge
from evenhand.messages import (
    STRICT,
    Attributes,
    Event,
    Identifier,
    Time,
    Units,
    fitting_a_record,
    identifier,
    with_units,
)
from evenhand.parsing import Fault, InvalidMessage, Objection, Parser
from evenhand.problems import show
from evenhand.versions import Phase

MAX_RANKING = 10_000

Item = str | int
Rankings = dict[str, list[Item]]


def _one_error(source: Any, handler: Any) -> Any:
    message = f"Input should be a string of 1 to {MAX_UNIT_BYTES} bytes, or a 64-bit integer"
    return handler(source) | {
        "mode": "left_to_right",
        "custom_error_type": "item",
        "custom_error_message": message,
    }


def _of_one_type(rankings: Rankings) -> Rankings:
    """All text or all integers, so that 7 and "7" are one item. Only odd lists are walked in Python."""
    try:
        plain = "".join(map("".join, rankings.values())).isascii()  # type: ignore[arg-type]
    except TypeError:
        plain = str not in set(map(type, chain(*rankings.values())))
    try:
        return rankings if plain else {arm: [*map(identifier, items)] for arm, items in rankings.items()}
    except Objection:
        raise Objection(f"must hold no item of more than {MAX_UNIT_BYTES} bytes") from None


_Item = Annotated[
    Annotated[str, Field(min_length=1, max_length=MAX_UNIT_BYTES)]
    | Annotated[int, Field(ge=-(2**63), lt=2**64)],
    GetPydanticSchema(_one_error),
]
_Ranking = Annotated[list[_Item], Field(max_length=MAX_RANKING, fail_fast=True)]
_EXAMPLE = {
    "unit": "u1",
    "experiment": "two-tower",
    "request": "r-1",
    "rankings": {"control": ["a", "b", "c"], "treatment": ["a", "c", "d"]},
    "k": 3,
}


@with_config(STRICT | ConfigDict(json_schema_extra={"examples": [_EXAMPLE]}))
class InterleaveRequest(TypedDict, total=False):
    """Needs `unit` or `units`, and the `attributes` that the experiment targets."""

    unit: Identifier
    units: Units
    attributes: Attributes
    experiment: Required[Name]
    request: Required[Annotated[Identifier, Field(description="The same on all pages, and on their clicks.")]]
    rankings: Required[
        Annotated[
            dict[str, _Ranking],
            Field(max_length=2, description="Each arm's whole list, best first."),
            AfterValidator(_of_one_type),
        ]
    ]
    k: Annotated[int, Field(ge=1, description="The page's length. The longer ranking's by default.")]
    offset: Annotated[int, Field(ge=0, description="How many items the earlier pages held.")]
    expose: Annotated[bool, Field(description="If false, the reply holds the exposure, and none is logged.")]
    time: Time


INTERLEAVE_REQUEST: Parser[InterleaveRequest] = Parser(
    TypeAdapter(Annotated[InterleaveRequest, AfterValidator(with_units)])
)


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
    phase, reason, arm = _standing(snapshot, request)
    if phase is None:
        return Served(unmerged(rankings[arm or arms[0]], k, offset), reason)

    unit, request_id = request["units"][phase.unit_type], request["request"]
    first = arms[coin(name, phase.phase, unit, request_id)]
    page = merge(rankings, first, k, offset)
    pairs: list[Any] = page.pairs
    try:
        pairs = fitting_a_record([*map(str, pairs)] if pairs and type(pairs[0]) is int else pairs)
    except Objection as objection:
        raise InvalidMessage(
            [Fault.at(["k"], f"is too high: a page's credited items {objection}", k)]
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
    return Served(page, reason, exposure)


def _arms(snapshot: Snapshot, request: InterleaveRequest) -> tuple[str, ...]:
    name, rankings = request["experiment"], request["rankings"]
    known = snapshot.version.interleavings
    if (arms := known.get(name)) is None:
        phrase = f"must be an experiment with `kind: interleaving`: the config has {show(list(known))}"
        raise InvalidMessage([Fault.at(["experiment"], phrase, name, config_may_lag=True)])
    if arms[0] not in rankings or arms[1] not in rankings:
        phrase = (
            f"must have the keys {show(arms)}, with [] for a ranker that did not run, not {show([*rankings])}"
        )
        raise InvalidMessage([Fault.at(["rankings"], phrase, config_may_lag=True)])
    return arms


def _standing(snapshot: Snapshot, request: InterleaveRequest) -> tuple[Phase | None, Reason, str | None]:
    """The phase, if the unit is to get a merged list; the reason; and any arm that it is overridden to."""
    phase = snapshot.version.phase(request["experiment"])
    if phase is None or phase.layer is None or not phase.definition.interleaves or phase.status == "stopped":
        return None, "no_experiment", None
    if phase.status == "halted":
        return None, "halted", None
    (decision,) = snapshot.decide(request["units"], request.get("attributes", {}), (phase.layer,))
    if decision.experiment != phase.experiment:
        return None, "no_experiment" if decision.experiment else decision.reason, None
    return (phase, decision.reason, None) if decision.rankers else (None, decision.reason, decision.arm)
