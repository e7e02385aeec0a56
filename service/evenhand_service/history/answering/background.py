"""The work that nobody has asked for: refreshing answers, storing due results, and restoring digests."""

import time
from collections import deque
from collections.abc import Callable

from evenhand.versions.model import Phase, Version
from evenhand_service.history.answering.heartbeats import Heartbeats
from evenhand_service.history.answering.listings import Listings
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.settled import Settled
from evenhand_service.history.answering.unsettled import Unsettled
from evenhand_service.history.answering.views import View, Views
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.pipeline.archive.horizon import SETTLING_MS
from evenhand_service.results.overview import ENDED_DIGESTS, drop_unlisted_digests
from evenhand_service.results.queries import Query
from evenhand_service.state.stores import Store

REFRESH_SHARE = 0.1
BACKLOG_SHARE = 0.5
"""Of the time: for refreshing answers, and for work that is done only once."""
_PLAN_S = 2.0
_RUNNING_MS = 15_000
_ENDED_MS = 600_000
"""With no new events, phases are looked at this often, since windows close and results fall due."""


class Background:
    """Takes running and ended phases in turn. One with stored results and a digest is never visited."""

    def __init__(
        self,
        store: Store,
        views: Views,
        heartbeats: Heartbeats,
        stored: StoredResults,
        listings: Listings,
        unsettled: Unsettled,
        settled: Settled,
        attempt: Callable[[str, Callable[[], None]], bool],
    ) -> None:
        self._store, self._views, self._heartbeats, self._stored = store, views, heartbeats, stored
        self._listings, self._unsettled, self._settled, self._attempt = listings, unsettled, settled, attempt
        self._running, self._ended, self._unlisted = deque[Phase](), deque[Phase](), deque[Phase]()
        self._turns = deque([self._running, self._ended, self._unlisted])
        self._listed_for: tuple[Version | None, int] = (None, 0)
        self._queried: list[Phase] = []
        self._unstored: dict[str, Phase] = {}
        self._failed: set[str] = set()
        self._running_basis: object = None
        self._ended_basis: object = None
        self._answered: set[str] = set()
        """The phases whose next visit is a refresh."""
        self._plan_s = 0.0
        self._resume_s = dict.fromkeys((REFRESH_SHARE, BACKLOG_SHARE), 0.0)

    def step(self, version: Version, runner: Runner) -> None:
        """Works for as long as its share of the time allows."""
        while time.monotonic() >= self._resume_s[BACKLOG_SHARE] - _PLAN_S / 20:
            if time.monotonic() >= self._plan_s:
                self._plan_s = time.monotonic() + _PLAN_S
                self._plan(version)
                return
            if not (query := self._take(version)):
                runner.rest()
                return
            self._visit(query, runner)

    def _take(self, version: Version) -> Query | None:
        """The next whose turn it is. While refreshes rest, work that is done only once goes on."""
        resting = time.monotonic() < self._resume_s[REFRESH_SHARE] - _PLAN_S / 20
        for _ in range(len(self._turns)):
            self._turns.rotate()
            for planned in list(waiting := self._turns[0]):
                phase = version.phase(planned.experiment, planned.phase)
                if not (resting and phase and phase.key in self._answered):
                    waiting.remove(planned)
                    if phase:
                        return Query(version, phase)
        return None

    def _visit(self, query: Query, runner: Runner) -> None:
        started_s, paused_s, share = time.monotonic(), runner.paused_s, BACKLOG_SHARE

        def work() -> None:
            nonlocal started_s, share
            if self._stored.has(query.phase):
                self._settled.list_again(query, runner)
                return
            view, started_s = self._views.recent(), time.monotonic()
            if _is_due(query, view):
                self._settled.settle(query, runner, view)
                self._unstored.pop(query.key, None)
            elif standing := Query.standing(query.version, query.phase):
                share = REFRESH_SHARE if all(map(self._unsettled.read, standing)) else share
                for each in standing:
                    self._unsettled.update(each, runner, view, refresh=True)
                self._answered.add(query.key)

        if self._attempt(query.key, work):
            self._failed.discard(query.key)
        else:
            self._failed.add(query.key)
        spent_s = time.monotonic() - started_s - (runner.paused_s - paused_s)
        rest_s = runner.paused_s - paused_s + spent_s / share
        self._resume_s[share] = max(self._resume_s[share], started_s) + rest_s

    def _plan(self, version: Version) -> None:
        generation = self._heartbeats.generation
        if self._listed_for[0] is not version or self._listed_for[1] != generation:
            self._list_phases(version)
            self._listed_for = version, generation
        if not self._unlisted:
            again = (Query.named(version, key) for key in self._failed | self._listings.provisional)
            self._unlisted.extend(query.phase for query in again if query)
        if not ((self._queried and not self._running) or (self._unstored and not self._ended)):
            return
        view, config = self._views.recent(), version.config
        archive = view.positions, len(view.snapshot.manifest.imports), view.snapshot.missing, generation
        as_of_ms = view.as_of_ms(None)
        basis: object = archive, version.version, as_of_ms // _RUNNING_MS
        if not self._running and basis != self._running_basis:
            self._running_basis = basis
            self._running.extend(self._queried)
        losses = [each for each in view.losses if each.kind != "backlog"]
        ended = len(version.phases) - len(version.running_phases)
        basis = archive, config.metrics, config.exclude_units, ended, losses, as_of_ms // _ENDED_MS
        if not self._ended and basis != self._ended_basis:
            self._ended_basis = basis
            newest_first = sorted(self._unstored.values(), key=lambda phase: -(phase.ended_ms or 0))
            # Retention waits for the oldest phase without stored results.
            due = {
                p.key: p
                for p in reversed(newest_first)
                if config.retention and _is_due(Query(version, p), view)
            }
            self._ended.extend([*due.values(), *(phase for phase in newest_first if phase.key not in due)])

    def _list_phases(self, version: Version) -> None:
        """The only loop over all phases. It runs when the config changes, or the store has lost its notes."""
        self._queried = [phase for phase in version.running_phases if Query.standing(version, phase)]
        ended = [phase for phase in version.phases if phase.ended_ms is not None]
        self._unstored = {phase.key: phase for phase in ended if not self._stored.has(phase)}
        self._answered &= {*self._unstored, *(phase.key for phase in self._queried)}
        listed = self._store.note_keys(ENDED_DIGESTS) | self._unstored.keys()
        self._unlisted.clear()
        self._unlisted.extend(
            phase
            for phase in reversed(ended)
            if phase.key not in listed and version.latest_phases[phase.experiment].phase == phase.phase
        )
        drop_unlisted_digests(self._store, version)


def _is_due(query: Query, view: View) -> bool:
    ended_ms = query.phase.ended_ms
    return ended_ms is not None and view.as_of_ms(query.phase) >= ended_ms + query.spec.grace_ms + SETTLING_MS
