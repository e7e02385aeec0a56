"""The counts that move a bandit's weights: its decisions and rewards by context, period and arm."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from evenhand.config.model import MAX_CONTEXTS
from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.measures import MAX_SKEW_MS, PhaseSpec
from evenhand_analysis.aggregates.summary import OTHER
from evenhand_service.history.cohorts import NEVER
from evenhand_service.history.decisions import Decisions, context_columns, with_contexts
from evenhand_service.history.engine import Engine
from evenhand_service.history.sql import double
from evenhand_service.history.summaries import each_shard
from evenhand_service.pipeline.archive.snapshot import Snapshot

_PERIODS_OF_EACH_LENGTH = 4
_RECOUNT_SHARE = 0.02
"""Of the time between updates, for days that are over."""


class Counts(NamedTuple):
    context: tuple[str, ...]
    """Its `name=value` entries, or OTHER alone."""
    period_ms: int
    """When it began. The newest periods last for `every`, and older ones for up to a day."""
    arm: str
    decisions: int
    rewarded: int


class RewardCounts:
    """One phase's counts, kept by UTC day so that an update's cost does not grow with the phase's age.

    An update counts the days of the last hour again. The earlier ones take turns, at least one in each
    update, and so take in late rewards, imports and erasures.
    """

    def __init__(self) -> None:
        self._days: dict[int, list[Counts]] = {}
        """In the order in which they were counted."""
        self._basis: object = None

    def update(self, engine: Engine, snapshot: Snapshot, spec: PhaseSpec, now_ms: int) -> list[Counts]:
        assert spec.bandit
        basis = spec.key, spec.credited_event, spec.bandit.context
        if basis != self._basis:
            self._days, self._basis = {}, basis
        today = now_ms // DAY_MS
        first = min(Decisions(snapshot, spec).since_ms // DAY_MS, today)
        open_from = (now_ms - MAX_SKEW_MS) // DAY_MS

        def count(day: int) -> None:
            decisions = Decisions(snapshot, spec, day * DAY_MS, (day + 1) * DAY_MS if day < today else NEVER)
            found = list(_count(engine, decisions, spec, now_ms))
            self._days.pop(day, None)
            self._days[day] = found

        closed = [day for day in self._days if day < open_from]
        for day in range(first, today + 1):
            if day not in closed:
                count(day)
        deadline = time.monotonic() + _RECOUNT_SHARE * spec.bandit.every_ms / 1000
        for day in closed:
            count(day)
            if time.monotonic() > deadline:
                break
        return _merged([each for own in self._days.values() for each in own])


def _count(engine: Engine, decisions: Decisions, spec: PhaseSpec, now_ms: int) -> Iterator[Counts]:
    assert spec.bandit
    names, every_ms, arms = spec.bandit.context, spec.bandit.every_ms, sorted(spec.labels)
    age = f"({now_ms:d} - decided_ms) / {double(_PERIODS_OF_EACH_LENGTH * every_ms)}"
    length = f"least({every_ms:d} * power(2, floor(log2(greatest({age}, 1)))), {DAY_MS})"
    keys = {name: f"case when listed then {name} end" for name in context_columns(names)}
    keys |= {"period_ms": f"cast(floor(decided_ms / {length}) * {length} as bigint)", "arm": "arm"}
    query = f"""
        select {", ".join(keys)}, count(*) as decisions, sum(reward) as rewarded from (
            select {", ".join(f"{each} as {name}" for name, each in keys.items())}, reward
            from {with_contexts(decisions.rewarded(spec.credited_event), names, 2 * MAX_CONTEXTS)})
        group by {", ".join(keys)}"""
    for _ in each_shard(engine, decisions.shards()):
        if not engine.store("decisions", decisions.query(["dimensions"] if names else [])):
            continue
        for row in (row for batch in engine.batches(query) for row in batch.to_pylist()):
            *entries, period_ms, arm, count, rewarded = row.values()
            context = (OTHER,) if None in entries else tuple(filter(None, entries))
            yield Counts(context, period_ms, arms[arm], count, round(rewarded))


def _merged(rows: list[Counts]) -> list[Counts]:
    sizes = Counter[tuple[str, ...]]()
    for row in rows:
        sizes[row.context] += row.decisions
    del sizes[OTHER,]
    listed = set(sorted(sizes, key=lambda context: (-sizes[context], context))[:MAX_CONTEXTS])
    totals: dict[tuple[tuple[str, ...], int, str], tuple[int, int]] = {}
    for row in rows:
        key = row.context if row.context in listed else (OTHER,), row.period_ms, row.arm
        decisions, rewarded = totals.get(key, (0, 0))
        totals[key] = decisions + row.decisions, rewarded + row.rewarded
    return [Counts(*key, *found) for key, found in sorted(totals.items())]
