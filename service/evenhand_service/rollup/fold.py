"""Keeps the books equal to what the whole history says, at a cost that follows the new events.

Most events only add to the totals of members that exist. One that may change who is a member or since when,
or which of two repeats wins, has its unit *restated*: taken out of the books as its old history had it, and
put back as the new history has it. Config changes and closing windows restate the units that they touch.
"""

import numpy as np

from evenhand_analysis.arrays import Flags, Ints, run_starts
from evenhand_service.rollup import clocks
from evenhand_service.rollup.books import Books
from evenhand_service.rollup.enrolment import enrol, unsettled
from evenhand_service.rollup.events import EXPOSURE, Events
from evenhand_service.rollup.history import History
from evenhand_service.rollup.layout import NEVER, VIEW_BITS, Layout, Scope
from evenhand_service.rollup.repeats import admit, without_repeats
from evenhand_service.rollup.roster import Roster
from evenhand_service.rollup.units import BLOCK_EVENTS, Units

_HEAVY_EVENTS = 50_000
_HEAVY_EVENTS_PER_MS = 50
"""A survey reads a unit's whole history, so a bot's turn comes round at most this fast."""


class Fold:
    def __init__(self, history: History, units: Units, layout: Layout, clock_ms: int, arrival: int) -> None:
        """Count the history from nothing."""
        self._history, self._units, self._arrival = history, units, arrival
        self.scope = layout.running(clock_ms)
        self.books = Books()
        self._roster = Roster(self.scope)
        self._next_closing_ms = NEVER
        self._heavy_turn_ms = 0
        self._restate(np.flatnonzero(units["events"]), [], [self.scope, layout.ended(layout.end != NEVER)])
        for account in self.books.accounts():
            account.forget_peaks()

    def add(self, batch: Events) -> None:
        self._arrival = int(batch.arrival[0])
        batch, unseated = admit(batch, self._history, self.scope.layout.vocabulary)
        if not len(batch):
            return
        layout, units = self.scope.layout, self._units
        newly_assigned = batch.unit[(batch.type == EXPOSURE) & ~units["assigned"][batch.unit]]
        restated = np.zeros(units.size, dtype=bool)
        restated[unseated] = restated[newly_assigned] = True
        for part in batch.slices(BLOCK_EVENTS):
            members, _ = self._roster.members(_distinct(part.unit[~restated[part.unit]]), self.scope)
            part = part.where(~restated[part.unit])
            restated[unsettled(part, members, self.scope)] = True
            restated[clocks.early_with_request(part, members)] = True
            if (waiting := units["early_request"][part.unit]).any():
                restated[members.unit[clocks.in_first_hour(part.where(waiting), members, self.scope)[0]]] = (
                    True
                )
        for part in batch.where(~restated[batch.unit]).slices(BLOCK_EVENTS):
            self._extend(part)
        units.record(batch)
        self._note_waiting(batch, layout)
        ended = layout.ended(layout.end > batch.time.min())
        if ended.views.any():
            late = batch.unit[batch.time < layout.end[ended.views].max()]
            self._restate(_distinct(late), [ended], [ended], batch)
        self._restate(np.flatnonzero(restated), [self.scope], [self.scope], batch)
        self._history.append(batch)

    def follow(self, layout: Layout) -> None:
        """Move on to a layout that extends the current one."""
        old, units = self.scope, self._units
        known = len(old.views)
        was_over = np.append(~old.views, np.zeros(len(layout.end) - known, dtype=bool))
        new, ended = layout.running(old.clock_ms), layout.ended(~was_over)
        touched = units["waiting"].copy()
        touched |= units["latest"] >= min([NEVER, *layout.start[known:], *layout.end[ended.views]])
        touched[np.setxor1d(layout.overridden, old.layout.overridden) >> VIEW_BITS] = True
        excluded = np.setxor1d(layout.excluded, old.layout.excluded)
        touched[excluded] = True
        self._restate(excluded, [old.layout.ended(~old.views)], [layout.ended(was_over)])
        self._roster.define_totals(new)
        if ended.views.any():
            touched |= units["unsurveyed"]
            touched[self._closing(layout.running(NEVER), ended.views)] = True
        self._restate(np.flatnonzero(touched & (units["events"] > 0)), [old], [new, ended])
        self.scope = new
        if ended.views.any():
            self._roster.release(new)

    def survey_due(self, now_ms: int) -> bool:
        return now_ms >= self._next_closing_ms or len(self._unsurveyed(now_ms)) > 0

    def survey(self, now_ms: int) -> None:
        """Close the windows that have ended, and bring quantile metrics and interleaving up to date."""
        if now_ms >= self._next_closing_ms:
            later = self.scope.layout.running(now_ms)
            self._restate(self._closing(later, later.views), [self.scope], [later])
            self.scope = later
        units = self._unsurveyed(now_ms)
        sizes = self._units["events"][units]
        if heavy_events := int(sizes[sizes > _HEAVY_EVENTS].sum()):
            self._heavy_turn_ms = now_ms + heavy_events // _HEAVY_EVENTS_PER_MS
        for block in self._units.blocks(units):
            events = without_repeats(self._history.of_units(block), self.scope.layout.vocabulary)
            members = clocks.with_first_requests(
                events, self._roster.members(block, self.scope)[0], self.scope
            )
            self.books.enter_surveyed(events, self._surveyed(events), members, self.scope, -1)
            self.books.enter_surveyed(events, np.ones(len(events), bool), members, self.scope, 1)
            self._mark_surveyed(block)

    def _extend(self, events: Events) -> None:
        scope, units = self.scope, self._units
        members, places = self._roster.members(_distinct(events.unit), scope)
        added = self.books.enter_events(events, members, scope, 1, whole=False)
        self.books.move_members(
            members, lambda total, rows: self._roster.read(total, places[rows]), added, scope
        )
        self._roster.add(places, added)
        unit = events.unit
        assigned_at = np.where(units["assigned"][unit], 0, NEVER)
        self.books.enter_traffic(events, units["unit_type"][unit], assigned_at, scope, 1)
        observed = np.isin(events.type, list(scope.quantiles))
        units["unsurveyed"][unit[observed | (events.request != 0) & scope.interleaves]] = True

    def _restate(self, units: Ints, out: list[Scope], back: list[Scope], batch: Events | None = None) -> None:
        """Take sorted units out of some scopes, and put them into others with their part of a new batch."""
        vocabulary = self.scope.layout.vocabulary
        for block in self._units.blocks(units):
            events = self._history.of_units(block)
            for scope in out if len(events) else []:
                self._enter(block, without_repeats(events, vocabulary), scope, -1)
            if batch is not None:
                new = batch.where(np.isin(batch.unit, block))
                if len(events):
                    # In two steps, so that the old copy is freed before sorting makes a third.
                    events = Events.concatenate([events, new])
                    events = events.sorted()
                else:
                    events = new
            events = without_repeats(events, vocabulary)
            for scope in back:
                self._enter(block, events, scope, 1)

    def _enter(self, units: Ints, events: Events, scope: Scope, sign: int) -> None:
        if not (scope.live or scope.views.any()):
            return
        members = enrol(events, scope)
        totals = self.books.enter_events(events, members, scope, sign, whole=True)
        self.books.enter_members(members, totals, scope, sign)
        included = self._surveyed(events) if scope.live and sign < 0 else np.ones(len(events), bool)
        self.books.enter_surveyed(events, included, members, scope, sign)
        index, exposures = np.searchsorted(units, events.unit), events.type == EXPOSURE
        assigned_at = np.full(len(units), NEVER)
        np.minimum.at(assigned_at, index[exposures], events.time[exposures])
        self.books.enter_traffic(
            events, self._units["unit_type"][events.unit], assigned_at[index], scope, sign
        )
        if scope.live and sign > 0:
            self._roster.replace(units, members, totals)
            self._units["assigned"][units] = assigned_at != NEVER
            self._units["waiting"][units] = False
            self._units["early_request"][units] = False
            self._units["early_request"][clocks.early_with_request(events, members)] = True
            self._note_waiting(events, scope.layout)
            self._mark_surveyed(units)
            self._watch_windows(members.since, scope)

    def _note_waiting(self, events: Events, layout: Layout) -> None:
        if not (known := layout.knows(events.labels.items)).all():
            self._units["waiting"][events.unit[events.labels.owners[~known]]] = True

    def _surveyed(self, events: Events) -> Flags:
        return events.arrival <= self._units["surveyed"][events.unit]

    def _mark_surveyed(self, units: Ints) -> None:
        self._units["surveyed"][units] = self._arrival
        self._units["unsurveyed"][units] = False

    def _unsurveyed(self, now_ms: int) -> Ints:
        units = np.flatnonzero(self._units["unsurveyed"])
        return (
            units if now_ms >= self._heavy_turn_ms else units[self._units["events"][units] <= _HEAVY_EVENTS]
        )

    def _closing(self, later: Scope, views: Flags) -> Ints:
        """The units with a window, in these views, that is closed now or in `later` but not in both."""
        found = [np.zeros(0, dtype=np.int64)]
        if self.scope.window_ends_ms:
            if later.clock_ms != NEVER:
                self._next_closing_ms = NEVER
            for members, _ in self._roster.everyone(self.scope):
                for end_ms in self.scope.window_ends_ms:
                    now, then = (s.closed(members.since, members.view, end_ms) for s in (self.scope, later))
                    found.append(members.unit[(now != then) & views[members.view]])
                self._watch_windows(members.since, later)
        return np.unique(np.concatenate(found))

    def _watch_windows(self, since: Ints, scope: Scope) -> None:
        for end_ms in scope.window_ends_ms:
            closings = since + end_ms
            soonest = closings[closings > scope.clock_ms].min(initial=NEVER)
            self._next_closing_ms = min(self._next_closing_ms, int(soonest))


def _distinct(sorted_units: Ints) -> Ints:
    return sorted_units[run_starts(sorted_units)]
