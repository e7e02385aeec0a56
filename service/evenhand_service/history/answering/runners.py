"""Runners: the threads that run queries. Each pauses while a more urgent one is busy."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import cast

from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.history.answering.engines import OnDemand
from evenhand_service.history.bandit_summaries import summarize_bandit
from evenhand_service.history.breakdowns import breakdown
from evenhand_service.history.catalogues import catalogue
from evenhand_service.history.engine import Engine, Wrapped
from evenhand_service.history.interactions import interactions
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.stored_results import horizon_of
from evenhand_service.history.summaries import summarize
from evenhand_service.history.trends import trend
from evenhand_service.history.unit_ids import look_up
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot
from evenhand_service.results.queries import Query

_LONGEST_PAUSE_S = 20.0
"""For each shard and more urgent runner, so that steady requests cannot keep results from being stored."""
_LONGEST_PAUSE_FOR_FIRST_S = 60.0
"""The most urgent runner's longest job fits in this. It would take twice as long beside the others."""
_LONGEST_ERASURE_S, _ERASURE_POLL_S = 120.0, 0.5


class Runner:
    """It belongs to one thread."""

    def __init__(
        self,
        on_demand: OnDemand,
        more_urgent: Sequence["Runner"] = (),
        members: MemberCache | None = None,
        erasing: Callable[[], bool] = lambda: False,
        reading: Callable[[Snapshot], AbstractContextManager[object]] = nullcontext,
        check: Callable[[Snapshot], None] = lambda _: None,
    ) -> None:
        """A runner that can pause calls `check` between statements. It raises if an erasure has come."""
        self._erasing, self._reading, self._check = erasing, reading, check
        self._on_demand, self._more_urgent, self._members = on_demand, more_urgent, members
        self.paused_s = 0.0
        """In all."""
        self._patience_s: dict[Runner, float] = {}
        self._waited_at = 0.0
        self._idle = threading.Event()
        self._idle.set()
        self._less_urgent: list[Runner] = []
        for runner in more_urgent:
            runner._less_urgent.append(self)

    def summarize(
        self, snapshot: Snapshot, query: Query, measures: dict[str, Measure], clock_ms: int, *, whole: bool
    ) -> Summary:
        with self.running(snapshot) as (engine, pausing):
            spec, members, version = query.spec, self._members, query.version
            if spec.bandit:
                return summarize_bandit(engine, pausing, spec, clock_ms)
            if by := query.by:
                other = PhaseSpec.of(query.other, version) if query.other else None
                found = breakdown(
                    engine,
                    pausing,
                    spec,
                    measures,
                    clock_ms,
                    by,
                    other=other,
                    dimensions=version.config.dimensions,
                    members=members,
                )
                return Summary(breakdowns={by: found})
            if query.topic == "trend":
                return Summary(trend=trend(engine, pausing, spec, clock_ms, members))
            if query.topic == "interactions":
                others = [PhaseSpec.of(each, version) for each in query.concurrent]
                return Summary(interactions=interactions(engine, pausing, spec, others, clock_ms, members))
            if query.topic == "catalogue":
                return Summary(
                    catalogues={
                        key: catalogue(engine, pausing, spec, each.metric, clock_ms, members)
                        for key, each in measures.items()
                    }
                )
            # The checks on a deciding metric read its early events and its linked units too.
            whole = whole or query.topic == "deciding"
            return summarize(engine, pausing, spec, measures, clock_ms, whole=whole, members=members)

    def look_up(self, snapshot: Snapshot, query: Query, keys: list[int]) -> dict[int, str]:
        with self.running(snapshot) as (engine, pausing):
            since_ms, until_ms = horizon_of(query.phase, snapshot), query.phase.ended_ms or snapshot.latest_ms
            return look_up(engine, pausing, keys, since_ms, until_ms)

    def rest(self) -> None:
        """Call it when there is no work."""
        self._on_demand.rest()

    @contextmanager
    def running(self, snapshot: Snapshot) -> Iterator[tuple[Engine, Snapshot]]:
        self._idle.clear()
        for runner in self._less_urgent:
            runner._give_way(self)
        try:
            with self._reading(snapshot), self._on_demand.engine() as engine:
                # To pause within a shard of a shared engine would keep the other runner from it.
                pausing = (
                    engine
                    if self._on_demand.is_shared
                    else Wrapped(engine, partial(self._after_pause, snapshot))
                )
                yield pausing, cast(Snapshot, _Pausing(snapshot, partial(self._before_shard, snapshot)))
        finally:
            self._idle.set()

    def _give_way(self, urgent: "Runner") -> None:
        """One statement can keep the cores for seconds."""
        if self._patience_s.get(urgent, 0) > 0 and not self._on_demand.is_shared:
            self._on_demand.interrupt()

    def _before_shard(self, snapshot: Snapshot) -> None:
        self._patience_s = {
            each: _LONGEST_PAUSE_S if each._more_urgent else _LONGEST_PAUSE_FOR_FIRST_S
            for each in self._more_urgent
        }
        self._pause(snapshot)
        started_s = time.monotonic()
        # An erasure discards the answers that were computed during it.
        while self._erasing() and time.monotonic() < started_s + _LONGEST_ERASURE_S:
            time.sleep(_ERASURE_POLL_S)
        self.paused_s += time.monotonic() - started_s

    @contextmanager
    def _after_pause(self, snapshot: Snapshot) -> Iterator[None]:
        self._pause(snapshot)
        yield

    def _pause(self, snapshot: Snapshot) -> None:
        """An erasure waits for older queries to end, and discards their answers, so they end at once."""
        for runner in self._patience_s:
            self._check(snapshot)
            while not runner._idle.is_set() and (left_s := self._patience_s[runner]) > 0:
                started_s = time.monotonic()
                runner._idle.wait(min(left_s, _ERASURE_POLL_S))
                # The two threads of a pair wait at the same time, which counts once.
                started_s, self._waited_at = max(started_s, self._waited_at), time.monotonic()
                self._patience_s[runner] -= (waited_s := self._waited_at - started_s)
                self.paused_s += waited_s
                self._check(snapshot)


class _Pausing:
    """A snapshot that calls `pause` before it gives each shard."""

    def __init__(self, snapshot: Snapshot, pause: Callable[[], None]) -> None:
        self._snapshot, self._pause = snapshot, pause

    def __getattr__(self, name: str) -> object:
        return getattr(self._snapshot, name)

    def shards(self, since_ms: int, until_ms: int) -> Iterator[Shard]:
        for shard in self._snapshot.shards(since_ms, until_ms):
            self._pause()
            yield shard
