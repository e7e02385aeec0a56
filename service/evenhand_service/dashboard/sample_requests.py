"""Requests that can be pasted into a shell, and that enrol a unit in a running phase."""

import json
import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import chain

from evenhand.bucketing import BUCKETS, bucket, holdout_salt, layer_salt
from evenhand.config.targeting import Comparison, Rule, choices, compile_rules, time_bound
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand.protocol.records import EXPOSURE
from evenhand.versions.allocation import Ranges
from evenhand.versions.model import Phase, Version

_MAX_TRIES = 1_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)


def sample_commands(version: Version, phase: Phase, origin: str, *, needs_key: bool) -> str:
    """Raises `InvalidInput`, which says why no unit can join."""
    experiment, name = phase.definition, phase.experiment
    unit = {"units": {phase.unit_type: _unit(version, phase)}}
    attributes = {key: _passing(key, rule) for key, rule in experiment.targeting.items()}
    asker: dict[str, object] = {**unit, "attributes": attributes} if attributes else {**unit}
    events: list[dict[str, object]]
    if phase.rankers:
        rankings = {arm: [item] for arm, item in zip(phase.rankers, "ab", strict=True)}
        merge = {"experiment": name, "request": "r1", "rankings": rankings, "k": 2}
        first, events = (
            ("interleave", asker | merge),
            [{"type": experiment.credited_event, **unit, "request": "r1", "item": "a"}],
        )
    elif phase.draws_per_request:
        first = ("assign", asker | {"layers": [phase.layer], "id": "r1"})
        reward = experiment.credited_event
        events = [
            {"type": reward, **unit, "request": "r1"}
            | ({"value": 1} if reward in version.valued_events else {})
        ]
    else:
        first = ("assign", asker | ({"layers": [phase.layer]} if phase.layer else {}))
        primary = version.config.metrics[experiment.primary].events
        types = dict.fromkeys(each for each in (experiment.trigger, *primary) if each and each != EXPOSURE)
        events = [
            {"type": each, **unit} | ({"value": 1} if each in version.valued_events else {}) for each in types
        ]
    key = ' -H "Authorization: Bearer $EVENHAND_API_KEY"' if needs_key else ""
    return "\n".join(
        f"curl {shlex.quote(f'{origin}/v1/{path}')}{key} -d {shlex.quote(json.dumps(body))}"
        for path, body in [first] + [("events", {"events": events})] * bool(events)
    )


def _unit(version: Version, phase: Phase) -> str:
    ranges = version.buckets(phase.layer, phase.experiment) if phase.layer else ((0, BUCKETS),)
    if not ranges:
        raise InvalidInput("It has no traffic, so no unit can join. Ramp it first.")
    # A request with no unit of the holdout's type is not held out.
    holdout = version.holdout if phase.layer else None
    held = holdout.definition.arms[0].weight if holdout and holdout.unit_type == phase.unit_type else 0
    overridden = (each.overridden for each in version.running_phases if each.layer == phase.layer)
    unusable = frozenset(chain(version.config.exclude_units, *overridden))
    salts = layer_salt(phase.layer or ""), holdout_salt(holdout.experiment if holdout else "")
    if unit := _search(salts, ranges, held, unusable):
        return unit
    raise InvalidInput("Fewer than one unit in a million can join it. Ramp it, or shrink the holdout.")


@lru_cache(maxsize=64)
def _search(salts: tuple[str, str], ranges: Ranges, held: int, unusable: frozenset[str]) -> str | None:
    """Cached, because a live page asks again every two seconds."""
    inside = {position for start, end in ranges for position in range(start, end)}
    for number in range(1, _MAX_TRIES):
        unit = f"sample-{number}"
        if bucket(salts[0] + unit) in inside and bucket(salts[1] + unit) >= held and unit not in unusable:
            return unit
    return None


def _passing(name: str, rule: Rule) -> object:
    (passes,) = compile_rules({name: rule})
    for value in _candidates(rule) if isinstance(rule, Comparison) else choices(rule):
        if passes({name: value}):
            return value
    raise InvalidInput(f"No value of {show(name)} was found that passes its targeting. Check that rule.")


def _candidates(rule: Comparison) -> Iterator[object]:
    """Values at, beside and between the bounds: more of them than `not_in` can exclude."""
    steps = range(len(rule.not_in or ()) + 2)
    bounds = {
        kind: bound for kind in ("gte", "gt", "lte", "lt") if (bound := getattr(rule, kind)) is not None
    }
    for kind, bound in bounds.items():
        sign = 1 if kind.startswith("g") else -1
        for step in steps:
            if not isinstance(bound, str):
                yield bound + sign * step
                continue
            with suppress(OverflowError):
                moment = _EPOCH + timedelta(milliseconds=time_bound(kind, bound) + sign * step)
                yield moment.isoformat(timespec="milliseconds")
    if numbers := [bound for bound in bounds.values() if not isinstance(bound, str)]:
        yield from (math.nextafter(number, side * math.inf) for number in numbers for side in (1, -1))
        low, high = min(numbers), max(numbers)
        yield from (low + (high - low) / (step + 2) for step in steps)
    if lowest := rule.version_gte or (rule.version_lt and "0-0"):
        # A build suffix makes another text for the same version.
        yield from (rule.version_gte or "0", lowest)
        yield from (f"{lowest.partition('+')[0]}+{step}" for step in steps)
    yield from (f"other-{step}" for step in steps)
